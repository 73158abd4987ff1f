"""The actor that reads, dehazes and writes. Only keys come in and only ledger rows go out."""

import faulthandler
import json
import os
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import ray

from unhaze.errors import DeviceError, StorageError
from unhaze.inference.depth import open_depth_engine
from unhaze.inference.engine import Engine
from unhaze.media.companions import Companion, write_depth_companion
from unhaze.media.process import process_file
from unhaze.media.result import FileResult
from unhaze.media.streams import FileTarget
from unhaze.models.weights import StoredModel
from unhaze.outputs import OutputConflictError, OutputWriter, build_output_key
from unhaze.pipelines.bulk.destination import check_links
from unhaze.pipelines.bulk.job import BulkJob
from unhaze.pipelines.bulk.ledger import JobRecord, Ledger, Row, build_table
from unhaze.platform.resources import WorkerPlan
from unhaze.storage import Entry, Location
from unhaze.threads import limit_library_threads, reuse_freed_memory

_MAX_ISOLATED_ATTEMPTS = 2
_WATCHDOG_GRACE_SECONDS = 30
_SYNC_INTERVAL_SECONDS = 0.25


@dataclass(frozen=True)
class WorkerConfig:
    """The models are sent as bytes, because a node may not see their directories."""

    job: BulkJob
    job_record: JobRecord
    source_root: Location
    model: StoredModel
    depth_model: StoredModel | None
    run_number: int


class Worker:
    """Processes one batch at a time. Extra threads read and write while the others compute."""

    def __init__(self, config: WorkerConfig, plan: WorkerPlan, coordinator: Any) -> None:
        limit_library_threads(1)
        reuse_freed_memory()
        self._config, self._job, self._coordinator = config, config.job, coordinator
        self._real_directories = config.source_root.resolved, config.job.destination.resolved
        self._ledger = Ledger(self._job.destination)
        self._engine = Engine(config.model, replace(self._job.runtime, device=self._select_device(plan)))
        self._companions: list[Companion] = []
        if config.depth_model:
            depth_engine = open_depth_engine(config.depth_model, self._select_device(plan))
            self._companions.append(partial(write_depth_companion, depth_engine))
        # Threads that wait for the GPU leave their cores free, and their images run as one batch.
        slot_count = plan.thread_count * (2 if self._engine.device_type == "cuda" else 1)
        self._compute_slots = threading.Semaphore(slot_count)
        self._executor = ThreadPoolExecutor(2 * slot_count + 2)
        self._has_seen_destination = False
        self._deadline = 0.0
        # The first call is slow, and would distort the estimate that `--limit` prints.
        self._engine.dehaze(np.full((64, 64, 3), 128, np.uint8), options=self._job.options)
        ray.get(coordinator.register_worker.remote())

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        self._check_destination()
        entries = [Entry(*fields) for fields in json.loads(batch["entries"])]
        if ray.get(self._coordinator.start_batch.remote(int(batch["index"]))):
            try:
                rows = self._process_entries(entries)
            except TimeoutError:
                _exit_process()
        else:  # a worker died during this batch, and one of its images may be the cause
            rows = [self._process_in_isolation(entry) for entry in entries]
        return self._ledger.add_part(self._config.run_number, "batch", build_table(rows))._asdict()

    def _select_device(self, plan: WorkerPlan) -> str:
        """Ray does not hide GPUs from a worker that reserves none. One that has a GPU keeps `auto`."""
        return self._job.runtime.device if plan.gpus else plan.device

    def _check_destination(self) -> None:
        if not (self._has_seen_destination or self._ledger.job_file.exists()):
            raise StorageError(
                f"a worker cannot see {self._job.destination}; on a cluster, use a bucket or a shared disk"
            )
        self._has_seen_destination = True

    def _process_in_isolation(self, entry: Entry) -> Row:
        attempt_count, stored_row = ray.get(self._coordinator.start_isolated_attempt.remote(entry.key))
        if stored_row is not None:
            return Row(**stored_row)
        if attempt_count >= _MAX_ISOLATED_ATTEMPTS:
            return self._build_failed_row(
                entry, "its worker crashed or was killed in each attempt", "worker_crash"
            )
        try:
            return self._store_result(*self._process_entries([entry]))
        except TimeoutError:
            self._store_result(
                self._build_failed_row(entry, f"timed out after {self._job.timeout:g} s", "timeout")
            )
            _exit_process()

    def _store_result(self, row: Row) -> Row:
        ray.get(self._coordinator.store_result.remote(row.key, row._asdict()))
        return row

    def _process_entries(self, entries: Sequence[Entry]) -> list[Row]:
        """Return once the results are durable. Raises `TimeoutError` if none progresses for `job.timeout`."""
        writer = OutputWriter(
            self._job.destination,
            overwrite=self._job.overwrite,
            temporary_directory=self._ledger.temporary_directory,
            accept_identical=self._config.job_record.has_unrecorded_results,
        )
        self._extend_deadline()  # before any image starts: one that hangs with the GIL allows no later call
        try:
            futures = [self._executor.submit(self._process_entry, entry, writer) for entry in entries]
            while wait(futures, _SYNC_INTERVAL_SECONDS).not_done:
                if time.monotonic() >= self._deadline:
                    raise TimeoutError
                writer.sync_written_files()  # while other threads compute, so that little is left at the end
        finally:
            faulthandler.cancel_dump_traceback_later()
        writer.sync_written_files()
        return [future.result() for future in futures]

    def _extend_deadline(self, _fraction_done: float = 0) -> None:
        self._deadline = time.monotonic() + self._job.timeout
        # This watchdog ends the process even if a codec hangs while it holds the GIL.
        faulthandler.dump_traceback_later(self._job.timeout + _WATCHDOG_GRACE_SECONDS, exit=True, file=2)

    def _process_entry(self, entry: Entry, writer: OutputWriter) -> Row:
        source = self._config.source_root / entry.key
        if not entry.version:  # a key from a list; the version must be that from before the read
            with suppress(StorageError):
                entry = entry._replace(version=info.version if (info := source.get_info()) else "")
        target = FileTarget(writer, build_output_key(entry.key, self._job.files.format), source)
        result = self._dehaze_file(target)
        self._extend_deadline()
        if result.error_kind:
            return self._build_failed_row(entry, result.reason, result.error_kind.value)
        return Row(
            key=entry.key,
            status=result.status.value,
            reason="; ".join(result.notes) or None,
            output=target.key,
            width=result.width,
            height=result.height,
            haze_removed=result.haze_removed,
            model_hash=self._config.job_record.job["model"],
            seconds=result.seconds,
            source_version=entry.version,
        )

    def _dehaze_file(self, target: FileTarget) -> FileResult:
        try:
            check_links(*self._real_directories, target.source, target.location)
            return process_file(
                self._engine,
                target.source,
                target,
                self._job.options,
                self._job.files,
                companions=self._companions,
                compute_slot=self._compute_slots,
                on_progress=self._extend_deadline,
            )
        except OutputConflictError as error:
            return FileResult.from_error(error)
        except DeviceError:  # the process's GPU would fail every later image too
            _exit_process()

    def _build_failed_row(self, entry: Entry, reason: str | None, error_kind: str) -> Row:
        model_hash = self._config.job_record.job["model"]
        return Row(
            entry.key,
            "failed",
            reason,
            model_hash=model_hash,
            source_version=entry.version,
            error_kind=error_kind,
        )


def _exit_process() -> NoReturn:
    """A blocked thread cannot be stopped, but Ray replaces a dead worker and retries its batch."""
    os._exit(1)
