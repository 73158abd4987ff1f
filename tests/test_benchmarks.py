import os
import sys

import pytest

from benchmarks.__main__ import main, replace_section
from benchmarks.measure import Table, compute_steady_seconds, run_command
from tests.support import ROOT


def format_section(title, *figures):
    table = Table(title, "How.", ["Figure"], [[figure] for figure in figures])
    return table.format_markdown("`command`.")


def test_updating_a_page_replaces_one_table_and_keeps_the_prose():
    page = f"# Speed\n\n{format_section('One', 1.5, 2.5)}\n\nWhy.\n\n{format_section('Two')}\n\nMore.\n"
    updated = replace_section(
        replace_section(page, format_section("One", 1234.5)), format_section("Two", 0.1)
    )
    first, second = format_section("One", "1,234"), format_section("Two", "0.100")
    assert updated == f"# Speed\n\n{first}\n\nWhy.\n\n{second}\n\nMore.\n"
    assert replace_section(page, format_section("Three", 3)) == f"{page}\n{format_section('Three', 3)}\n"


def test_peak_memory_counts_a_commands_children():
    child = "import time; block = b'x' * 200 * 2**20; time.sleep(2)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert 200 <= run_command(sys.executable, "-c", parent).peak_megabytes < 300


def test_the_steady_state_excludes_a_slow_start(tmp_path):
    for timestamp in (0, 50, 52, 54, 56):
        (tmp_path / str(timestamp)).touch()
        os.utime(tmp_path / str(timestamp), (timestamp, timestamp))
    assert compute_steady_seconds(list(tmp_path.iterdir()), threads=1) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dehaze", "python", "startup", "rasters", "paper", "gpu"])
def test_a_quick_run_replaces_its_own_tables_in_the_performance_page(name, tmp_path):
    before = (ROOT / "docs/performance.md").read_text("utf-8")
    page = tmp_path / "page.md"
    page.write_text(before, "utf-8")
    main([name, "--quick", "--update", str(page)])
    after = page.read_text("utf-8")
    assert f"`python -m benchmarks {name} --quick`" in after
    assert f"`python -m benchmarks {name}`, on" not in after
    assert after.count("### ") == before.count("### ")
