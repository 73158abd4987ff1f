"""GeoTIFFs and other TIFF rasters, which are processed window by window."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np

from unhaze import images
from unhaze.images import rasters
from unhaze.images.rasters import Raster, Window
from unhaze.inference.engine import Engine
from unhaze.media.handler import FileTask
from unhaze.media.raster_correction import REGION_SIDE, estimate_correction, read_overview
from unhaze.media.result import FileResult, FileStatus
from unhaze.media.streams import MemorySource
from unhaze.storage.errors import translate_errors

MAX_RASTER_PIXELS = 10_000_000_000
"""Replaces the default `max_pixels` for a raster that is read from a file."""

_COPY_BUFFER_BYTES = 16 * 2**20
_PROGRESS_INTERVAL_SECONDS = 1
# The fractions of the progress at which each phase ends.
_OVERVIEW_END, _ESTIMATE_END, _WINDOWS_END = 0.15, 0.3, 0.95


class _Correction(NamedTuple):
    correct_window: Callable[[Window, np.ndarray, np.ndarray | None], np.ndarray]
    """Maps a window, its colour bands (C, H, W) and its valid mask to corrected pixels (H, W, C)."""
    haze_removed: float


class _SourceReader:
    """Raises `StorageError` for a failed read, which would otherwise be reported as damage."""

    def __init__(self, task: FileTask) -> None:
        self._task, self.seek = task, task.reader.seek

    def read(self, size: int = -1) -> bytes:
        with translate_errors("read", self._task.source.name):
            return self._task.reader.read(size)


class RasterHandler:
    def matches_file(self, task: FileTask) -> bool:
        """A raster that is converted to another format is decoded whole, as a photo."""
        options = task.file_options
        if options.format not in (None, "tiff") or images.is_raw_name(task.source.name):
            return False
        return _read_directories(task) is not None

    def dehaze_file(self, engine: Engine, task: FileTask) -> FileResult:
        options, directories = task.file_options, _read_directories(task) or []
        is_streamed = not isinstance(task.source, MemorySource) and options.max_pixels == images.MAX_PIXELS
        max_pixels = MAX_RASTER_PIXELS if is_streamed else options.max_pixels
        with ExitStack() as stack:
            open_file = _prepare_local_file(task, stack)
            raster = stack.enter_context(
                rasters.open_raster(open_file, directories, max_pixels, options.band_indices)
            )
            _, _, height, width = raster.extent
            is_decoded = engine.resolve_decoding(task.options).render == "decode"
            estimate = _dehaze_whole if is_decoded or height * width <= REGION_SIDE**2 else _estimate_regions
            correction = estimate(engine, raster, task)
            dropped_features: tuple[str, ...] = ()
            with task.target.open_temporary_file() as path, translate_errors("write", path.name):
                if correction or options.strip_metadata or options.quality:
                    dropped_features = _write_raster(raster, correction, path, task)
                else:
                    with open_file() as file:
                        _copy_file(file, path, task)
        notes = tuple(f"not kept in tiff: {feature}" for feature in dropped_features)
        status, haze_removed = (
            (FileStatus.DONE, correction.haze_removed) if correction else (FileStatus.CLEAR, 0.0)
        )
        return FileResult(status, "tiff", width, height, haze_removed, notes)


def _read_directories(task: FileTask) -> list[Any] | None:
    return rasters.read_raster_directories(
        cast(IO[bytes], _SourceReader(task)), task.file_options.bands is not None
    )


def _prepare_local_file(task: FileTask, stack: ExitStack) -> Callable[[], IO[bytes]]:
    """Return a function that opens the source. An object in a bucket is first copied to a temporary file.

    GDAL reads the pixels twice and seeks between bands, masks and overviews, which would repeat downloads.
    """
    if isinstance(task.source, MemorySource) or task.source.is_local:
        return task.source.open_reader
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="unhaze-")), "source.tif")
    with translate_errors("read", task.source.name):
        _copy_file(task.reader, path, task)
    return lambda: path.open("rb")


def _copy_file(file: IO[bytes], path: Path, task: FileTask) -> None:
    file.seek(0)
    with path.open("wb") as copy:
        while data := file.read(_COPY_BUFFER_BYTES):
            copy.write(data)
            task.on_progress(0)


def _dehaze_whole(engine: Engine, raster: Raster, task: FileTask) -> _Correction | None:
    """Dehaze the colour bands in memory, with the same result as for a photo."""
    images.check_size(raster.extent.width, raster.extent.height, task.file_options.max_pixels)
    with task.acquire_compute_slot():
        pixels, valid_mask = raster.read_pixels(raster.extent)
        white_level = raster.find_white_level(pixels, task.options.white_level)
        samples, engine_white_level = _convert_for_engine(pixels, white_level)
        result = engine.dehaze(
            samples, valid_mask, replace(task.options, white_level=engine_white_level), layout="plain"
        )
        if result.is_clear:
            return None
        corrected = (
            result.pixels
            if samples is pixels
            else rasters.restore_samples(result.pixels, pixels, white_level)
        )
    return _Correction(lambda window, colours, valid_mask: corrected[window.slices], result.haze_removed)


def _estimate_regions(engine: Engine, raster: Raster, task: FileTask) -> _Correction | None:
    overview = read_overview(raster, partial(_track_progress, task, 0, _OVERVIEW_END))
    white_level = raster.find_white_level(overview.pixels, task.options.white_level)
    track = partial(_track_progress, task, _OVERVIEW_END, _ESTIMATE_END)
    if not (correction := estimate_correction(engine, overview, white_level, task.options, track)):
        return None

    def correct_window(window: Window, colours: np.ndarray, valid_mask: np.ndarray | None) -> np.ndarray:
        pixels = rasters.interleave_bands(colours, valid_mask)
        samples, engine_white_level = _convert_for_engine(pixels, white_level)
        corrected = correction.correct_window(engine, window, samples, engine_white_level)
        return corrected if samples is pixels else rasters.restore_samples(corrected, pixels, white_level)

    return _Correction(correct_window, correction.haze_removed)


def _convert_for_engine(pixels: np.ndarray, white_level: float) -> tuple[np.ndarray, int]:
    """Return samples and their white level. Only unsigned ones within `white_level` are not normalised."""
    if pixels.dtype == np.uint8 or (pixels.dtype == np.uint16 and pixels.max() <= white_level):
        return pixels, int(white_level)
    return rasters.normalise_samples(pixels, white_level), 1


def _write_raster(
    raster: Raster, correction: _Correction | None, path: Path, task: FileTask
) -> tuple[str, ...]:
    """Return the dropped features."""
    options = task.file_options
    with rasters.create_raster(raster, path, options.quality, options.strip_metadata) as writer:
        for window in _track_progress(task, _ESTIMATE_END, _WINDOWS_END, raster.list_windows()):
            bands = raster.read_bands(window)
            if correction:
                colours = bands[[band - 1 for band in raster.colour_bands]]
                valid_mask = raster.read_valid_mask(window, colours)
                if valid_mask is None or valid_mask.any():
                    raster.replace_colours(
                        bands, correction.correct_window(window, colours, valid_mask), valid_mask
                    )
            writer.write_window(window, bands)
        with task.acquire_compute_slot(), _report_file_growth(path.parent, task):
            return writer.finish()


def _track_progress(task: FileTask, start: float, end: float, items: list[Any]) -> Iterator[Any]:
    """Report progress from `start` to `end`, and hold the compute slot for one item at a time."""
    for count, item in enumerate(items, 1):
        with task.acquire_compute_slot():
            yield item
        task.on_progress(start + (end - start) * count / len(items))


@contextmanager
def _report_file_growth(directory: Path, task: FileTask) -> Iterator[None]:
    """Report progress while the files in `directory` change, since GDAL's long calls report none."""
    is_finished = threading.Event()

    def poll_directory() -> None:
        previous_size = 0
        while not is_finished.wait(_PROGRESS_INTERVAL_SECONDS):
            with suppress(FileNotFoundError):
                if (size := sum(os.path.getsize(path) for path in directory.iterdir())) != previous_size:
                    previous_size = size
                    task.on_progress(_WINDOWS_END)

    thread = threading.Thread(target=poll_directory)
    thread.start()
    try:
        yield
    finally:
        is_finished.set()
        thread.join()
