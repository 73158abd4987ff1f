"""The commands that open docs/deployment.md, from `ray start` to a served, registered model."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.cluster import build_node_environment, kill_tree, start_process, wait_for_text
from tests.serve.support import create_photo
from tests.support import ROOT, find_free_port, require_program
from unhaze.model_resolver import resolve_model

pytestmark = pytest.mark.slow

# After the manual's commands: deploy a version that does not exist, and wait for the health check to say so.
EPILOGUE = """
echo SERVING; read
sed -i 's|first/1|first/9|' ~/serve.yaml
serve shutdown --yes && serve deploy ~/serve.yaml
until curl -s http://127.0.0.1:8000/healthz | grep 'ModelError.*models:/first/9'; do sleep 1; done
echo FINISHED; read
"""


@contextmanager
def start_shell(script, log, **options):
    """Its process group is killed on exit, since `ray start` would outlive a shell that has failed."""
    with start_process(
        ["bash", "-euc", script], log, stdin=subprocess.PIPE, start_new_session=True, **options
    ) as shell:
        try:
            yield shell
        finally:
            kill_tree(shell)
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


def test_the_documented_commands_serve_a_model_that_a_job_registered(clear_photos, tmp_path):
    for program in ("curl", "openssl"):
        require_program(program)
    checkout, log = tmp_path / "checkout", tmp_path / "log"
    for name in ("unhaze", "pipelines", "infra"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    (checkout / "hazy.jpg").write_bytes(create_photo())

    # The ports and sizes change, and `ray start` stays a child process, so that it ends with the test.
    http_port, dashboard_port = find_free_port(), find_free_port()
    ray_start = (
        f"ray start --head --block --num-cpus=1 --object-store-memory={2**28} --port={find_free_port()} "
        f"--dashboard-port={dashboard_port} --dashboard-agent-listen-port={find_free_port()} "
        f"--ray-client-server-port={find_free_port()} --min-worker-port=0 --max-worker-port=0 > ~/ray.log & "
        "until grep -qs 'Ray runtime started' ~/ray.log; do kill -0 $!; sleep 1; done"
    )
    script = re.search(r"```console\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)[1]
    script = (script + EPILOGUE).replace("ray start --head", ray_start).replace(":8000", f":{http_port}")
    short_training = " ".join(f"--set {stage}.steps=2" for stage in ("vqgan", "predictor", "critic"))
    script = script.replace("--preset tiny", f"--preset tiny {short_training}")
    config = checkout / "infra/serve.yaml"
    config.write_text(config.read_text().replace("port: 8000", f"port: {http_port}"))

    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as home:
        shutil.copytree(clear_photos, Path(home, "DATA"))
        addresses = ("RAY_API_SERVER_ADDRESS", "RAY_DASHBOARD_ADDRESS")
        environment = build_node_environment(
            Path(home), **dict.fromkeys(addresses, f"http://127.0.0.1:{dashboard_port}")
        )
        environment |= {"PYTHONUNBUFFERED": "1", "NO_PROXY": "127.0.0.1"}
        with start_shell(script, log, env=environment, cwd=checkout) as shell:
            wait_for_text(shell, log, "SERVING")
            (model,) = httpx.get(f"http://127.0.0.1:{http_port}/v1/models", trust_env=False).json()["models"]
            assert (model["name"], model["hash"]) == (
                "first",
                resolve_model(f"{home}/runs/first/model").digest,
            )
            assert (checkout / "dehazed.jpg").read_bytes().startswith(b"\xff\xd8")
            shell.stdin.write(b"\n")
            shell.stdin.flush()
            wait_for_text(shell, log, "FINISHED")
