"""A model trained, registered, run over a bucket and served, on the services of compose.yaml."""

from contextlib import suppress

import httpx
import numpy as np
import pytest
import yaml

from tests.cluster import TIMEOUT_SECONDS, start_cluster, wait_until
from tests.infra.files import load_yaml
from tests.infra.stack import Stack
from tests.serve.support import create_photo, decode_pixels, get_error_message
from tests.support import create_hazy_scene, find_free_port
from unhaze import Dehazer
from unhaze.model_resolver import resolve_model
from unhaze.platform import tracking
from unhaze.storage import Location

pytestmark = pytest.mark.slow

MODEL, TOKEN = "models:/drone/1", "open-sesame"


@pytest.fixture
def stack(tmp_path):
    with Stack(tmp_path).start_services() as started:
        yield started


def assert_succeeded(finished):
    assert finished.returncode == 0, finished.stdout
    return finished.stdout


def test_train_register_dehaze_a_bucket_and_serve(stack, clear_photos, tmp_path, monkeypatch):
    settings = {
        name: value for name, value in stack.get_environment("ray-head").items() if "RAY_" not in name
    }
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    bucket, source = Location("s3://unhaze"), Location.parse(clear_photos)
    for key in source.list_keys():
        (bucket / "photos" / key).write((source / key).read())
    for seed in range(3):
        (bucket / f"hazy/{seed}.png").write(create_photo("png", seed=seed))
    assert httpx.get(f"{stack.s3}/unhaze/hazy/0.png", trust_env=False).status_code == 403

    with start_cluster(cpus=0, UNHAZE_API_TOKEN=TOKEN) as cluster:
        cluster.add_node(cpus=2)
        assert httpx.get(f"{cluster.dashboard}/api/jobs/", trust_env=False).status_code == 401

        training = ["--data", bucket / "photos", "--out", bucket / "run", "--preset=tiny", "--register=drone"]
        training += ["--cpus-per-worker=1"]  # on a busy machine, two threads mostly wait for each other
        assert MODEL in assert_succeeded(cluster.submit("python", "pipelines/train_ipc.py", *training))
        assert any("checkpoint" in key for key in (bucket / "run").list_keys())
        assert any(key.endswith("model.safetensors") for key in (bucket / "mlflow").list_keys())
        expected = Dehazer(bucket / "run/model")(create_hazy_scene()).astype(int)

        assert_succeeded(
            cluster.submit(
                "unhaze", "bulk", bucket / "hazy", bucket / "out", "--model", MODEL, working_dir=None
            )
        )
        assert np.abs(decode_pixels((bucket / "out/0.png").read()) - expected).max() <= 1

        assert_reports_reach_mlflow(bucket)

        config, port = load_yaml("serve.yaml"), find_free_port()
        config["http_options"]["port"] = port
        config["applications"][0]["args"]["models"] = [MODEL]
        config["controller_options"]["runtime_env"]["env_vars"]["UNHAZE_MAX_UPLOAD_MB"] = "1"
        (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
        assert_succeeded(
            cluster.run("serve", "deploy", "--address", cluster.dashboard, tmp_path / "serve.yaml")
        )
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=TIMEOUT_SECONDS, trust_env=False
        ) as client:
            wait_until(lambda: request_if_ready(client, "GET", "/healthz"), "the deployed config")
            assert get_error_message(client.post("/v1/dehaze", content=create_photo("png")), 401)
            client.headers["Authorization"] = f"Bearer {TOKEN}"
            assert "1 MB" in get_error_message(client.post("/v1/dehaze", content=bytes(2_000_000)), 413)
            upload = {"params": {"model": "drone"}, "content": create_photo("png")}
            served = wait_until(lambda: request_if_ready(client, "POST", "/v1/dehaze", **upload), "a photo")
        assert served.headers["X-Unhaze-Model-Hash"] == resolve_model(bucket / "run/model").digest
        assert np.abs(decode_pixels(served.content) - expected).max() <= 1


def assert_reports_reach_mlflow(bucket):
    """The bulk job's goes through the server. In an experiment with its own location, one goes to S3."""
    client = tracking.create_client(tracking.get_configured_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("unhaze-bulk").experiment_id])
    report_key = next(key for key in (bucket / "mlflow").list_keys() if key.endswith("report.html"))
    assert run.info.run_id in report_key
    assert (bucket / "mlflow" / report_key).read() == (bucket / "out/_unhaze/report.html").read()
    assert (run.data.metrics["done"] + run.data.metrics["clear"], run.data.params["model"]) == (3, MODEL)
    assert (run.info.end_time - run.info.start_time) / 1000 == pytest.approx(run.data.metrics["seconds"])

    client.create_experiment("direct", str(bucket / "direct"))
    run_id = tracking.log_run("direct", "one", {}, {}, {"report.html": b"<p>"}, pytest.fail)
    assert (bucket / f"direct/{run_id}/artifacts/report.html").read() == b"<p>"


def request_if_ready(client, method, path, **options):
    """The response, or `None` while the port is closed or a node's proxy is still starting."""
    with suppress(httpx.ConnectError):
        response = client.request(method, path, **options)
        if response.is_success:
            return response
        get_error_message(response, 503)
    return None
