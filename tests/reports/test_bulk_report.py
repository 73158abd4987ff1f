"""The report of `unhaze bulk`, in a browser. It is rendered from ledger rows, with no Ray."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.browser import VIEWPORTS, assert_fits_viewport
from tests.support import create_hazy_scene, create_scene
from unhaze.pipelines.bulk.ledger import SCHEMA
from unhaze.pipelines.bulk.report import render_report
from unhaze.pipelines.bulk.summary import count_statuses
from unhaze.reports.ledger import MAX_LISTED_FILES, group_by_cause

MARKUP_NAME = "</template><img src=x onerror=alert(1)>.jpg"


def write_report(directory, rows):
    report = directory / "out/_unhaze/report.html"
    summary = SimpleNamespace(
        source=str(directory / "in"),
        destination=str(directory / "out"),
        report=str(report),
        model="models:/drone/3",
        model_hash="0123abcd",
        counts=count_statuses(rows),
        processed=len(rows),
        remaining=0,
        seconds=75,
    )
    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_bytes(render_report(summary, rows, {"strength": 1.0}))
    return report


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """70 files: 10 done, 30 clear, 29 failed and 1 skipped."""
    directory, rows = tmp_path_factory.mktemp("report"), []
    for index in range(10):
        key = f"done-{index}.png"
        for name, create_image in (("in", create_hazy_scene), ("out", create_scene)):
            (directory / name).mkdir(exist_ok=True)
            Image.fromarray(create_image(seed=index)).save(directory / name / key)
        size = {"width": 128, "height": 96}
        rows.append({"key": key, "status": "done", "output": key, "haze_removed": 0.025 + index / 50, **size})
    rows += [{"key": f"Été/clear-{index}.jpg", "status": "clear", "haze_removed": 0} for index in range(30)]
    for index in range(4):
        reason = f"damaged image: image file is truncated ({index * 997} bytes not processed)"
        rows.append({"key": f"cut-{index}.jpg", "status": "failed", "reason": reason})
    for letter in "abcdefghijklmnopqrstuvwxy":
        rows.append({"key": f"{letter}.jpg", "status": "failed", "reason": f"<b>cause {letter}"})
    rows.append({"key": MARKUP_NAME + "x" * 200, "status": "skipped", "reason": "not named as an image"})
    table = pa.Table.from_pylist(rows, SCHEMA)
    report = write_report(directory, table)
    report.with_name("ledger").mkdir()
    pq.write_table(table, report.with_name("ledger") / "whole.parquet")
    return report


def list_files(page):
    return page.locator("#files td:first-child").all_text_contents()


def test_every_file_is_found_by_name_and_by_status(page, report):
    page.goto(report.as_uri())
    page.get_by_role("button", name="Show more").click()
    assert len(set(list_files(page))) == 70
    expect(page.get_by_role("button", name="Show more")).to_be_hidden()
    page.get_by_label("Status").select_option("clear")
    assert len(list_files(page)) == 30
    page.get_by_label("Name").fill("e\N{COMBINING ACUTE ACCENT}té/CLEAR-17")
    assert list_files(page) == ["Été/clear-17.jpg"]
    page.get_by_label("Status").select_option("any status")
    page.get_by_label("Name").fill("<img")
    assert list_files(page) == [MARKUP_NAME + "x" * 200]
    expect(page.locator("img[src=x], b")).to_have_count(0)


def test_the_query_on_the_page_finds_a_file_in_the_ledger(page, report, capsys):
    page.goto(report.as_uri())
    exec(page.locator("pre").text_content().replace("PART OF A NAME", "cut-2"))
    assert "1994 bytes" in capsys.readouterr().out


def test_failures_are_grouped_by_cause_and_none_is_dropped(page, report):
    page.goto(report.as_uri())
    cells = page.locator("h2:text('Failures') + div td").all_text_contents()
    assert cells[:3] == ["4", "damaged image: image file is truncated (… bytes not processed)", "cut-0.jpg"]
    assert (len(cells[::3]), sum(map(int, cells[::3]))) == (26, 29)


@pytest.mark.parametrize(
    "reasons",
    [
        ("it has 1,200,000 pixels (1200 x 1000)", "it has 90 pixels (9 x 10)"),
        ("out/a b/one.jpg exists; pass --overwrite", "out/a b/c/two.png exists; pass --overwrite"),
        ("cannot identify <_io.BytesIO object at 0x7fa0>", "cannot identify <_io.BytesIO object at 0x12bc>"),
        ("unknown chunk 'abcd'", "unknown chunk 'wx yz'"),
    ],
)
def test_messages_that_differ_only_in_values_are_one_cause(reasons):
    rows = pa.table({"key": ["a", "b", "c"], "reason": [*reasons, "another cause"]})
    assert [cause.count for cause in group_by_cause(rows)] == [2, 1]
    assert [cause.count for cause in group_by_cause(rows, max_count=0)] == [3]


@pytest.mark.parametrize("viewport", VIEWPORTS)
def test_the_model_the_histogram_and_both_extremes_are_shown(page, report, viewport):
    page.set_viewport_size(VIEWPORTS[viewport])
    page.goto(report.as_uri())
    expect(page.get_by_text("Model: models:/drone/3 (0123abcd)")).to_be_visible()
    assert page.locator(".histogram div").all_text_contents() == ["30", *["1"] * 10]
    for title, expected in {"The haziest": "9876", "Nearly clear": "0123"}.items():
        captions = page.locator(f"h2:text('{title}') + div figcaption").all_text_contents()
        assert [caption.partition(":")[0] for caption in captions] == [
            f"done-{digit}.png" for digit in expected
        ]
    assert_fits_viewport(page, f"bulk-report-{viewport}")


@pytest.mark.parametrize(
    ("row_count", "prefix"), [(1_000_000, "2026/flight-07/DJI_"), (5_000, "&" * 1000)], ids=["many", "long"]
)
def test_a_large_report_is_bounded_and_counts_what_it_leaves_out(page, tmp_path, row_count, prefix):
    indices = np.arange(row_count)
    is_failed = pa.array(indices >= row_count - 3)
    columns = {
        "key": pc.binary_join_element_wise(prefix, pa.array(indices).cast(pa.string()), ".jpg", ""),
        "status": pc.if_else(is_failed, "failed", "done"),
        "haze_removed": pa.array(indices / row_count),
    }
    rows = pa.table([columns.get(field.name, pa.nulls(row_count)) for field in SCHEMA], SCHEMA.names).cast(
        SCHEMA
    )
    report = write_report(tmp_path, rows)
    assert report.stat().st_size < 12_000_000
    page.goto(report.as_uri())
    assert list_files(page)[2] == f"{prefix}{row_count - 1}.jpg"  # failures are listed first
    listed_count = int(page.get_by_role("status").text_content().split()[-1].strip(".").replace(",", ""))
    assert listed_count <= MAX_LISTED_FILES and len(list_files(page)) == 50
    expect(page.get_by_text(f"{row_count - listed_count:,} are left out")).to_be_visible()
