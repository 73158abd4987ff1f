"""The status of each object: `DEST/_unhaze/ledger/`, a Parquet dataset, and the job that it belongs to.

During a run it is a journal. Each worker adds a part for each batch before it takes the next, so a kill loses
only the batches in progress. If a key has rows in several parts, the part whose name sorts last counts. A
finished run leaves one part, with one row for each key.
"""

import json
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from unhaze.errors import ConfigError, StorageError
from unhaze.storage import Location
from unhaze.versioning import Migrations, get_current_version, read_versioned_json, upgrade_document

METADATA_DIRECTORY = "_unhaze"
STATUSES = ("done", "clear", "failed", "skipped")
HAS_RESULT = pc.field("status").isin(["done", "clear"])

_JOB_MIGRATIONS: Migrations[dict[str, Any]] = (
    lambda document: document | {"has_unrecorded_results": True},  # version 1 wrote no output records
)
_PART_MIGRATIONS: Migrations[pa.Table] = (
    lambda rows: rows.append_column("error_kind", pa.nulls(len(rows), pa.string())),
)
_VERSION_KEY = b"unhaze.format_version"

SCHEMA = pa.schema(
    {
        "key": pa.large_string(),
        "status": pa.string(),
        "reason": pa.large_string(),
        "output": pa.large_string(),
        "width": pa.int32(),
        "height": pa.int32(),
        "haze_removed": pa.float64(),
        "model_hash": pa.string(),
        "seconds": pa.float64(),
        "source_version": pa.large_string(),
        "error_kind": pa.string(),
    },
    metadata={_VERSION_KEY: str(get_current_version(_PART_MIGRATIONS))},
)

_MAX_UNMERGED_PARTS = 500


class Row(NamedTuple):
    key: str
    status: str
    reason: str | None = None
    output: str | None = None
    width: int | None = None
    height: int | None = None
    haze_removed: float | None = None
    model_hash: str | None = None
    seconds: float | None = None
    source_version: str = ""
    error_kind: str | None = None


class JobRecord(NamedTuple):
    """The content of `job.json`."""

    job: Mapping[str, Any]
    """The job's identity: the source, model and options that decide its results."""
    has_unrecorded_results: bool = False
    """Whether unhaze 0.1.0, which kept no record of the files that it wrote, has written here."""


class Part(NamedTuple):
    name: str
    content: bytes

    def read_rows(self) -> pa.Table:
        rows = pq.ParquetFile(pa.BufferReader(self.content)).read(use_threads=False)
        version = int((rows.schema.metadata or {}).get(_VERSION_KEY, 1))
        rows = upgrade_document(rows, version, _PART_MIGRATIONS, f"the ledger's {self.name}", StorageError)
        return rows.select(SCHEMA.names).cast(SCHEMA)


def build_table(rows: Iterable[Row]) -> pa.Table:
    return pa.Table.from_pylist([row._asdict() for row in rows], SCHEMA)


def select_latest_rows(tables: Iterable[pa.Table]) -> pa.Table:
    """Return the last row of each key, sorted by key."""
    rows = pa.concat_tables([SCHEMA.empty_table(), *tables])
    indices = pa.table({"key": rows["key"], "index": pa.arange(0, len(rows))})
    last_indices = indices.group_by("key", use_threads=False).aggregate([("index", "max")]).sort_by("key")
    return rows.take(last_indices["index_max"])


class Ledger:
    """Every file is synced as it is written, since a truncated one would block the next run."""

    def __init__(self, destination: Location) -> None:
        self.metadata_directory = destination / METADATA_DIRECTORY
        self.job_file = self.metadata_directory / "job.json"
        self.report_file = self.metadata_directory / "report.html"
        self.temporary_directory = self.metadata_directory / "partial"
        """Holds files until they are renamed, so that a kill leaves no partial file among the results."""
        self._part_directory = self.metadata_directory / "ledger"

    def read_job(self) -> JobRecord | None:
        if not self.job_file.exists():
            return None
        try:
            document = read_versioned_json(self.job_file, _JOB_MIGRATIONS, StorageError)
            return JobRecord(dict(document["job"]), document["has_unrecorded_results"])
        except (ValueError, KeyError, TypeError):
            raise ConfigError(f"{self.job_file} is damaged; delete it to restart the job") from None

    def write_job(self, record: JobRecord) -> None:
        document = {"format_version": get_current_version(_JOB_MIGRATIONS), **record._asdict()}
        self.job_file.write(
            f"{json.dumps(document, indent=2)}\n".encode(), self.temporary_directory, sync=True
        )

    def read_rows(self) -> pa.Table:
        def read_part(name: str) -> pa.Table:
            try:
                return Part(name, (self._part_directory / name).read()).read_rows()
            except (ValueError, KeyError, OSError, pa.ArrowException):
                raise StorageError(
                    f"{self._part_directory / name} is damaged; delete it, and its images will be done again"
                ) from None

        with ThreadPoolExecutor(16) as executor:
            return select_latest_rows(executor.map(read_part, self._list_part_names()))

    def get_next_run_number(self) -> int:
        """Runs are ordered by number, because the clocks of machines differ."""
        prefixes = (name.partition("-")[0] for name in self._list_part_names())
        return 1 + max((int(prefix) for prefix in prefixes if prefix.isdecimal()), default=0)

    def add_part(self, run_number: int, kind: Literal["batch", "merged", "whole"], rows: pa.Table) -> Part:
        """The kinds sort alphabetically in the order in which they supersede each other."""
        buffer = pa.BufferOutputStream()
        pq.write_table(rows.replace_schema_metadata(SCHEMA.metadata), buffer, compression="zstd")
        part = Part(f"{run_number:06d}-{kind}-{uuid.uuid4().hex}.parquet", buffer.getvalue().to_pybytes())
        (self._part_directory / part.name).write(part.content, self.temporary_directory, sync=True)
        return part

    def delete_parts(self, names: list[str]) -> None:
        self._part_directory.delete_keys(names)

    def delete_all_parts(self) -> None:
        self.delete_parts(self._list_part_names())

    def replace_rows(self, run_number: int, rows: pa.Table) -> None:
        """End a run: leave one part with `rows`, and no temporary file."""
        whole_part = self.add_part(run_number, "whole", rows)
        self.delete_parts([name for name in self._list_part_names() if name != whole_part.name])
        self.temporary_directory.delete_keys(self.temporary_directory.list_keys())

    def _list_part_names(self) -> list[str]:
        names = self._part_directory.list_keys()
        return [name for name in names if name.endswith(".parquet") and not name.startswith(".")]


class Journal:
    """The rows of one run. It merges their parts as they arrive, so that a rerun has few files to read."""

    def __init__(self, ledger: Ledger, run_number: int) -> None:
        self._ledger, self._run_number = ledger, run_number
        self._merged_tables: list[pa.Table] = []
        self._unmerged_tables: dict[str, pa.Table] = {}

    def receive_part(self, part: Part) -> pa.Table:
        rows = self._unmerged_tables[part.name] = part.read_rows()
        if len(self._unmerged_tables) >= _MAX_UNMERGED_PARTS:
            self._merged_tables.append(pa.concat_tables(self._unmerged_tables.values()).combine_chunks())
            self._ledger.add_part(self._run_number, "merged", self._merged_tables[-1])
            self._ledger.delete_parts(list(self._unmerged_tables))
            self._unmerged_tables.clear()
        return rows

    def get_rows(self) -> pa.Table:
        return pa.concat_tables([SCHEMA.empty_table(), *self._merged_tables, *self._unmerged_tables.values()])
