"""The rules that need no Ray: access, uploads, forms, names and sizing."""

import asyncio

import httpx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import PlainTextResponse

from tests.serve.support import create_photo, create_test_app, decode_pixels, get_error_message
from tests.support import create_hazy_scene
from unhaze.errors import ClusterError, ConfigError
from unhaze.inference.depth import open_depth_engine
from unhaze.model_resolver import resolve_depth_model, resolve_model
from unhaze.models.registry import load_model, pack_model
from unhaze.platform.resources import ClusterNodes, NodeGroup, WorkerPlan, plan_workers
from unhaze.serve.access import AccessPolicy
from unhaze.serve.catalog import parse_model_argument, read_models
from unhaze.serve.config import ServeConfig
from unhaze.serve.errors import HttpError
from unhaze.serve.forms import parse_body
from unhaze.serve.gate import AdmissionMiddleware
from unhaze.serve.sizing import build_resource_request
from unhaze.serve.uploads import UploadBuffers
from unhaze.storage import Location


@pytest.fixture(scope="module")
def app():
    return create_test_app("ipc")


def post_request(app, content=None, address="127.0.0.1", path="/v1/dehaze", **options):
    """A call in this process, as if it had arrived at `address`. No socket is opened."""

    async def send_request():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.post(f"http://{address}{path}", content=content, **options)

    return asyncio.run(send_request())


def test_without_a_token_only_loopback_is_served_unless_no_auth_is_set(app):
    local_server, open_server = (
        AdmissionMiddleware(app, AccessPolicy(no_auth=no_auth), UploadBuffers(1)) for no_auth in (False, True)
    )
    assert post_request(local_server, create_photo()).is_success
    assert "UNHAZE_API_TOKEN" in get_error_message(
        post_request(local_server, create_photo(), "192.0.2.1"), 401
    )
    assert post_request(open_server, create_photo(), "192.0.2.1").is_success


@pytest.mark.parametrize(
    "headers",
    [
        {"Forwarded": "for=192.0.2.1"},
        {"X-Forwarded-For": "127.0.0.1"},
        {"X-Forwarded-Proto": "https"},
        {"x-forwarded-prefix": ""},
        {"X-Real-IP": "192.0.2.1"},
        {"Via": "1.1 proxy"},
        *({"Host": host} for host in ("photos.example", "localhost.example:80", "127.0.0.1.example", "")),
        *({"Host": host} for host in ("notlocalhost", "example@localhost", "[::2]:8000", "0.0.0.0", "[")),
    ],
    ids=str,
)
def test_a_forwarded_or_rebound_request_needs_a_token_or_no_auth(app, headers):
    cause = get_error_message(
        post_request(
            AdmissionMiddleware(app, AccessPolicy(), UploadBuffers(1)), create_photo(), headers=headers
        ),
        403,
    )
    assert "UNHAZE_API_TOKEN" in cause and "--no-auth" in cause
    assert post_request(
        AdmissionMiddleware(app, AccessPolicy(no_auth=True), UploadBuffers(1)),
        create_photo(),
        headers=headers,
    ).is_success
    authorized = headers | {"Authorization": "Bearer secret"}
    assert post_request(
        AdmissionMiddleware(app, AccessPolicy("secret"), UploadBuffers(1)), create_photo(), headers=authorized
    ).is_success


@pytest.mark.parametrize(
    "host", ["localhost", "LOCALHOST.:80", "app.localhost", "127.0.1.1:8000", "[::1]:80"]
)
def test_loopback_host_names_need_no_token(app, host):
    assert post_request(
        AdmissionMiddleware(app, AccessPolicy(), UploadBuffers(1)), create_photo(), headers={"Host": host}
    ).is_success


def test_no_auth_does_not_disable_a_token(app):
    assert get_error_message(
        post_request(
            AdmissionMiddleware(app, AccessPolicy("secret", no_auth=True), UploadBuffers(1)), create_photo()
        ),
        401,
    )


