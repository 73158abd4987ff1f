"""An invalid job is refused with its cause before Ray starts, and changes no file."""

import json

import pytest

from tests.bulk.support import read_outputs, run_failing_bulk, write_photos
from tests.s3 import READER
from tests.support import find_free_port
from unhaze.pipelines.bulk import run
from unhaze.storage import Location


@pytest.fixture(autouse=True)
def forbid_ray(monkeypatch):
    monkeypatch.setattr(run, "open_ray_session", lambda *_: pytest.fail("Ray was started"))


@pytest.fixture
def root(tmp_path):
    write_photos(Location.parse(tmp_path), ["in/a.jpg", "in/deep/a.jpg", "other/a.jpg"])
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("in")
    return Location.parse(tmp_path)


@pytest.mark.parametrize(
    ("source", "destination", "options", "message"),
    [
        ("absent", "out", [], "nothing at"),
        ("empty", "out", [], "no images in"),
        ("in", "in", ["--overwrite"], "would be overwritten"),
        ("in", "link", ["--overwrite"], "would be overwritten"),
        ("in/deep", "in", ["--overwrite"], "would be overwritten"),
        ("in", "in/deep", ["--overwrite"], "would be overwritten"),
        ("in", "other/a.jpg/out", [], "cannot write"),
        ("in", "out", ["--model", "absent"], "no model at"),
        ("in", "out", ["--depth-model", "ipc-fast"], "estimates no depth"),
        ("in", "out", ["--steps", "0"], "steps must be"),
        ("in", "out", ["--format", "gif"], "format must be"),
        ("in", "out", ["--workers", "0"], "workers must be"),
        ("in", "out", ["--limit", "-1"], "limit must be"),
        ("in", "out", ["--timeout", "nan"], "timeout must be"),
        ("in", "out", ["--gpus-per-worker", "2"], "gpus-per-worker must be"),
        ("in", "out", ["--device", "cuda:1"], "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_invalid_job_on_a_disk_is_refused(root, capsys, source, destination, options, message):
    initial_files = read_outputs(root)
    assert message in run_failing_bulk(capsys, root / source, root / destination, *options)
    assert read_outputs(root) == initial_files


@pytest.mark.parametrize(
    ("content", "message"), [(json.dumps({"format_version": 99, "job": {}}), "upgrade"), ("{", "damaged")]
)
def test_unreadable_job_file_is_refused(root, capsys, content, message):
    (root / "out/_unhaze/job.json").write(content.encode())
    assert message in run_failing_bulk(capsys, root / "in", root / "out", "--overwrite")


@pytest.mark.parametrize(
    ("source", "destination", "environment", "message"),
    [
        ("s3://absent/in", "BUCKET/out", {}, "no such bucket"),
        ("BUCKET/in", "s3://absent/out", {}, "no such bucket"),
        ("BUCKET/empty", "BUCKET/out", {}, "nothing at"),
        ("BUCKET/in/", "BUCKET/in", {}, "would be overwritten"),
        ("BUCKET/in", "BUCKET/out", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "signature"),
        ("BUCKET/in", "BUCKET/out", {"AWS_ACCESS_KEY_ID": ""}, "credentials"),
        ("BUCKET/in", "BUCKET/out", {"AWS_ACCESS_KEY_ID": READER}, "Access Denied"),
    ],
)
def test_invalid_job_in_a_bucket_is_refused(
    bucket, capsys, monkeypatch, source, destination, environment, message
):
    write_photos(bucket, ["in/a.jpg"])
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert message in run_failing_bulk(
        capsys, *(name.replace("BUCKET", bucket.uri) for name in (source, destination))
    )


def test_unreachable_server_is_reported(bucket, capsys, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{find_free_port()}")
    assert "Could not connect" in run_failing_bulk(capsys, bucket / "in", bucket / "out")
