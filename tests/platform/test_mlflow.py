"""Tracking and the registry, on a SQLite store and on a real server."""

import os
import shutil
import socket
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.cluster import start_mlflow_server, wait_until
from tests.support import create_hazy_scene, find_free_port, run_cli
from tests.training.runs import (
    assert_one_finished_run_a_stage,
    get_runs_by_stage,
    read_run_model,
    steps,
    tiny,
)
from unhaze import Dehazer
from unhaze.errors import ConfigError, ModelError, TrainingError
from unhaze.model_resolver import resolve_model
from unhaze.pipelines.train import train_locally
from unhaze.pipelines.train_plan import Plan, build_recipe
from unhaze.platform import mlflow_queue, mlflow_registry, tracking
from unhaze.storage import Location
from unhaze.training.reporter import Reporter


@pytest.fixture(scope="module")
def home(clear_photos, tmp_path_factory):
    """A directory in which a run crashed, was resumed and was registered, with no MLflow setting."""
    torch.set_num_threads(1)
    directory = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        with pytest.raises(TrainingError):
            train_locally(
                build_plan(clear_photos, directory / "run", {}),
                CrashInPredictor(),
                tracking.build_store_uri(directory),
            )
        statuses = {
            stage: run.info.status
            for stage, run in get_runs_by_stage(tracking.build_store_uri(directory)).items()
        }
        assert statuses == {"recipe": "FAILED", "vqgan": "FINISHED", "predictor": "FAILED"}
        for _ in range(2):
            assert run_cli("train", "ipc", "--local", *tiny(clear_photos, "run"), "--register=dehazer") == 0
    return directory


@pytest.fixture
def client(home, monkeypatch):
    monkeypatch.chdir(home)
    return tracking.create_client(tracking.build_store_uri(home))


class CrashInPredictor(Reporter):
    def on_progress(self, step, metrics):
        if step == 20 and "code_accuracy" in metrics:
            raise TrainingError("a crash")


class Warnings(Reporter, list):
    def on_warning(self, message):
        self.append(message)


def build_plan(photos, out, changes, register=None):
    return Plan(
        build_recipe("ipc", "tiny", None, [changes]),
        Location.parse(photos),
        Location.parse(out),
        register=register,
    )


def test_a_restart_resumes_the_same_runs(client):
    runs = assert_one_finished_run_a_stage(client.tracking_uri)
    curve = client.get_metric_history(runs["predictor"].info.run_id, "loss")
    assert [point.step for point in curve] == [5, 10, 15, 20]


def test_each_stage_logs_its_metrics_checkpoint_and_images(client, tmp_path):
    runs = get_runs_by_stage(client.tracking_uri)
    assert runs["recipe"].data.params["critic.steps"] == "20"
    assert "predictor/psnr" in runs["recipe"].data.metrics
    for stage, own in {
        "vqgan": {"loss/pixel", "loss/code", "codebook_use"},
        "predictor": {"loss/pixel", "loss/code", "code_accuracy", "validation/ssim"},
        "critic": {"loss/critic", "critic_auc"},
    }.items():
        assert own | {"images_per_second", "validation/psnr"} <= runs[stage].data.metrics.keys()
        assert torch.load(runs[stage].data.tags["unhaze.checkpoint"])["step"] == 20
    grid = client.download_artifacts(runs["critic"].info.run_id, "pictures/step-0000020.png", tmp_path)
    assert Image.open(grid).size == (4 * 32, 3 * 32)


def test_a_rerun_registers_no_second_version(client):
    assert [int(version.version) for version in client.search_model_versions("name = 'dehazer'")] == [1]


