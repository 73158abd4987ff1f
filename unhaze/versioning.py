"""Versions of stored formats. Every reader upgrades its document to the current version here."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from unhaze.errors import UnhazeError
from unhaze.storage import Location

Document = TypeVar("Document")
JsonObject = dict[str, Any]
Migrations = Sequence[Callable[[Document], Document]]
"""Item 0 upgrades version 1 to 2, and so on. To change a format, append a migration; never edit one."""


def get_current_version(migrations: Migrations[Any]) -> int:
    return len(migrations) + 1


def upgrade_document(
    document: Document,
    version: object,
    migrations: Migrations[Document],
    name: object,
    error_class: type[UnhazeError],
) -> Document:
    """Apply the `migrations` from `version` on. An unknown `version` raises `error_class`, naming `name`."""
    if type(version) is not int or version < 1:
        raise error_class(f"{name} has the invalid format version {version!r}")
    if version > get_current_version(migrations):
        raise error_class(f"{name} has format version {version}; upgrade unhaze to read it")
    for migration in migrations[version - 1 :]:
        document = migration(document)
    return document


def read_versioned_json(
    file: Location, migrations: Migrations[JsonObject], error_class: type[UnhazeError]
) -> JsonObject:
    """Return the object in `file`, upgraded. Its `format_version` stays that of the file.

    Content that is not a JSON object with a `format_version` raises `ValueError`, `KeyError` or `TypeError`,
    so that the caller can name the format and the remedy.
    """
    document = json.loads(file.read())
    return upgrade_document(document, document["format_version"], migrations, file, error_class)
