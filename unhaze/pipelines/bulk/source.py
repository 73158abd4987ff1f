"""The objects of a run: those below a directory or prefix, or those in a list of keys."""

import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from unhaze import images
from unhaze.errors import ConfigError, StorageError
from unhaze.pipelines.bulk.key_list import read_key_list
from unhaze.storage import Entry, Location

_KEYS_PER_CHUNK = 10_000


@dataclass(frozen=True)
class Source:
    root: Location
    """The directory that keys are relative to."""
    keys: pa.Array | None = None
    """`None` selects everything below `root`."""

    def list_entries(self, excluded_directory: Location) -> Iterator[Entry]:
        """The entries of a list of keys have no size or version."""
        if self.keys is None:
            yield from self.root.walk(excluded_directory)
            return
        for start in range(0, len(self.keys), _KEYS_PER_CHUNK):
            yield from map(Entry, self.keys[start : start + _KEYS_PER_CHUNK].to_pylist())


def open_source(source: Location, key_list: Location | None) -> Source:
    """A list holds keys, paths or URIs. If `source` is itself the list, its directory is the root."""
    if key_list is not None:
        return _build_source(source, read_key_list(key_list))
    if source.is_directory():
        return Source(source)
    if not source.exists():
        raise StorageError(f"there is nothing at {source}")
    if images.is_image_name(source.name):
        raise ConfigError(f"{source} is one image; give its directory, or use `unhaze dehaze`")
    names = read_key_list(source)
    return _build_source(
        _find_common_directory(names) if all(map(_is_absolute, names)) else source.parent, names
    )


def _build_source(root: Location, names: list[str]) -> Source:
    def build_key(name: str) -> str:
        if not _is_absolute(name):
            return name.removeprefix("./")
        if (key := root.get_relative_key(Location(name.replace(os.sep, "/")))) is None:
            raise ConfigError(f"the list of keys names {name}, which is not under {root}")
        return key

    if not root.is_directory():
        raise StorageError(f"there is no directory at {root}")
    return Source(
        root, _normalise_separators(root, pa.array(map(build_key, names), pa.large_string())).unique()
    )


def _normalise_separators(root: Location, keys: pa.Array) -> pa.Array:
    """A backslash is a separator on Windows, but may be part of a name elsewhere. The first key decides."""
    keys_with_backslashes = keys.filter(pc.match_substring(keys, "\\"))
    if not len(keys_with_backslashes):
        return keys
    if not (root.is_local and os.sep == "\\") and (root / keys_with_backslashes[0].as_py()).exists():
        return keys
    return pc.replace_substring_regex(pc.replace_substring(keys, "\\", "/"), r"^\./", "")


def _is_absolute(name: str) -> bool:
    return os.path.isabs(name) or "://" in name


def _find_common_directory(names: list[str]) -> Location:
    prefix = os.path.commonprefix(names)  # noqa: RUF071  (commonpath would collapse the slashes of `s3://`)
    if not _is_absolute(directory := posixpath.dirname(prefix.replace(os.sep, "/"))):
        raise ConfigError(f"the keys must share one bucket or disk, unlike {min(names)} and {max(names)}")
    return Location(directory)
