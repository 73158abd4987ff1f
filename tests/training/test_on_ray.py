"""Training on real Ray: submitted jobs, and the death of a worker, a driver and a node."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest

from tests.cluster import TIMEOUT_SECONDS, kill_tree, start_cluster, start_process, wait_for_text, wait_until
from tests.support import ROOT, create_hazy_scene, find_free_port, require_program, run_cli
from tests.training.runs import assert_one_finished_run_a_stage, read_run_model, steps, tiny
from unhaze import Dehazer
from unhaze.platform.tracking import build_store_uri

UNHAZE = [sys.executable, "-m", "unhaze"]

SIGNATURE = """
_train = train
def train(name, learner, sampler, held_out, checkpoints, reporter):
    import ray
    reporter.on_warning(f"uploaded code on node {ray.get_runtime_context().get_node_id()}")
    _train(name, learner, sampler, held_out, checkpoints, reporter)
"""


@pytest.fixture(scope="module")
def two_nodes():
    with start_cluster(cpus=1, CUDA_VISIBLE_DEVICES="") as cluster:
        cluster.add_node(cpus=1)
        yield cluster


def has_checkpoint(out, stage):
    return any((out / "stages" / stage / "checkpoints").glob("*.pt"))


def test_a_submitted_job_on_two_nodes_registers_a_model(two_nodes, clear_photos, tmp_path, monkeypatch):
    checkout = tmp_path / "checkout"
    for part in ("unhaze", "pipelines"):
        shutil.copytree(ROOT / part, checkout / part, ignore=shutil.ignore_patterns("__pycache__"))
    with open(checkout / "unhaze/training/loop.py", "a") as source:
        source.write(SIGNATURE)

    options = [*tiny(clear_photos, tmp_path / "out"), "--workers=2", "--register=dehazer"]
    job = two_nodes.submit("python", "pipelines/train_ipc.py", *options, working_dir=checkout)
    assert job.returncode == 0, job.stdout
    assert len({line for line in job.stdout.splitlines() if line.startswith("uploaded code on node")}) == 2

    monkeypatch.setenv("MLFLOW_TRACKING_URI", build_store_uri(two_nodes.home))
    assert f"mlflow server --backend-store-uri {build_store_uri(two_nodes.home)}" in job.stdout
    critic = assert_one_finished_run_a_stage(build_store_uri(two_nodes.home))["critic"]
    assert critic.data.metrics["validation/psnr"] > 12
    dehazed = Dehazer("models:/dehazer/1")(create_hazy_scene())
    assert np.array_equal(dehazed, Dehazer(tmp_path / "out" / "model")(create_hazy_scene()))
    assert not np.array_equal(dehazed, create_hazy_scene())


def test_a_bare_submit_of_too_many_workers_fails_at_once(two_nodes, clear_photos, tmp_path):
    options = [*tiny(clear_photos, tmp_path / "out"), "--workers=4"]
    settings = {"MLFLOW_TRACKING_URI": build_store_uri(tmp_path)}
    job = two_nodes.submit("pipelines/train_selfpromer.py", *options, working_dir=None, env_vars=settings)
    assert job.returncode != 0
    assert "cannot give 4 workers with 1 CPU each: it has at most 2 CPUs and 0 GPUs" in job.stdout


@pytest.mark.parametrize(("scheme", "message"), [("", "Connection refused"), ("http://", "HOST:PORT")])
def test_a_wrong_address_fails_at_once(clear_photos, tmp_path, monkeypatch, capsys, scheme, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ADDRESS", f"{scheme}127.0.0.1:{find_free_port()}")
    assert run_cli("train", "ipc", *tiny(clear_photos, "out")) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_killed_worker_and_a_killed_driver_change_nothing(clear_photos, tmp_path):
    """On a private Ray, with Ray Data estimating the depth maps."""
    out, log = tmp_path / "out", tmp_path / "log"
    changes = {"predictor.steps": 300, "run.validate_every": 100}
    command = [
        *UNHAZE,
        "train",
        "ipc",
        *tiny(clear_photos / "clear", out, changes),
        "--cpus-per-worker=1",
        "--device=cpu",
    ]
    with start_process(command, log, cwd=tmp_path) as driver:
        wait_until(lambda: has_checkpoint(out, "predictor") or driver.poll() is not None, "a checkpoint")
        family = psutil.Process(driver.pid)
        (worker,) = (each for each in family.children(recursive=True) if is_worker(each))
        worker.kill()
        wait_for_text(driver, log, "predictor: resuming at step")
        orphans = family.children(recursive=True)
        private_home = next(each for each in orphans if each.name() == "raylet").environ()["HOME"]
        driver.kill()
    try:
        wait_until(lambda: not any(map(is_worker, orphans)), "the workers' end")
    finally:
        for orphan in orphans:
            with suppress(psutil.NoSuchProcess):
                orphan.kill()
        assert private_home.startswith("/tmp/unhaze-")
        shutil.rmtree(private_home, ignore_errors=True)
    assert "a worker failed" in log.read_text()
    assert "INFO" not in log.read_text()

    rerun = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert rerun.returncode == 0, rerun.stderr
    assert "predictor: resuming at step" in rerun.stderr
    assert_one_finished_run_a_stage(build_store_uri(tmp_path))

    calm = tmp_path / "calm"
    shutil.copytree(out / "depth-maps", calm / "depth-maps")
    assert (
        run_cli("train", "ipc", "--local", "--device=cpu", *tiny(clear_photos / "clear", calm, changes)) == 0
    )
    assert read_run_model(out) == read_run_model(calm)


def is_worker(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline()).startswith("ray::RayTrainWorker")
    return False


@pytest.mark.slow
def test_a_loss_that_is_not_finite_is_not_retried(two_nodes, clear_photos, tmp_path):
    options = tiny(clear_photos, tmp_path / "out", {"vqgan.losses.pixel": ".inf"})
    done = two_nodes.run(
        *UNHAZE, "train", "ipc", *options, "--workers=2", MLFLOW_TRACKING_URI=build_store_uri(tmp_path)
    )
    assert done.returncode == 2
    assert "error: not finite at step 1" in done.stdout
    assert "restarting" not in done.stdout


@pytest.mark.slow
def test_training_outlives_a_node(two_nodes, clear_photos, tmp_path):
    out, log = tmp_path / "out", tmp_path / "log"
    command = [
        *UNHAZE,
        "train",
        "ipc",
        *tiny(clear_photos, out, steps(2) | {"vqgan.steps": 300}),
        "--workers=2",
    ]
    environment = two_nodes.environment | {"RAY_ADDRESS": two_nodes.address}
    with start_process(command, log, cwd=tmp_path, env=environment) as driver:
        wait_for_text(driver, log, "training on 2 workers")
        wait_until(lambda: has_checkpoint(out, "vqgan") or driver.poll() is not None, "a checkpoint")
        kill_tree(two_nodes.nodes[-1])
        two_nodes.add_node(cpus=1)
        assert driver.wait(TIMEOUT_SECONDS) == 0, log.read_text()
    assert "vqgan: resuming at step" in log.read_text()
    assert_one_finished_run_a_stage(build_store_uri(tmp_path))


@pytest.mark.slow
def test_two_machines_that_share_only_a_bucket(clear_photos, tmp_path):
    for program in ("ip", "nsenter", "weed"):
        require_program(program)
    sealed = [require_program("unshare"), "--map-root-user", "--net", "--mount"]
    if subprocess.run([*sealed, "ip", "link", "add", "type", "veth"], capture_output=True).returncode:
        pytest.skip("this system does not allow network namespaces")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # no route leads out of the namespaces
    command = [*sealed, sys.executable, "-m", "tests.training.two_machines", clear_photos / "clear", tmp_path]
    with start_process(command, tmp_path / "log", cwd=ROOT, env=environment) as scenario:
        assert scenario.wait(3 * TIMEOUT_SECONDS) == 0, (tmp_path / "log").read_text()
