"""Still images that are decoded whole."""

import os
from dataclasses import replace

from unhaze import images
from unhaze.errors import ImageTooLargeError
from unhaze.inference.depth import DepthEngine
from unhaze.inference.engine import DehazeResult, Engine
from unhaze.media.handler import FileTask
from unhaze.media.result import FileResult, FileStatus
from unhaze.options import DehazeOptions, FileOptions

_MAX_BYTES_PER_PIXEL = 8  # 16-bit colour with alpha, uncompressed
_MAX_METADATA_BYTES = 64 << 20


class PhotoHandler:
    def matches_file(self, task: FileTask) -> bool:
        """Any file, so that `images.decode` reports what is wrong with one that no handler knows."""
        return True

    def dehaze_file(self, engine: Engine, task: FileTask) -> FileResult:
        options, content = task.file_options, _read_photo_file(task)
        dropped_features: tuple[str, ...] = ()
        with task.acquire_compute_slot():
            photo = decode_photo(content, task)
            height, width, _ = photo.pixels.shape
            dehazed = dehaze_photo(engine, photo, task.options)
            if not dehazed.is_clear or _requires_encoding(options, photo.format):
                # Free the source's bytes and pixels, which may be as large as the encoder's buffers.
                del content
                photo = photo.replace_pixels(dehazed.pixels)
                photo = images.convert(photo, options.format, options.strip_metadata)
                content, dropped_features = images.encode(photo, options.quality), photo.dropped_features
            elif options.strip_metadata:
                content, dropped_features = images.copy_without_metadata(content, photo)
        task.target.write_bytes(content)
        status = FileStatus.CLEAR if dehazed.is_clear else FileStatus.DONE
        notes = tuple(f"not kept in {photo.format}: {feature}" for feature in dropped_features)
        return FileResult(status, photo.format, width, height, dehazed.haze_removed, notes)


def decode_photo(content: bytes, task: FileTask) -> images.Photo:
    options = task.file_options
    return images.decode(
        content, options.max_pixels, task.source.name, options.band_indices, task.options.white_level
    )


def dehaze_photo(engine: Engine, photo: images.Photo, options: DehazeOptions) -> DehazeResult:
    options = add_photo_options(options, photo)
    return engine.dehaze(
        photo.pixels, photo.get_valid_mask(), options, layout="panorama" if photo.is_panorama else "auto"
    )


def add_photo_options(options: DehazeOptions, photo: images.Photo) -> DehazeOptions:
    """The photo's white level has precedence: `decode_photo` applies the option, and may rescale samples."""
    return replace(options, white_level=photo.white_level or options.white_level)


def write_depth_map(engine: DepthEngine, task: FileTask) -> FileResult:
    """Write the source's nearness map to `task.target`, as a 16-bit PNG."""
    content = _read_photo_file(task)
    with task.acquire_compute_slot():
        photo = decode_photo(content, task)
        content = images.encode_pixels(engine.nearness(photo.pixels, photo.get_valid_mask()), "png")
    task.target.write_bytes(content)
    height, width, _ = photo.pixels.shape
    return FileResult(FileStatus.DONE, "png", width, height)


def _read_photo_file(task: FileTask) -> bytes:
    """Refuse, without reading it, a file that is larger than any image within `max_pixels`."""
    max_pixels = task.file_options.max_pixels
    if task.reader.seek(0, os.SEEK_END) > max_pixels * _MAX_BYTES_PER_PIXEL + _MAX_METADATA_BYTES:
        raise ImageTooLargeError(f"the file is too large for an image of at most {max_pixels:,} pixels")
    return task.read_source()


def _requires_encoding(options: FileOptions, format: str) -> bool:
    """Whether `options` change the encoding of a file of this format, even if its pixels stay the same."""
    is_recompressed = options.quality is not None and format in images.LOSSY_FORMATS
    return options.format not in (None, format) or is_recompressed
