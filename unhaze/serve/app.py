"""A replica's ASGI app: the API and the page, with every error as JSON."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

import unhaze
from unhaze.errors import (
    ConfigError,
    ImageError,
    ImageTooLargeError,
    MissingExtraError,
    UnsupportedImageError,
)
from unhaze.serve.catalog import Catalog
from unhaze.serve.errors import HttpError
from unhaze.serve.gate import BODY_KEY
from unhaze.serve.pages import create_page_router
from unhaze.serve.routes import create_api_router
from unhaze.serve.schema import API_DESCRIPTION, build_validation_error

_ERROR_STATUSES = {  # subclasses come before their bases
    ImageTooLargeError: 413,
    UnsupportedImageError: 415,
    MissingExtraError: 415,
    ImageError: 400,
    ConfigError: 422,
}
_MISSING_MIDDLEWARE_MESSAGE = (
    "Serve was started on this cluster without unhaze's middleware, which enforces the token and the limits: "
    "run `serve shutdown`, and deploy with the controller_options of infra/serve.yaml"
)


def create_app(
    catalog: Catalog, thread_count: int, max_pixels: int, get_capacity: Callable[[], int]
) -> FastAPI:
    app = FastAPI(
        title="unhaze", description=API_DESCRIPTION, version=unhaze.__version__, docs_url=None, redoc_url=None
    )
    app.include_router(create_api_router(catalog, ThreadPoolExecutor(thread_count), max_pixels, get_capacity))
    # The proxy checks the token, so FastAPI does not know of it.
    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"token": []}, {}]
    app.include_router(create_page_router(schema))
    app.openapi = lambda: schema  # type: ignore[method-assign]
    app.add_exception_handler(RequestValidationError, _handle_validation_error)
    app.add_exception_handler(HTTPException, _handle_routing_error)
    app.add_middleware(_ErrorMiddleware)
    return app


class _ErrorMiddleware:
    """Rejects requests that bypassed `AdmissionMiddleware`, and turns every exception into a response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] != "lifespan" and BODY_KEY not in scope:
                raise HttpError(503, _MISSING_MIDDLEWARE_MESSAGE)
            await self._app(scope, receive, send)
        except Exception as error:
            await _convert_to_http_error(error).to_response()(scope, receive, send)


def _convert_to_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, MemoryError):
        return HttpError(503, "the server ran out of memory; try again, or send a smaller photo")
    for error_class, status in _ERROR_STATUSES.items():
        if isinstance(error, error_class):
            return HttpError(status, str(error))
    logging.getLogger("ray.serve").error("a request failed", exc_info=error)
    return HttpError(500, f"the server failed with {type(error).__name__}; its log has the details")


async def _handle_validation_error(_: Request, error: Any) -> Response:
    return build_validation_error(error.errors()).to_response()


async def _handle_routing_error(request: Request, error: Any) -> Response:
    response = HttpError(
        error.status_code, f"{error.detail}: {request.method} {request.url.path}"
    ).to_response()
    response.headers.update(error.headers or {})
    return response
