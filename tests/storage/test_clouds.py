"""`az://` and `gs://` through their real clients, against local emulators.

Azurite needs Node.js: `npm install --global azurite`. Without it, the Azure tests skip.
"""

import base64
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import fsspec
import pytest

from tests.bulk.inline import replace_ray_with_inline_worker
from tests.bulk.support import SPECIAL_KEYS, encode_photo, run_bulk_command, write_photos
from tests.cluster import wait_until
from tests.support import find_free_port
from unhaze.errors import MissingExtraError
from unhaze.outputs import OutputConflictError, OutputWriter
from unhaze.storage import Location, generic

pytestmark = pytest.mark.slow


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_emulator(command, port):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: is_listening(port), "the emulator")
            yield
        finally:
            process.kill()


def configure_azure(port, monkeypatch):
    """Point the client at `port`, with credentials, and return the emulator's command."""
    pytest.importorskip("adlfs")
    if not shutil.which("azurite-blob"):
        pytest.skip("azurite-blob is not installed")
    key = base64.b64encode(b"not-a-secret").decode()
    monkeypatch.setenv("AZURITE_ACCOUNTS", f"test:{key}")
    connection_string = f"AccountName=test;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/test"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string)
    flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    return ["azurite-blob", "--blobHost=127.0.0.1", f"--blobPort={port}", *flags]


def configure_gcs(port, monkeypatch):
    """Point the client at `port`, with no search for credentials, and return the emulator's command."""
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # it uses gRPC, which is not emulated
    for protocol in ("gs", "gcs"):
        monkeypatch.setitem(fsspec.config.conf, protocol, {"token": "anon", "project": "test"})
    pytest.importorskip("gcsfs")
    pytest.importorskip("gcp_storage_emulator")
    flags = ["--host=127.0.0.1", f"--port={port}", "--in-memory", "--quiet"]
    return [sys.executable, "-m", "gcp_storage_emulator", "start", *flags]


@pytest.fixture(scope="module", params=["az", "gs"])
def container(request):
    protocol, port = request.param, find_free_port()
    with pytest.MonkeyPatch.context() as monkeypatch:
        command = {"az": configure_azure, "gs": configure_gcs}[protocol](port, monkeypatch)
        with run_emulator(command, port):
            fsspec.filesystem(protocol).mkdir("photos")
            yield Location(f"{protocol}://photos")


def test_results_get_their_media_type_and_foreign_objects_stay(container):
    writer = OutputWriter(container / "types")
    writer.write_bytes("a.webp", b"bytes")
    with writer.open_stream("b.jpg") as stream:
        stream.write(b"stream")
    for key, expected_type in {"a.webp": "image/webp", "b.jpg": "image/jpeg"}.items():
        details = fsspec.filesystem(container.uri[:2]).info(f"photos/types/{key}")
        assert (details.get("contentType") or details["content_settings"]["content_type"]) == expected_type
    assert OutputWriter(container / "types").write_bytes("a.webp", b"again").read() == b"again"
    (container / "types/a.webp").write(b"edited")
    with pytest.raises(OutputConflictError):
        OutputWriter(container / "types").write_bytes("a.webp", b"third")


def test_bulk_takes_versions_from_the_listing(container, capsys, monkeypatch):
    replace_ray_with_inline_worker(monkeypatch)
    monkeypatch.setattr(
        fsspec.AbstractFileSystem, "ukey", lambda *_: pytest.fail("one request for each object")
    )
    source, destination = write_photos(container / "in", SPECIAL_KEYS), container / "out"
    assert run_bulk_command(capsys, source, destination)["counts"]["done"] == len(SPECIAL_KEYS)
    (source / SPECIAL_KEYS[0]).write(encode_photo(1))
    assert run_bulk_command(capsys, source, destination)["processed"] == 1
    assert (destination / SPECIAL_KEYS[0]).read() == (destination / SPECIAL_KEYS[1]).read()


@pytest.mark.parametrize(("protocol", "package"), [("abfs", "adlfs"), ("gcs", "gcsfs")])
def test_missing_extra_is_named(protocol, package, monkeypatch):
    def fail_import(*_, **__):
        raise ImportError

    monkeypatch.setattr(generic.fsspec, "filesystem", fail_import)
    with pytest.raises(MissingExtraError, match=f"pip install {package}"):
        Location(f"{protocol}://photos/a.jpg").read()
