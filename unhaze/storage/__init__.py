"""Files, directories and buckets behind one class, `Location`. Each kind of store has a backend module."""

from unhaze.storage.backend import RECORD_DIRECTORY, Entry, FileInfo
from unhaze.storage.errors import (
    ArchivedObjectError,
    FileAlreadyExistsError,
    MissingFileError,
    StorageOperationError,
)
from unhaze.storage.location import Location

__all__ = [
    "RECORD_DIRECTORY",
    "ArchivedObjectError",
    "Entry",
    "FileAlreadyExistsError",
    "FileInfo",
    "Location",
    "MissingFileError",
    "StorageOperationError",
]
