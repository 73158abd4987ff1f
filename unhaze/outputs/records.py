"""Records of the files that unhaze wrote, by which it recognises them later.

A record is stored before its file, or atomically with it, so a crash never leaves a result without one. On S3
it is the object's metadata. Elsewhere it is a line of JSON appended to `.unhaze/HASH.jsonl` beside the file,
where `HASH` is that of the case-folded name. A lost or unreadable record only makes a file foreign.
"""

import hashlib
import json
import os
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from unhaze.errors import StorageError
from unhaze.storage import RECORD_DIRECTORY, FileInfo, Location, MissingFileError
from unhaze.storage.errors import translate_errors
from unhaze.storage.local import create_directory
from unhaze.versioning import JsonObject, Migrations, get_current_version, upgrade_document

_MIGRATIONS: Migrations[JsonObject] = ()
_METADATA_KEY = "unhaze"
_CHUNK_SIZE = 8 << 20


@dataclass(frozen=True)
class OutputRecord:
    key_hash: str
    """Of the key, relative to the output directory. It distinguishes `A.jpg` from `a.jpg`."""
    folded_key_hash: str
    """Of the case-folded key."""
    key_depth: int
    """The number of slashes in the key, from which the output directory can be found."""
    size: int
    sha256: str
    fingerprint: str | None
    """A hash of the source's name and version and of the settings, if the writer was given them."""
    format_version: int = get_current_version(_MIGRATIONS)


def build_record(key: str, content: bytes | Path, fingerprint: str | None) -> OutputRecord:
    if isinstance(content, Path):
        with content.open("rb") as stream:
            size, sha256 = content.stat().st_size, _hash_stream(stream)
    else:
        size, sha256 = len(content), hashlib.sha256(content).hexdigest()
    return OutputRecord(hash_text(key), hash_folded_text(key), key.count("/"), size, sha256, fingerprint)


def store_record(file: Location, record: OutputRecord) -> dict[str, str]:
    """Call before writing `file`. Returns the metadata that must be written with it."""
    line = json.dumps(vars(record))
    if file.supports_metadata:
        return {_METADATA_KEY: line}
    record_file = get_record_file(file)
    content = f"\n{line}".encode()  # the newline comes first, to end a line that a crash truncated
    if file.is_local:
        with translate_errors("write", file.uri):
            create_directory(file.parent.uri)
            create_directory(record_file.parent.uri)
            with open(record_file.uri, "ab") as stream:
                stream.write(content)
    else:
        record_file.write(_read_record_file(record_file) + content)
    return {}


def read_records(file: Location, info: FileInfo | None = None) -> list[OutputRecord]:
    """Return the record of each version that unhaze wrote under this name. Passing `info` saves a request."""
    if not file.supports_metadata:
        return list(_parse_records(_read_record_file(get_record_file(file)).splitlines()))
    info = info or file.get_info()
    return list(_parse_records([info.metadata.get(_METADATA_KEY, "")])) if info else []


def select_matching_records(file: Location, size: int, records: list[OutputRecord]) -> list[OutputRecord]:
    """Return the `records` of the present content. It is hashed, as editors can keep size and mtime."""
    if not any(record.size == size for record in records):
        return []
    sha256 = hash_file(file)
    return [record for record in records if record.sha256 == sha256]


def get_record_file(file: Location) -> Location:
    return file.parent / f"{RECORD_DIRECTORY}/{hash_folded_text(file.name)}.jsonl"


def hash_file(file: Location) -> str:
    with file.open_reader() as stream, translate_errors("read", file.uri):
        return _hash_stream(stream)


def hash_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def hash_folded_text(text: str) -> str:
    """Equal for names that differ only in case or in Unicode normalisation."""
    return hash_text(unicodedata.normalize("NFC", text).casefold())


def _hash_stream(stream: BinaryIO) -> str:
    digest = hashlib.sha256()
    while chunk := stream.read(_CHUNK_SIZE):
        digest.update(chunk)
    return digest.hexdigest()


def _read_record_file(record_file: Location) -> bytes:
    try:
        return record_file.read()
    except MissingFileError:
        return b""


def _parse_records(lines: Iterable[str | bytes]) -> Iterator[OutputRecord]:
    for line in lines:
        with suppress(ValueError, KeyError, TypeError, StorageError):
            fields = json.loads(line)
            yield OutputRecord(
                **upgrade_document(fields, fields["format_version"], _MIGRATIONS, "record", StorageError)
            )
