"""Runs on local directories, on one Ray cluster with two CPUs and a logical GPU."""

import io
import json
import os
import re
from types import SimpleNamespace

import numpy as np
import pytest
import ray
from PIL import Image
from ray.util.placement_group import placement_group, remove_placement_group

from tests.bulk import workers
from tests.bulk.support import (
    SPECIAL_KEYS,
    build_numbered_keys,
    encode_photo,
    read_ledger_rows,
    read_outputs,
    read_statuses,
    run_bulk_command,
    run_failing_bulk,
    write_photos,
)
from tests.cluster import wait_until
from tests.support import create_scene, run_cli
from unhaze import images
from unhaze.errors import StorageError
from unhaze.model_resolver import resolve_model
from unhaze.options import RuntimeOptions
from unhaze.outputs import OutputWriter
from unhaze.pipelines.bulk.job import BulkJob
from unhaze.pipelines.bulk.run import run_bulk
from unhaze.pipelines.bulk.source import Source
from unhaze.platform.cluster import open_ray_session
from unhaze.platform.resources import ClusterNodes, NodeGroup
from unhaze.platform.tracking import create_client
from unhaze.storage import Location

WORKER_CLASS = "unhaze.pipelines.bulk.stream.Worker"


@pytest.fixture(scope="module", autouse=True)
def ray_cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        with open_ray_session(num_cpus=2, num_gpus=1):
            yield


@pytest.fixture
def source(tmp_path):
    return Location.parse(tmp_path / "in")


@pytest.fixture
def destination(tmp_path):
    return Location.parse(tmp_path / "out")


def read_worker_reports(destination):
    directory = destination / "_unhaze/resources"
    return [json.loads((directory / entry.key).read()) for entry in directory.walk()]


def test_every_object_gets_a_row_and_a_rerun_processes_only_changes(source, capsys):
    write_photos(source, SPECIAL_KEYS)
    invalid_files = {
        "empty.jpg": b"",
        "cut.jpg": encode_photo()[:1500],
        "huge.png": images.encode_pixels(np.zeros((400, 400, 3), np.uint8), "png"),
        "sparse.jpg": b"",
        "<b>text.jpg": b"hello",
    }
    other_files = {"clear.png": images.encode_pixels(create_scene(), "png"), "notes.txt": b"hello"}
    for key, content in (invalid_files | other_files).items():
        (source / key).write(content)
    os.truncate((source / "sparse.jpg").uri, 100 << 20)
    for key in SPECIAL_KEYS:
        os.chmod((source / key).uri, 0o600)
    destination = source / "results"

    assert run_cli("bulk", source, destination, "--max-pixels=100000", "--workers=1", "--model=ipc-fast") == 1
    assert "failed: empty.jpg: the file is empty" in capsys.readouterr().err
    rows = read_ledger_rows(destination)
    assert rows.pop("clear.png")["status"] in ("clear", "done")
    expected = dict.fromkeys(SPECIAL_KEYS, "done") | dict.fromkeys(invalid_files, "failed")
    assert {key: row["status"] for key, row in rows.items()} == expected | {"notes.txt": "skipped"}
    assert set(read_outputs(destination)) == {*SPECIAL_KEYS, "clear.png"}
    assert len({rows[key]["reason"] for key in invalid_files}) == len(invalid_files)
    assert "the file is too large" in rows["sparse.jpg"]["reason"]
    assert rows["sparse.jpg"]["error_kind"] == rows["huge.png"]["error_kind"] == "image_too_large"
    row = rows["a b.jpg"]
    assert (row["output"], row["width"], row["height"], row["reason"]) == ("a b.jpg", 128, 96, None)
    assert row["model_hash"] == resolve_model("ipc-fast").digest
    assert min(row["haze_removed"], row["seconds"]) > 0
    for key in ("a b.jpg", "_unhaze/report.html"):
        assert (destination / key).get_info().mode == 0o600

    report = (destination / "_unhaze/report.html").read().decode()
    assert "&lt;img src=x onerror=alert(1)&gt;&amp;.jpg" in report
    assert "&lt;b&gt;text.jpg" in report
    assert set(re.findall(r"<img src=(.{16})", report)) == {'"data:image/jpeg'}

    unchanged_entries = {entry for entry in destination.walk() if entry.key in SPECIAL_KEYS[2:]}
    for key in ("a b.jpg", "empty.jpg", "cut.jpg", "new.jpg"):
        (source / key).write(encode_photo(7))
    source.delete_keys(["<b>text.jpg", "sparse.jpg", SPECIAL_KEYS[1]])
    assert run_bulk_command(capsys, source, destination)["processed"] == 5  # huge.png is now within the limit
    assert unchanged_entries < set(destination.walk())
    assert (destination / "a b.jpg").read() == (destination / "new.jpg").read()
    assert set(read_ledger_rows(destination)) == {
        entry.key for entry in source.walk(excluded_directory=destination)
    }

    final_rows = read_ledger_rows(destination)
    assert run_bulk_command(capsys, f"{source}/", destination)["processed"] == 0
    assert read_ledger_rows(destination) == final_rows


