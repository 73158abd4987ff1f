"""An evaluation's results, as a table, as JSON and as Parquet."""

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from unhaze.errors import StorageError
from unhaze.evaluation.scores import (
    BRIGHTNESS,
    ImageScores,
    MeanScores,
    compute_means,
    format_score,
    list_score_names,
)
from unhaze.storage import Location
from unhaze.versioning import JsonObject, Migrations, get_current_version, read_versioned_json

_SUMMARY_MIGRATIONS: Migrations[JsonObject] = ()
FORMAT_VERSION = get_current_version(_SUMMARY_MIGRATIONS)


@dataclass(frozen=True)
class Failure:
    dataset: str
    image: str
    reason: str


@dataclass(frozen=True)
class Results:
    rows: Sequence[ImageScores]
    failures: Sequence[Failure]
    lower_is_better: Sequence[str]
    setup: Mapping[str, Any]
    """The models' hashes, the settings and whatever else it takes to repeat the run."""

    @cached_property
    def means(self) -> list[MeanScores]:
        return compute_means(self.rows)

    def format_table(self) -> list[list[str]]:
        """The means as text, with the header first."""
        names = list_score_names(self.means)
        lines = [
            [
                mean.dataset,
                mean.method,
                str(mean.images),
                *(format_score(mean.scores, name) for name in names),
            ]
            for mean in self.means
        ]
        return [["dataset", "method", "images", *names], *lines]

    def get_ranking_metric(self, dataset: str) -> str | None:
        """Return the dataset's first quality score, or `None` if it has no references and no metric."""
        names = list_score_names([mean for mean in self.means if mean.dataset == dataset])
        return next((name for name in names if name != BRIGHTNESS), None)

    def rank_images(self, dataset: str, method: str) -> list[str]:
        """Return the images, worst first by `get_ranking_metric`, or in their original order without one."""
        rows = [row for row in self.rows if (row.dataset, row.method) == (dataset, method)]
        if metric := self.get_ranking_metric(dataset):
            rows.sort(key=lambda row: row.scores[metric], reverse=metric in self.lower_is_better)
        return [row.image for row in rows]

    def to_json(self) -> bytes:
        summary = {
            "format_version": FORMAT_VERSION,
            "setup": self.setup,
            "lower_is_better": self.lower_is_better,
            "means": [
                {"dataset": mean.dataset, "method": mean.method, "images": mean.images, **mean.scores}
                for mean in self.means
            ],
            "failures": [asdict(failure) for failure in self.failures],
        }
        return f"{json.dumps(summary, indent=2)}\n".encode()

    def to_parquet(self) -> bytes:
        """One row for each image and method."""
        columns = {
            name: pa.array([_escape_surrogates(getattr(row, name)) for row in self.rows], pa.string())
            for name in ("dataset", "image", "method")
        }
        for name in list_score_names(self.means):
            columns[name] = pa.array([row.scores.get(name) for row in self.rows], pa.float64())
        buffer = io.BytesIO()
        pq.write_table(pa.table(columns, metadata={"format_version": str(FORMAT_VERSION)}), buffer)
        return buffer.getvalue()


def read_summary(file: str) -> JsonObject:
    """Return the `summary.json` at the path or URI `file`, upgraded to the current format."""
    try:
        return read_versioned_json(Location.parse(file), _SUMMARY_MIGRATIONS, StorageError)
    except (ValueError, KeyError, TypeError):
        raise StorageError(f"{file} is not the summary of an evaluation") from None


def _escape_surrogates(name: str) -> str:
    """A file name may contain bytes that are not UTF-8, which Arrow cannot store."""
    return name.encode(errors="backslashreplace").decode()