def test_registered_names_work_wherever_a_model_is_named(client, home, tmp_path):
    client.set_registered_model_alias("dehazer", "champion", "1")
    for name in ("models:/dehazer/1", "models:/dehazer@champion", "models:/dehazer/latest"):
        assert resolve_model(name) == read_run_model(home / "run")
    expected = Dehazer(home / "run" / "model")(create_hazy_scene())
    assert np.array_equal(Dehazer("models:/dehazer/1")(create_hazy_scene()), expected)
    Image.fromarray(create_hazy_scene()).save(tmp_path / "a.png")
    assert (
        run_cli("dehaze", tmp_path / "a.png", "-o", tmp_path / "out", "--model=models:/dehazer@champion") == 0
    )
    assert np.array_equal(Image.open(tmp_path / "out" / "a.png"), expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("models:/dehazer", "neither models:/NAME/VERSION nor"),
        ("models:/dehazer/9", "not found"),
        ("models:/dehazer@nobody", "not found"),
    ],
)
def test_wrong_names_are_explained(client, name, message):
    with pytest.raises(ModelError, match=message):
        resolve_model(name)


def test_a_model_lookup_creates_no_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(ModelError, match="set MLFLOW_TRACKING_URI"):
        resolve_model("models:/dehazer/1")
    assert not os.listdir()


@pytest.mark.parametrize(
    "working_directory", ["runtime_resources/working_dir_files/job", "checkout", "empty"]
)
def test_a_model_that_a_job_registered_in_home_resolves_from_any_directory(
    home, tmp_path, monkeypatch, working_directory
):
    (tmp_path / working_directory).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / working_directory)
    monkeypatch.setenv("HOME", str(home))
    if working_directory == "checkout":  # it has a store too, without this model
        shutil.copy(home / "mlflow.db", ".")
        tracking.create_client(tracking.find_tracking_uris()[0]).delete_registered_model("dehazer")
    assert resolve_model("models:/dehazer/1") == read_run_model(home / "run")
    writes_to_home = tracking.find_tracking_uris()[0] == tracking.build_store_uri(home)
    assert writes_to_home == working_directory.endswith("job")


def test_a_deleted_experiment_blocks_neither_recording_nor_registering(client, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    for name in ("discarded", "discarded-2"):
        client.delete_experiment(client.create_experiment(name))
    warnings = []
    run = client.get_run(tracking.log_run("discarded", "one", {}, {}, {}, warnings.append))
    assert client.get_experiment(run.info.experiment_id).name == "discarded-3"
    assert len(warnings) == 1 and "mlflow experiments restore --experiment-id" in warnings[0]
    model = resolve_model("depth")
    assert mlflow_registry.register_model(client, run.info.run_id, "it's", model) == "models:/it's/1"
    assert resolve_model("models:/it's/latest").digest == model.digest


def test_databricks_gets_a_workspace_path_and_unity_catalog_a_three_part_name(client, monkeypatch):
    """The rules in MLflow's documentation, checked against a local store. Nothing contacts Databricks."""
    methods = ("get_experiment_by_name", "get_experiment", "create_experiment")
    databricks = SimpleNamespace(
        tracking_uri="databricks", **{name: getattr(client, name) for name in methods}
    )
    experiment_id = tracking.get_or_create_experiment(databricks, "unhaze", pytest.fail)
    assert client.get_experiment(experiment_id).name == "/Shared/unhaze"

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    mlflow_registry.check_model_name("main.photos.drone")
    with pytest.raises(ConfigError, match=r"CATALOG\.SCHEMA\.MODEL"):
        mlflow_registry.check_model_name("drone")
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "databricks")  # the workspace registry
    mlflow_registry.check_model_name("drone")


