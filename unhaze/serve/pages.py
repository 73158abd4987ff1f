"""The page at `/`, its static files, and the sample photos."""

import mimetypes
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastapi import APIRouter, HTTPException, Response

from unhaze import sample_photos
from unhaze.serve.documents import render_api_reference, render_markdown_page

_PAGE_DIRECTORY = Path(__file__).parent / "page"
_PAGE_POLICY = "default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'"
_DOCUMENT_POLICY = "frame-ancestors 'none'"  # the rest is in each document's <meta> element


def create_page_router(openapi_schema: Mapping[str, Any]) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    # All files are read here, so no part of a request is ever used as a path.
    static_files = {file.name: file.read_bytes() for file in _PAGE_DIRECTORY.iterdir()}
    samples = {file.name: file.read_bytes() for file in sample_photos.PHOTOS}
    documents = {
        "api.html": render_api_reference(openapi_schema),
        "credits.html": render_markdown_page(sample_photos.CREDITS.read_text("utf-8")),
    }

    @router.api_route("/", methods=["GET", "HEAD"])
    async def get_index() -> Response:
        return _build_response(static_files, "index.html")

    @router.get("/page/{name}")
    async def get_page_file(name: str) -> Response:
        if name in documents:
            return _build_response(documents, name, _DOCUMENT_POLICY)
        return _build_response(static_files, name)

    @router.get("/samples")
    async def list_samples() -> list[str]:
        return list(samples)

    @router.get("/samples/{name}")
    async def get_sample(name: str) -> Response:
        return _build_response(samples, name)

    return router


def _build_response(files: Mapping[str, bytes], name: str, policy: str = _PAGE_POLICY) -> Response:
    if name not in files:
        raise HTTPException(404)
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"}
    return Response(files[name], headers=headers, media_type=mimetypes.guess_type(name)[0])