def test_a_replica_rejects_requests_that_bypass_the_middleware(app):
    assert "controller_options" in get_error_message(post_request(app, create_photo()), 503)


def test_an_unexpected_failure_names_its_kind_and_nothing_else(app, monkeypatch):
    monkeypatch.setattr("unhaze.serve.routes.process_bytes", lambda *_: {}["/a/private/path"])
    cause = get_error_message(
        post_request(AdmissionMiddleware(app, AccessPolicy(), UploadBuffers(1)), create_photo()), 500
    )
    assert "KeyError" in cause and "private" not in cause


def test_requests_past_the_reported_capacity_get_429(app):
    async def send_burst():
        transport = httpx.ASGITransport(AdmissionMiddleware(app, AccessPolicy(), UploadBuffers(1)))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            await client.post("/v1/dehaze", content=create_photo())
            return await asyncio.gather(
                *(client.post("/v1/dehaze", content=create_photo()) for _ in range(5))
            )

    assert [response.status_code for response in asyncio.run(send_burst())] == [200, 200, 200, 429, 429]


def test_a_slow_upload_times_out(app):
    async def send_slowly():
        for _ in range(100):
            yield b"x"
            await asyncio.sleep(0.01)

    uploads = UploadBuffers(1, idle_timeout_seconds=0.1)
    assert "too slowly" in get_error_message(
        post_request(AdmissionMiddleware(app, AccessPolicy(), uploads), send_slowly()), 408
    )
    assert uploads.buffered_bytes == 0


def test_all_uploads_together_are_limited(app):
    uploads = UploadBuffers(100)
    uploads.buffered_bytes = 800_000_000 - 10
    assert "too many uploads" in get_error_message(
        post_request(AdmissionMiddleware(app, AccessPolicy(), uploads), create_photo()), 429
    )


def test_options_in_form_fields_act_as_they_do_in_the_query(app):
    server, options = (
        AdmissionMiddleware(app, AccessPolicy(), UploadBuffers(1)),
        {"format": "png", "force": "true"},
    )
    expected = post_request(server, create_photo(), params=options | {"strength": 0.5})
    unrelated = {"filename": "a.jpg", "note": "text", "quality": ""}
    response = post_request(
        server, files={"image": create_photo()}, data=options | unrelated, params={"strength": 0.5}
    )
    assert (response.headers["content-type"], response.content) == ("image/png", expected.content)
    assert response.headers["X-Unhaze-Status"] == "done"
    assert (
        post_request(server, files={"image": create_photo()}, data={"strength": "0"}).content
        == create_photo()
    )


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("/v1/dehaze", {"strength": "3"}, "strength: Input should be less"),
        ("/v1/dehaze", {"strenght": "0"}, "strenght: unknown option"),
        ("/v1/dehaze", {"Strip-Metadata": "1"}, "Strip-Metadata: unknown option"),
        ("/v1/dehaze", {"render": "decode"}, "render: unknown option"),
        ("/v1/dehaze", {"model": "absent"}, "model must be one of"),
        ("/v1/dehaze", {"steps": ["1", "2"]}, "steps: given twice"),
        ("/v1/dehaze?steps=1", {"steps": "2"}, "steps: given twice"),
        ("/v1/depth", {"model": "ipc"}, "model: unknown option"),
    ],
)
def test_an_invalid_option_in_a_form_field_is_refused(app, path, fields, cause):
    server = AdmissionMiddleware(app, AccessPolicy(), UploadBuffers(1))
    assert cause in get_error_message(
        post_request(server, path=path, files={"image": create_photo()}, data=fields), 422
    )


def test_depth_comes_from_the_configured_model(tmp_path):
    model = resolve_depth_model("depth")
    for parameter in (estimator := load_model(model)).parameters():
        parameter.data *= 0.9
    pack_model(estimator).write(Location.parse(tmp_path))
    server = AdmissionMiddleware(
        create_test_app("ipc", depth_model=str(tmp_path)), AccessPolicy(), UploadBuffers(1)
    )
    response = post_request(server, create_photo("png"), path="/v1/depth")
    assert response.headers["X-Unhaze-Model-Hash"] == resolve_model(tmp_path).digest != model.digest
    assert np.array_equal(
        decode_pixels(response.content), open_depth_engine(tmp_path).nearness(create_hazy_scene())
    )


