"""What repeated runs do to the files in a destination. The worker runs in this process."""

import time

import numpy as np
import pytest
import torch
from PIL import Image

from tests.bulk.inline import replace_ray_with_inline_worker
from tests.bulk.support import (
    build_numbered_keys,
    encode_photo,
    read_ledger_rows,
    read_outputs,
    run_bulk_command,
    run_failing_bulk,
    write_photos,
)
from tests.storage.proxy import run_fault_proxy
from tests.support import run_cli
from unhaze import images
from unhaze.errors import ClusterError
from unhaze.inference.depth import open_depth_engine
from unhaze.media.result import FileResult, FileStatus
from unhaze.models.depth.loading import load_depth_estimator
from unhaze.models.registry import pack_model
from unhaze.pipelines.bulk import run, stream, worker
from unhaze.pipelines.bulk.lock import DestinationLock
from unhaze.storage import Location

KEYS = build_numbered_keys(11)


@pytest.fixture(autouse=True)
def inline_worker(monkeypatch):
    replace_ray_with_inline_worker(monkeypatch)


@pytest.fixture
def source(tmp_path):
    return write_photos(Location.parse(tmp_path / "in"), KEYS)


@pytest.fixture
def destination(tmp_path):
    return Location.parse(tmp_path / "out")


@pytest.mark.parametrize("store", ["disk", "bucket"])
def test_foreign_and_edited_files_stay_and_deleted_results_return(
    source, destination, store, capsys, request
):
    destination = destination if store == "disk" else request.getfixturevalue("bucket") / "out"
    (destination / KEYS[-1]).write(b"foreign")
    assert run_bulk_command(capsys, source, destination, exit_code=1)["counts"]["done"] == 10
    initial_outputs = read_outputs(destination)

    (destination / KEYS[0]).write(b"edited")
    (source / KEYS[0]).write(encode_photo(5))
    (destination / KEYS[1]).delete()
    assert run_bulk_command(capsys, source, destination, exit_code=1)["processed"] == 3
    assert read_outputs(destination) == initial_outputs | {KEYS[0]: b"edited", KEYS[-1]: b"foreign"}
    rows = read_ledger_rows(destination)
    errors = {
        key: (row["error_kind"], "--overwrite" in row["reason"]) for key, row in rows.items() if row["reason"]
    }
    assert errors == dict.fromkeys((KEYS[0], KEYS[-1]), ("output_conflict", True))

    assert run_bulk_command(capsys, source, destination, "--overwrite")["processed"] == 2
    assert (destination / KEYS[0]).read() == initial_outputs[KEYS[5]]


def test_swapped_source_and_destination_keep_the_originals(source, destination, capsys):
    run_bulk_command(capsys, source, destination)
    originals = read_outputs(source)
    assert run_bulk_command(capsys, destination, source, exit_code=1)["counts"]["failed"] == len(KEYS)
    assert read_outputs(source) == originals


def test_second_run_changes_nothing_while_the_first_is_alive(source, destination, capsys):
    run_bulk_command(capsys, source, destination, "--limit=1")
    with DestinationLock(destination / "_unhaze", print):
        initial_entries = [entry for entry in destination.walk() if "/lock/" not in entry.key]
        assert f"is writing to {destination}" in run_failing_bulk(capsys, source, destination, "--overwrite")
        assert [entry for entry in destination.walk() if "/lock/" not in entry.key] == initial_entries


def test_interrupted_overwrite_leaves_no_report_of_the_earlier_job(source, destination, capsys, monkeypatch):
    def fail_stream(*_):
        raise ClusterError("the cluster was lost")

    run_bulk_command(capsys, source, destination, "--limit=1")
    assert "Model: ipc-fast" in (destination / "_unhaze/report.html").read().decode()
    monkeypatch.setattr(stream, "stream_parts", fail_stream)
    assert "was lost" in run_failing_bulk(capsys, source, destination, "--strength=0.5", "--overwrite")
    assert (destination / "_unhaze").list_keys() == ["job.json"]


def test_depth_maps_come_from_the_given_model(source, destination, capsys, tmp_path):
    estimator = load_depth_estimator("depth")
    with torch.no_grad():
        next(estimator.parameters()).neg_()
    pack_model(estimator).write(model_directory := Location.parse(tmp_path / "model"))
    run_bulk_command(capsys, source, destination, "--limit=1", "--depth-model", model_directory)
    nearness = np.asarray(Image.open(tmp_path / f"out/{KEYS[0]}.depth.png"), int)
    pixels = images.decode((source / KEYS[0]).read()).pixels
    own_error, bundled_error = (
        np.abs(open_depth_engine(name).nearness(pixels) - nearness).mean()
        for name in (str(model_directory), "depth")
    )
    assert own_error < 10 < 1000 < bundled_error
    assert "depth_model (" in run_failing_bulk(capsys, source, destination, "--depth")


@pytest.mark.parametrize(("code", "exit_code"), [("InvalidObjectState", 1), ("AccessDenied", 2)])
def test_archived_objects_do_not_end_a_run_as_denied_ones_do(
    bucket, s3_endpoint, destination, code, exit_code, monkeypatch
):
    source = write_photos(bucket / "in", [*KEYS, "recent.jpg"])
    monkeypatch.setattr(run, "_MAX_INITIAL_STORAGE_ERRORS", 5)
    with run_fault_proxy(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        proxy.select_fault = lambda _, path, __: (403, code) if "/in/00" in path else None
        assert run_cli("bulk", source, destination, "--model=ipc-fast") == exit_code
    error_kinds = {key: row["error_kind"] for key, row in read_ledger_rows(destination).items()}
    expected_if_archived = dict.fromkeys(KEYS, "archived_source") | {"recent.jpg": None}
    assert error_kinds == (expected_if_archived if exit_code == 1 else dict.fromkeys(KEYS[:8], "read_error"))


@pytest.mark.parametrize(("reports_progress", "exit_code"), [(True, 0), (False, 2)])
def test_timeout_applies_to_a_stall_not_to_a_file(
    source, destination, reports_progress, exit_code, monkeypatch
):
    def process_slowly(*_, on_progress, **__):
        for _ in range(15):
            time.sleep(0.1)
            if reports_progress:
                on_progress(0.5)
        return FileResult(FileStatus.CLEAR)

    def raise_instead_of_exit():
        raise ClusterError("the worker exited")

    monkeypatch.setattr(worker, "process_file", process_slowly)
    monkeypatch.setattr(worker, "_exit_process", raise_instead_of_exit)
    assert run_cli("bulk", source, destination, "--model=ipc-fast", "--limit=1", "--timeout=1") == exit_code


def test_demo_keeps_foreign_files(destination, capsys):
    for key in ("before-after.jpg", "results/china.jpg"):
        (destination / key).write(b"foreign")
        assert run_cli("demo", "-o", destination, "--model=ipc-fast") == 2
        assert f"{destination / key}: " in capsys.readouterr().err
        assert (destination / key).read() == b"foreign"
        (destination / key).delete()
