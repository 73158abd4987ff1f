"""The backend for any other fsspec file system, with the extra arguments that Azure and GCS need."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO

import fsspec

from unhaze.errors import MissingExtraError
from unhaze.storage.backend import Entry, FileInfo, WriteOptions, get_media_type

_EXTRAS = {"az": "azure", "abfs": "azure", "abfss": "azure", "gs": "gcs", "gcs": "gcs"}


class GenericBackend:
    supports_metadata = False

    def __init__(self, protocol: str) -> None:
        self._extra = _EXTRAS.get(protocol)
        self._client = _create_client(protocol, os.getpid())

    def get_info(self, uri: str) -> FileInfo | None:
        try:
            details = self._client.info(uri)
        except FileNotFoundError:
            return None
        if details["type"] == "directory":
            return None
        return FileInfo(details["size"], self._get_version(uri, details), identity=uri)

    def find_existing_files(self, directory_uri: str, names: Sequence[str]) -> list[str]:
        with ThreadPoolExecutor(len(names)) as pool:  # each name takes one request
            return list(
                compress(names, pool.map(self._client.isfile, (f"{directory_uri}/{name}" for name in names)))
            )

    def is_directory(self, uri: str) -> bool:
        return bool(self._client.isdir(uri))

    def read_bytes(self, uri: str) -> bytes:
        return bytes(self._client.cat_file(uri))

    def open_reader(self, uri: str) -> BinaryIO:
        return self._client.open(uri, "rb")

    def write_file(self, uri: str, content: bytes | Path, options: WriteOptions) -> None:
        arguments = {
            "mode": "create" if options.exclusive else "overwrite",
            **self._build_type_arguments(uri),
        }
        if isinstance(content, Path):
            self._client.put_file(str(content), uri, **arguments)
        else:
            self._client.pipe_file(uri, content, **arguments)

    def delete_keys(self, directory_uri: str, keys: Sequence[str]) -> None:
        for key in keys:
            with suppress(FileNotFoundError):
                self._client.rm_file(f"{directory_uri}/{key}")

    def list_entries(self, directory_uri: str, excluded_uri: str | None) -> Iterator[Entry]:
        root = self._client._strip_protocol(directory_uri)
        for path, details in self._client.find(directory_uri, detail=True).items():
            key = path.removeprefix(root).lstrip("/")
            yield Entry(key, details["size"], self._get_version(path, details))

    def _get_version(self, path: str, details: Mapping[str, Any]) -> str:
        """`ukey` costs a request, and also changes with properties such as the time of last access."""
        return (details.get("etag") or self._client.ukey(path)).strip('"')

    def _build_type_arguments(self, uri: str) -> dict[str, Any]:
        if self._extra == "azure":
            from azure.storage.blob import ContentSettings

            return {"content_settings": ContentSettings(content_type=get_media_type(uri))}
        return {"content_type": get_media_type(uri)} if self._extra == "gcs" else {}


@lru_cache(maxsize=8)
def _create_client(protocol: str, _process_id: int) -> fsspec.AbstractFileSystem:
    try:  # a cached listing would hide what another process wrote
        return fsspec.filesystem(protocol, skip_instance_cache=True, use_listings_cache=False)
    except ImportError as error:
        if protocol not in _EXTRAS:
            raise
        raise MissingExtraError(f"{protocol}://", _EXTRAS[protocol]) from error
