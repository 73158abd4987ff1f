"""Real Ray clusters and MLflow servers on loopback, in processes of their own."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT, find_free_port
from unhaze.platform.environment import disable_cloud_detection

TIMEOUT_SECONDS = 400

# `ray start --address` is for clusters that listen beyond loopback; `ray.cluster_utils` adds nodes this way.
_JOIN = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
node = Node(RayParams(gcs_address=sys.argv[1], num_cpus=int(sys.argv[2]), object_store_memory=2**27,
    min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0, temp_dir=sys.argv[3]), head=False)
print("Ray runtime started", flush=True)
signal.pause()
"""


def wait_until(condition, description, seconds=TIMEOUT_SECONDS):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.2)
    return value


def kill_tree(process):
    if process.poll() is None:
        parent = psutil.Process(process.pid)
        for descendant in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
    process.wait()


@contextmanager
def start_process(command, log, **options):
    """A process whose output goes to the file `log`. It ends with the context, as do its descendants."""
    with open(log, "wb") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, **options
        )
    try:
        yield process
    finally:
        kill_tree(process)


def wait_for_text(process, log, text):
    def is_text_logged():
        has_exited, output = process.poll() is not None, log.read_text()
        assert text in output or not has_exited, output
        return text in output

    wait_until(is_text_logged, f"{text!r} in {log}")


def build_node_environment(home, **extra):
    """What a Ray node needs to run quietly out of `home`, with this Python first on its PATH."""
    disable_cloud_detection(home)
    return os.environ | {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_worker_niceness": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        **extra,
    }


class Cluster:
    """A head started by `ray start --head` in the checkout, with the job API.

    A process with `environment` and `RAY_ADDRESS=address` joins it.
    """

    def __init__(self, stack, cpus, environment):
        # Ray's socket paths must be short.
        temporary_directory = tempfile.TemporaryDirectory(
            prefix="ray-", dir="/tmp", ignore_cleanup_errors=True
        )
        self._stack, self.home = stack, Path(stack.enter_context(temporary_directory))
        self.environment = build_node_environment(self.home, **environment)
        port, dashboard = find_free_port(), find_free_port()
        self.address, self.dashboard = f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard}"
        self.nodes = []
        self._start_node(
            *("ray", "start", "--head", "--block", f"--num-cpus={cpus}", f"--object-store-memory={2**28}"),
            *(
                f"--port={port}",
                f"--dashboard-port={dashboard}",
                f"--ray-client-server-port={find_free_port()}",
            ),
            *(
                f"--dashboard-agent-listen-port={find_free_port()}",
                "--min-worker-port=0",
                "--max-worker-port=0",
            ),
        )

    def add_node(self, cpus):
        """Returns its process; `kill_tree` on that is the node's death."""
        # In a shared directory, this node would unpack a job's files over those that the head is using.
        return self._start_node(
            sys.executable, "-c", _JOIN, self.address, cpus, self.home / str(len(self.nodes))
        )

    def submit(self, *entrypoint, working_dir=ROOT, env_vars=None):
        """`ray job submit`, to the job's end. With `working_dir=None` nothing is uploaded."""
        options = ["--address", self.dashboard]
        options += ["--working-dir", working_dir] if working_dir else []
        options += ["--runtime-env-json", json.dumps({"env_vars": env_vars})] if env_vars else []
        return self.run("ray", "job", "submit", *options, "--", *entrypoint)

    def run(self, *command, **environment):
        """A command on the head's machine, with `RAY_ADDRESS` set. Its `stdout` includes its errors."""
        return subprocess.run(
            list(map(str, command)),
            env=self.environment | {"RAY_ADDRESS": self.address} | environment,
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )

    def _start_node(self, *command):
        log = self.home / f"node-{len(self.nodes)}.log"
        environment = self.environment | {"PYTHONUNBUFFERED": "1"}
        self.nodes.append(self._stack.enter_context(start_process(command, log, env=environment, cwd=ROOT)))
        wait_for_text(self.nodes[-1], log, "Ray runtime started")
        return self.nodes[-1]


@contextmanager
def start_cluster(cpus=2, **environment):
    """`environment` is added to every node's, and so to every job's and worker's."""
    with ExitStack() as stack:
        yield Cluster(stack, cpus, environment)


@pytest.fixture(scope="module")
def cluster():
    with start_cluster() as started:
        yield started


@contextmanager
def start_mlflow_server(directory, port=None):
    """Yields its URI. Started again with the same directory and port, it is the same server."""
    port = port or find_free_port()
    uri = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += [
        f"--backend-store-uri=sqlite:///{directory}/mlflow.db",
        f"--artifacts-destination={directory}/mlartifacts",
    ]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with start_process(command, directory / "mlflow.log", env=environment, cwd=directory) as process:

        def is_healthy():
            assert process.poll() is None, (directory / "mlflow.log").read_text()
            with suppress(OSError), urllib.request.urlopen(f"{uri}/health", timeout=5):
                return True

        wait_until(is_healthy, "MLflow")
        yield uri
