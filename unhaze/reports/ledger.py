"""Report components that summarise the rows of a bulk ledger. Each has a bounded size for any row count."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unhaze.reports.html import Html, build_element, build_table, escape_text

MAX_LISTED_FILES = 100_000
MAX_LISTED_BYTES = 10_000_000

_MAX_CAUSES = 100
_MAX_REASON_LENGTH = 1000
_HISTOGRAM_BIN_PERCENT = 2
_HISTOGRAM_LAST_BIN = 20
# Quoted text, paths, file names, addresses and numbers: the parts of a message that differ between files.
_VARIABLE_TEXT = r"""\B'[^']*'|"[^"]*"|[^\s(]*[^\s(][./\\]\w[^\s:,;)]*|\b0x[0-9a-fA-F]+|\b\d+(,\d{3})*"""


@dataclass(frozen=True)
class Cause:
    reason: str
    """The message. Where the files' messages differ, their variable parts are replaced by an ellipsis."""
    count: int
    example: str
    """The first key that has it."""


def group_by_cause(rows: pa.Table, max_count: int = _MAX_CAUSES) -> list[Cause]:
    """Group the rows that have a `reason`, most frequent first. A last entry counts all past `max_count`."""
    rows = rows.select(["key", "reason"]).filter(pc.field("reason").is_valid())
    # Exact duplicates first, so that the regular expression runs once for each distinct message.
    messages = rows.group_by("reason").aggregate([("key", "count"), ("key", "min")])
    messages = messages.append_column(
        "cause", pc.replace_substring_regex(messages["reason"], _VARIABLE_TEXT, "…")
    )
    groups = messages.group_by("cause").aggregate(
        [("key_count", "sum"), ("key_min", "min"), ("reason", "count"), ("reason", "min")]
    )
    groups = groups.sort_by([("key_count_sum", "descending"), ("cause", "ascending")])
    causes = [
        Cause(
            group["reason_min" if group["reason_count"] == 1 else "cause"],
            group["key_count_sum"],
            group["key_min_min"],
        )
        for group in groups.slice(0, max_count).to_pylist()
    ]
    if rest := groups.slice(max_count):
        count, example = pc.sum(rest["key_count_sum"]).as_py(), rest["key_min_min"][0].as_py()
        causes.append(Cause(f"{len(rest):,} less frequent causes", count, example))
    return causes


def build_cause_table(causes: Sequence[Cause]) -> Html:
    cells = [(f"{cause.count:,}", cause.reason[:_MAX_REASON_LENGTH], cause.example) for cause in causes]
    return build_table(["Files", "Cause", "For example"], cells, class_="counts")


def build_haze_histogram(haze_removed: np.ndarray) -> Html:
    """`haze_removed` holds one fraction for each image, and is not empty."""
    bins = np.minimum(100 * haze_removed // _HISTOGRAM_BIN_PERCENT, _HISTOGRAM_LAST_BIN)
    counts = np.bincount(bins.astype(int))
    children = []
    for index, count in enumerate(counts):
        low = index * _HISTOGRAM_BIN_PERCENT
        label = (
            f"{low}% or more" if index == _HISTOGRAM_LAST_BIN else f"{low} to {low + _HISTOGRAM_BIN_PERCENT}%"
        )
        bar = build_element("div", f"{count:,}", style=f"--share: {count / counts.max():.4f}")
        children += [build_element("span", label), bar]
    return build_element("div", *children, class_="histogram")


def build_file_browser(rows: pa.Table, statuses: Sequence[str], ledger_uri: str) -> Html:
    """Return a searchable table of `rows`, ordered by `statuses`. Past the limits, the last are left out."""
    lines = list(_serialize_rows(rows, statuses))
    options = [build_element("option", status) for status in statuses]
    filters = (
        build_element("input", id="search", type="search", placeholder="Search by name", aria_label="Name"),
        build_element(
            "select",
            build_element("option", "any status", value=""),
            *options,
            id="status",
            aria_label="Status",
        ),
    )
    coverage = "Every file is listed here."
    if omitted_count := len(rows) - len(lines):
        coverage = (
            f"{len(lines):,} of {len(rows):,} files are listed here, in the order {', '.join(statuses)}. "
            f"{omitted_count:,} are left out, and a search on this page does not find them."
        )
    query = (
        "import pyarrow.compute as pc, pyarrow.parquet as pq\n"
        f"rows = pq.read_table({ledger_uri!r})\n"
        "print(rows.filter(pc.match_substring(pc.field('key'), 'PART OF A NAME')).to_pylist())"
    )
    return build_element(
        "section",
        build_element("p", coverage),
        build_element("div", *filters, class_="filters"),
        build_element("p", id="count", class_="note", role="status"),
        build_element("noscript", "The list needs JavaScript."),
        build_table(["File", "Status", "Haze removed", "Reason or note"], [], id="files"),
        build_element("button", "Show more", id="show-more", type="button"),
        build_element("template", f"[{','.join(lines)}]", id="rows"),
        build_element("p", "The ledger has a row for every file. To look one up in Python:"),
        build_element("pre", query),
    )


def _serialize_rows(rows: pa.Table, statuses: Sequence[str]) -> Iterator[str]:
    """Yield one JSON array of cells for each row, up to `MAX_LISTED_FILES` and `MAX_LISTED_BYTES`."""
    order = pc.sort_indices(pc.index_in(rows["status"], pa.array(statuses, pa.string())))[:MAX_LISTED_FILES]
    byte_count = 0
    for row in rows.select(["key", "status", "haze_removed", "reason"]).take(order).to_pylist():
        line = json.dumps(_format_cells(row), ensure_ascii=False, separators=(",", ":"))
        byte_count += len(escape_text(line).encode()) + 1
        if byte_count > MAX_LISTED_BYTES:
            return
        yield line


def _format_cells(row: dict[str, Any]) -> list[str]:
    haze_removed = "" if row["haze_removed"] is None else f"{row['haze_removed']:.1%}"
    return [row["key"], row["status"], haze_removed, (row["reason"] or "")[:_MAX_REASON_LENGTH]]
