"""`DEST/_unhaze/report.html`, which tells what became of each file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from unhaze import images
from unhaze.config import flatten
from unhaze.errors import UnhazeError
from unhaze.pipelines.bulk.summary import Summary
from unhaze.reports.html import Html, build_element, build_image, build_slider, build_table, render_page
from unhaze.reports.ledger import build_cause_table, build_file_browser, build_haze_histogram, group_by_cause
from unhaze.storage import Location

_SAMPLES_PER_GALLERY = 4
_MAX_SAMPLE_PIXELS = 64_000_000
"""Larger images are not shown, because the driver would have to decode them."""

# In the order in which files are listed: first those that need the reader's attention.
_STATUS_MEANINGS = {
    "failed": "have no result; the same command tries them again",
    "skipped": "are not inputs",
    "clear": "were judged to have no haze, and written unchanged",
    "done": "were dehazed",
}
_CAUSE_SECTIONS = {"Failures": ["failed"], "Skipped": ["skipped"], "Notes": ["done", "clear"]}


def render_report(
    summary: Summary,
    rows: pa.Table,
    settings: Mapping[str, Any],
    on_sample: Callable[[Location], None] = lambda source: None,
) -> bytes:
    """`rows` holds a ledger row for each object of the source. `on_sample` gets each source that is shown."""
    ledger_uri = str(Location(summary.report).parent / "ledger")
    setting_rows = [(name, value) for name, value in flatten(settings).items() if value is not None]
    return render_page(
        "unhaze bulk",
        *_build_overview(summary),
        *_build_cause_sections(rows),
        build_element("h2", "Files"),
        build_file_browser(rows, list(_STATUS_MEANINGS), ledger_uri),
        *_build_haze_sections(rows, Location(summary.source), Location(summary.destination), on_sample),
        build_element("h2", "Settings"),
        build_table(["Name", "Value"], setting_rows, class_="settings"),
    )


def _build_overview(summary: Summary) -> Iterator[Html]:
    counts = [(status, f"{count:,}", _STATUS_MEANINGS[status]) for status, count in summary.counts.items()]
    if summary.remaining:
        counts.append(("remaining", f"{summary.remaining:,}", "were left for later by --limit"))
    duration = timedelta(seconds=round(summary.seconds))
    yield build_element("p", f"{summary.source} → {summary.destination}")
    yield build_element("p", f"Model: {summary.model} ({summary.model_hash})")
    yield build_element("p", f"The last run processed {summary.processed:,} images in {duration}.")
    yield build_table(["Status", "Files", ""], counts, class_="counts")


def _build_cause_sections(rows: pa.Table) -> Iterator[Html]:
    for title, statuses in _CAUSE_SECTIONS.items():
        if causes := group_by_cause(rows.filter(pc.field("status").isin(statuses))):
            yield build_element("h2", title)
            yield build_cause_table(causes)


def _build_haze_sections(
    rows: pa.Table, source: Location, destination: Location, on_sample: Callable[[Location], None]
) -> Iterator[Html]:
    if not (measured := rows.filter(pc.field("haze_removed").is_valid())):
        return
    yield build_element("h2", "Haze removed")
    yield build_element("p", "Files by the mean change of a sample, as a share of its range.", class_="note")
    yield build_haze_histogram(measured["haze_removed"].to_numpy())

    pixel_count = pc.field("width").cast(pa.int64()) * pc.field("height")
    dehazed = measured.filter((pc.field("status") == "done") & (pixel_count <= _MAX_SAMPLE_PIXELS))
    ranking = pc.sort_indices(dehazed, [("haze_removed", "descending")]).to_numpy()
    middle = (len(ranking) + 1) // 2
    for title, indices in {"The haziest": ranking[:middle], "Nearly clear": ranking[middle:][::-1]}.items():
        # Twice as many candidates as samples, since some may be videos, or have been deleted.
        candidates = dehazed.take(indices[: 2 * _SAMPLES_PER_GALLERY]).to_pylist()
        if figures := list(
            islice(_build_figures(candidates, source, destination, on_sample), _SAMPLES_PER_GALLERY)
        ):
            yield build_element("h2", title)
            yield build_element("div", *figures, class_="gallery")


def _build_figures(
    rows: list[dict[str, Any]], source: Location, destination: Location, on_sample: Callable[[Location], None]
) -> Iterator[Html]:
    for row in rows:
        if not images.is_image_name(row["key"]):
            continue
        with suppress(UnhazeError):
            files = source / row["key"], destination / row["output"]
            before, after = (images.decode(file.read(), _MAX_SAMPLE_PIXELS).pixels for file in files)
            if before.shape[:2] == after.shape[:2]:
                on_sample(files[0])
                slider = build_slider(build_image(before, "before"), build_image(after, "after"))
                caption = build_element("figcaption", f"{row['key']}: {row['haze_removed']:.1%}")
                yield build_element("figure", slider, caption)
