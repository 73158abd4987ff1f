"""The backend for disks."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from unhaze.storage.backend import Entry, FileInfo, WriteOptions, is_system_directory

_GROUP_BITS, _OTHER_BITS = 0o060, 0o006


class LocalBackend:
    supports_metadata = False

    def get_info(self, uri: str) -> FileInfo | None:
        """Follows symbolic links. A broken link is described as a file of its own."""
        try:
            status = os.stat(uri)
        except (FileNotFoundError, NotADirectoryError):
            if not os.path.islink(uri):
                return None
            status = os.lstat(uri)
        return FileInfo(
            size=status.st_size,
            version=_format_version(status),
            # Some network file systems report inode 0 for every file.
            identity=(status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(uri),
            modified_time=status.st_mtime,
            is_directory=stat.S_ISDIR(status.st_mode),
            mode=stat.S_IMODE(status.st_mode),
            group_id=status.st_gid,
        )

    def find_existing_files(self, directory_uri: str, names: Sequence[str]) -> list[str]:
        return [name for name in names if os.path.isfile(os.path.join(directory_uri, name))]

    def is_directory(self, uri: str) -> bool:
        return os.path.isdir(uri)

    def read_bytes(self, uri: str) -> bytes:
        return Path(uri).read_bytes()

    def open_reader(self, uri: str) -> BinaryIO:
        return open(uri, "rb")

    def write_file(self, uri: str, content: bytes | Path, options: WriteOptions) -> None:
        """A `Path` is moved, so it must be on the same file system as `uri`."""
        directory = os.path.dirname(uri)
        temporary_directory = options.temporary_directory or directory
        for required_directory in {directory, temporary_directory}:
            create_directory(required_directory)
        temporary_file = Path(temporary_directory, f".unhaze-{uuid.uuid4().hex}.partial")
        try:
            with _create_restricted_file(temporary_file, options.permission_limits) as file:
                if not isinstance(content, Path):
                    file.write(content)
            if isinstance(content, Path):
                if content.stat().st_mode != temporary_file.stat().st_mode:
                    shutil.copymode(temporary_file, content)
                content.replace(temporary_file)
            if options.sync:
                sync_path(str(temporary_file))
            (_rename_exclusively if options.exclusive else os.replace)(temporary_file, uri)
            if options.sync:
                sync_path(directory)
        finally:
            temporary_file.unlink(missing_ok=True)

    def delete_keys(self, directory_uri: str, keys: Sequence[str]) -> None:
        for key in keys:
            Path(directory_uri, key).unlink(missing_ok=True)

    def list_entries(self, directory_uri: str, excluded_uri: str | None) -> Iterator[Entry]:
        if os.path.isdir(directory_uri):
            excluded = self.get_info(excluded_uri) if excluded_uri else None
            yield from self._list_directory(directory_uri, "", {excluded.identity} if excluded else set())

    def _list_directory(self, directory: str, prefix: str, excluded: set[object]) -> Iterator[Entry]:
        """Follows symbolic links. `excluded` holds the identities of directories that are not entered."""
        try:
            info = self.get_info(directory)
            if info is None or info.identity in excluded:
                return
            with os.scandir(directory) as iterator:
                children = sorted(iterator, key=lambda child: child.name)
        except OSError as error:
            if not prefix:
                raise
            yield Entry(prefix, error=f"cannot list: {error.strerror}")
            return
        for child in children:
            try:
                status = None if child.is_dir() else child.stat()
            except OSError:  # such as a broken link; reading it reports the cause
                yield Entry(prefix + child.name)
                continue
            if status is None:
                if not is_system_directory(child.name):
                    child_prefix = f"{prefix}{child.name}/"
                    yield from self._list_directory(child.path, child_prefix, excluded | {info.identity})
            elif stat.S_ISREG(status.st_mode):
                yield Entry(prefix + child.name, status.st_size, _format_version(status))


def create_directory(path: str) -> None:
    if os.path.isdir(path):  # one system call, where `makedirs` makes three
        return
    try:
        os.makedirs(path, exist_ok=True)
    except FileExistsError:  # to callers, that class means that an exclusive write lost
        raise NotADirectoryError(f"{os.path.basename(path)} is a file, not a directory") from None


def sync_path(path: str) -> None:
    """Flush a file's content, or a directory's list of names, to the device."""
    if os.name == "nt" and os.path.isdir(path):  # Windows cannot open a directory; NTFS journals its names
        return
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Another program may already have moved a result away, and some file systems cannot sync a directory.
        if error.errno not in (errno.ENOENT, errno.EINVAL, errno.ENOTSUP):
            raise


def _format_version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def _create_restricted_file(path: Path, limits: Sequence[FileInfo]) -> BinaryIO:
    """Create `path` with the umask's mode, less the access of users who cannot read one of `limits`."""
    mode = 0o666
    for limit in limits:
        mode &= ~(0 if limit.mode & stat.S_IRGRP else _GROUP_BITS)
        mode &= ~(0 if limit.mode & stat.S_IROTH else _OTHER_BITS)
    file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
    if mode & _GROUP_BITS and not mode & _OTHER_BITS:
        status = os.fstat(file.fileno())
        if any(limit.group_id != status.st_gid and not limit.mode & stat.S_IROTH for limit in limits):
            path.chmod(stat.S_IMODE(status.st_mode) & ~_GROUP_BITS)
    return file


def _rename_exclusively(source: Path, target: str) -> None:
    """Raises `FileExistsError` if `target` exists. The caller deletes `source`."""
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:  # FAT, exFAT and some network file systems have no hard links
        Path(target).touch(exist_ok=False)
        os.replace(source, target)
