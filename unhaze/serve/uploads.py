"""Buffering request bodies in memory, within limits on each one's size and rate, and on their total."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from unhaze.serve.errors import HttpError

MAX_UPLOAD_VARIABLE = "UNHAZE_MAX_UPLOAD_MB"
DEFAULT_LIMIT_MB = 64

_MEGABYTE = 1_000_000
_TOTAL_LIMIT_FACTOR = 8
_MIN_TOTAL_BYTES = 256 * _MEGABYTE
_MIN_BYTES_PER_SECOND = 16_000


class UploadBuffers:
    def __init__(self, limit_mb: float, idle_timeout_seconds: float = 20) -> None:
        self._max_bytes = int(limit_mb * _MEGABYTE)
        self._max_total_bytes = max(_TOTAL_LIMIT_FACTOR * self._max_bytes, _MIN_TOTAL_BYTES)
        self._idle_timeout_seconds = idle_timeout_seconds
        self.buffered_bytes = 0

    @classmethod
    def from_environment(cls) -> "UploadBuffers":
        return cls(float(os.environ.get(MAX_UPLOAD_VARIABLE, DEFAULT_LIMIT_MB)))

    @asynccontextmanager
    async def buffer_body(self, request: Request) -> AsyncIterator[bytearray]:
        """Yield the whole body. It counts towards `buffered_bytes` until the context exits."""
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            await self._read_body(request, body)
            yield body
        finally:
            self.buffered_bytes -= len(body)

    async def _read_body(self, request: Request, body: bytearray) -> None:
        first_deadline = asyncio.get_running_loop().time() + self._idle_timeout_seconds
        try:
            async with asyncio.timeout_at(first_deadline) as deadline:
                async for chunk in request.stream():
                    if chunk and request.method in ("GET", "HEAD"):  # these may come without a token
                        raise HttpError(400, f"a {request.method} request takes no body; use POST")
                    self._check_size(len(body) + len(chunk))
                    if self.buffered_bytes + len(chunk) > self._max_total_bytes:
                        raise HttpError(429, "the server holds too many uploads; try again shortly")
                    body += chunk
                    self.buffered_bytes += len(chunk)
                    # Enforce both the minimum average rate and the idle timeout.
                    rate_deadline = first_deadline + len(body) / _MIN_BYTES_PER_SECOND
                    deadline.reschedule(
                        min(rate_deadline, asyncio.get_running_loop().time() + self._idle_timeout_seconds)
                    )
        except TimeoutError:
            raise HttpError(408, "the upload stalled, or came too slowly") from None

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise HttpError(
                413, f"the upload is larger than this server's {self._max_bytes / _MEGABYTE:g} MB"
            )
