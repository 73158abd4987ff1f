"""Reading a list of keys: lines of text, a table that a spreadsheet saved, or Parquet."""

import csv
import io
import os
import re

import pyarrow as pa
import pyarrow.parquet as pq

from unhaze import images
from unhaze.errors import ConfigError
from unhaze.storage import Location

_KEY_COLUMN = "key"
_DELIMITERS = "\t;,|"
_SAMPLE_LINE_COUNT = 1000


def read_key_list(file: Location) -> list[str]:
    """Return the keys, paths or URIs in `file`, in order. Raises `ConfigError` with the cause."""
    content = file.read()
    try:
        is_parquet = file.name.lower().endswith((".parquet", ".pq"))
        keys = _parse_parquet(content) if is_parquet else _parse_text(content.decode("utf-8-sig"))
    except (ValueError, OSError, csv.Error, pa.ArrowException) as error:
        raise ConfigError(f"{file} is not a list of keys (UTF-8 text, CSV or Parquet): {error}") from None
    if not (keys := [key for key in keys if key and not key.isspace()]):
        raise ConfigError(f"the list of keys {file} is empty")
    return keys


def _parse_parquet(content: bytes) -> list[str]:
    file = pq.ParquetFile(pa.BufferReader(content))
    names = file.schema_arrow.names
    if len(names) != 1 and _KEY_COLUMN not in names:
        raise ValueError(f"its columns are {', '.join(names)}, and none is named `{_KEY_COLUMN}`")
    column = file.read([_KEY_COLUMN] if _KEY_COLUMN in names else names).column(0)
    return column.cast(pa.large_string()).to_pylist()


def _parse_text(text: str) -> list[str]:
    if "\0" in text:
        raise ValueError("it has NUL characters, as UTF-16 does")
    lines = io.StringIO(text, newline=None).read().split("\n")
    if delimiter := _detect_delimiter(lines[:_SAMPLE_LINE_COUNT]):
        return _parse_table(lines, delimiter)
    keys = list(map(_normalise_key, lines))
    is_header = re.fullmatch(r"[\w -]+", keys[0]) is not None  # it has neither an extension nor a slash
    return keys[is_header:]


def _detect_delimiter(lines: list[str]) -> str | None:
    """Return `None` for one key on each line. A key may itself contain a delimiter.

    In a table, some line has an image's name before its last cell, or a header precedes the first name.
    """
    lines = [line for line in lines if line.strip()]
    for delimiter in _DELIMITERS:
        rows = list(csv.reader(map(str.rstrip, lines), delimiter=delimiter, skipinitialspace=True))
        if any(_is_image_cell(cell) for row in rows for cell in row[:-1]):
            return delimiter
        key_indices = [index for index, row in enumerate(rows) if _is_image_cell(row[-1])]
        if not key_indices or (start := key_indices[0]) == 0 or len(rows[start - 1]) == 1:
            continue
        is_rectangular = all(len(rows[index]) == len(rows[start - 1]) for index in key_indices)
        is_parent_directory = lines[start].startswith(f"{lines[start - 1].rstrip()}/")  # as `find` prints it
        if (is_rectangular and not is_parent_directory) or _find_key_header(rows[:start]):
            return delimiter
    return None


def _parse_table(lines: list[str], delimiter: str) -> list[str]:
    """Return the column that is named `key`, or else the only one with images' names."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    start = next((index for index, (_, row) in enumerate(rows) if any(map(_is_image_cell, row))), 0)
    if header := _find_key_header([row for _, row in rows[:start]]):
        start, column = header[0] + 1, header[1]
    else:
        sample = rows[start : start + _SAMPLE_LINE_COUNT]
        columns = sorted(
            {index for _, row in sample for index, cell in enumerate(row) if _is_image_cell(cell)}
        )
        if len(columns) != 1:
            numbers = " and ".join(str(index + 1) for index in columns)
            raise ValueError(
                f"columns {numbers} hold images' names; add a header that names one `{_KEY_COLUMN}`"
            )
        column = columns[0]
    keys = [_normalise_key(row[column]) if column < len(row) else "" for _, row in rows[start:]]
    column_count = len(rows[start - 1][1]) if header else len(rows[start][1])
    for (line_number, row), key in zip(rows[start:], keys, strict=True):
        if "".join(row[column_count:]).strip() or (
            not key and len(row) != column_count and any(map(_is_image_cell, row))
        ):
            raise ValueError(
                f"line {line_number} has {len(row)} columns, not {column_count}; "
                f"put quotes around a cell that contains {delimiter!r}"
            )
    return keys


def _find_key_header(rows: list[list[str]]) -> tuple[int, int] | None:
    """Return the row and column index of the cell `key`."""
    for row_index, row in enumerate(rows):
        if _KEY_COLUMN in (names := [cell.strip().lower() for cell in row]):
            return row_index, names.index(_KEY_COLUMN)
    return None


def _is_image_cell(cell: str) -> bool:
    return images.is_image_name(cell.rstrip())


def _normalise_key(text: str) -> str:
    """No image's name ends in a space or a quote, so an editor or a spreadsheet added those."""
    text = text.rstrip()
    if text.endswith('"') and text.lstrip().startswith('"'):
        text = text.lstrip()[1:-1].replace('""', '"')
    return os.path.expanduser(text) if text.startswith("~/") else text
