"""A real S3 server for tests. `conftest.py` imports its fixtures."""

import json
import os
import subprocess
import time
import uuid
from contextlib import contextmanager, suppress

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support import find_free_port, require_program
from unhaze.storage import Location

WRITER, READER, SECRET = "writer", "reader", "not-a-secret"


def build_s3_environment(endpoint, user=WRITER):
    """Return the variables that point a process at `endpoint` and disable other sources of credentials."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": user,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def create_s3_client(endpoint):
    return boto3.client(
        "s3",
        endpoint_url=endpoint,
        aws_access_key_id=WRITER,
        aws_secret_access_key=SECRET,
        region_name="us-east-1",
        config=Config(retries={"total_max_attempts": 1}),
    )


def create_bucket(endpoint):
    name = f"test-{uuid.uuid4().hex[:12]}"
    create_s3_client(endpoint).create_bucket(Bucket=name)
    return Location(f"s3://{name}")


@contextmanager
def start_seaweedfs(directory, host="127.0.0.1", launcher=()):
    """Run SeaweedFS on `directory` and yield its URL. `launcher` is prepended to the command."""
    permissions = {WRITER: ["Admin", "Read", "Write", "List", "Tagging"], READER: ["Read", "List"]}
    identities = [
        {"name": user, "credentials": [{"accessKey": user, "secretKey": SECRET}], "actions": actions}
        for user, actions in permissions.items()
    ]
    (directory / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    port_numbers = set()
    while len(port_numbers) < len(names):
        port_numbers.add(find_free_port())
    ports = dict(zip(names, port_numbers, strict=True))
    options = ports | {
        "dir": directory,
        "ip": host,
        "ip.bind": host,
        "s3.port.iceberg": 0,
        "s3.config": directory / "s3.json",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 2000,  # each bucket takes several
    }
    command = [
        *launcher,
        require_program("weed"),
        "server",
        "-s3",
        *(f"-{name}={value}" for name, value in options.items()),
    ]
    endpoint = f"http://{host}:{ports['s3.port']}"
    with (directory / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)
    try:
        _wait_for_first_write(endpoint, server, directory / "log")
        yield endpoint
    finally:
        server.kill()
        server.wait()


def _wait_for_first_write(endpoint, server, log):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(BotoCoreError, ClientError):
            create_s3_client(endpoint).put_object(
                Bucket=create_bucket(endpoint).name, Key="ready", Body=b"x" * 4096
            )
            return
        time.sleep(0.3)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    """The server's URL. A Ray that outlives one test must be started with `build_s3_environment` of it."""
    with start_seaweedfs(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    """The `Location` of a new, empty bucket, with this process and its children set up to reach it."""
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    for name, value in build_s3_environment(s3_endpoint).items():
        monkeypatch.setenv(name, value)
    return create_bucket(s3_endpoint)