def test_pyfunc_dehazes_and_estimates_depth(client, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    run_id, photos = get_runs_by_stage(client.tracking_uri)["recipe"].info.run_id, create_hazy_scene()[None]
    dehazer, depth = (
        tracking.load_mlflow().pyfunc.load_model(
            mlflow_registry.register_model(client, run_id, name, resolve_model(name))
        )
        for name in ("ipc", "depth")
    )
    assert dehazer.metadata.signature.inputs.inputs[0].shape == (-1, -1, -1, 3)
    assert np.array_equal(dehazer.predict(photos)[0], Dehazer()(photos[0]))
    assert not np.array_equal(dehazer.predict(photos), photos)
    assert np.array_equal(dehazer.predict(photos, params={"strength": 0.0}), photos)
    assert (depth.predict(photos).shape, depth.predict(photos).dtype) == (photos.shape[:3], np.uint16)


def test_log_run_takes_any_names(client, monkeypatch, tmp_path):
    job = ("jobs", "one", {"a (b)": 1}, {"../été & co/psnr": 2.5}, {"tables/a.csv": b"x"})
    assert tracking.log_run(*job, warn=pytest.fail) is None
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    run = client.get_run(tracking.log_run(*job, warn=pytest.fail, duration_seconds=90.5))
    assert run.info.end_time - run.info.start_time == 90_500
    assert (run.info.status, run.data.params, run.data.metrics) == (
        "FINISHED",
        {"a _b_": "1"},
        {"_/été _ co/psnr": 2.5},
    )
    assert [file.path for file in client.list_artifacts(run.info.run_id, "tables")] == ["tables/a.csv"]


def test_log_run_only_warns_of_an_outage(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{find_free_port()}")
    warnings = []
    assert tracking.log_run("jobs", "one", {}, {}, {}, warnings.append) is None
    assert "Connection refused" in warnings[0]


def test_a_rejected_call_does_not_block_the_queue(client):
    warnings, delivered = [], []
    queue = mlflow_queue.MlflowCallQueue(client.tracking_uri, warnings.append)
    queue.enqueue_call(lambda: queue.client.get_run("absent"))
    queue.enqueue_call(lambda: delivered.append(True))
    assert queue.close()
    assert (len(warnings), delivered) == (1, [True])


def test_an_unresponsive_server_does_not_block_training(clear_photos, tmp_path, monkeypatch):
    monkeypatch.setattr(mlflow_queue, "_FLUSH_TIMEOUT_SECONDS", 1)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3600")
    with socket.create_server(("127.0.0.1", 0)) as silent_socket:
        uri, warnings = f"http://127.0.0.1:{silent_socket.getsockname()[1]}", Warnings()
        assert train_locally(build_plan(clear_photos, tmp_path, steps(2)), warnings, uri).model.exists()
    assert "record of this run is incomplete" in warnings[0]
    wait_until(lambda: "mlflow-calls" not in [each.name for each in threading.enumerate()], "the queue")


@pytest.mark.slow
def test_an_outage_loses_no_record_and_no_model(clear_photos, tmp_path, monkeypatch):
    port = find_free_port()
    uri = f"http://127.0.0.1:{port}"
    with pytest.raises(TrainingError, match="The same command will try again"):
        train_locally(build_plan(clear_photos, tmp_path / "first", steps(2), "first"), Reporter(), uri)

    with ExitStack() as server:

        class StartsTheServerLate(Warnings):
            def on_stage_start(self, stage, step, steps):
                if stage == "critic":
                    wait_until(lambda: self, "a warning")
                    server.enter_context(start_mlflow_server(tmp_path, port))

        train_locally(
            build_plan(clear_photos, tmp_path / "second", {}), warnings := StartsTheServerLate(), uri
        )
        assert ["cannot be reached" in message for message in warnings] == [True]
        early = assert_one_finished_run_a_stage(uri)["vqgan"].info.run_id
        assert [point.step for point in tracking.create_client(uri).get_metric_history(early, "loss")] == [
            5,
            10,
            15,
            20,
        ]

        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        again = tiny(clear_photos, tmp_path / "first", steps(2))
        assert run_cli("train", "ipc", "--local", *again, "--register=first") == 0
        assert resolve_model("models:/first/1") == read_run_model(tmp_path / "first")

    # The same store, without its server.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", sqlite_uri := tracking.build_store_uri(tmp_path))
    assert resolve_model("models:/first/1") == read_run_model(tmp_path / "first")
    plan, warnings = build_plan(clear_photos, tmp_path / "third", steps(2), "third"), Warnings()
    assert train_locally(plan, warnings, sqlite_uri).registered == "models:/third/1"
    assert ["experiment 'unhaze-2'" in message for message in warnings] == [True]
    assert resolve_model("models:/third/1") == read_run_model(tmp_path / "third")
    shutil.rmtree(tmp_path / "mlartifacts")
    with pytest.raises(ModelError, match="set MLFLOW_TRACKING_URI to that server"):
        resolve_model("models:/first/1")
