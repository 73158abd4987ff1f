"""One server with a token and a short queue, through load, a crash and its end. The order matters."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from tests.cluster import TIMEOUT_SECONDS, wait_until
from tests.serve.support import create_photo, get_error_message, start_server_process
from unhaze.model_resolver import resolve_model
from unhaze.storage import Location
from unhaze.threads import count_usable_cores

pytestmark = pytest.mark.slow

TOKEN = "open-sesame"
LARGE = create_photo("png", 1000, 1500)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("guarded")
    resolve_model("ipc").write(Location.parse(directory / "night/model"))
    options = ["--model=night/model/", "--threads=1", "--max-replicas=2", "--max-queued=8"]
    with start_server_process(directory, *options, token=f"{TOKEN}\n") as started:
        (directory / "night/model/model.safetensors").unlink()  # later replicas must not need it
        yield started


@contextmanager
def generate_load(server, clients):
    """Yield the list to which the clients append their responses."""
    responses, stop = [], threading.Event()

    def call_until_stopped():
        while not stop.is_set():
            responses.append(response := server.post_photo(LARGE))
            stop.wait(0 if response.is_success else 0.5)

    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(call_until_stopped) for _ in range(clients)]
        try:
            yield responses
        finally:
            stop.set()
    for future in futures:
        future.result()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_the_api_needs_the_token_but_probes_and_the_page_do_not(server):
    with httpx.Client(base_url=server.url, timeout=TIMEOUT_SECONDS, trust_env=False) as anonymous_client:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": f"Basic {TOKEN}"}):
            refused = anonymous_client.post("/v1/dehaze", content=LARGE, headers=headers)
            assert "Bearer" in get_error_message(refused, 401)
            assert refused.headers["WWW-Authenticate"] == "Bearer"
        paths = {"/v1/models": 401, "/metrics": 401, "/-/routes": 401, "/healthz": 200, "/": 200}
        assert {path: anonymous_client.get(path).status_code for path in paths} == paths
    assert server.post_photo(create_photo()).headers["X-Unhaze-Model"] == "night"
    assert "one of night" in get_error_message(server.post_photo(create_photo(), model="ipc"), 422)


def test_the_page_asks_for_the_token(server, page):
    page.goto(server.url)
    page.get_by_label("API token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Wrong token")
    page.get_by_label("API token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Model")).to_have_value("night")
    page.locator("#photos button").first.click()
    expect(page.get_by_role("link", name="Download")).to_be_visible()


def test_a_killed_replica_is_replaced(server):
    with generate_load(server, 1) as responses:
        wait_until(lambda: responses, "a first response")
        killed = server.list_replicas()
        for replica in killed:
            replica.kill()
        wait_until(lambda: set(server.list_replicas()) - set(killed), "a new replica")
        seen = len(responses)
        wait_until(lambda: any(response.is_success for response in responses[seen + 1 :]), "its response")
    assert len({response.content for response in responses if response.is_success}) == 1
    for response in responses:
        assert response.is_success or (get_error_message(response, 503) and response.headers["Retry-After"])


def test_overload_is_refused_and_adds_a_replica(server):
    expected = server.post_photo(LARGE).content
    with generate_load(server, 24) as responses:
        wait_until(lambda: any(response.status_code == 429 for response in responses), "a refusal")
        wait_until(lambda: server.client.get("/healthz").is_success, "a probe to pass the queue")
        wait_until(lambda: len(server.list_replicas()) == min(2, count_usable_cores()), "a second replica")
    for response in responses:
        if response.is_success:
            assert response.content == expected
        else:
            assert "queue is full" in get_error_message(response, 429)
            assert response.headers["Retry-After"] == "1"


def test_sigterm_finishes_requests_in_flight_and_leaves_no_process(server):
    large_photo = create_photo("bmp", 2000, 3000)  # its response exceeds the socket buffers
    expected, started = server.post_photo(large_photo).content, server.list_processes()
    with server.start_partial_upload(large_photo) as finish_upload:
        wait_until(lambda: server.read_metric("unhaze_requests_in_flight") == 1, "the upload to begin")
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not server.client.get("/healthz").is_success, "admission to stop")
        assert "shutting down" in get_error_message(server.post_photo(create_photo()), 503)
        raw_response = finish_upload(seconds_before_reading=5)
    assert raw_response.startswith(b"HTTP/1.1 200") and raw_response.endswith(expected)
    assert server.process.wait(TIMEOUT_SECONDS) == 0
    wait_until(lambda: not any(map(is_alive, started)), "the last signals to land", seconds=10)
    assert server.log.read_text().endswith("Finishing the requests in flight...\n")
    assert "SIGTERM" not in server.log.read_text()
