"""Runs against SeaweedFS. The workers reach it through a proxy that can inject faults."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.bulk.support import (
    SPECIAL_KEYS,
    build_numbered_keys,
    encode_photo,
    read_ledger_rows,
    read_outputs,
    run_bulk_command,
    run_failing_bulk,
    write_photos,
)
from tests.s3 import build_s3_environment, create_s3_client
from tests.storage.proxy import run_fault_proxy
from unhaze.platform.cluster import open_ray_session


@pytest.fixture(scope="module")
def proxied_ray(s3_endpoint):
    with run_fault_proxy(s3_endpoint) as proxy, pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
            patch.delenv(name, raising=False)
        for name, value in build_s3_environment(proxy.url).items():
            patch.setenv(name, value)
        with open_ray_session(num_cpus=2):
            yield proxy


@pytest.fixture
def proxy(proxied_ray, bucket):
    proxied_ray.select_fault = lambda *_: None
    proxied_ray.attempt_counts.clear()
    return proxied_ray


def test_long_listing_of_special_keys_survives_transient_faults(
    bucket, proxy, s3_endpoint, capsys, monkeypatch
):
    source, destination = write_photos(bucket / "in", [*SPECIAL_KEYS, "zz/last.jpg"]), bucket / "in/out #1"
    sidecars = [f"{number:04d}.xmp" for number in range(1050)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: (source / key).write(b""), sidecars))
    for marker in ("in/", "in/empty/"):
        create_s3_client(s3_endpoint).put_object(Bucket=bucket.name, Key=marker)

    def select_transient_fault(method, path, attempt_count):
        if path.lower().endswith(".jpg") and method != "HEAD":
            faults = [(503, "SlowDown"), "reset", "truncate" if method == "GET" else (500, "InternalError")]
            return faults[attempt_count - 1] if attempt_count <= len(faults) else None
        return (503, "SlowDown") if "continuation-token" in path and attempt_count == 1 else None

    proxy.select_fault = select_transient_fault
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", proxy.url)
        summary = run_bulk_command(capsys, source, destination)
    assert (summary["counts"]["done"], summary["counts"]["failed"]) == (5, 0)
    assert proxy.attempt_counts["PUT", f"/{bucket.name}/in/out%20%231/zz/last.jpg"] == 4
    rows = read_ledger_rows(destination)
    assert set(rows) - {"empty/"} == {*SPECIAL_KEYS, *sidecars, "zz/last.jpg"}
    assert set(read_outputs(destination)) == {*SPECIAL_KEYS, "zz/last.jpg"}

    proxy.select_fault = lambda *_: None
    (source / "a b.jpg").write(encode_photo(4))
    assert run_bulk_command(capsys, source, destination)["processed"] == 1
    assert (destination / "a b.jpg").read() == (destination / "zz/last.jpg").read()
    assert set(read_ledger_rows(destination)) == set(rows)


def test_source_that_can_be_listed_but_not_read_ends_the_run(bucket, proxy, capsys):
    write_photos(bucket / "in", build_numbered_keys(70))
    proxy.select_fault = lambda method, path, _: (
        (403, "AccessDenied") if "/in/" in path and path.endswith(".jpg") else None
    )
    assert "all failed: cannot read: AccessDenied" in run_failing_bulk(
        capsys, bucket / "in", bucket / "out", "--workers=1"
    )


@pytest.mark.slow
def test_destination_that_becomes_unwritable_ends_the_run(bucket, proxy, capsys):
    write_photos(bucket / "in", build_numbered_keys(3))
    proxy.select_fault = lambda method, *_: (403, "AccessDenied") if method == "PUT" else None
    message = run_failing_bulk(capsys, bucket / "in", bucket / "out", "--workers=1")
    assert message.startswith(f"error: cannot write {bucket}/out/")
    assert message.endswith("AccessDenied")
