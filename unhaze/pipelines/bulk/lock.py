"""One run at a time in a destination: a lease that works on disks and object stores alike.

The holder is the owner of the highest-numbered file in `_unhaze/lock/`, which is created exclusively and
rewritten every few seconds. A run takes over from a dead one by creating the next number, so that only one of
several contenders wins. No clocks are compared.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from typing import Any, Self

import psutil

from unhaze.errors import StorageError
from unhaze.storage import FileAlreadyExistsError, Location, MissingFileError

_RENEWAL_SECONDS = 5.0
_EXPIRY_SECONDS = 30.0


class DestinationLock:
    """A context manager. Entering raises `StorageError`, naming the holder, if another run is alive."""

    def __init__(self, metadata_directory: Location, print_note: Callable[[str], None]) -> None:
        self._destination, self._directory = metadata_directory.parent, metadata_directory / "lock"
        self._print_note = print_note
        self._owner = {
            "host": socket.gethostname(),
            "pid_namespace": os.path.realpath("/proc/self/ns/pid").rpartition("/")[2],
            "pid": os.getpid(),
            "process_start_time": psutil.Process().create_time(),
            "since": datetime.now(UTC).isoformat(sep=" "),
        }
        self._file = self._directory
        self._is_released, self._is_lost = threading.Event(), threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_until_released, daemon=True)

    def __enter__(self) -> Self:
        previous_names = self._list_names()
        if previous_names:
            self._wait_until_expired(self._directory / previous_names[-1])
        self._file = self._directory / f"{int(previous_names[-1]) + 1 if previous_names else 1:06d}"
        try:
            self._file.write(self._encode_lease(0), exclusive=True)
        except FileAlreadyExistsError:
            # A retried request conflicts with its own first attempt if only the response was lost.
            if (lease := _read_lease(self._file)) != json.loads(self._encode_lease(0)):
                raise self._build_busy_error(lease) from None
        self._directory.delete_keys(previous_names)
        self._renewal_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_released.set()
        self._renewal_thread.join()
        with suppress(StorageError):  # the lease then expires
            if self._is_holder():
                self._file.delete()

    def raise_if_lost(self, refresh: bool = False) -> None:
        """A run that was suspended past the expiry may have been replaced. `refresh` asks the store now."""
        if self._is_lost.is_set() or (refresh and not self._is_holder()):
            raise StorageError(f"another run has taken over {self._destination}; this one has stopped")

    def _wait_until_expired(self, file: Location) -> None:
        if (lease := _read_lease(file)) is None:
            return
        if all(lease.get(key) == self._owner[key] for key in ("host", "pid_namespace")):
            if _is_process_alive(lease["pid"], lease["process_start_time"]):
                raise self._build_busy_error(lease)
            return
        self._print_note(
            f"waiting up to {_EXPIRY_SECONDS:g} s to see whether {_describe_run(lease)} is alive"
        )
        deadline = time.monotonic() + _EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_RENEWAL_SECONDS / 5)
            if (current_lease := _read_lease(file)) is None:
                return
            if current_lease != lease:
                raise self._build_busy_error(lease)

    def _renew_until_released(self) -> None:
        for renewal_count in count(1):
            if self._is_released.wait(_RENEWAL_SECONDS):
                return
            with suppress(StorageError):  # the next renewal may succeed
                if not self._is_holder():
                    self._is_lost.set()
                    return
                self._file.write(self._encode_lease(renewal_count))

    def _is_holder(self) -> bool:
        lease = _read_lease(self._file) or {}
        return self._owner.items() <= lease.items() and self._list_names()[-1:] == [self._file.name]

    def _list_names(self) -> list[str]:
        return list(filter(str.isdecimal, self._directory.list_keys()))

    def _encode_lease(self, renewal_count: int) -> bytes:
        return json.dumps(self._owner | {"renewal_count": renewal_count}).encode()

    def _build_busy_error(self, lease: dict[str, Any] | None) -> StorageError:
        return StorageError(
            f"{_describe_run(lease or {})} is writing to {self._destination}; "
            "wait for it to end, or choose another destination"
        )


def _read_lease(file: Location) -> dict[str, Any] | None:
    """Return `None` if `file` is gone, and no fields if a power failure has truncated it."""
    try:
        return dict(json.loads(file.read()))
    except MissingFileError:
        return None
    except (ValueError, TypeError):
        return {}


def _describe_run(lease: dict[str, Any]) -> str:
    if not lease:
        return "another run"
    return f"the run of process {lease['pid']} on {lease['host']}, started at {lease['since'][:19]} UTC,"


def _is_process_alive(process_id: int, start_time: float) -> bool:
    """`start_time` detects a reused ID. It shifts slightly when the system clock is adjusted."""
    try:
        process = psutil.Process(process_id)
        return abs(process.create_time() - start_time) < 5 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
