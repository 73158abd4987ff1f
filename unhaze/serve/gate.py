"""The middleware in Serve's proxy.

The proxy forwards a body as fast as it arrives, so a limit in a replica would not protect memory.
The middleware also buffers each upload before it requests a replica, so a slow client occupies none.
"""

import asyncio
import hmac
import math
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from unhaze.serve.access import AccessPolicy
from unhaze.serve.errors import HttpError
from unhaze.serve.metrics import Metrics
from unhaze.serve.status import find_deployment_problem
from unhaze.serve.uploads import UploadBuffers

PROXY_ENVIRONMENT = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.middleware"}
BODY_KEY = "unhaze.body"
"""The key of the body in the ASGI scope of a request that passed this middleware.

The scope is sent with the request, whereas `receive` would cost the replica a call to the proxy.
"""
MODEL_HEADER = "X-Unhaze-Model"
CAPACITY_HEADER = "X-Unhaze-Capacity"
"""How many photos may be queued or running at once. The middleware reads it from responses."""
DRAIN_VARIABLE = "UNHAZE_DRAIN_PATH"
"""Names a secret path. A request for it stops admission, and returns when none is in flight."""

# Serve acts on some headers of its own, which clients must not control.
_FORWARDED_HEADERS = (b"content-type", b"host", b"if-none-match", b"x-request-id")
_DOWNLOAD_TIMEOUT_SECONDS = 60
_LINGER_SECONDS = 5
_PROBE_TIMEOUT_SECONDS = 2
_QUEUE_FULL_MESSAGE = "the queue is full; try again shortly"


def middleware() -> list[Middleware]:
    """Serve calls this once in each proxy. Deployed configs refer to it by name."""
    return [
        Middleware(AdmissionMiddleware, AccessPolicy.from_environment(), UploadBuffers.from_environment())
    ]


