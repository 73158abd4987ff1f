"""The backend for Amazon S3 and compatible stores."""

import base64
import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from aiobotocore.session import AioSession
from s3fs import S3FileSystem

from unhaze.storage.backend import Entry, FileInfo, WriteOptions, get_media_type
from unhaze.storage.errors import get_s3_error_code

_ACCOUNT_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE")
_MAX_KEYS_PER_DELETE = 1000
_READ_BLOCK_BYTES = 16 << 20
_MAX_CONNECTIONS = 1024
"""Connections open on demand, one for each calling thread. botocore's limit of 10 would make threads wait."""


class S3Backend:
    supports_metadata = True

    def __init__(self) -> None:
        self._client = _create_client(os.getpid(), *map(os.environ.get, _ACCOUNT_VARIABLES))

    def get_info(self, uri: str) -> FileInfo | None:
        bucket, key = _split_uri(uri)
        if not key:
            return None
        try:
            response = self._client.call_s3("head_object", Bucket=bucket, Key=key)
        except FileNotFoundError:
            return None
        except PermissionError:
            self.is_directory(uri)  # a HEAD response has no body; a refused listing states the reason
            raise
        return FileInfo(
            size=response["ContentLength"],
            version=response.get("ETag", "").strip('"'),
            identity=uri,
            modified_time=response["LastModified"].timestamp() if "LastModified" in response else None,
            metadata={name.lower(): value for name, value in response.get("Metadata", {}).items()},
        )

    def find_existing_files(self, directory_uri: str, names: Sequence[str]) -> list[str]:
        """List the keys that start like `names`, which takes one request rather than one for each name."""
        bucket, prefix = _split_uri(f"{directory_uri}/")
        candidates, found = sorted(prefix + name for name in names), set()
        scope = {
            "Bucket": bucket,
            "Prefix": os.path.commonprefix(candidates),  # noqa: RUF071 (a key prefix is not a path)
            "Delimiter": "/",
            "MaxKeys": 100,
        }
        with suppress(PermissionError):  # a job that is given a list of keys may have no right to list
            while candidates:
                page = self._client.call_s3("list_objects_v2", StartAfter=candidates[0][:-1], **scope)
                keys = [item["Key"] for item in page.get("Contents", [])]
                found.update(keys)
                remaining = [key for key in candidates[1:] if key > max(keys, default="")]
                candidates = remaining if page["IsTruncated"] else []
        return [name for name in names if prefix + name in found]

    def is_directory(self, uri: str) -> bool:
        first_object = next(self._list_objects(uri, first_page_size=1), None)
        return first_object is not None or not _split_uri(uri)[1]

    def read_bytes(self, uri: str) -> bytes:
        return bytes(self._client.cat_file(uri))

    def open_reader(self, uri: str) -> BinaryIO:
        """An object that is smaller than one block takes one request. s3fs would first request its size."""
        try:
            content = self._client.cat_file(uri, start=0, end=_READ_BLOCK_BYTES)
        except OSError as error:
            if get_s3_error_code(error) != "InvalidRange":
                raise
            content = b""  # an empty object has no byte 0
        if len(content) < _READ_BLOCK_BYTES:
            return io.BytesIO(content)
        return self._client.open(uri, "rb", block_size=_READ_BLOCK_BYTES)

    def write_file(self, uri: str, content: bytes | Path, options: WriteOptions) -> None:
        def upload_content(mode: str) -> None:
            arguments = {"ContentType": get_media_type(uri), "Metadata": dict(options.metadata), "mode": mode}
            if isinstance(content, Path):
                self._client.put_file(str(content), uri, **arguments)
            else:
                self._client.pipe_file(uri, content, **arguments)

        try:
            upload_content("create" if options.exclusive else "overwrite")
        except OSError as error:
            code = get_s3_error_code(error)
            if code in ("PreconditionFailed", "ConditionalRequestConflict"):
                raise FileExistsError(uri) from error
            if not (options.exclusive and code == "NotImplemented"):
                raise
            # This store has no If-None-Match, so the check and the write are two requests.
            if self.get_info(uri):
                raise FileExistsError(uri) from error
            upload_content("overwrite")

    def delete_keys(self, directory_uri: str, keys: Sequence[str]) -> None:
        bucket, prefix = _split_uri(f"{directory_uri}/")
        for start in range(0, len(keys), _MAX_KEYS_PER_DELETE):
            objects = [{"Key": prefix + key} for key in keys[start : start + _MAX_KEYS_PER_DELETE]]
            response = self._client.call_s3("delete_objects", Bucket=bucket, Delete={"Objects": objects})
            if errors := response.get("Errors"):
                raise OSError(errors[0]["Message"])

    def list_entries(self, directory_uri: str, excluded_uri: str | None) -> Iterator[Entry]:
        _, prefix = _split_uri(f"{directory_uri}/")
        for item in self._list_objects(directory_uri):
            yield Entry(item["Key"].removeprefix(prefix), item["Size"], item["ETag"].strip('"'))

    def _list_objects(self, directory_uri: str, first_page_size: int = 1000) -> Iterator[dict[str, Any]]:
        """A page may be empty and still truncated, as behind many delete markers."""
        bucket, prefix = _split_uri(f"{directory_uri}/")
        pagination: dict[str, Any] = {"MaxKeys": first_page_size}
        while True:
            page = self._client.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **pagination)
            yield from page.get("Contents", [])
            if not page["IsTruncated"]:
                return
            pagination = {"ContinuationToken": page["NextContinuationToken"]}


class _LiteralKeyFileSystem(S3FileSystem):
    def split_path(self, path: str) -> tuple[str, str, None]:
        """s3fs would truncate a key at `?versionId=`."""
        return *_split_uri(path), None


def _split_uri(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


@lru_cache(maxsize=8)
def _create_client(*_cache_key: object) -> S3FileSystem:
    """One client for each process and account: fsspec's own cache outlives a change of credentials."""
    session = AioSession()
    session.register("before-sign.s3.DeleteObjects", _add_content_md5)
    config: dict[str, Any] = {"retries": {"mode": "standard"}, "max_pool_connections": _MAX_CONNECTIONS}
    has_custom_endpoint = "AWS_ENDPOINT_URL" in os.environ or "AWS_ENDPOINT_URL_S3" in os.environ
    if has_custom_endpoint and "AWS_REQUEST_CHECKSUM_CALCULATION" not in os.environ:
        # Many compatible stores reject or corrupt `aws-chunked` uploads with a trailing checksum.
        config["request_checksum_calculation"] = "when_required"
    return _LiteralKeyFileSystem(
        session=session,
        config_kwargs=config,
        max_concurrency=1,  # above 1, s3fs requests an object's size before each read
        skip_instance_cache=True,
        use_listings_cache=False,  # a cached listing hides what another process wrote
    )


def _add_content_md5(request: Any, **_: Any) -> None:
    """botocore sends only a CRC32 with DeleteObjects, which older compatible stores reject."""
    digest = hashlib.md5(request.body, usedforsecurity=False).digest()
    request.headers["Content-MD5"] = base64.b64encode(digest).decode()
