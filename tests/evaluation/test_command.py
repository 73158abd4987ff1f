import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import nullcontext

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.support import create_hazy_scene, create_scene, run_cli
from unhaze import Dehazer
from unhaze.errors import StorageError
from unhaze.evaluation.results import Results, read_summary
from unhaze.evaluation.scores import ImageScores
from unhaze.pipelines.evaluate import run, scorer
from unhaze.platform import tracking
from unhaze.platform.resources import ClusterNodes, NodeGroup


def read_means(out):
    summary = read_summary(out / "summary.json")
    return {(mean["dataset"], mean["method"]): mean for mean in summary["means"]}


def read_image_scores(out):
    return pq.read_table(out / "images.parquet").to_pylist()


def test_the_table_json_and_parquet_agree_and_hold_every_method(dataset, tmp_path, capsys):
    out = tmp_path / "out"
    assert (
        run_cli("evaluate", f"{dataset}/", "--results", dataset / "theirs", "--device", "cpu", "-o", out) == 0
    )
    means, lines = read_means(out), capsys.readouterr().out.splitlines()
    assert [method for _, method in means] == ["hazy input", "dark channel", "theirs (files)", "ipc"]
    assert lines[0].split() == ["dataset", "method", "images", "psnr", "ssim", "brightness"]

    dehaze = Dehazer(device="cpu")
    expected = [cv2.PSNR(dehaze(create_hazy_scene(seed=seed)), create_scene(seed=seed)) for seed in range(3)]
    assert [row["psnr"] for row in read_image_scores(out) if row["method"] == "ipc"] == pytest.approx(
        expected, abs=0.02
    )
    assert means["roads", "ipc"]["psnr"] == pytest.approx(np.mean(expected), abs=0.02)
    assert lines[4].split()[:4] == ["roads", "ipc", "3", f"{means['roads', 'ipc']['psnr']:.2f}"]
    assert means["roads", "hazy input"]["brightness"] == 1


def test_datasets_may_lack_references_or_hazy_ones(dataset, tmp_path):
    shutil.copytree(dataset / "hazy", tmp_path / "real/hazy")
    shutil.copytree(dataset / "clear", tmp_path / "no-haze/clear")
    assert run_cli("evaluate", tmp_path / "real", tmp_path / "no-haze", "-o", tmp_path / "out") == 0
    means = read_means(tmp_path / "out")
    assert "psnr" not in means["real", "ipc"]
    assert means["no-haze", "hazy input"]["psnr"] == 50
    assert {row["psnr"] for row in read_image_scores(tmp_path / "out") if row["dataset"] == "real"} == {None}


def test_a_bad_photo_is_left_out_of_every_mean_and_listed(dataset, tmp_path, capsys):
    (dataset / "hazy/0_0.8_0.2.png").write_text("not a photo")
    Image.fromarray(create_scene(48, 64)).save(dataset / "theirs/1_0.8_0.2.tif")
    assert run_cli("evaluate", dataset, "--results", "theirs", "-o", tmp_path / "out") == 1
    assert {mean["images"] for mean in read_means(tmp_path / "out").values()} == {1}
    first, second = json.loads((tmp_path / "out/summary.json").read_text())["failures"]
    assert "not an image" in first["reason"]
    assert second["reason"].startswith("theirs (files): its size (64, 48)")
    assert capsys.readouterr().err.count("failed: ") == 2
    assert "not an image" in (tmp_path / "out/report.html").read_text()


def test_the_report_names_failures_when_nothing_was_scored(tmp_path):
    (tmp_path / "set/hazy").mkdir(parents=True)
    (tmp_path / "set/hazy" / os.fsdecode(b"caf\xe9.jpg")).touch()
    assert run_cli("evaluate", tmp_path / "set", "-o", tmp_path / "out") == 1
    assert read_image_scores(tmp_path / "out") == []
    assert "the file is empty" in (tmp_path / "out/report.html").read_text()


