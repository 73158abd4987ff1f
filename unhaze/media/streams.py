"""Where a file comes from and where its result goes: a `Location` and an `OutputWriter`, or memory."""

import io
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Self

from unhaze.errors import ConfigError
from unhaze.outputs import OutputWriter
from unhaze.storage import Location


@dataclass(frozen=True)
class MemorySource:
    content: bytes
    name: str = ""
    """Only identifies camera RAW, for its own error message."""

    def open_reader(self) -> BinaryIO:
        return io.BytesIO(self.content)


class MemoryTarget:
    content = b""

    def write_bytes(self, content: bytes) -> None:
        self.content = content

    @contextmanager
    def open_temporary_file(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="unhaze-") as directory:
            yield (path := Path(directory, "result"))
            self.content = path.read_bytes()


@dataclass(frozen=True)
class FileTarget:
    """The file `key` in the output directory of `writer`, which is made from `source`."""

    writer: OutputWriter
    key: str
    source: Location

    @property
    def location(self) -> Location:
        return self.writer.output_directory / self.key

    def with_suffix(self, suffix: str) -> Self:
        """Return the target whose key is this one's with `suffix` appended."""
        return replace(self, key=self.key + suffix)

    def write_bytes(self, content: bytes) -> None:
        self.writer.write_bytes(self.key, content, self.source)

    def open_temporary_file(self) -> AbstractContextManager[Path]:
        """Yield a local path to create. It becomes the result unless the block raises."""
        return self.writer.open_temporary_file(self.key, self.source)


Source = Location | MemorySource
Target = FileTarget | MemoryTarget


def check_targets_are_distinct(targets: Iterable[FileTarget], remedy: str) -> None:
    """Raise `ConfigError` for a plan that cannot succeed, before any of it runs.

    This only fails early: `OutputWriter` enforces the same for each file.
    """
    targets = list(targets)
    sources = {target.source.resolved for target in targets}
    claimed: dict[Location, FileTarget] = {}
    for target in targets:
        if (real := target.location.resolved) in sources:
            raise ConfigError(f"{target.location} is a source and would be overwritten; {remedy}")
        if (first := claimed.setdefault(real, target)) is not target:
            raise ConfigError(
                f"{first.source} and {target.source} would both be written to {target.location}; {remedy}"
            )
