import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.bulk.inline import replace_ray_with_inline_worker
from tests.bulk.support import run_bulk_command, write_photos
from unhaze.errors import StorageError
from unhaze.pipelines.bulk import ledger as ledger_module
from unhaze.pipelines.bulk.ledger import Journal, Ledger, Row, build_table
from unhaze.storage import Location


@pytest.fixture
def destination(tmp_path):
    return Location.parse(tmp_path / "out")


@given(st.lists(st.lists(st.sampled_from("abcdef"), min_size=1, unique=True), min_size=1, max_size=5))
def test_last_run_decides_each_row_wherever_the_others_stopped(tmp_path_factory, runs):
    ledger, expected = Ledger(Location.parse(tmp_path_factory.mktemp("out"))), {}
    for keys in runs:
        run_number = ledger.get_next_run_number()
        ledger.add_part(run_number, "batch", build_table(Row(key, "done", width=run_number) for key in keys))
        expected |= dict.fromkeys(keys, run_number)
        if "a" in keys:
            ledger.replace_rows(run_number, ledger.read_rows())
    assert [(row["key"], row["width"]) for row in ledger.read_rows().to_pylist()] == sorted(expected.items())


def test_long_run_leaves_few_parts(destination, monkeypatch):
    monkeypatch.setattr(ledger_module, "_MAX_UNMERGED_PARTS", 10)
    journal = Journal(ledger := Ledger(destination), run_number=1)
    for index in range(32):
        journal.receive_part(ledger.add_part(1, "batch", build_table([Row(str(index), "done")])))
    assert (len(destination.list_keys()), len(ledger.read_rows()), len(journal.get_rows())) == (5, 32, 32)


def test_unreadable_part_is_named_with_the_cause(destination):
    (file := destination / "_unhaze/ledger/000001-batch-x.parquet").write(b"PAR1")
    with pytest.raises(StorageError, match=r"batch-x\.parquet is damaged"):
        Ledger(destination).read_rows()
    pq.write_table(build_table([]).replace_schema_metadata({"unhaze.format_version": "99"}), file.uri)
    with pytest.raises(StorageError, match=r"batch-x\.parquet has format version 99; upgrade"):
        Ledger(destination).read_rows()


def test_results_are_synced_before_their_rows_are_written(destination, monkeypatch, capsys):
    def record_sync(descriptor):
        row_count = len(Ledger(destination).read_rows())
        synced_files.add((os.fstat(descriptor).st_ino, row_count))

    synced_files = set()
    replace_ray_with_inline_worker(monkeypatch)
    monkeypatch.setattr(os, "fsync", record_sync)
    run_bulk_command(capsys, write_photos(destination.parent / "in", ["a.jpg", "deep/b.jpg"]), destination)
    for key in ("a.jpg", "deep/b.jpg", "deep", "."):
        assert (os.stat((destination / key).uri).st_ino, 0) in synced_files
    for path in (ledger_directory := Path(destination.uri, "_unhaze/ledger"), *ledger_directory.iterdir()):
        assert (path.stat().st_ino, 2) in synced_files
