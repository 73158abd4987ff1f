"""Conversion between libvips's images and arrays, for samples that Pillow would reduce to 8 bits."""

from types import ModuleType
from typing import Any

import numpy as np

from unhaze.images.limits import check_memory, get_av1_thread_limit


def open_header(loader: str, content: bytes) -> Any:
    """The caller checks the size. With a less strict `fail_on`, a truncated file decodes as black."""
    load_buffer = getattr(_import_pyvips().Image, f"{loader}load_buffer")
    return load_buffer(content, access="sequential", fail_on="warning", unlimited=True)


def to_samples(image: Any) -> np.ndarray:
    dtype = {"uchar": np.uint8, "ushort": np.uint16}[image.format]
    check_memory(image.width, image.height, 3 * image.bands * np.dtype(dtype).itemsize)
    return np.frombuffer(image.write_to_memory(), dtype).reshape(image.height, image.width, image.bands)


def to_image(samples: np.ndarray, is_cmyk: bool = False) -> Any:
    height, width, band_count = samples.shape
    sample_format, grey, colour = (
        ("ushort", "grey16", "rgb16") if samples.dtype == np.uint16 else ("uchar", "b-w", "srgb")
    )
    memory = np.ascontiguousarray(samples).data
    image = _import_pyvips().Image.new_from_memory(memory, width, height, band_count, sample_format)
    return image.copy(interpretation="cmyk" if is_cmyk else grey if band_count < 3 else colour)


def read_block(image: Any, name: str) -> bytes:
    return bytes(image.get(name)) if image.get_typeof(name) else b""


def attach_block(image: Any, name: str, block: bytes) -> None:
    if block:
        image.set_type(_import_pyvips().GValue.blob_type, name, block)


def _import_pyvips() -> ModuleType:
    import pyvips

    pyvips.cache_set_max(0)  # the operation cache would keep every photo in memory
    pyvips.concurrency_set(get_av1_thread_limit())  # which libvips passes on to libaom
    return pyvips
