"""The one path of a file, under the commands, `bulk`, the server and `Dehazer`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from unhaze.errors import DeviceError
from unhaze.inference.depth import DepthEngine
from unhaze.inference.engine import Engine
from unhaze.media.companions import Companion
from unhaze.media.handler import FileTask, MediaHandler
from unhaze.media.photo import PhotoHandler, write_depth_map
from unhaze.media.raster import RasterHandler
from unhaze.media.result import FileResult
from unhaze.media.sidecars import copy_sidecars
from unhaze.media.streams import FileTarget, MemorySource, MemoryTarget, Source, Target
from unhaze.options import DehazeOptions, FileOptions

HANDLERS: tuple[MediaHandler, ...] = (RasterHandler(), PhotoHandler())
"""The first that matches a file gets it."""

_NO_LIMIT = nullcontext()


def process_file(
    engine: Engine | DepthEngine,
    source: Source,
    target: Target,
    options: DehazeOptions = DehazeOptions(),
    file_options: FileOptions = FileOptions(),
    *,
    companions: Sequence[Companion] = (),
    compute_slot: AbstractContextManager[Any] = _NO_LIMIT,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> FileResult:
    """Write the dehazed `source`, or with a `DepthEngine` its nearness map, to `target`. Thread-safe.

    Any failure is returned as a result. Only `DeviceError` is raised, since later files would fail too.

    Args:
        companions: write extra files beside a `FileTarget`.
        compute_slot: entered around the CPU-bound parts, such as a semaphore that limits their number.
        on_progress: called with the fraction that is done, for a file that is processed in parts.
    """
    try:
        if isinstance(target, FileTarget):
            target.writer.check_target(target.key, target.source)
        with source.open_reader() as reader:
            task = FileTask(source, reader, target, options, file_options, compute_slot, on_progress)
            result = _run_handler(engine, task)
            if isinstance(target, MemoryTarget):
                return replace(result, seconds=task.compute_seconds, content=target.content)
            if not file_options.strip_metadata:
                copy_sidecars(target)
            for write_companion in companions:
                write_companion(task, target)
            return replace(result, seconds=task.compute_seconds)
    except DeviceError:
        raise
    except Exception as error:  # whatever one file provokes must not end the others
        return FileResult.from_error(error)


def process_bytes(
    engine: Engine | DepthEngine,
    content: bytes,
    options: DehazeOptions = DehazeOptions(),
    file_options: FileOptions = FileOptions(),
    name: str = "",
) -> FileResult:
    """Run `process_file` in memory. The output is the result's `content`."""
    return process_file(engine, MemorySource(content, name), MemoryTarget(), options, file_options)


def _run_handler(engine: Engine | DepthEngine, task: FileTask) -> FileResult:
    if isinstance(engine, DepthEngine):
        return write_depth_map(engine, task)
    return next(handler for handler in HANDLERS if handler.matches_file(task)).dehaze_file(engine, task)
