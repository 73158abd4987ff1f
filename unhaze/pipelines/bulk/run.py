"""One bulk run, from the checks to the report."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from itertools import chain, islice
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from unhaze.config import flatten, to_dict
from unhaze.errors import StorageError
from unhaze.inference.engine import Engine
from unhaze.media.result import ErrorKind
from unhaze.model_resolver import resolve_depth_model, resolve_model
from unhaze.models.weights import StoredModel
from unhaze.options import describe_options
from unhaze.pipelines.bulk.destination import can_resume, check_no_overlap
from unhaze.pipelines.bulk.job import BulkJob
from unhaze.pipelines.bulk.ledger import HAS_RESULT, JobRecord, Journal, Ledger, build_table
from unhaze.pipelines.bulk.lock import DestinationLock
from unhaze.pipelines.bulk.plan import BulkPlanner
from unhaze.pipelines.bulk.pool import plan_pool
from unhaze.pipelines.bulk.report import render_report
from unhaze.pipelines.bulk.source import Source, open_source
from unhaze.pipelines.bulk.summary import Summary, count_statuses
from unhaze.platform.cluster import open_ray_session
from unhaze.platform.resources import get_available_resources
from unhaze.platform.tracking import log_run
from unhaze.reports.ledger import group_by_cause
from unhaze.storage import Location

_LOOKAHEAD_COUNT = 256
"""Images to find before Ray starts. A smaller job gets no more workers than it has images."""
_MAX_INITIAL_STORAGE_ERRORS = 50
_MAX_SUMMARY_CAUSES = 20


class Observer(Protocol):
    def on_progress(self, finished_count: int, failed_count: int, total_count: int | None) -> None:
        """`total_count` is `None` until the listing has ended."""

    def on_note(self, text: str) -> None: ...


def run_bulk(job: BulkJob, observer: Observer) -> Summary:
    """Every check runs before Ray starts. With nothing to do, Ray does not start."""
    start_time = time.monotonic()
    source, ledger = open_source(job.source, job.keys), Ledger(job.destination)
    model = resolve_model(job.model, job.overrides)
    depth_model = resolve_depth_model(job.depth_model) if job.depth_model else None
    identity = build_job_identity(job, source, model, depth_model)
    check_no_overlap(source.root, job.destination)
    if not BulkPlanner(job, source, build_table([])).has_inputs():
        raise StorageError(f"no images in {job.keys or job.source}")

    with DestinationLock(ledger.metadata_directory, observer.on_note) as lock:
        job_record, earlier_rows = _start_job(job, identity, ledger)
        planner = BulkPlanner(job, source, earlier_rows)
        entries = iter(planner)
        first_entries = list(islice(entries, _LOOKAHEAD_COUNT))
        run_number = ledger.get_next_run_number()
        journal, thread_count = Journal(ledger, run_number), 1
        if first_entries:
            with open_ray_session(job.verbose):
                from unhaze.pipelines.bulk.stream import stream_parts
                from unhaze.pipelines.bulk.worker import WorkerConfig

                pool = plan_pool(job, planner.selected_count if planner.is_listed else job.limit)
                thread_count = plan_pool(job, image_count=None).workers.count * pool.workers.thread_count
                if shortage := pool.describe_shortage(get_available_resources()):
                    observer.on_note(shortage)
                config = WorkerConfig(job, job_record, source.root, model, depth_model, run_number)
                all_entries = chain(first_entries, entries)
                with closing(stream_parts(config, pool, all_entries, planner.cancelled.set)) as parts:
                    has_prior_success = len(earlier_rows.filter(HAS_RESULT)) > 0
                    _monitor_progress(
                        map(journal.receive_part, parts), planner, lock, observer, has_prior_success
                    )

        processed_rows = journal.get_rows()
        reported_rows, ledger_rows = planner.merge_rows(processed_rows)
        lock.raise_if_lost(refresh=True)
        ledger.replace_rows(run_number, ledger_rows)
        remaining_seconds = (pc.mean(processed_rows["seconds"]).as_py() or 0) * planner.remaining_count
        summary = Summary(
            source=str(source.root),
            destination=str(job.destination),
            model=job.model,
            model_hash=identity["model"],
            counts=count_statuses(reported_rows),
            failures=group_by_cause(
                reported_rows.filter(pc.field("status") == "failed"), _MAX_SUMMARY_CAUSES
            ),
            processed=len(processed_rows),
            remaining=planner.remaining_count,
            seconds=round(time.monotonic() - start_time, 2),
            estimated_seconds=round(remaining_seconds / thread_count, 2) if remaining_seconds else None,
            report=str(ledger.report_file),
        )
        report = _write_report(ledger, summary, reported_rows, identity)
    _log_mlflow_run(summary, identity, report, observer)
    return summary


def build_job_identity(
    job: BulkJob, source: Source, model: StoredModel, depth_model: StoredModel | None
) -> dict[str, Any]:
    """Return all that decides the results. Creating an engine here rejects invalid options early."""
    engine = Engine(model, replace(job.runtime, device="cpu"))
    return {
        "source": str(source.root.resolved),
        "model": model.digest,
        **describe_options(job.options, job.runtime, job.files),
        **to_dict(engine.resolve_decoding(job.options)),
        "depth_model": depth_model.digest if depth_model else None,
    }


def _start_job(job: BulkJob, identity: Mapping[str, Any], ledger: Ledger) -> tuple[JobRecord, pa.Table]:
    """Record the job in its destination. Returns the record, and the rows of its earlier runs."""
    previous_record = ledger.read_job()
    is_resumed = can_resume(job, identity, previous_record)
    earlier_rows = ledger.read_rows() if is_resumed else build_table([])
    ledger.report_file.delete()  # if this run is interrupted, the report would describe other results
    if not is_resumed:
        ledger.delete_all_parts()
    record = JobRecord(identity, previous_record is not None and previous_record.has_unrecorded_results)
    ledger.write_job(record)
    return record, earlier_rows


def _monitor_progress(
    batches: Iterator[pa.Table],
    planner: BulkPlanner,
    lock: DestinationLock,
    observer: Observer,
    has_prior_success: bool,
) -> None:
    """Until one image has succeeded, storage errors suggest wrong permissions, and end the run."""
    status_counts: Counter[str] = Counter()
    storage_error_count = 0
    for rows in batches:
        lock.raise_if_lost()
        status_counts.update(rows["status"].to_pylist())
        total_count = planner.selected_count if planner.is_listed else None
        observer.on_progress(status_counts.total(), status_counts["failed"], total_count)
        if has_prior_success or status_counts["failed"] < status_counts.total():
            continue
        for row in rows.select(["error_kind", "reason"]).to_pylist():
            storage_error_count += row["error_kind"] in (ErrorKind.READ_ERROR, ErrorKind.WRITE_ERROR)
            if storage_error_count == _MAX_INITIAL_STORAGE_ERRORS:
                raise StorageError(f"the first {status_counts.total()} images all failed: {row['reason']}")


def _write_report(ledger: Ledger, summary: Summary, rows: pa.Table, identity: Mapping[str, Any]) -> bytes:
    """The report is no more readable than the sources whose thumbnails it holds."""
    shown_sources: list[Location] = []
    report = render_report(summary, rows, identity, shown_sources.append)
    limits = [info for source in shown_sources if source.is_local and (info := source.get_info())]
    ledger.report_file.write(report, ledger.temporary_directory, permission_limits=limits)
    return report


def _log_mlflow_run(summary: Summary, identity: dict[str, Any], report: bytes, observer: Observer) -> None:
    names = {"model": summary.model, "model_hash": summary.model_hash, "destination": summary.destination}
    totals = {"processed": summary.processed, "remaining": summary.remaining, "seconds": summary.seconds}
    log_run(
        experiment="unhaze-bulk",
        name=summary.destination,
        params=flatten(identity) | names,
        metrics=summary.counts | totals,
        files={"report.html": report, "summary.json": json.dumps(asdict(summary), indent=2).encode()},
        warn=observer.on_note,
        duration_seconds=summary.seconds,
    )
