"""`Location`: the name of a file or directory in any store, and the operations on it."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import path as native_path
from pathlib import Path
from typing import Any, BinaryIO

from unhaze.errors import StorageError
from unhaze.storage.backend import Backend, Entry, FileInfo, WriteOptions, is_system_directory
from unhaze.storage.errors import translate_errors
from unhaze.storage.local import LocalBackend

_PROTOCOL_PATTERN = re.compile(r"([^/\\]{2,}?)://")  # one letter is a Windows drive


@dataclass(frozen=True)
class Location:
    """An absolute local path or a URI. Names are literal, never patterns.

    `uri` has forward slashes on every system: `C:\\photos` is held as `C:/photos`.
    """

    uri: str

    @classmethod
    def parse(cls, name: "str | os.PathLike[str] | Location") -> "Location":
        """Parse user input, which may be relative, start with `~` or end in a slash."""
        text = str(name)
        if text.startswith("file://"):
            text = text.removeprefix("file://")
            text = text[1:] if native_path.splitdrive(text[1:])[0] else text  # file:///C:/photos
        if not text:  # most often an unset shell variable
            raise StorageError("a path is empty; write . for the current directory")
        if _PROTOCOL_PATTERN.match(text):
            return cls(text.rstrip("/"))
        return cls(native_path.abspath(native_path.expanduser(text)).replace(native_path.sep, "/"))

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, key: str) -> "Location":
        return Location(f"{self.uri.rstrip('/')}/{key}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.uri)

    @property
    def parent(self) -> "Location":
        return Location((native_path if self.is_local else posixpath).dirname(self.uri))

    @property
    def is_local(self) -> bool:
        return self._protocol == "file"

    @property
    def supports_metadata(self) -> bool:
        with translate_errors("read", self.uri):
            return self._backend.supports_metadata

    @property
    def resolved(self) -> "Location":
        """This location with symbolic links resolved."""
        return (
            Location(native_path.realpath(self.uri).replace(native_path.sep, "/")) if self.is_local else self
        )

    def get_relative_key(self, other: "Location") -> str | None:
        """Return `other` relative to this directory, or `None` if its name is not below this one's."""
        prefix = (self / "").uri
        return other.uri.removeprefix(prefix) if other.uri.startswith(prefix) else None

    def is_same_file(self, other: "Location") -> bool:
        """Whether both name one file or directory, through links or on a disk that ignores case."""
        if self == other or not (self.is_local and other.is_local):
            return self == other
        info, other_info = self.get_info(), other.get_info()
        return (
            info.identity == other_info.identity if info and other_info else self.resolved == other.resolved
        )

    def contains(self, other: "Location") -> bool:
        """Whether `other` is this directory or lies below it, by `is_same_file`. It need not exist."""
        if not (self.is_local and other.is_local):
            return self == other or self.get_relative_key(other) is not None
        ancestor = other.resolved
        while not self.is_same_file(ancestor):
            if ancestor == ancestor.parent:
                return False
            ancestor = ancestor.parent
        return True

    def get_info(self) -> FileInfo | None:
        """Return `None` if there is no such file. In an object store, a prefix is not a file."""
        with translate_errors("read", self.uri):
            return self._backend.get_info(self.uri)

    def find_existing_files(self, names: Sequence[str]) -> list[str]:
        """Return those of `names` that are files in this directory. They should share a long prefix."""
        with translate_errors("list", self.uri):
            return self._backend.find_existing_files(self.uri, names)

    def exists(self) -> bool:
        if self.is_local:
            return os.path.exists(self.uri)
        return self.get_info() is not None or self.is_directory()

    def is_directory(self) -> bool:
        with translate_errors("read", self.uri):
            return self._backend.is_directory(self.uri)

    def read(self) -> bytes:
        with translate_errors("read", self.uri):
            return self._backend.read_bytes(self.uri)

    def open_reader(self) -> BinaryIO:
        """Return a seekable stream, which the caller closes. Its methods raise the client's own errors."""
        with translate_errors("read", self.uri):
            return self._backend.open_reader(self.uri)

    def write(self, content: bytes | Path, scratch: "Location | None" = None, **options: Any) -> None:
        """Write run state, such as a checkpoint, atomically. Results go through `OutputWriter` instead.

        Args:
            content: the bytes, or a local file that is moved or uploaded.
            scratch: on a disk, the directory in which a crash may leave a hidden partial file.
            options: fields of `WriteOptions`. By default, an existing file is replaced.
        """
        write_options = WriteOptions(temporary_directory=scratch.uri if scratch else None, **options)
        with translate_errors("write", self.uri):
            self._backend.write_file(self.uri, content, write_options)

    def delete(self) -> None:
        self.parent.delete_keys([self.name])

    def delete_keys(self, keys: Sequence[str]) -> None:
        """Delete files below this directory. A missing file is not an error."""
        with translate_errors("delete from", self.uri):
            self._backend.delete_keys(self.uri, keys)

    def list_keys(self) -> list[str]:
        """Return the sorted keys of the files at any depth. An unreadable subdirectory is an error."""
        entries = sorted(self.walk())
        for entry in entries:
            if entry.error:
                raise StorageError(f"{self / entry.key}: {entry.error}")
        return [entry.key for entry in entries if not entry.key.endswith("/")]

    def walk(self, excluded_directory: "Location | None" = None) -> Iterator[Entry]:
        """Yield what lies below this directory, except in `excluded_directory` and in system directories.

        Keys that end in a slash are a bucket's directory markers, or unreadable subdirectories.
        """
        with translate_errors("list", self.uri):
            if self.is_local:
                yield from self._backend.list_entries(
                    self.uri, excluded_directory.uri if excluded_directory else None
                )
                return
            for entry in self._backend.list_entries(self.uri, None):
                is_excluded = (
                    excluded_directory is not None
                    and excluded_directory.get_relative_key(self / entry.key) is not None
                )
                if (
                    entry.key
                    and not is_excluded
                    and not any(map(is_system_directory, entry.key.split("/")[:-1]))
                ):
                    yield entry

    @property
    def _protocol(self) -> str:
        match = _PROTOCOL_PATTERN.match(self.uri)
        return match[1] if match else "file"

    @property
    def _backend(self) -> Backend:
        """The remote backends are imported on first use: their clients take long to load."""
        if self.is_local:
            return LocalBackend()
        if self._protocol == "s3":
            from unhaze.storage.s3 import S3Backend

            return S3Backend()
        from unhaze.storage.generic import GenericBackend

        return GenericBackend(self._protocol)