def test_limited_run_then_other_options_then_key_list(source, destination, capsys, monkeypatch, tmp_path):
    write_photos(source, build_numbered_keys(5))
    summary = run_bulk_command(capsys, source, destination, "--limit", 2)
    assert (summary["processed"], summary["remaining"]) == (2, 3)
    assert list(read_outputs(destination)) == build_numbered_keys(2)
    assert summary["estimated_seconds"] > 0

    for option, expected_text in [
        ("--strength=0.5", "strength (1.0 -> 0.5)"),
        ("--model=selfpromer", "model ("),
        ("--format=png", "format ("),
    ]:
        assert expected_text in run_failing_bulk(capsys, source, destination, option)
    other_source = write_photos(source.parent / "other", ["0000.jpg"])
    assert "source (" in run_failing_bulk(capsys, other_source, destination)

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/mlflow.db")
    (key_list := source / "keys.txt").write("\ufeff0000.jpg\r\n0004.jpg\r\nabsent.jpg\r\n".encode())
    summary = run_bulk_command(capsys, key_list, destination, "--strength=0", "--overwrite", exit_code=1)
    assert read_statuses(destination) == {"0000.jpg": "clear", "0004.jpg": "clear", "absent.jpg": "failed"}
    assert summary["failures"] == [
        {"reason": "cannot read: no such file", "count": 1, "example": "absent.jpg"}
    ]
    assert (destination / "0000.jpg").read() == (source / "0000.jpg").read()
    assert (
        read_ledger_rows(destination)["0004.jpg"]["source_version"]
        == (source / "0004.jpg").get_info().version
    )

    client = create_client(uri)
    (mlflow_run,) = client.search_runs([client.get_experiment_by_name("unhaze-bulk").experiment_id])
    params, info = mlflow_run.data.params, mlflow_run.info
    assert (mlflow_run.data.metrics["failed"], params["strength"]) == (1, "0.0")
    assert (params["model"], params["model_hash"]) == ("ipc-fast", summary["model_hash"])
    assert info.end_time - info.start_time >= 1000 * summary["seconds"] - 1
    assert {file.path for file in client.list_artifacts(info.run_id)} == {"report.html", "summary.json"}


@pytest.fixture
def usable_gpu(monkeypatch):
    """Make the driver plan for the cluster's logical GPU, which torch does not see."""
    nodes = ClusterNodes([NodeGroup({"CPU": 2, "GPU": 1})])
    monkeypatch.setattr("unhaze.platform.resources.read_cluster_nodes", lambda: nodes)


@pytest.mark.usefixtures("usable_gpu")
def test_conversion_and_depth_on_workers_that_share_a_gpu(source, destination, capsys, monkeypatch):
    monkeypatch.setattr(WORKER_CLASS, workers.ResourceReportingWorker)
    write_photos(source, ["a.jpg", "a.png", "a.jpg.png"])
    arguments = ("--format=png", "--depth", "--device=auto", "--gpus-per-worker=0.5")
    run_bulk_command(capsys, source, destination, *arguments)
    keys = ["a.jpg.png", "a.png", "a.jpg.png.png"]
    modes = {key: Image.open(io.BytesIO(content)).mode for key, content in read_outputs(destination).items()}
    assert modes == dict.fromkeys(keys, "RGB") | {f"{key}.depth.png": "I;16" for key in keys}
    assert [report["resources"] for report in read_worker_reports(destination)] == [{"CPU": 1, "GPU": 0.5}]


