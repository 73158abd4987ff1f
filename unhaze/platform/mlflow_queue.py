"""MLflow calls, made in order on a background thread, so that an outage never blocks the caller."""

import threading
import time
from collections.abc import Callable
from functools import cached_property
from queue import SimpleQueue
from typing import TYPE_CHECKING

from unhaze.platform.tracking import create_client, describe_mlflow_error

if TYPE_CHECKING:
    from mlflow import MlflowClient

_RETRY_INTERVAL_SECONDS = 5
_OUTAGE_FLUSH_TIMEOUT_SECONDS = 10
_FLUSH_TIMEOUT_SECONDS = 60


class MlflowCallQueue:
    """A call is retried for as long as the server is unreachable. One that it rejects twice is dropped."""

    def __init__(self, uri: str, warn: Callable[[str], None]) -> None:
        self._uri, self._warn = uri, warn
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._closing = threading.Event()
        self._is_server_down = self._is_flushed = False
        self._last_completion_time = 0.0
        self._thread = threading.Thread(target=self._run_calls, name="mlflow-calls", daemon=True)
        self._thread.start()

    @cached_property
    def client(self) -> "MlflowClient":
        return create_client(self._uri)

    def enqueue_call(self, call: Callable[[], object]) -> None:
        """`call` must be idempotent, since it may be retried."""
        self._calls.put(call)

    def close(self) -> bool:
        """Wait for as long as calls keep completing. Return whether the queue was flushed."""
        self._calls.put(None)
        self._closing.set()
        start_time = time.monotonic()
        while self._thread.is_alive():
            timeout = _OUTAGE_FLUSH_TIMEOUT_SECONDS if self._is_server_down else _FLUSH_TIMEOUT_SECONDS
            if time.monotonic() - max(start_time, self._last_completion_time) > timeout:
                break
            self._thread.join(0.5)
        return self._is_flushed

    def _run_calls(self) -> None:
        self._is_flushed = all(self._run_with_retries(call) for call in iter(self._calls.get, None))

    def _run_with_retries(self, call: Callable[[], object]) -> bool:
        was_rejected = False
        while True:
            is_last_attempt = self._closing.is_set()
            try:
                call()
                break
            except Exception as error:  # each of MLflow's stores has its own exception classes
                cause = describe_mlflow_error(error)
            if self._is_server_reachable():
                if was_rejected:
                    self._warn(f"MLflow refused a record: {cause}")
                    break
                was_rejected = True
                continue
            if not self._is_server_down:
                self._is_server_down = True
                self._warn(f"MLflow cannot be reached ({cause}); records are queued while training continues")
            if is_last_attempt:
                return False
            self._closing.wait(_RETRY_INTERVAL_SECONDS)
        self._is_server_down, self._last_completion_time = False, time.monotonic()
        return True

    def _is_server_reachable(self) -> bool:
        try:
            self.client.search_experiments(max_results=1)
        except Exception:
            return False
        return True
