"""Listing a source directory without the results that earlier runs wrote into it."""

from collections.abc import Iterator
from contextlib import suppress

from unhaze.errors import StorageError
from unhaze.outputs.naming import SIBLING_INFIX
from unhaze.outputs.records import read_records, select_matching_records
from unhaze.storage import Entry, Location


def list_source_entries(source_directory: Location, output_directory: Location) -> Iterator[Entry]:
    """Yield the entries of `Location.walk`, except `output_directory` and earlier results."""
    is_nested = source_directory.contains(output_directory) and not output_directory.contains(
        source_directory
    )
    for entry in source_directory.walk(excluded_directory=output_directory if is_nested else None):
        if not is_earlier_result(source_directory, entry):
            yield entry


def is_earlier_result(source_directory: Location, entry: Entry) -> bool:
    """Whether unhaze wrote `entry` beside its source, or into an output directory below `source_directory`.

    If `source_directory` is itself an output directory, or lies in one, its results count as sources.
    """
    depth, is_sibling = entry.key.count("/"), f"{SIBLING_INFIX}." in entry.key.rpartition("/")[2]
    if entry.key.endswith("/") or not (depth or is_sibling):
        return False
    file = source_directory / entry.key
    with suppress(StorageError):  # reading the file as a source reports the cause
        records = [record for record in read_records(file) if is_sibling or record.key_depth < depth]
        return bool(select_matching_records(file, entry.size, records))
    return False
