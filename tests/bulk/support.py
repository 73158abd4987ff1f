"""Creating sources, running the command, and reading what it wrote."""

import json
from functools import cache

import fsspec
import pyarrow.parquet as pq

from tests.support import create_hazy_scene, run_cli
from unhaze import images
from unhaze.pipelines.bulk.ledger import METADATA_DIRECTORY

SPECIAL_KEYS = ["a b.jpg", "#1 100%25+[x]*.jpg", "雾/туман.JPG", "<img src=x onerror=alert(1)>&.jpg"]


@cache
def encode_photo(seed=0, format="jpeg"):
    return images.encode_pixels(create_hazy_scene(seed=seed), format)


def write_photos(directory, keys):
    for index, key in enumerate(keys):
        (directory / key).write(encode_photo(index % 8, "png" if key.endswith(".png") else "jpeg"))
    return directory


def build_numbered_keys(count):
    return [f"{number:04d}.jpg" for number in range(count)]


def read_ledger_rows(destination):
    """Return the rows by key, read as a user would. Asserts that no key has two."""
    directory = (destination / METADATA_DIRECTORY / "ledger").uri
    filesystem, path = fsspec.url_to_fs(directory, skip_instance_cache=True)
    rows = pq.read_table(path, filesystem=filesystem).to_pylist()
    rows_by_key = {row["key"]: row for row in rows}
    assert len(rows_by_key) == len(rows)
    return rows_by_key


def read_statuses(destination):
    return {key: row["status"] for key, row in read_ledger_rows(destination).items()}


def read_outputs(destination):
    entries = destination.walk(excluded_directory=destination / METADATA_DIRECTORY)
    return {entry.key: (destination / entry.key).read() for entry in entries if not entry.key.endswith("/")}


def run_bulk_command(capsys, *arguments, exit_code=0):
    """Run on one CPU worker with the model `ipc-fast`, unless `arguments` differ. Returns the summary."""
    capsys.readouterr()
    defaults = ("--json", "--workers=1", "--device=cpu", "--model=ipc-fast")
    assert run_cli("bulk", *defaults, *arguments) == exit_code
    return json.loads(capsys.readouterr().out)


def run_failing_bulk(capsys, *arguments):
    """Assert exit code 2, and return the error's line."""
    capsys.readouterr()
    assert run_cli("bulk", "--model=ipc-fast", *arguments) == 2
    return capsys.readouterr().err.splitlines()[-1]
