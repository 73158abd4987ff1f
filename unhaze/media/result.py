"""The result of processing one file. Ledger rows, HTTP responses and terminal lines are made from it."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Self

import cv2

from unhaze.errors import (
    ConfigError,
    ImageError,
    ImageTooLargeError,
    StorageError,
    UnhazeError,
    UnsupportedImageError,
    get_first_line,
)
from unhaze.outputs import OutputConflictError
from unhaze.storage import ArchivedObjectError, MissingFileError, StorageOperationError


class FileStatus(StrEnum):
    DONE = auto()
    CLEAR = auto()
    """It was judged to have no haze, and its pixels are unchanged."""
    SKIPPED = auto()
    """The existing result is up to date."""
    FAILED = auto()


class ErrorKind(StrEnum):
    MISSING_SOURCE = auto()
    ARCHIVED_SOURCE = auto()
    READ_ERROR = auto()
    WRITE_ERROR = auto()
    OUTPUT_CONFLICT = auto()
    UNSUPPORTED_IMAGE = auto()
    IMAGE_TOO_LARGE = auto()
    INVALID_IMAGE = auto()
    INVALID_OPTION = auto()
    OUT_OF_MEMORY = auto()
    INTERNAL_ERROR = auto()


_ERROR_KINDS = {  # subclasses come before their bases
    OutputConflictError: ErrorKind.OUTPUT_CONFLICT,
    ArchivedObjectError: ErrorKind.ARCHIVED_SOURCE,
    MissingFileError: ErrorKind.MISSING_SOURCE,
    StorageError: ErrorKind.READ_ERROR,
    UnsupportedImageError: ErrorKind.UNSUPPORTED_IMAGE,
    ImageTooLargeError: ErrorKind.IMAGE_TOO_LARGE,
    ImageError: ErrorKind.INVALID_IMAGE,
    ConfigError: ErrorKind.INVALID_OPTION,
    MemoryError: ErrorKind.OUT_OF_MEMORY,
}


@dataclass(frozen=True)
class FileResult:
    status: FileStatus
    format: str | None = None
    width: int | None = None
    height: int | None = None
    haze_removed: float | None = None
    notes: tuple[str, ...] = ()
    """What the output does not keep of the source."""
    seconds: float | None = None
    """The time spent computing, without reading, writing or waiting."""
    content: bytes = field(default=b"", repr=False)
    """The output file, if the target was a `MemoryTarget`."""
    error: Exception | None = None

    @classmethod
    def from_error(cls, error: Exception) -> Self:
        if isinstance(error, cv2.error) and error.code == cv2.Error.StsNoMem:
            error = MemoryError(error.err)
        return cls(FileStatus.FAILED, error=error)

    @property
    def error_kind(self) -> ErrorKind | None:
        if self.error is None:
            return None
        is_write_error = isinstance(self.error, StorageOperationError) and self.error.action == "write"
        if is_write_error and not isinstance(self.error, OutputConflictError):
            return ErrorKind.WRITE_ERROR
        kinds = (kind for error_class, kind in _ERROR_KINDS.items() if isinstance(self.error, error_class))
        return next(kinds, ErrorKind.INTERNAL_ERROR)

    @property
    def reason(self) -> str | None:
        """Why the file failed. It names no file, so that failures can be grouped by it."""
        if self.error is None:
            return None
        if isinstance(self.error, StorageOperationError):
            return f"cannot {self.error.action}: {self.error.reason}"
        if isinstance(self.error, MemoryError):
            return "out of memory"
        if isinstance(self.error, UnhazeError):
            return str(self.error)
        return f"{type(self.error).__name__}: {get_first_line(self.error)}"

    def raise_for_error(self) -> Self:
        if self.error is not None:
            raise self.error
        return self
