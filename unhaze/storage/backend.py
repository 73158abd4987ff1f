"""The operations that each kind of store implements, and the values that they exchange."""

import mimetypes
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

RECORD_DIRECTORY = ".unhaze"
"""Beside results: the records of which files unhaze wrote, and its temporary files."""

_SYSTEM_DIRECTORY_PATTERN = re.compile(
    r"""
    \.unhaze
    | \.Trash | \.Trashes | \.Trash-.* | \.fseventsd | \.Spotlight-V100 | \.TemporaryItems  # macOS, Linux
    | \.DocumentRevisions-V100 | \.AppleDouble | __MACOSX | \.thumbnails | lost\+found
    | \$RECYCLE\.BIN | RECYCLER | System\ Volume\ Information  # Windows
    | @eaDir | \#recycle | \#snapshot | \.?@__thumb | @Recycle | @Recently-Snapshot  # Synology, QNAP
    | \.recycle | \.snapshots? | \.zfs | \.stversions | \.dtrash | \.ipynb_checkpoints | \.git
    """,
    re.VERBOSE | re.IGNORECASE,
)

# Python's own table lacks these, and a container may have no system table.
_MEDIA_TYPES = {
    ".webp": "image/webp",
    ".avif": "image/avif",
    ".heic": "image/heic",
    ".heif": "image/heif",
    ".hif": "image/heif",
    ".jfif": "image/jpeg",
    ".mpo": "image/jpeg",
    ".mkv": "video/x-matroska",
}


class Entry(NamedTuple):
    """A file in a listing, or a subdirectory that could not be listed."""

    key: str
    size: int = 0
    version: str = ""
    """Changes whenever the content does. Empty if unknown."""
    error: str = ""
    """Why the subdirectory `key`, which then ends in a slash, could not be listed."""


@dataclass(frozen=True)
class FileInfo:
    size: int
    version: str
    """Equal to the `version` of the file's `Entry`."""
    identity: tuple[int, int] | str
    """Equal for two names of one file: device and inode on a disk, and otherwise the URI."""
    modified_time: float | None = None
    """Seconds since the epoch, by the store's clock."""
    is_directory: bool = False
    mode: int = 0o666
    group_id: int | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class WriteOptions:
    exclusive: bool = False
    """Raise `FileExistsError` rather than replace a file. The check and the write are one atomic step."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """Stored with the object, by backends with `supports_metadata`."""
    permission_limits: Sequence[FileInfo] = ()
    """On a disk, the new file is no more readable than any of these."""
    temporary_directory: str | None = None
    """On a disk, where the file is written before it is renamed. By default, the file's own directory."""
    sync: bool = False
    """On a disk, return only once the file would survive a power failure. Object stores always do."""


class Backend(Protocol):
    """Methods take whole URIs and raise their client's own exceptions, which `Location` translates."""

    supports_metadata: bool

    def get_info(self, uri: str) -> FileInfo | None: ...

    def find_existing_files(self, directory_uri: str, names: Sequence[str]) -> list[str]: ...

    def is_directory(self, uri: str) -> bool: ...

    def read_bytes(self, uri: str) -> bytes: ...

    def open_reader(self, uri: str) -> BinaryIO: ...

    def write_file(self, uri: str, content: bytes | Path, options: WriteOptions) -> None: ...

    def delete_keys(self, directory_uri: str, keys: Sequence[str]) -> None: ...

    def list_entries(self, directory_uri: str, excluded_uri: str | None) -> Iterator[Entry]:
        """Yield the files at any depth. `excluded_uri` is a directory that need not be entered."""


def is_system_directory(name: str) -> bool:
    """Whether a directory called `name` holds thumbnails, deleted files or other data of a system."""
    return _SYSTEM_DIRECTORY_PATTERN.fullmatch(name) is not None


def get_media_type(uri: str) -> str:
    extension = posixpath.splitext(uri)[1].lower()
    media_type = _MEDIA_TYPES.get(extension) or mimetypes.guess_type(f"file{extension}")[0]
    return media_type or "application/octet-stream"
