"""`OutputWriter`, through which every result is written."""

import json
import os
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from unhaze.errors import ConfigError, StorageError
from unhaze.outputs import records
from unhaze.outputs.records import OutputRecord
from unhaze.storage import RECORD_DIRECTORY, FileAlreadyExistsError, FileInfo, Location
from unhaze.storage.errors import StorageOperationError, translate_errors
from unhaze.storage.local import create_directory, sync_path

_SYNC_THREADS = 8

_IS_SOURCE = "it is a source of this run; choose another output directory"
_IS_IN_SOURCE = "it is in a source directory and unhaze has no record of it; choose another output directory"
_IS_FOREIGN = "it exists and unhaze has no record of writing it; add --overwrite to replace it"
_IS_MODIFIED = "it was changed after unhaze wrote it; add --overwrite to replace it"
_IS_CASE_COLLISION = "it is the result of a name that differs only in case; rename one source, or delete it"
_IS_CLAIMED = "another source of this run has the same output name"
_IS_CONCURRENT = "another process created it while this result was computed"


class OutputConflictError(StorageOperationError):
    """The target exists and must not be replaced."""


@dataclass(frozen=True)
class _CheckedTarget:
    """What `check_target` found. The source's version is that from before it was read."""

    info: FileInfo | None
    source_info: FileInfo | None
    fingerprint: str | None
    is_up_to_date: bool = False


