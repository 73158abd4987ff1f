"""The interface of a media type."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

from unhaze.inference.engine import Engine
from unhaze.media.result import FileResult
from unhaze.media.streams import Source, Target
from unhaze.options import DehazeOptions, FileOptions
from unhaze.storage.errors import translate_errors


@dataclass
class FileTask:
    """One open file, and all that a handler needs besides the engine."""

    source: Source
    reader: BinaryIO
    """Seekable, and at no particular position."""
    target: Target
    options: DehazeOptions
    file_options: FileOptions
    compute_slot: AbstractContextManager[Any]
    on_progress: Callable[[float], None]
    """A handler that works in parts calls it after each, with the fraction that is done."""
    compute_seconds: float = 0.0

    def read_source(self, size: int = -1) -> bytes:
        """Return the first `size` bytes of the source, or all of it."""
        with translate_errors("read", str(self.source.name)):
            self.reader.seek(0)
            return self.reader.read(size)

    @contextmanager
    def acquire_compute_slot(self) -> Iterator[None]:
        """Wrap CPU-bound work in this, and no I/O, so that one file's I/O overlaps another's work."""
        with self.compute_slot:
            start_time = time.perf_counter()
            yield
            self.compute_seconds += time.perf_counter() - start_time


class MediaHandler(Protocol):
    """Thread-safe. Each handler enforces its own size limit."""

    def matches_file(self, task: FileTask) -> bool:
        """Decide by content, since an upload has no name."""

    def dehaze_file(self, engine: Engine, task: FileTask) -> FileResult:
        """Write the result to `task.target`. Raises `ImageError` for a file that cannot be processed."""
