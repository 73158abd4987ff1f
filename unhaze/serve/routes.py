"""The API routes of a replica."""

import asyncio
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from unhaze import images
from unhaze.media.process import process_bytes
from unhaze.options import DehazeOptions, FileOptions, build_option_group
from unhaze.serve.catalog import Catalog
from unhaze.serve.forms import parse_body
from unhaze.serve.gate import BODY_KEY, CAPACITY_HEADER, MODEL_HEADER
from unhaze.serve.schema import (
    DehazeQuery,
    EmptyQuery,
    ServedModels,
    describe_photo_operation,
    merge_form_fields,
)

PhotoHandler = Callable[[bytes, dict[str, Any]], Response]
"""From a photo and the request's validated options to the response."""


def create_api_router(
    catalog: Catalog, executor: ThreadPoolExecutor, max_pixels: int, get_capacity: Callable[[], int]
) -> APIRouter:
    router = APIRouter()

    async def run_handler(handler: PhotoHandler, request: Request, query: EmptyQuery) -> Response:
        """All that touches the body runs in a worker thread, which keeps the event loop free."""

        def handle_request() -> Response:
            start_time = time.perf_counter()
            content, fields = parse_body(bytes(request.scope[BODY_KEY]), request.headers.get("content-type"))
            response = handler(content, merge_form_fields(query, request.query_params, fields).model_dump())
            response.headers["X-Unhaze-Time-Ms"] = f"{1000 * (time.perf_counter() - start_time):.1f}"
            return response

        response = await asyncio.wrap_future(executor.submit(handle_request))
        response.headers.update({CAPACITY_HEADER: str(get_capacity()), "Cache-Control": "no-store"})
        return response

    def dehaze_photo(content: bytes, values: dict[str, Any]) -> Response:
        name = values["model"] or catalog.default_name
        options = build_option_group(DehazeOptions, values)
        file_options = build_option_group(FileOptions, values | {"max_pixels": max_pixels})
        result = process_bytes(catalog.get_engine(name), content, options, file_options).raise_for_error()
        headers = _build_model_headers(name, catalog.hashes[name])
        headers |= {"X-Unhaze-Status": result.status, "X-Unhaze-Haze-Removed": f"{result.haze_removed:.4f}"}
        if result.notes:
            headers["X-Unhaze-Notes"] = json.dumps(result.notes)  # escapes all that a header cannot hold
        return Response(result.content, headers=headers, media_type=images.MEDIA_TYPES[str(result.format)])

    def estimate_depth(content: bytes, _: dict[str, Any]) -> Response:
        result = process_bytes(catalog.depth_engine, content, file_options=FileOptions(max_pixels=max_pixels))
        headers = _build_model_headers("depth", catalog.depth_hash)
        return Response(result.raise_for_error().content, headers=headers, media_type="image/png")

    # FastAPI derives each operation's ID, and so a generated client's method names, from `name`.
    @router.post("/v1/dehaze", name="dehaze", **describe_photo_operation(*images.MEDIA_TYPES))
    async def post_dehaze(request: Request, query: Annotated[DehazeQuery, Query()]) -> Response:
        """The photo without its haze, in the same format and with its metadata."""
        return await run_handler(dehaze_photo, request, query)

    @router.post("/v1/depth", name="depth", **describe_photo_operation("png"))
    async def post_depth(request: Request, query: Annotated[EmptyQuery, Query()]) -> Response:
        """The photo's relative depth, as a 16-bit grey PNG in which near is bright."""
        return await run_handler(estimate_depth, request, query)

    @router.get("/v1/models", name="models", response_model=ServedModels)
    async def list_models() -> object:
        """The models that the option `model` may name."""
        return {"models": catalog.describe_models()}

    @router.get("/healthz", name="health")
    async def get_health() -> dict[str, str]:
        """200 once a replica's models are warm. Until then, 503 with the cause. Needs no token."""
        return {"status": "ready"}

    return router


def _build_model_headers(name: str, digest: str) -> dict[str, str]:
    return {MODEL_HEADER: name, "X-Unhaze-Model-Hash": digest}
