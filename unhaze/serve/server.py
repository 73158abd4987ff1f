"""A server on this machine, with its own Ray cluster."""

import http.client
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import psutil

from unhaze.errors import ConfigError
from unhaze.inference.pytorch.devices import choose_device, choose_precision
from unhaze.platform.cluster import open_ray_session
from unhaze.serve.access import NO_AUTH_VARIABLE, AccessPolicy
from unhaze.serve.catalog import read_models
from unhaze.serve.config import ServeConfig
from unhaze.serve.gate import DRAIN_VARIABLE, PROXY_ENVIRONMENT
from unhaze.serve.uploads import MAX_UPLOAD_VARIABLE

TUNING = {
    # Nothing blocks the event loops, so Serve's extra threads would only add context switches.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # Photos go straight between proxy and replica, not by way of Ray's object store.
    "RAY_SERVE_PROXY_USE_GRPC": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": "2000000000",
    # Serve's control loop, at its default 10 Hz, is a measurable load on a small machine.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
    # On a busy machine, the defaults of 5 and 10 s make the controller kill a proxy that is only slow.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
}

_LOOPBACK_ADDRESSES = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@contextmanager
def start_server(
    config: ServeConfig, host: str, port: int, no_auth: bool, max_upload_mb: float, verbose: bool
) -> Iterator[str]:
    """Yield the server's URL once its models are warm. On exit, requests in flight are finished first.

    The environment, from which Ray's processes take their settings, is changed permanently.
    """
    host, port = _resolve_free_address(host, port)
    drain_path = f"/-/drain/{secrets.token_hex(16)}"
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        PROXY_ENVIRONMENT | TUNING | {DRAIN_VARIABLE: drain_path, MAX_UPLOAD_VARIABLE: str(max_upload_mb)}
    )
    if no_auth:
        os.environ[NO_AUTH_VARIABLE] = "1"
    AccessPolicy.from_environment().check_host(host)
    if config.device != "auto":  # fail before Ray starts
        choose_precision(config.precision, choose_device(config.device))
    models = read_models(config)

    with ExitStack() as cleanup, open_ray_session(verbose):
        from unhaze.serve.deployment import SHUTDOWN_TIMEOUT_SECONDS, start_application

        try:
            start_application(config, models, host, port, verbose)
            yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        finally:
            _drain_requests(_LOOPBACK_ADDRESSES.get(host, host), port, drain_path, SHUTDOWN_TIMEOUT_SECONDS)
            cleanup.callback(_kill_processes, psutil.Process().children(recursive=True))


def _resolve_free_address(host: str, port: int) -> tuple[str, int]:
    """Return the numeric address if it is free. Serve would silently share a port with another server."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.create_server(address, family=family) as probe:
            return probe.getsockname()[:2]
    except OSError as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error.strerror}") from None


def _drain_requests(host: str, port: int, path: str, timeout: float) -> None:
    """Serve's own shutdown would drop requests that are still uploading or queued."""
    with closing(http.client.HTTPConnection(host, port, timeout=timeout)) as connection, suppress(OSError):
        connection.request("POST", path)
        connection.getresponse()


def _kill_processes(processes: list[psutil.Process]) -> None:
    """Ray does not wait for its workers, and one that is still starting would outlive it."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