class OutputWriter:
    """Writes results below `output_directory`. One instance serves one run, from any number of threads.

    An existing file is replaced only if unhaze wrote it and its content is unchanged. Any other raises
    `OutputConflictError`. Every write is atomic, and a result is no more readable than its source.

    Args:
        sources: the run's source files and directories. Their files are never replaced.
        overwrite: also replace foreign and modified files.
        settings: all that decides a result besides its source, as JSON values. `is_up_to_date` needs it.
        temporary_directory: on a disk, where partial files go. By default, `.unhaze/` beside each result.
        accept_identical: a foreign file that already has the new content is left as it is, and is no
            conflict. `check_target` then cannot detect conflicts; only the write does.
    """

    def __init__(
        self,
        output_directory: Location,
        sources: Iterable[Location] = (),
        overwrite: bool = False,
        settings: Mapping[str, Any] | None = None,
        temporary_directory: Location | None = None,
        accept_identical: bool = False,
    ) -> None:
        self.output_directory = output_directory
        self._overwrite, self._temporary_directory = overwrite, temporary_directory
        self._settings = None if settings is None else json.dumps(settings, sort_keys=True, default=str)
        self._accept_identical = accept_identical
        self._unsynced_files: deque[Location] = deque()
        self._checked_targets: dict[tuple[str, Location | None], _CheckedTarget] = {}
        self._claimed_targets: dict[Location, Location | None] = {}
        self._source_identities: set[object] = set()
        self._source_directories: list[Location] = []
        self._source_permissions: dict[object, FileInfo] = {}
        for source in sources:
            self._add_source(source)

    def check_directory(self) -> None:
        """Raise if `output_directory` is on a disk and cannot be created or written."""
        if not self.output_directory.is_local:
            return
        ancestor = self.output_directory
        while not ancestor.exists() and ancestor != ancestor.parent:
            ancestor = ancestor.parent
        if not ancestor.is_directory():
            raise ConfigError(f"the destination must be a directory, and {ancestor} is a file")
        if not os.access(ancestor.uri, os.W_OK):
            raise StorageError(f"cannot write in {ancestor}: it is read-only, or another user's")

    def check_target(self, key: str, source: Location | None = None) -> None:
        """Raise `OutputConflictError` if `key` cannot be written. Call it before `source` is read."""
        self._get_checked_target(key, source)

    def is_up_to_date(self, key: str, source: Location) -> bool:
        """Whether `key` is the unchanged result of this version of `source` with these settings."""
        try:
            return self._get_checked_target(key, source).is_up_to_date
        except OutputConflictError:
            return False

    def write_bytes(self, key: str, content: bytes, source: Location | None = None) -> Location:
        """`source` is the file that `content` was made from; `None` stands for all of `sources`."""
        return self._commit_file(key, content, source)

    @contextmanager
    def open_temporary_file(self, key: str, source: Location | None = None) -> Iterator[Path]:
        """Yield a local path to create, with the file name of `key`. It is committed unless the block raises.

        Other files that the block creates beside it are deleted.
        """
        self.check_target(key, source)
        target = self.output_directory / key
        parent = self._get_temporary_directory(target).uri if target.is_local else None
        with translate_errors("write", target.uri):
            if parent:
                create_directory(parent)
            directory = tempfile.TemporaryDirectory(prefix="unhaze-", suffix=".partial", dir=parent)
        with directory:
            yield (path := Path(directory.name, target.name))
            self._commit_file(key, path, source)

    @contextmanager
    def open_stream(self, key: str, source: Location | None = None) -> Iterator[BinaryIO]:
        """Like `open_temporary_file`, but yields the open file, which is readable and seekable."""
        with self.open_temporary_file(key, source) as path, path.open("w+b") as stream:
            yield stream

    def sync_written_files(self) -> None:
        """Return once every result that was written so far would survive a power failure."""
        files = [self._unsynced_files.popleft() for _ in range(len(self._unsynced_files))]
        paths = set(files)
        for path in {file.parent for file in files}:
            paths.add(path)
            while path != self.output_directory:
                paths.add(path := path.parent)
        # Concurrent calls share the file system's journal commits.
        with (
            translate_errors("write", self.output_directory.uri),
            ThreadPoolExecutor(_SYNC_THREADS) as executor,
        ):
            list(executor.map(sync_path, map(str, paths)))

    def _add_source(self, source: Location) -> None:
        info = source.get_info() if source.is_local else None
        if info and not info.is_directory:
            self._source_identities.add(info.identity)
            self._source_permissions[info.mode, info.group_id] = info
        elif info:
            self._source_directories.append(source)
        else:  # in an object store, telling a file from a prefix would cost a request
            self._source_identities.add(source.uri)
            if source.contains(self.output_directory) or self.output_directory.contains(source):
                self._source_directories.append(source)

    def _get_checked_target(self, key: str, source: Location | None) -> _CheckedTarget:
        if (checked := self._checked_targets.get((key, source))) is None:
            checked = self._checked_targets[key, source] = self._inspect_target(key, source)
        return checked

    def _inspect_target(self, key: str, source: Location | None) -> _CheckedTarget:
        target = self.output_directory / key
        _validate_key(key, target)
        if self._claimed_targets.setdefault(target.resolved, source) != source:
            raise OutputConflictError("write", target.uri, _IS_CLAIMED)
        source_info = source.get_info() if source and (source.is_local or self._settings) else None
        fingerprint = None
        if source and source_info and self._settings:
            fingerprint = records.hash_text(f"{source.resolved}\n{source_info.version}\n{self._settings}")
        if (info := _get_target_info(target)) is None:
            return _CheckedTarget(None, source_info, fingerprint)
        if info.is_directory:
            raise OutputConflictError("write", target.uri, "it is a directory")
        own_source_identity = source_info.identity if source_info else source and source.uri
        if info.identity in self._source_identities or info.identity == own_source_identity:
            raise OutputConflictError("write", target.uri, _IS_SOURCE)
        matching_records = [] if self._accept_identical else self._check_ownership(key, info)
        is_current = fingerprint is not None and any(r.fingerprint == fingerprint for r in matching_records)
        return _CheckedTarget(info, source_info, fingerprint, is_current and not self._overwrite)

    def _check_ownership(self, key: str, info: FileInfo) -> list[OutputRecord]:
        """Raise unless the existing file `key` may be replaced. Returns the records of its content."""
        target = self.output_directory / key
        all_records = records.read_records(target, info)
        matching_records = records.select_matching_records(target, info.size, all_records)
        if matching_records and all(_is_case_variant(record, key) for record in matching_records):
            raise OutputConflictError("write", target.uri, _IS_CASE_COLLISION)
        # A power failure can leave a result that was not yet synced as an empty file.
        if matching_records or (all_records and info.size == 0):
            return matching_records
        if not all_records and any(directory.contains(target) for directory in self._source_directories):
            raise OutputConflictError("write", target.uri, _IS_IN_SOURCE)
        if not self._overwrite:
            raise OutputConflictError("write", target.uri, _IS_MODIFIED if all_records else _IS_FOREIGN)
        return []

    def _commit_file(self, key: str, content: bytes | Path, source: Location | None) -> Location:
        target = self.output_directory / key
        checked = self._get_checked_target(key, source)
        self._checked_targets.pop((key, source), None)
        with translate_errors("write", target.uri):
            record = records.build_record(key, content, checked.fingerprint)
        info = checked.info and _get_target_info(target)
        if info and self._accept_identical and records.select_matching_records(target, info.size, [record]):
            return target
        if info:  # it may have been edited while the result was computed
            self._check_ownership(key, info)
        limits = [checked.source_info] if source else self._source_permissions.values()
        try:
            target.write(
                content,
                self._get_temporary_directory(target),
                exclusive=info is None,
                metadata=records.store_record(target, record),
                permission_limits=[limit for limit in (*limits, info) if limit],
            )
        except FileAlreadyExistsError:
            # A retried request conflicts with its own first attempt if only the response was lost.
            if not (target.supports_metadata and record in records.read_records(target)):
                raise OutputConflictError("write", target.uri, _IS_CONCURRENT) from None
        if target.is_local:
            self._unsynced_files.append(target)
        return target

    def _get_temporary_directory(self, target: Location) -> Location:
        return self._temporary_directory or target.parent / RECORD_DIRECTORY


def _validate_key(key: str, target: Location) -> None:
    """A bucket allows keys that a disk would resolve to another file, or to one outside the directory."""
    segments = key.split("/")
    has_separator = os.name == "nt" and ("\\" in key or ":" in key)
    if ".." in segments or (target.is_local and ("." in segments or "" in segments or has_separator)):
        raise StorageOperationError("write", target.uri, "its key is not a relative path below the directory")


def _get_target_info(target: Location) -> FileInfo | None:
    try:
        return target.get_info()
    except StorageOperationError as error:  # as a read error, it would be attributed to the source
        raise StorageOperationError("write", target.uri, error.reason) from error


def _is_case_variant(record: OutputRecord, key: str) -> bool:
    return record.key_hash != records.hash_text(key) and record.folded_key_hash == records.hash_folded_text(
        key
    )
