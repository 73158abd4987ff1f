"""The API of a real server, as callers meet it."""

import io
import ipaddress
import itertools
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import psutil
import pytest
from PIL import Image

from tests.cluster import TIMEOUT_SECONDS, wait_until
from tests.serve.support import create_photo, decode_pixels, get_error_message
from tests.support import ROOT, create_hazy_scene, require_program, run_cli
from unhaze import Dehazer
from unhaze.errors import ClusterError
from unhaze.inference.depth import open_depth_engine
from unhaze.model_resolver import resolve_model
from unhaze.storage import Location

MEGABYTE = bytes(1_000_000)


@pytest.mark.parametrize(
    "query", [{}, {"strength": 0.5}, {"steps": 3}, {"model": "selfpromer"}, {"model": "ipc", "strength": 0}]
)
def test_pixels_are_those_that_python_gives(server, query):
    response = server.post_photo(create_photo("png"), **query)
    assert np.abs(decode_pixels(response.content) - Dehazer(**query)(create_hazy_scene())).max() <= 1
    model = query.get("model", "ipc")
    assert response.headers["X-Unhaze-Model"] == model
    assert response.headers["X-Unhaze-Model-Hash"] == resolve_model(model).digest
    assert float(response.headers["X-Unhaze-Time-Ms"]) > 0


def test_a_jpeg_comes_back_as_the_command_writes_it_with_its_metadata(server, tmp_path):
    exif = Image.Exif()
    exif[0x010F] = "Zorki"
    Image.fromarray(create_hazy_scene()).save(tmp_path / "hazy.jpg", exif=exif)
    assert run_cli("dehaze", tmp_path / "hazy.jpg", "-o", tmp_path / "out") == 0
    response = server.post_photo((tmp_path / "hazy.jpg").read_bytes())
    assert response.headers["content-type"] == "image/jpeg"
    assert (
        np.abs(
            decode_pixels(response.content) - decode_pixels((tmp_path / "out/hazy.jpg").read_bytes())
        ).mean()
        < 0.1
    )
    assert Image.open(io.BytesIO(response.content)).getexif()[0x010F] == "Zorki"
    assert (
        b"Zorki" not in server.post_photo((tmp_path / "hazy.jpg").read_bytes(), strip_metadata=True).content
    )


@pytest.mark.parametrize(("sent", "asked", "got"), [("webp", None, "webp"), ("tiff", "JPG", "jpeg")])
def test_the_format_is_kept_unless_another_is_asked_for(server, sent, asked, got):
    response = server.post_photo(create_photo(sent), **({"format": asked} if asked else {}))
    assert response.headers["content-type"] == f"image/{got}"
    assert Image.open(io.BytesIO(response.content)).format.lower() == got


def test_what_a_format_cannot_hold_is_named_in_a_header(server):
    buffer = io.BytesIO()
    Image.fromarray(np.dstack([create_hazy_scene(), np.full((96, 128), 200, np.uint8)])).save(buffer, "png")
    assert json.loads(server.post_photo(buffer.getvalue(), format="jpeg").headers["X-Unhaze-Notes"])


