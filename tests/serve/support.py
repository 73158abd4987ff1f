"""`unhaze serve` in a process of its own, and ways to call it."""

import io
import os
import re
import socket
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache

import httpx
import numpy as np
import psutil
from PIL import Image

from tests.cluster import TIMEOUT_SECONDS, start_process, wait_for_text
from tests.support import ROOT, create_hazy_scene
from unhaze.options import RuntimeOptions
from unhaze.serve.app import create_app
from unhaze.serve.catalog import Catalog, read_models
from unhaze.serve.config import ServeConfig


def create_test_app(*models, **options):
    """A replica's app, for use in this process."""
    catalog = Catalog(read_models(ServeConfig(models, **options)), RuntimeOptions())
    return create_app(catalog, thread_count=1, max_pixels=10**7, get_capacity=lambda: 3)


@cache
def create_photo(format="jpeg", height=96, width=128, seed=0):
    buffer = io.BytesIO()
    Image.fromarray(create_hazy_scene(height, width, seed)).save(buffer, format)
    return buffer.getvalue()


def decode_pixels(content):
    return np.asarray(Image.open(io.BytesIO(content))).astype(int)


def get_error_message(response, status):
    """Assert that `response` is a JSON error with `status`, and return its message."""
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    assert list(response.json()) == ["error"]
    assert "Traceback" not in response.text
    return response.json()["error"]


class Server:
    def __init__(self, process, log, client):
        self.process, self.log, self.client = process, log, client
        self.url = str(client.base_url)

    def post_photo(self, content, **query):
        return self.client.post("/v1/dehaze", content=content, params=query)

    def read_metric(self, series):
        matches = re.search(rf"^{re.escape(series)} (\S+)$", self.client.get("/metrics").text, re.MULTILINE)
        return float(matches[1]) if matches else 0

    def list_processes(self, title=""):
        """Return the descendants of the command whose command line contains `title`."""
        matches = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                matches += [child] * (title in " ".join(child.cmdline()))
        return matches

    def list_replicas(self):
        return self.list_processes("ServeReplica")

    def measure_memory_mb(self):
        """The resident memory of the processes that a request passes through."""
        return (
            sum(
                process.memory_info().rss
                for process in self.list_replicas() + self.list_processes("ProxyActor")
            )
            / 1e6
        )

    @contextmanager
    def start_partial_upload(self, content):
        """Send half of an upload. Yield a function that sends the rest and returns the raw response."""
        address, half = self.client.base_url, len(content) // 2
        headers = {
            **self.client.headers,
            "host": address.netloc.decode(),
            "connection": "close",
            "content-length": len(content),
        }
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        with socket.create_connection((address.host, address.port), TIMEOUT_SECONDS) as connection:
            connection.sendall(f"POST /v1/dehaze HTTP/1.1\r\n{head}\r\n".encode() + content[:half])

            def finish_upload(seconds_before_reading):
                connection.sendall(content[half:])
                connection.recv(1, socket.MSG_PEEK)
                time.sleep(seconds_before_reading)
                with connection.makefile("rb") as raw_response:
                    return raw_response.read()

            yield finish_upload


@contextmanager
def start_server_process(
    directory, *options, token="", command=(sys.executable, "-m", "unhaze"), environment=None
):
    """A server on a free port. Its temporary files go to `directory / "tmp"`."""
    (directory / "tmp").mkdir(exist_ok=True)
    environment = environment or os.environ | {"PYTHONPATH": str(ROOT)}
    environment = environment | {"UNHAZE_API_TOKEN": token, "TMPDIR": str(directory / "tmp")}
    log = directory / "serve.log"
    with start_process(
        [*command, "serve", "--port=0", *options], log, env=environment, cwd=directory
    ) as process:
        wait_for_text(process, log, "Ctrl+C")
        url = re.search(r"http://\S+", log.read_text())[0]
        headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        with httpx.Client(base_url=url, headers=headers, timeout=TIMEOUT_SECONDS, trust_env=False) as client:
            try:
                yield Server(process, log, client)
            finally:
                process.terminate()  # so that it deletes Ray's folder
                process.wait(TIMEOUT_SECONDS)
