"""The S3 backend against SeaweedFS, with a proxy for the behaviour of other servers."""

import base64
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.s3 import READER, create_s3_client
from tests.storage.proxy import run_fault_proxy
from unhaze.errors import StorageError
from unhaze.outputs import OutputWriter
from unhaze.storage import ArchivedObjectError, FileAlreadyExistsError, Location


@pytest.fixture
def proxy(bucket, s3_endpoint, monkeypatch):
    with run_fault_proxy(s3_endpoint) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.mark.parametrize(("key", "expected"), [("report.html", "text/html"), ("a.WEBP", "image/webp")])
def test_objects_get_their_media_type(bucket, s3_endpoint, key, expected):
    (bucket / key).write(b"x")
    assert create_s3_client(s3_endpoint).head_object(Bucket=bucket.name, Key=key)["ContentType"] == expected


def test_errors_name_their_cause(bucket, monkeypatch):
    with pytest.raises(StorageError, match="no such bucket"):
        Location("s3://absent/prefix").list_keys()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", READER)
    with pytest.raises(StorageError, match=r"cannot write .*Access Denied"):
        (bucket / "a").write(b"a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StorageError, match="signature"):
        (bucket / "a").exists()


def test_archived_object_has_its_own_error(bucket, proxy):
    proxy.select_fault = lambda *_: (403, "InvalidObjectState")
    with pytest.raises(ArchivedObjectError, match="archived"):
        (bucket / "a.jpg").open_reader()
    assert len(proxy.requests) == 1


def test_requests_have_the_checksums_that_older_stores_accept(bucket, proxy):
    (bucket / "a").write(b"a")
    bucket.delete_keys(["a"])
    (_, _, put_headers, _), (_, _, delete_headers, delete_body) = proxy.requests
    assert not [name for name in put_headers if "checksum" in name.lower() or "trailer" in name.lower()]
    assert base64.b64decode(delete_headers["Content-MD5"]) == hashlib.md5(delete_body).digest()
    assert bucket.list_keys() == []


def test_empty_truncated_page_is_not_the_end_of_a_listing(bucket, proxy):
    (bucket / "in/b.jpg").write(b"b")
    token = b"<NextContinuationToken>in/a</NextContinuationToken>"
    empty_page = b"<ListBucketResult><IsTruncated>true</IsTruncated>%s</ListBucketResult>" % token
    proxy.select_fault = lambda _, path, __: None if "continuation-token" in path else empty_page
    assert ((bucket / "in").is_directory(), (bucket / "in").list_keys()) == (True, ["b.jpg"])
    last_page = b"<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>"
    proxy.select_fault = lambda _, path, __: last_page if "continuation-token" in path else empty_page
    assert not (bucket / "in").is_directory()


def test_each_thread_gets_a_connection(bucket, proxy):
    (bucket / "a").write(b"a")
    barrier = threading.Barrier(24, timeout=20)
    proxy.select_fault = lambda *_: barrier.wait() and None
    with ThreadPoolExecutor(barrier.parties) as executor:
        assert set(executor.map(Location.read, [bucket / "a"] * barrier.parties)) == {b"a"}


def test_exclusive_write_works_on_a_store_without_conditional_writes(bucket, proxy):
    proxy.select_fault = lambda *_: (
        (501, "NotImplemented") if "If-None-Match" in proxy.requests[-1][2] else None
    )
    (bucket / "a").write(b"first", exclusive=True)
    with pytest.raises(FileAlreadyExistsError):
        (bucket / "a").write(b"second", exclusive=True)
    assert (bucket / "a").read() == b"first"


def test_retried_create_does_not_conflict_with_its_first_attempt(bucket, proxy):
    proxy.select_fault = lambda method, _, count: "lose response" if (method, count) == ("PUT", 1) else None
    assert OutputWriter(bucket).write_bytes("a.jpg", b"result").read() == b"result"
    assert proxy.attempt_counts["PUT", f"/{bucket.name}/a.jpg"] == 2