def test_health_names_a_failed_deployments_cause_to_authorized_clients_only(monkeypatch):
    async def get_health(**headers):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(server)) as client:
            return get_error_message(await client.get("http://127.0.0.1/healthz", headers=headers), 503)

    monkeypatch.setattr("unhaze.serve.gate.find_deployment_problem", lambda: "ModelError: /private/path")
    server = AdmissionMiddleware(
        PlainTextResponse("Path not found", 404), AccessPolicy("secret"), UploadBuffers(1)
    )
    assert "ModelError: /private/path" in asyncio.run(get_health(authorization="Bearer secret"))
    assert "serve status" in (cause := asyncio.run(get_health())) and "private" not in cause


@given(st.binary(min_size=1), st.text())
def test_form_parsing_preserves_the_photo_bytes(content, file_name):
    form = httpx.Request("POST", "/", files={"image": (file_name, content)})
    assert parse_body(form.read(), form.headers["content-type"]) == (content, [])


@given(st.data())
def test_a_truncated_or_corrupt_form_is_parsed_or_gets_400(data):
    form = httpx.Request(
        "POST", "/", files={"image": b"photo"}, headers={"Content-Type": "multipart/form-data; boundary=b"}
    )
    body = form.read()
    garbled = body[: data.draw(st.integers(0, len(body)))] + data.draw(st.binary(max_size=20))
    try:
        assert parse_body(garbled, form.headers["content-type"])[0].startswith(b"photo")
    except HttpError as error:
        assert error.status == 400


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ("ipc", "ipc"),
        ("fog=runs/7/model", "fog"),
        ("runs/night/model/", "night"),
        ("runs/lr=1/v2", "v2"),
        ("s3://models/drone", "drone"),
        ("models:/dz@champion", "dz"),
        ("models:/dz/3", "dz"),
        ("~/my modèl\r\n", "my-mod-l"),
    ],
)
def test_a_model_is_named_after_its_source(choice, name):
    assert parse_model_argument(choice) == (name, choice.removeprefix("fog="))


def test_two_models_cannot_share_a_name():
    with pytest.raises(ConfigError, match="NAME=selfpromer"):
        read_models(ServeConfig(("ipc", "ipc=selfpromer")))


@pytest.mark.parametrize(
    ("options", "nodes", "expected"),
    [
        ({}, [{"CPU": 2}], WorkerPlan(1, 2, 0)),
        ({}, [{"CPU": 6}], WorkerPlan(2, 3, 0)),
        ({}, [{}, {"CPU": 16}, {"CPU": 8}], WorkerPlan(6, 4, 0)),
        ({"min_replicas": 2}, [{"CPU": 2}], WorkerPlan(2, 1, 0)),
        ({}, [{"CPU": 4}, {"CPU": 64, "GPU": 2}], WorkerPlan(2, 16, 1)),
        ({"device": "cpu"}, [{"CPU": 8, "GPU": 1}], WorkerPlan(2, 4, 0)),
        ({"precision": "int8"}, [{"CPU": 8, "GPU": 1}], WorkerPlan(2, 4, 0)),
        ({"device": "cuda", "threads": 7, "max_replicas": 4}, [{}], WorkerPlan(1, 7, 1)),
    ],
)
def test_replicas_fit_the_cluster(options, nodes, expected):
    request = build_resource_request(ServeConfig(**options))
    assert plan_workers(request, ClusterNodes(list(map(NodeGroup, nodes)))) == expected


def test_replicas_that_could_never_start_are_refused():
    with pytest.raises(ClusterError, match="cannot give 1 worker with 8 CPUs"):
        plan_workers(build_resource_request(ServeConfig(threads=8)), ClusterNodes([NodeGroup({"CPU": 2})]))
