"""The summary of a run. Its fields are the keys of `unhaze bulk --json`."""

from dataclasses import dataclass

import pyarrow as pa

from unhaze.pipelines.bulk.ledger import STATUSES
from unhaze.reports.ledger import Cause


@dataclass(frozen=True)
class Summary:
    source: str
    destination: str
    model: str
    """The name that the model was given by."""
    model_hash: str
    counts: dict[str, int]
    """The source's objects by status, from any run."""
    failures: list[Cause]
    """The most common reasons, most frequent first."""
    processed: int
    """Images that this run gave to workers."""
    remaining: int
    """Images that `limit` excluded. They are not in `counts`."""
    seconds: float
    estimated_seconds: float | None
    """For the remaining images, on the same cluster."""
    report: str
    format_version: int = 1


def count_statuses(rows: pa.Table) -> dict[str, int]:
    counts = {item["values"]: item["counts"] for item in rows["status"].value_counts().to_pylist()}
    return {status: counts.get(status, 0) for status in STATUSES}
