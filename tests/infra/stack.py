"""The stores of compose.yaml as plain processes: its own commands and settings, moved to loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.cluster import start_process, wait_for_text, wait_until
from tests.infra.files import read_compose_services
from tests.s3 import build_s3_environment
from tests.support import find_free_port, require_program

_SEAWEED_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]


class Stack:
    def __init__(self, directory):
        self._directory, self._services = directory, read_compose_services()
        self._ports = allocate_ports("s3", "mlflow", "postgres", "s3.port.grpc", *_SEAWEED_PORTS)
        self.s3, self.mlflow = (f"http://127.0.0.1:{self._ports[name]}" for name in ("s3", "mlflow"))

    def get_environment(self, service):
        """The service's settings, on top of those that keep AWS's clients from looking elsewhere."""
        settings = self._services[service]["environment"]
        return build_s3_environment(self.s3) | {
            name: self._rewrite_addresses(value) for name, value in settings.items()
        }

    @contextmanager
    def start_services(self):
        with self._start_seaweedfs(), self._start_postgres(), self._start_mlflow():
            yield self

    def _rewrite_addresses(self, text):
        for name, port in (("s3", 8333), ("mlflow", 5000), ("postgres", 5432)):
            text = text.replace(f"{name}:{port}", f"127.0.0.1:{self._ports[name]}")
        return text.replace("0.0.0.0", "127.0.0.1").replace("=/data", f"={self._directory}")

    def _start_service(self, service, program, *extra):
        """`program` stands for the first word of the service's command."""
        command = [*program, *map(self._rewrite_addresses, self._services[service]["command"][1:]), *extra]
        environment = os.environ | self.get_environment(service)
        return start_process(
            command, self._directory / f"{service}.log", env=environment, cwd=self._directory
        )

    @contextmanager
    def _start_seaweedfs(self):
        ports = [f"-{name}={self._ports[name]}" for name in ("s3.port.grpc", *_SEAWEED_PORTS)]
        # Its count of volumes would otherwise depend on the free disk space.
        extra = [*ports, f"-s3.port={self._ports['s3']}", "-volume.max=100"]
        with self._start_service("s3", [require_program("weed"), "server"], *extra) as process:
            self._wait_for_service("s3", process, self.s3)
            with self._start_service("bucket", [sys.executable]) as bucket:
                assert bucket.wait() == 0, (self._directory / "bucket.log").read_text()
            yield

    @contextmanager
    def _start_postgres(self):
        found = subprocess.run(
            [require_program("pg_config"), "--bindir"], capture_output=True, text=True, check=True
        )
        programs, settings = Path(found.stdout.strip()), self._services["postgres"]["environment"]
        initdb, user = require_program(str(programs / "initdb")), settings["POSTGRES_USER"]
        # PostgreSQL refuses to run as root, and another user cannot enter pytest's directories.
        with tempfile.TemporaryDirectory(dir="/tmp") as home:
            options = {"cwd": home} | ({"user": "nobody"} if os.geteuid() == 0 else {})
            shutil.chown(home, options.get("user", os.geteuid()))
            Path(home, "password").write_text(settings["POSTGRES_PASSWORD"])
            setup = [
                initdb,
                "-D",
                "data",
                "-U",
                user,
                "--pwfile=password",
                "--auth=scram-sha-256",
                "--no-sync",
            ]
            subprocess.run(setup, capture_output=True, check=True, **options)
            postgres, log = [programs / "postgres", "-D", "data"], self._directory / "postgres.log"
            single = [postgres[0], "--single", *postgres[1:], "postgres"]
            subprocess.run(
                single, input=f"CREATE DATABASE {user}".encode(), capture_output=True, check=True, **options
            )
            address = ["-h", "127.0.0.1", "-p", self._ports["postgres"], "-k", home]
            with start_process([*postgres, *address], log, **options) as process:
                wait_for_text(process, log, "ready to accept connections")
                yield
                process.terminate()  # a killed server leaves its shared memory behind
                process.wait()

    @contextmanager
    def _start_mlflow(self):
        extra = [f"--port={self._ports['mlflow']}", "--workers=1"]
        with self._start_service("mlflow", [sys.executable, "-m", "mlflow"], *extra) as process:
            self._wait_for_service("mlflow", process, f"{self.mlflow}/health")
            yield

    def _wait_for_service(self, service, process, url):
        def is_reachable():
            assert process.poll() is None, (self._directory / f"{service}.log").read_text()
            with suppress(httpx.TransportError):
                return httpx.get(url, trust_env=False)

        wait_until(is_reachable, service)


def allocate_ports(*names):
    numbers = set()
    while len(numbers) < len(names):
        numbers.add(find_free_port())
    return dict(zip(names, numbers, strict=True))
