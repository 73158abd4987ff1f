"""Prometheus metrics. They are kept in the proxy, which also sees the requests that it refuses."""

from collections.abc import Callable

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
)
from starlette.responses import Response

# All other paths share one label, or clients could create unlimited series.
_ROUTES = ("/v1/dehaze", "/v1/depth", "/v1/models", "/healthz")
_DURATION_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, get_in_flight_count: Callable[[], int], get_buffered_bytes: Callable[[], int]) -> None:
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "unhaze_requests", "Requests answered.", ["route", "status", "model"], registry=registry
        )
        self._seconds = Histogram(
            "unhaze_request_seconds",
            "Time from first byte in to last byte out, for requests that succeeded.",
            ["route"],
            buckets=_DURATION_BUCKETS,
            registry=registry,
        )
        for name, description, get_value in (
            (
                "unhaze_requests_in_flight",
                "Requests that are uploading, queued or running.",
                get_in_flight_count,
            ),
            ("unhaze_upload_bytes", "Bytes of uploads in the proxy's memory.", get_buffered_bytes),
        ):
            Gauge(name, description, registry=registry).set_function(get_value)

    def record_request(self, path: str, status: int, model: str, seconds: float) -> None:
        route = path if path in _ROUTES else "other"
        self._requests.labels(route, status, model).inc()
        if status < 400:
            self._seconds.labels(route).observe(seconds)

    def build_response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
