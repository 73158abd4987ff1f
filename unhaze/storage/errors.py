"""Translation of each storage client's exceptions into `StorageOperationError` and its subclasses."""

from collections.abc import Iterator
from contextlib import contextmanager

from unhaze.errors import StorageError, UnhazeError


class StorageOperationError(StorageError):
    """`action` failed on `uri`. `reason` omits the URI, so that failures can be grouped by it."""

    def __init__(self, action: str, uri: str, reason: str) -> None:
        super().__init__(action, uri, reason)
        self.action, self.uri, self.reason = action, uri, reason

    def __str__(self) -> str:
        return f"cannot {self.action} {self.uri}: {self.reason}"


class MissingFileError(StorageOperationError):
    """The file does not exist."""


class FileAlreadyExistsError(StorageOperationError):
    """An exclusive write found an existing file."""


class ArchivedObjectError(StorageOperationError):
    """The object is in an archive storage class, and must be restored before it can be read."""


@contextmanager
def translate_errors(action: str, uri: str) -> Iterator[None]:
    try:
        yield
    except (UnhazeError, MemoryError):
        raise
    except Exception as error:  # each file system's client has its own exception classes
        error_class, reason = _classify_error(error)
        raise error_class(action, uri, reason) from error


def get_s3_error_code(error: BaseException) -> str | None:
    """s3fs maps many codes to one `OSError` subclass, and keeps botocore's exception as the cause."""
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _classify_error(error: BaseException) -> tuple[type[StorageOperationError], str]:
    s3_code = get_s3_error_code(error)
    if s3_code == "NoSuchBucket":
        return StorageOperationError, "no such bucket"
    if s3_code == "InvalidObjectState" or getattr(error, "error_code", None) == "BlobArchived":
        return ArchivedObjectError, "the object is archived; restore it first"
    if isinstance(error, FileNotFoundError):
        return MissingFileError, "no such file"
    if isinstance(error, FileExistsError):
        return FileAlreadyExistsError, "the file exists"
    return StorageOperationError, getattr(error, "strerror", None) or str(error) or type(error).__name__