@pytest.mark.parametrize(
    "sent",
    [
        {"content": create_photo(), "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
        {"content": create_photo(), "headers": {"Content-Type": "application/json"}},
        {"content": create_photo(), "headers": {"Content-Type": "multipart/form-data"}},
        {"content": create_photo(), "headers": {"X-Request-ID": b"caf\xe9"}},
        {"content": [create_photo()[:100], create_photo()[100:]]},
        {
            "files": {"image": ('<b>"é".txt', create_photo(), "text/plain")},
            "data": {"note": "other fields are fine"},
        },
        {"files": {"image": (None, create_photo())}},
    ],
    ids=["curl", "json", "no boundary", "odd header", "chunked", "form", "form without a file name"],
)
def test_every_body_encoding_gives_the_same_response(server, sent):
    assert server.client.post("/v1/dehaze", **sent).content == server.post_photo(create_photo()).content


def test_curl_uploads_a_large_photo_and_reads_a_413(server, tmp_path):
    def run_curl(content):
        (tmp_path / "in").write_bytes(content)
        command = [require_program("curl"), "--noproxy", "*", "-s", "--data-binary", f"@{tmp_path}/in"]
        return subprocess.run([*command, f"{server.url}/v1/dehaze"], capture_output=True, check=True).stdout

    assert decode_pixels(run_curl(create_photo("bmp", 1500, 2000))).shape == (1500, 2000, 3)
    assert "10 MB" in json.loads(run_curl(MEGABYTE * 30))["error"]


def test_depth_matches_the_depth_engine(server):
    response, engine = server.client.post("/v1/depth", content=create_photo("png")), open_depth_engine()
    assert response.headers["X-Unhaze-Model-Hash"] == resolve_model("depth").digest
    assert np.abs(decode_pixels(response.content) - engine.nearness(create_hazy_scene())).max() <= 257


def test_the_server_describes_itself(server):
    models = server.client.get("/v1/models").json()["models"]
    assert [(model["name"], model["default"]) for model in models] == [("ipc", True), ("selfpromer", False)]
    assert server.client.get("/healthz").json() == {"status": "ready"}
    schema = server.client.get("/openapi.json").json()
    assert set(schema["paths"]) == {"/v1/dehaze", "/v1/depth", "/v1/models", "/healthz"}
    operation = schema["paths"]["/v1/dehaze"]["post"]
    assert {"model", "strength", "steps", "format"} <= {option["name"] for option in operation["parameters"]}
    assert schema["components"]["securitySchemes"]["token"]["scheme"] == "bearer"


def test_metrics_count_successes_and_errors(server):
    series = [
        'unhaze_requests_total{model="ipc",route="/v1/dehaze",status="200"}',
        'unhaze_requests_total{model="",route="/v1/dehaze",status="413"}',
        'unhaze_requests_total{model="",route="other",status="404"}',
        'unhaze_request_seconds_count{route="/v1/dehaze"}',
    ]
    expected = [server.read_metric(name) + 1 for name in series]
    server.post_photo(create_photo())
    server.post_photo(MEGABYTE * 11)
    server.client.get("/nowhere")
    wait_until(lambda: [server.read_metric(name) for name in series] == expected, "the counts", 60)


@pytest.mark.parametrize(
    ("content", "query", "status", "message"),
    [
        (b"", {}, 400, "no photo"),
        (create_photo()[:900], {}, 400, "damaged"),
        (b"<html>", {}, 415, "not an image"),
        (create_photo("png", 2000, 3000), {}, 413, "pixels"),
        (create_photo(), {"strength": "nan"}, 422, "strength"),
        (create_photo(), {"strength": 3}, 422, "strength"),
        (create_photo(), {"steps": 10**9}, 422, "steps"),
        (create_photo(), {"strenght": 1}, 422, "strenght: unknown option"),
        (create_photo(), {"format": "gif"}, 422, "format must be one of"),
        (create_photo(), {"model": "depth"}, 422, "one of ipc, selfpromer"),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
def test_bad_input_gets_its_cause(server, content, query, status, message):
    assert message in get_error_message(server.post_photo(content, **query), status)


def test_a_request_cannot_name_a_model_directory(server, tmp_path):
    resolve_model("ipc").write(Location.parse(tmp_path))
    for name in (str(tmp_path), tmp_path.as_uri()):
        assert "one of ipc, selfpromer" in get_error_message(
            server.post_photo(create_photo(), model=name), 422
        )


def test_routing_and_form_errors_are_json(server):
    assert "'image'" in get_error_message(
        server.client.post("/v1/dehaze", files={"file": create_photo()}), 400
    )
    assert "pixels" in get_error_message(
        server.client.post("/v1/depth", content=create_photo("png", 2000, 3000)), 413
    )
    assert "use POST" in get_error_message(server.client.request("GET", "/", content=create_photo()), 400)
    assert "Method Not Allowed" in get_error_message(server.client.get("/v1/dehaze"), 405)
    for path in ("/docs", "/page/..%2Fgate.py", "/samples/CREDITS.md"):
        assert "Not Found" in get_error_message(server.client.get(path), 404)


def test_oversized_and_endless_uploads_do_not_grow_the_server(server):
    server.post_photo(itertools.repeat(MEGABYTE, 12))
    before = server.measure_memory_mb()
    declared = {"content": itertools.repeat(MEGABYTE, 11), "headers": {"Content-Length": "11000000"}}
    assert "10 MB" in get_error_message(server.client.post("/v1/dehaze", **declared), 413)
    try:
        assert "10 MB" in get_error_message(server.post_photo(itertools.repeat(MEGABYTE)), 413)
    except httpx.TransportError:  # the server hangs up, which may discard its answer unread
        assert server.read_metric('unhaze_requests_total{model="",route="/v1/dehaze",status="413"}')
    assert server.measure_memory_mb() - before < 50
    wait_until(lambda: server.read_metric("unhaze_upload_bytes") == 0, "the uploads to be let go")


def test_bad_requests_do_not_fail_concurrent_ones(server):
    bodies = [create_photo(seed=seed % 4) if seed % 3 else create_photo()[:900] for seed in range(24)]
    alone = {body: server.post_photo(body).content for body in set(bodies)}
    with ThreadPoolExecutor(12) as pool:
        responses = list(pool.map(server.post_photo, bodies))
    assert [response.status_code for response in responses] == [400, 200, 200] * 8
    assert [response.content for response in responses] == [alone[body] for body in bodies]


def test_stalled_uploads_occupy_no_replica(server):
    with ExitStack() as stack:
        for _ in range(64):  # more than the replicas and the queue take
            stack.enter_context(server.start_partial_upload(create_photo()))
        assert server.post_photo(create_photo()).status_code == 200


def test_photos_are_neither_stored_nor_logged(server):
    marker = b"a-private-photo"
    buffer = io.BytesIO()
    noise = np.random.default_rng(0).integers(150, 220, (1200, 1600, 3), np.uint8)
    Image.fromarray(noise).save(buffer, "jpeg", quality=98, comment=marker)
    assert buffer.tell() > 2**20  # the size at which form parsers turn to the disk
    for content in (buffer.getvalue(), buffer.getvalue()[:5000]):
        server.client.post("/v1/dehaze", files={"image": (marker.decode(), content)})
    logs = {
        file.path
        for process in server.list_processes()
        for file in process.open_files()
        if "/logs/" in file.path
    }
    assert logs
    assert subprocess.run(["grep", "-qF", marker, *logs, server.log], check=False).returncode == 1
    assert not [file for file in (server.log.parent / "tmp").rglob("*") if file.is_file()]


def test_a_reverse_proxy_on_loopback_does_not_publish_a_server_without_a_token(server):
    class ReverseProxy(BaseHTTPRequestHandler):
        def do_GET(self):
            response = server.client.get(self.path, headers={"X-Forwarded-For": self.client_address[0]})
            self.send_response_only(response.status_code)
            self.send_header("Content-Type", response.headers["content-type"])
            self.end_headers()
            self.wfile.write(response.content)

    with ThreadingHTTPServer(("127.0.0.1", 0), ReverseProxy) as proxy, ThreadPoolExecutor(1) as pool:
        pool.submit(proxy.serve_forever)
        try:
            response = httpx.get(f"http://127.0.0.1:{proxy.server_port}/v1/models", trust_env=False)
        finally:
            proxy.shutdown()
    assert "x-forwarded-for" in get_error_message(response, 403)
    assert "Host" in get_error_message(server.client.get("/metrics", headers={"Host": "photos.example"}), 403)


def test_every_port_is_on_loopback(server):
    listening = [
        (process.cmdline()[0], ipaddress.ip_address(connection.laddr.ip))
        for process in [psutil.Process(server.process.pid), *server.list_processes()]
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(listening) > 3
    assert not [
        entry for entry in listening if not (getattr(entry[1], "ipv4_mapped", None) or entry[1]).is_loopback
    ]


def test_the_command_prints_only_its_own_lines(server):
    assert server.log.read_text().splitlines() == [
        "Starting Ray and warming the models...",
        f"Serving at {server.url} (Ctrl+C stops it)",
    ]


@pytest.mark.parametrize(
    ("option", "message"),
    [("--host=0.0.0.0", "set UNHAZE_API_TOKEN, or pass --no-auth"), ("--port={}", "Address already in use")],
)
def test_an_invalid_host_or_port_exits_with_its_cause(option, message, monkeypatch):
    monkeypatch.delenv("UNHAZE_API_TOKEN", raising=False)
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        command = [sys.executable, "-m", "unhaze", "serve", "--port=0", option.format(taken.getsockname()[1])]
        process = subprocess.run(
            command, cwd=ROOT, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False
        )
    assert process.returncode == 2
    assert message in process.stderr.splitlines()[-1]


def test_a_proxy_that_dies_at_start_gives_a_clear_error(monkeypatch):
    """The failure is injected: whether Serve kills a slow proxy depends on timing."""
    from ray.exceptions import ActorDiedError

    from unhaze.serve import deployment

    def fail_to_start(*_arguments, **_keywords):
        raise ActorDiedError()

    monkeypatch.setattr(deployment, "_bind_application", lambda *_: None)
    monkeypatch.setattr(deployment.serve, "start", fail_to_start)
    with pytest.raises(ClusterError, match=r"Serve's HTTP proxy did not start: .*try again"):
        deployment.start_application(None, None, "127.0.0.1", 0, verbose=True)
