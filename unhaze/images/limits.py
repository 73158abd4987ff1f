"""Limits that are checked from a file's header before decoding, and the codecs' thread limit."""

import os

import numpy as np

from unhaze.errors import ImageTooLargeError, UnsupportedImageError

MAX_PIXELS = 300_000_000

CAMERA_RAW = "camera RAW is not supported: develop it to a 16-bit TIFF first"

_codec_thread_limit = os.cpu_count() or 1


def check_size(width: int, height: int, max_pixels: int) -> None:
    if (pixel_count := width * height) > max_pixels:
        raise ImageTooLargeError(
            f"{width} x {height} is {pixel_count:,} pixels, over the limit of {max_pixels:,} (--max-pixels)"
        )


def check_memory(width: int, height: int, bytes_per_pixel: int) -> None:
    """Raise `MemoryError` ahead of a decoder that would abort, or report damage, when an allocation fails.

    The probe is never written to, so it costs no time and no physical memory.
    """
    np.empty(width * height * bytes_per_pixel, np.uint8)


def check_single_image(count: int, kind: str, unit: str) -> None:
    """Reject a file of `count` frames or pages, of which a decoder would return only the first."""
    if count > 1:
        raise UnsupportedImageError(f"{kind} is not supported: split its {count} {unit} into files first")


def limit_codec_threads(count: int) -> None:
    """Limit the threads that libvips, the AVIF and HEIC codecs, and GDAL use for one file."""
    global _codec_thread_limit
    _codec_thread_limit = count


def get_codec_thread_limit() -> int:
    return _codec_thread_limit


def get_av1_thread_limit() -> int:
    """Return at least 2: libaom gives other pixels with 1 thread, and the same ones with any larger count."""
    return max(2, _codec_thread_limit)