@pytest.mark.usefixtures("usable_gpu")
def test_run_says_what_it_waits_for_and_keeps_int8_off_the_gpu(source, destination, monkeypatch):
    def release_cpus(note):
        notes.append(note)
        remove_placement_group(reservation)

    notes, reservation = [], placement_group([{"CPU": 2}])
    assert reservation.wait(60)
    wait_until(lambda: "CPU" not in ray.available_resources(), "the reservation")
    monkeypatch.setattr(WORKER_CLASS, workers.ResourceReportingWorker)
    write_photos(source, ["a.jpg"])
    job = BulkJob(source, destination, model="ipc-fast", runtime=RuntimeOptions(precision="int8"))
    summary = run_bulk(job, SimpleNamespace(on_note=release_cpus, on_progress=lambda *_: None))
    assert summary.counts["done"] == 1
    assert len(notes) == 1
    assert notes[0].startswith("waiting for 1 worker with 1 CPU: the cluster has 0 CPUs")
    assert read_worker_reports(destination) == [{"resources": {"CPU": 1}, "device": "cpu"}]


def test_work_starts_before_the_listing_ends_and_survives_its_failure(
    source, destination, capsys, monkeypatch
):
    def list_until_failure(self, _excluded_directory):
        yield from self.root.walk()
        wait_until((destination / "0000.jpg").exists, "the first output")
        raise StorageError("the listing failed")

    monkeypatch.setattr("unhaze.pipelines.bulk.run._LOOKAHEAD_COUNT", 2)
    write_photos(source, build_numbered_keys(4))
    with monkeypatch.context() as patch:
        patch.setattr(Source, "list_entries", list_until_failure)
        message = run_failing_bulk(capsys, source, destination, "--workers=1", "--device=cpu")
    assert "the listing failed" in message
    assert run_bulk_command(capsys, source, destination)["processed"] == 0


@pytest.mark.slow
def test_image_that_kills_or_hangs_its_worker_fails_alone(source, destination, capsys, monkeypatch):
    monkeypatch.setattr(WORKER_CLASS, workers.FaultInjectingWorker)
    expected_errors = {
        "0050-crash.jpg": ("worker_crash", "crashed"),
        "0070-hang.jpg": ("timeout", "timed out"),
        "0060-bug.jpg": ("internal_error", "out of memory"),
    }
    write_photos(source, [*build_numbered_keys(80), *expected_errors])
    run_bulk_command(capsys, source, destination, "--timeout=10", "--workers=100", exit_code=1)
    rows = read_ledger_rows(destination)
    for key, (error_kind, reason) in expected_errors.items():
        assert rows[key]["error_kind"] == error_kind
        assert reason in rows.pop(key)["reason"]
    assert {key: row["status"] for key, row in rows.items()} == dict.fromkeys(build_numbered_keys(80), "done")
    assert list(read_outputs(destination)) == build_numbered_keys(80)
    assert len((destination / "_unhaze/crashes").list_keys()) == 3


@pytest.mark.slow
def test_watchdog_ends_a_hang_that_holds_the_gil(source, destination, capsys, monkeypatch):
    monkeypatch.setattr(WORKER_CLASS, workers.ShortGraceWorker)
    write_photos(source, ["freeze.jpg"])
    assert run_bulk_command(capsys, source, destination, "--timeout=1", exit_code=1)["counts"]["failed"] == 1


def test_demo_replaces_the_results_of_another_job(tmp_path, capsys):
    directory = Location.parse(tmp_path / "demo")
    older_job = {"format_version": 1, "job": {"model": "an older one"}}
    (directory / "results/_unhaze/job.json").write(json.dumps(older_job).encode())
    OutputWriter(directory / "results").write_bytes("china.jpg", b"stale")
    assert run_cli("demo", "-o", directory) == 0
    assert str(directory / "before-after.jpg") in capsys.readouterr().out
    before, after = np.hsplit(np.asarray(Image.open(tmp_path / "demo/before-after.jpg"), float), 2)
    assert after.min(axis=2).mean() < before.min(axis=2).mean()  # haze raises the darkest channel
