"""Comparing the source with the ledger and the destination, as the listing arrives."""

import posixpath
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from unhaze import images
from unhaze.errors import StorageError
from unhaze.media.result import ErrorKind
from unhaze.outputs import build_depth_key, build_output_key, is_depth_key, is_earlier_result
from unhaze.pipelines.bulk.job import BulkJob
from unhaze.pipelines.bulk.ledger import (
    HAS_RESULT,
    METADATA_DIRECTORY,
    Ledger,
    Row,
    build_table,
    select_latest_rows,
)
from unhaze.pipelines.bulk.source import Source
from unhaze.storage import RECORD_DIRECTORY, Entry

_ROWS_PER_TABLE = 10_000
_LOOKUPS_PER_CHUNK = 256
_LOOKUP_THREADS = 32


class BulkPlanner:
    """Yields the images that are new, changed or failed, or whose result is missing.

    Each other object that is not finished gets its row here. The counts are final once `is_listed` is set.
    """

    def __init__(self, job: BulkJob, source: Source, earlier_rows: pa.Table) -> None:
        self.selected_count = self.remaining_count = 0
        self.is_listed = False
        self.cancelled = threading.Event()
        self._job, self._source, self._earlier_rows = job, source, earlier_rows
        self._destination_prefix = source.root.resolved.get_relative_key(job.destination.resolved / "")
        self._is_in_bulk_destination = lru_cache(maxsize=4096)(self._find_enclosing_ledger)
        self._has_records = lru_cache(maxsize=4096)(self._find_record_directory)
        self._precomputed_tables: list[pa.Table] = []
        self._deferred_keys: list[str] = []
        """Keys that have a row in the ledger, and that `job.limit` leaves for a later run."""
        self._unreadable_prefixes: list[str] = []
        self._unlisted_versions: dict[str, str | None] = dict.fromkeys(earlier_rows["key"].to_pylist())
        """Each key of the ledger that the listing has not reached, and its version if its result exists."""
        finished_rows = _select_finished_rows(job, earlier_rows)
        finished_versions = finished_rows["key"].to_pylist(), finished_rows["source_version"].to_pylist()
        self._unlisted_versions.update(zip(*finished_versions, strict=True))

    def __iter__(self) -> Iterator[Entry]:
        rows: list[Row] = []
        for entry in self._list_entries():
            if self.cancelled.is_set():
                return
            key = _escape_key(entry.key)
            has_row = key in self._unlisted_versions
            finished_version = self._unlisted_versions.pop(key, None)
            if finished_version is not None and entry.version in ("", finished_version):
                continue
            if entry.error:
                self._unreadable_prefixes.append(key)
                rows.append(Row(key, "failed", entry.error, error_kind=ErrorKind.READ_ERROR))
            elif reason := self._find_skip_reason(entry):
                rows.append(Row(key, "skipped", reason, source_version=entry.version))
            elif reason := self._find_name_error(entry.key):
                rows.append(
                    Row(key, "failed", reason, source_version=entry.version, error_kind=ErrorKind.WRITE_ERROR)
                )
            elif self.selected_count == self._job.limit:
                self.remaining_count += 1
                self._deferred_keys += [key] * has_row
            else:
                self.selected_count += 1
                yield entry
            if len(rows) == _ROWS_PER_TABLE:  # a table takes a fraction of the memory
                self._precomputed_tables.append(build_table(rows))
                rows.clear()
        self._precomputed_tables.append(build_table(rows))
        self.is_listed = True

    def has_inputs(self) -> bool:
        """Whether the source has an image, or a subdirectory that cannot be listed."""
        entries = self._source.list_entries(self._job.destination)
        return any(entry.error or not self._find_skip_reason(entry) for entry in entries)

    def merge_rows(self, processed_rows: pa.Table) -> tuple[pa.Table, pa.Table]:
        """Return the rows to report, and the rows that the ledger is to hold."""
        rows = select_latest_rows([self._earlier_rows, *self._precomputed_tables, processed_rows])
        reported_rows = _exclude_keys(rows, [*self._unlisted_versions, *self._deferred_keys])
        if self._source.keys is not None:  # an object that a list omits may still exist
            return reported_rows, rows
        prefixes = tuple(self._unreadable_prefixes)
        deleted_keys = [key for key in self._unlisted_versions if not key.startswith(prefixes)]
        return reported_rows, _exclude_keys(rows, deleted_keys)

    def _list_entries(self) -> Iterator[Entry]:
        entries = self._source.list_entries(self._job.destination)
        if self._source.keys is None or not self._unlisted_versions:
            yield from entries
        elif self._source.root.is_local:
            yield from map(self._add_version, entries)
        else:
            with ThreadPoolExecutor(_LOOKUP_THREADS) as executor:
                while chunk := list(islice(entries, _LOOKUPS_PER_CHUNK)):
                    yield from list(executor.map(self._add_version, chunk))

    def _add_version(self, entry: Entry) -> Entry:
        """Look up the version of a key whose result exists. A source that cannot be read keeps its row."""
        if (finished_version := self._unlisted_versions.get(entry.key)) is None:
            return entry
        try:
            info = (self._source.root / entry.key).get_info()
        except StorageError:
            info = None
        if info is None:
            return entry
        if not finished_version:  # unhaze 0.1.0 recorded none for the keys of a list
            output_info = (
                self._job.destination / build_output_key(entry.key, self._job.files.format)
            ).get_info()
            if output_info and (info.modified_time or 0) <= (output_info.modified_time or 0):
                return entry
        return Entry(entry.key, info.size, info.version)

    def _find_skip_reason(self, entry: Entry) -> str | None:
        key = entry.key
        if key.endswith("/"):
            return "directory marker"
        if not images.is_image_name(key):
            return "not named as an image"
        if key.startswith(f"{METADATA_DIRECTORY}/"):
            return f"{METADATA_DIRECTORY}/ is reserved for the ledger"
        if self._destination_prefix and key.startswith(self._destination_prefix):
            return "inside the destination"
        if self._job.depth_model and is_depth_key(build_output_key(key, self._job.files.format)):
            return "named as another image's depth map"
        if self._source.keys is None and self._is_earlier_result(entry):
            return "the result of an earlier run"
        return None

    def _is_earlier_result(self, entry: Entry) -> bool:
        """Per-file records are read only on a disk: in an object store, each would cost a request."""
        directory_key = posixpath.dirname(entry.key)
        if self._is_in_bulk_destination(directory_key):
            return True
        return self._has_records(directory_key) and is_earlier_result(self._source.root, entry)

    def _find_record_directory(self, directory_key: str) -> bool:
        root = self._source.root
        return root.is_local and (root / directory_key / RECORD_DIRECTORY).is_directory()

    def _find_enclosing_ledger(self, directory_key: str) -> bool:
        """Whether `directory_key`, or a parent of it below the source's root, is a bulk destination."""
        if not directory_key.strip("/"):
            return False
        with suppress(StorageError):  # a worker reports the cause when it reads the image
            if Ledger(self._source.root / directory_key).job_file.get_info():
                return True
        return self._is_in_bulk_destination(posixpath.dirname(directory_key))

    def _find_name_error(self, key: str) -> str | None:
        if key != _escape_key(key):
            return "its name is not UTF-8"
        # A bucket allows keys that a disk would resolve to another file, or to one outside the directory.
        segments = key.split("/")
        uses_disk = self._source.root.is_local or self._job.destination.is_local
        if ".." in segments or "." in segments or (uses_disk and "" in segments):
            return "its name has `.`, `..` or nothing between slashes"
        return None


def _select_finished_rows(job: BulkJob, rows: pa.Table) -> pa.Table:
    """Return the rows whose results exist. One listing of the destination finds them all."""
    if not (rows := rows.select(["key", "status", "output", "source_version"]).filter(HAS_RESULT)):
        return rows
    entries = job.destination.walk(excluded_directory=job.destination / METADATA_DIRECTORY)
    existing_keys = pa.array((_escape_key(entry.key) for entry in entries if entry.size), pa.large_string())
    rows = rows.filter(pc.is_in(rows["output"], existing_keys))
    if job.depth_model:
        depth_keys = pa.array(map(build_depth_key, rows["output"].to_pylist()), pa.large_string())
        rows = rows.filter(pc.is_in(depth_keys, existing_keys))
    return rows


def _exclude_keys(rows: pa.Table, keys: list[str]) -> pa.Table:
    return rows.filter(pc.invert(pc.is_in(rows["key"], pa.array(keys, pa.large_string())))) if keys else rows


def _escape_key(key: str) -> str:
    """Arrow's strings are UTF-8, and a file's name may be any bytes."""
    return key.encode(errors="backslashreplace").decode()
