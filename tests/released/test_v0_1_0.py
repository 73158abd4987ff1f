"""What unhaze 0.1.0 stored still opens and resumes. `README.md` describes the samples."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.bulk.inline import replace_ray_with_inline_worker
from tests.bulk.support import read_ledger_rows, read_outputs, run_bulk_command, run_failing_bulk
from tests.support import run_cli
from unhaze import Dehazer
from unhaze.evaluation.results import read_summary
from unhaze.model_resolver import resolve_model
from unhaze.platform.tracking import load_mlflow
from unhaze.storage import Location

SAMPLES = Path(__file__).with_name("v0_1_0")


def read_pixels(name):
    return np.asarray(Image.open(SAMPLES / name))


def assert_equals_released_result(pixels):
    assert np.abs(pixels.astype(int) - read_pixels("model-result.png")).max() <= 1


@pytest.fixture
def bulk_directories(tmp_path, monkeypatch):
    """A copy of the source and the destination, with the path and times that the ledger recorded."""
    replace_ray_with_inline_worker(monkeypatch)
    source, destination = (
        Location.parse(shutil.copytree(SAMPLES / name, tmp_path / name))
        for name in ("photos", "bulk-destination")
    )
    for entry in source.walk():
        os.utime((source / entry.key).uri, ns=(10**18, 10**18))
    job_file = destination / "_unhaze/job.json"
    job_file.write(job_file.read().replace(b'"/photos"', json.dumps(source.resolved.uri).encode()))
    return source, destination


def test_model_directory_gives_the_released_pixels():
    assert_equals_released_result(Dehazer(str(SAMPLES / "model"))(read_pixels("photos/b.png")))


def test_mlflow_model_gives_the_released_pixels():
    model = load_mlflow().pyfunc.load_model(str(SAMPLES / "mlflow-model"))
    assert_equals_released_result(
        model.predict(read_pixels("photos/b.png")[None], params={"strength": 1.0})[0]
    )


def test_training_run_resumes_from_its_checkpoint(tmp_path, capsys):
    run_directory = shutil.copytree(SAMPLES / "training-run", tmp_path / "run")
    initial_times = {file: file.stat().st_mtime_ns for file in run_directory.glob("stages/*/checkpoints/*")}
    arguments = ["--preset=tiny", "--local", "--data", SAMPLES / "training-data", "--out", run_directory]
    assert run_cli("train", "ipc", *arguments) == 0
    assert {file: file.stat().st_mtime_ns for file in initial_times} == initial_times
    resumed, released = (
        resolve_model(str(parent / "model")).load_tensors() for parent in (run_directory, SAMPLES)
    )
    assert resumed.keys() == released.keys()
    assert "predictor: resuming at step 10 of 20" in capsys.readouterr().err
    codebook_keys = [key for key in released if key.startswith("vqgan.codebook.")]
    assert codebook_keys
    assert all(resumed[key].equal(released[key]) for key in codebook_keys)


def test_evaluation_summary_opens_and_its_scores_are_reproduced(tmp_path):
    assert run_cli("evaluate", SAMPLES / "dataset", "--model=ipc-fast", "-o", tmp_path) == 0
    released, current = (
        read_summary(str(parent / "summary.json")) for parent in (SAMPLES / "evaluation", tmp_path)
    )
    assert released["setup"]["model ipc"] == resolve_model("ipc-fast").digest
    released_scores, current_scores = (
        [mean["psnr"] for mean in each["means"]] for each in (released, current)
    )
    assert current_scores == pytest.approx(released_scores, abs=0.05)


def test_bulk_destination_resumes(bulk_directories, capsys):
    source, destination = bulk_directories
    assert "add --model ipc-fast" in run_failing_bulk(capsys, source, destination, "--model=selfpromer")
    # The result without a row: its bytes depend on the CPU, so they are made again here.
    (destination / "d.jpg").write(Dehazer("ipc-fast")((source / "d.jpg").read()))
    initial_outputs = read_outputs(destination)

    summary = run_bulk_command(capsys, source, destination, exit_code=1)

    assert (summary["processed"], summary["counts"]) == (
        3,
        {"done": 6, "clear": 0, "failed": 1, "skipped": 1},
    )
    assert read_outputs(destination).keys() - initial_outputs.keys() == {"day2/f.jpg"}
    assert initial_outputs.items() <= read_outputs(destination).items()
    rows = read_ledger_rows(destination)
    assert {key: row["error_kind"] for key, row in rows.items() if row["error_kind"]} == {
        "broken.jpg": "unsupported_image"
    }
    assert (rows["a.jpg"]["width"], rows["a.jpg"]["model_hash"]) == (64, summary["model_hash"])


def test_bulk_replaces_a_released_result_only_with_overwrite(bulk_directories, capsys):
    source, destination = bulk_directories
    (source / "broken.jpg").delete()
    (source / "a.jpg").write((source / "day2/f.jpg").read())
    run_bulk_command(capsys, source, destination, exit_code=1)
    assert "--overwrite" in read_ledger_rows(destination)["a.jpg"]["reason"]
    assert (destination / "a.jpg").read() == (SAMPLES / "bulk-destination/a.jpg").read_bytes()
    assert run_bulk_command(capsys, source, destination, "--overwrite")["processed"] <= 2  # a.jpg and d.jpg
    assert (destination / "a.jpg").read() == (destination / "day2/f.jpg").read()