def test_invalid_arguments_stop_the_job_before_it_starts(dataset, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyiqa", None)
    (dataset / "theirs/1_0.8_0.2.tif").unlink()
    for arguments, cause in [
        ([tmp_path / "absent"], "no images in"),
        ([dataset, "--results", "theirs"], "1 of 3 photos have no match"),
        ([dataset, "--results", "absent"], "no such directory of results"),
        ([dataset, "--metric", "musiq"], "musiq needs the 'iqa' extra"),
    ]:
        assert run_cli("evaluate", *arguments, "-o", tmp_path / "out") == 2
        assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_only_the_ablation_that_asks_for_it_sees_the_reference(dataset, tmp_path):
    def measure_brightness(*options):
        arguments = [dataset, "--model", "selfpromer", "--no-copy-clear", "--pictures", 0, *options]
        assert run_cli("evaluate", *arguments, "-o", tmp_path / "out") == 0
        return read_means(tmp_path / "out")["roads", "selfpromer"]["brightness"]

    before = measure_brightness(), measure_brightness("--set", "inference=ground_truth")
    for seed in range(3):
        Image.fromarray(create_scene(seed=seed + 5)[::-1]).save(dataset / f"clear/{seed}.png")
    assert measure_brightness() == before[0]
    assert measure_brightness("--set", "inference=ground_truth") != before[1]


def test_the_report_shows_the_worst_cases_first_and_fetches_nothing(dataset, tmp_path):
    for part, name in [("hazy", "0_0.8_0.2.png"), ("clear", "0.png")]:
        (dataset / part / name).rename(dataset / part / "<img src=x>&.png")
    assert run_cli("evaluate", dataset, "--pictures", 2, "-o", tmp_path / "out") == 0
    report = (tmp_path / "out/report.html").read_text()
    ranked = sorted(
        (row["psnr"], row["image"]) for row in read_image_scores(tmp_path / "out") if row["method"] == "ipc"
    )
    escaped = [image.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;") for _, image in ranked]
    assert re.findall("<h3>(.*?)</h3>", report) == escaped[:2]
    assert re.findall(r"<img src=(.{6})", report) == ['"data:'] * 8


@pytest.mark.parametrize(
    ("content", "cause"), [('{"format_version": 2}', "upgrade unhaze"), ("[]", "not the summary")]
)
def test_a_newer_or_foreign_summary_is_refused(tmp_path, content, cause):
    (tmp_path / "summary.json").write_text(content)
    with pytest.raises(StorageError, match=cause):
        read_summary(tmp_path / "summary.json")


def test_where_lower_is_better_the_highest_score_is_worst():
    rows = [
        ImageScores("set", name, "ipc", {"fade": fade, "brightness": 1})
        for name, fade in [("a", 1), ("b", 3)]
    ]
    results = Results(rows, [], ["fade"], {})
    assert (results.get_ranking_metric("set"), results.rank_images("set", "ipc")) == ("fade", ["b", "a"])


def test_inputs_under_another_name_are_refused_unless_they_are_named_as_results(dataset, capsys):
    shutil.rmtree(dataset / "theirs")
    (dataset / "hazy").rename(dataset / "foggy")
    assert run_cli("evaluate", dataset) == 2
    assert "has no hazy/, but has images in foggy/" in capsys.readouterr().err
    shutil.rmtree(dataset / "foggy")
    shutil.copytree(dataset / "clear", dataset / "theirs")
    assert run_cli("evaluate", dataset, "--results", "theirs") == 0


def test_a_foreign_file_stops_the_job_before_it_starts_unless_overwrite_is_given(dataset, tmp_path, capsys):
    (report := tmp_path / "report.html").write_text("my own report")
    assert run_cli("evaluate", dataset, "-o", tmp_path) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert report.read_text() == "my own report" and not (tmp_path / "summary.json").exists()
    assert run_cli("evaluate", dataset, "-o", tmp_path, "--pictures=0", "--overwrite") == 0
    assert report.read_text().startswith("<!doctype")


def test_the_driver_of_gpu_workers_needs_no_gpu(dataset, tmp_path, monkeypatch):
    """The cluster is a mock with one GPU node, whose workers compute on this machine's CPU."""
    devices = []

    class RecordingScorer(scorer.Scorer):
        def __init__(self, config):
            devices.append(config.runtime.device)
            super().__init__(config.with_device("cpu"))

    nodes = ClusterNodes([NodeGroup({"CPU": 0}), NodeGroup({"CPU": 4, "GPU": 1})])
    monkeypatch.setattr("unhaze.platform.resources.read_cluster_nodes", lambda: nodes)
    monkeypatch.setattr(scorer, "open_ray_session", nullcontext)
    monkeypatch.setattr(scorer, "map_on_ray", lambda build_function, cases, *_: map(build_function(), cases))
    for module in (scorer, run):
        monkeypatch.setattr(module, "Scorer", RecordingScorer)
    assert run_cli("evaluate", dataset, "--ray", "--device=cuda", "--pictures=1", "-o", tmp_path / "out") == 0
    assert devices == ["cpu", "cuda"]


@pytest.mark.slow
def test_ray_data_gives_the_same_scores_and_mlflow_gets_the_run(dataset, tmp_path):
    (dataset / "hazy/2_0.8_0.2.png").write_text("not a photo")
    assert run_cli("evaluate", dataset, "--device", "cpu", "-o", tmp_path / "here") == 1
    uri = tracking.build_store_uri(tmp_path)
    arguments = ["evaluate", dataset, "--device", "cpu", "--ray", "-o", tmp_path / "ray"]
    process = subprocess.run(
        [sys.executable, "-m", "unhaze", *arguments],
        env=os.environ | {"MLFLOW_TRACKING_URI": uri},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 1, process.stderr
    assert all(line.startswith(("failed: ", "photos: ")) for line in process.stderr.splitlines()), (
        process.stderr
    )
    for here, there in zip(
        read_image_scores(tmp_path / "here"), read_image_scores(tmp_path / "ray"), strict=True
    ):
        assert there == pytest.approx(here, abs=0.01)

    client = tracking.create_client(uri)
    mlflow_run = client.get_run(process.stdout.split()[-1])
    assert (mlflow_run.data.metrics["scored"], mlflow_run.data.metrics["failed"]) == (2, 1)
    assert mlflow_run.info.end_time - mlflow_run.info.start_time > 1000  # it includes Ray's start
    assert mlflow_run.data.metrics["roads/ipc/psnr"] == read_means(tmp_path / "ray")["roads", "ipc"]["psnr"]
    assert len(mlflow_run.data.params["model ipc"]) >= 12
    artifacts = {file.path for file in client.list_artifacts(mlflow_run.info.run_id)}
    assert artifacts == {"summary.json", "images.parquet", "report.html"}
