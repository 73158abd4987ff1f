"""Connecting to a Ray cluster, or starting a local one that makes no external connections."""

import json
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import unhaze
from unhaze.errors import ClusterError, UnhazeError
from unhaze.platform.environment import (
    QUIET_ENVIRONMENT,
    disable_cloud_detection,
    disable_telemetry,
    override_environment,
)
from unhaze.threads import count_usable_cores

_PACKAGE_DIRECTORY = Path(unhaze.__file__).parent
# Ray's C++ core and Ray Data log on their own, whatever `ray.init` is told.
_QUIET_LOG_ENVIRONMENT = {
    "RAY_BACKEND_LOG_LEVEL": "fatal",
    "RAY_DATA_LOG_LEVEL": "CRITICAL",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}


@contextmanager
def open_ray_session(verbose: bool = False, **local_options: Any) -> Iterator[None]:
    """Reuse this process's Ray connection, or connect to `RAY_ADDRESS`, or start a local cluster.

    A submitted job has `RAY_ADDRESS` set. `local_options` go to `ray.init` for a local cluster only.
    Import `ray` inside this context: it reads some settings once, on import. In it, SIGTERM acts as Ctrl+C.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    disable_telemetry()
    log_options = {"logging_level": logging.INFO if verbose else logging.ERROR, "log_to_driver": verbose}
    address = os.environ.get("RAY_ADDRESS")
    log_environment = (
        {}
        if verbose
        else {name: value for name, value in _QUIET_LOG_ENVIRONMENT.items() if name not in os.environ}
    )
    session = (
        _connect_to_cluster(address, log_options)
        if address
        else _start_local_cluster(log_options | local_options)
    )
    with override_environment(log_environment), session, _treat_sigterm_as_interrupt():
        yield


def get_driver_node_options() -> dict[str, Any]:
    """Return actor options that pin an actor to the driver's node and reserve no CPU."""
    import ray

    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}


@contextmanager
def translate_ray_errors(advice: str = "") -> Iterator[None]:
    """Re-raise a worker's `UnhazeError` unchanged, and any other `RayError` as a `ClusterError`."""
    import ray

    try:
        yield
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), UnhazeError):
            raise cause from None
        raise ClusterError(f"Ray stopped the run: {str(error).strip().splitlines()[-1]}{advice}") from error


def is_in_job_working_directory(path: str | Path) -> bool:
    """Whether `path` is in a job's copy of its `--working-dir`, which Ray deletes after the job."""
    return "/runtime_resources/working_dir_files/" in Path(path).as_posix()


@contextmanager
def _connect_to_cluster(address: str, options: dict[str, Any]) -> Iterator[None]:
    _check_address_reachable(address)
    import ray

    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    # Workers run this copy of the package, whatever is installed on their nodes.
    # Ray refuses a second `py_modules`, so a job that has its own is left as it is.
    runtime_env = (
        {} if job.get("runtime_env", {}).get("py_modules") else {"py_modules": [str(_PACKAGE_DIRECTORY)]}
    )
    try:
        _init_ray(address, runtime_env=runtime_env, **options)
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        ray.shutdown()
        raise _build_connection_error(address, error) from None
    try:
        yield
    finally:
        ray.shutdown()


def _check_address_reachable(address: str) -> None:
    """Fail fast: `ray.init` retries an unreachable address for minutes."""
    if "://" in address:
        raise _build_connection_error(address, "give the head's HOST:PORT, or use `ray job submit`")
    try:
        if (parts := urlsplit(f"//{address}")).port:
            socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise _build_connection_error(address, error) from None


def _build_connection_error(address: str, reason: object) -> ClusterError:
    return ClusterError(f"cannot join the Ray cluster at {address} (RAY_ADDRESS): {reason}")


@contextmanager
def _start_local_cluster(options: dict[str, Any]) -> Iterator[None]:
    # Ray's socket paths must stay under about 100 bytes, which the user's TMPDIR may not allow.
    parent_directory = "/tmp" if os.path.isdir("/tmp") else None
    environment = QUIET_ENVIRONMENT | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: bind to loopback, look up no address
        "RAY_worker_niceness": "0",  # at Ray's 15, any other busy program starves the workers
        "RAY_AUTH_MODE": "token",
        # Ray keeps the first token that a process gives it.
        "RAY_AUTH_TOKEN": os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32)),
        "PYTHONPATH": os.pathsep.join(
            filter(None, [str(_PACKAGE_DIRECTORY.parent), os.environ.get("PYTHONPATH")])
        ),
    }
    with (
        tempfile.TemporaryDirectory(
            prefix="unhaze-", dir=parent_directory, ignore_cleanup_errors=True
        ) as home,
        override_environment(environment),
    ):
        import ray

        disable_cloud_detection(Path(home))
        # Workers get the user's HOME back, for credentials and caches.
        runtime_env = {"env_vars": {"HOME": str(Path.home())}}
        options = {"num_cpus": count_usable_cores(), "include_dashboard": False} | options
        try:
            with override_environment({"HOME": home}):
                _init_ray("local", runtime_env=runtime_env, _temp_dir=home, **options)
        except Exception as error:  # a start that takes over 30 s raises a plain Exception
            ray.shutdown()
            raise ClusterError(f"cannot start Ray on this machine: {error}") from error
        try:
            yield
        finally:
            ray.shutdown()


def _init_ray(address: str, **options: Any) -> None:
    """`ray.init`, with the C++ core's "Set ray log level" line removed from stderr."""
    import ray

    with tempfile.TemporaryFile() as captured, open(os.dup(2), "wb") as stderr:
        os.dup2(captured.fileno(), 2)
        try:
            ray.init(address, **options)
        finally:
            os.dup2(stderr.fileno(), 2)
            captured.seek(0)
            stderr.writelines(line for line in captured if b"Set ray log level" not in line)


@contextmanager
def _treat_sigterm_as_interrupt() -> Iterator[None]:
    """Starting Ray installs a handler that reports SIGTERM as a crash, with a dump of the stack."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