class ResponseRecorder:
    """An ASGI `send` that records the response's status and headers."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.status, self.headers = 0, Headers()

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status, self.headers = message["status"], Headers(scope=message)
        await self._send(message)

    async def send_and_flush(self, last: Message) -> None:
        """Send the last chunk and wait until it is written, so that a shutdown cannot truncate it."""
        await self._send({**last, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(_DOWNLOAD_TIMEOUT_SECONDS):
                await self._send({"type": "http.response.body"})  # waits for the buffer to empty


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, access: AccessPolicy, uploads: UploadBuffers) -> None:
        self._app, self._access, self._uploads = app, access, uploads
        self._drain_path = os.environ.get(DRAIN_VARIABLE, "").encode()
        self._is_draining, self._in_flight_count, self._last_success_time = False, 0, -math.inf
        self._forwarded_count, self._capacity = 0, math.inf
        self._problem: str | None = None
        self._problem_time = -math.inf
        self._metrics = Metrics(lambda: self._in_flight_count, lambda: uploads.buffered_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        start_time, recorder = time.monotonic(), ResponseRecorder(send)
        try:
            if response := await self._build_local_response(scope):
                await response(scope, receive, recorder)
                return
            async with self._admit_request(Request(scope, receive)) as body:
                error = await self._forward_within_capacity(scope, body, receive, recorder)
            if error:
                await error.to_response()(scope, receive, recorder)
        except HttpError as early_error:
            await _reject_unread_request(early_error, receive, recorder)
        except ClientDisconnect:
            pass
        finally:
            model = recorder.headers.get(MODEL_HEADER, "")
            self._metrics.record_request(
                scope["path"], recorder.status or 499, model, time.monotonic() - start_time
            )

    async def _build_local_response(self, scope: Scope) -> Response | None:
        """Return a response if the request needs no replica."""
        if self._drain_path and hmac.compare_digest(scope["raw_path"], self._drain_path):
            self._is_draining = True
            while self._in_flight_count:
                await asyncio.sleep(0.05)
            return Response(status_code=204)
        self._access.check_request(scope)
        if scope["path"] == "/metrics":
            return self._metrics.build_response()
        if self._is_draining:
            raise HttpError(503, "the server is shutting down")
        # A busy server is healthy, so a probe must not wait in its queue.
        if (
            scope["path"] == "/healthz"
            and time.monotonic() - self._last_success_time < _PROBE_TIMEOUT_SECONDS
        ):
            return JSONResponse({"status": "ready"})
        return None

    @asynccontextmanager
    async def _admit_request(self, request: Request) -> AsyncIterator[bytearray]:
        self._in_flight_count += 1
        try:
            async with self._uploads.buffer_body(request) as body:
                yield body
        finally:
            self._in_flight_count -= 1

    async def _forward_within_capacity(
        self, scope: Scope, body: bytearray, receive: Receive, recorder: ResponseRecorder
    ) -> HttpError | None:
        """Serve's own limit leaks under heavy load: it omits requests that a replica rejects."""
        if scope["method"] == "POST" and self._forwarded_count >= self._capacity:
            return HttpError(429, _QUEUE_FULL_MESSAGE)
        self._forwarded_count += 1
        try:
            return await self._forward_request(scope, body, receive, recorder)
        finally:
            self._forwarded_count -= 1
            self._capacity = float(recorder.headers.get(CAPACITY_HEADER, self._capacity))

    async def _forward_request(
        self, scope: Scope, body: bytearray, receive: Receive, recorder: ResponseRecorder
    ) -> HttpError | None:
        """Return an error in place of Serve's own plain-text error, or if Serve sent no response."""
        serve_status = 0

        async def relay_message(message: Message) -> None:
            nonlocal serve_status
            if message["type"] == "http.response.start" and _is_serve_error(message):
                serve_status = message["status"]
            if not serve_status:
                is_last = message["type"] == "http.response.body" and not message.get("more_body")
                await (recorder.send_and_flush if is_last else recorder)(message)

        await self._app(
            {**scope, "headers": _select_forwarded_headers(scope), BODY_KEY: body}, receive, relay_message
        )
        if recorder.status == 200 and not scope["path"].startswith("/-/"):  # the proxy answers those itself
            self._last_success_time = time.monotonic()
        if recorder.status:
            return None
        if serve_status == 429:
            return HttpError(429, _QUEUE_FULL_MESSAGE)
        if serve_status:
            return HttpError(503, f"no replica is ready: {await self._explain_unavailability(scope)}")
        return HttpError(503, "the replica stopped before it answered; try again")

    async def _explain_unavailability(self, scope: Scope) -> str:
        """Query Serve's controller at most once in `_PROBE_TIMEOUT_SECONDS`, however many requests fail."""
        if time.monotonic() - self._problem_time > _PROBE_TIMEOUT_SECONDS:
            self._problem_time = time.monotonic()
            with suppress(Exception):  # the controller may be restarting
                self._problem = await asyncio.wait_for(
                    asyncio.to_thread(find_deployment_problem), _PROBE_TIMEOUT_SECONDS
                )
        if self._problem is None:
            return "the models may still be loading"
        try:
            self._access.check_client(scope)
        except HttpError:  # /healthz is public, and the message may name private paths
            return "the deployment has a problem, which `serve status` or a request with the token shows"
        return self._problem


def _select_forwarded_headers(scope: Scope) -> list[tuple[bytes, bytes]]:
    headers = [
        (name, value) for name, value in scope["headers"] if name in _FORWARDED_HEADERS and value.isascii()
    ]
    if scope["path"] == "/healthz":
        headers.append((b"x-request-timeout-seconds", b"%d" % _PROBE_TIMEOUT_SECONDS))
    return headers


def _is_serve_error(start: Message) -> bool:
    return start["status"] >= 400 and Headers(scope=start).get("content-type") != JSONResponse.media_type


async def _reject_unread_request(error: HttpError, receive: Receive, send: Send) -> None:
    """Respond, then close. Discard the body for a while first: many clients read only after sending."""
    response = error.to_response()
    response.headers["Connection"] = "close"
    await send({"type": "http.response.start", "status": error.status, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})
