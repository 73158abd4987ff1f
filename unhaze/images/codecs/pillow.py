"""Conversion between Pillow's images and arrays.

With `open_header` and `decode_tile`, the host program's `MAX_IMAGE_PIXELS` and `LOAD_TRUNCATED_IMAGES`
have no effect.
"""

import io
import os
import threading
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

import cv2
import numpy as np
from PIL import Image, ImageFile

from unhaze.errors import UnsupportedImageError
from unhaze.images import exif
from unhaze.images.limits import check_single_image
from unhaze.images.photo import FileProperties, Metadata

Header = TypeVar("Header", bound=ImageFile.ImageFile)

_PIXEL_LIMIT_LOCK = threading.Lock()


def open_header(plugin: Callable[[BinaryIO], Header], content: bytes) -> Header:
    """Open `content` with one of Pillow's image file classes. The caller checks the size."""
    # Pillow's own limit is lower than ours, and global, so the host program's value is restored.
    with _PIXEL_LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return plugin(io.BytesIO(content))
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def decode_tile(header: ImageFile.ImageFile, data: bytes, *decoder_options: Any) -> Image.Image:
    """Decode the compressed `data` of the opened file `header`. Raise `ValueError` if it is incomplete."""
    tile = header.tile[0]
    arguments = tile.args if isinstance(tile.args, tuple) else (tile.args,)
    image = Image.frombytes(header.mode, header.size, data, tile.codec_name, *arguments, *decoder_options)
    if header.palette:
        image.putpalette(header.palette.palette, header.palette.rawmode or "RGB")
    image.info = header.info
    return image


def check_not_animated(image: Image.Image) -> None:
    if image.format != "MPO":  # whose frames are the auxiliary images of a JPEG
        check_single_image(getattr(image, "n_frames", 1), "an animation", "frames")


def to_samples(image: Image.Image) -> np.ndarray:
    """Return read-only (H, W, C). A palette is expanded, and a colour key becomes alpha."""
    if image.mode.startswith("I;16"):
        return np.asarray(image).astype(np.uint16, copy=False)[..., None]
    if image.mode in ("I", "F", "LAB", "HSV"):
        raise UnsupportedImageError(f"mode {image.mode} is not supported: use L, RGB, CMYK, P or I;16")
    if image.mode == "CMYK":
        return np.asarray(image)
    mode = ("L" if _is_grey(image) else "RGB") + ("A" if image.has_transparency_data else "")
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def to_image(samples: np.ndarray, is_cmyk: bool = False) -> Image.Image:
    return Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples, "CMYK" if is_cmyk else None)


def to_rgbx_image(rgb: np.ndarray) -> Image.Image:
    """As `to_image`, for encoders that accept RGBX. OpenCV pads several times faster than Pillow."""
    padded = cv2.cvtColor(rgb, cv2.COLOR_RGB2RGBA)
    return Image.frombuffer("RGBX", (padded.shape[1], padded.shape[0]), padded, "raw", "RGBX", 0, 1)


def read_properties(image: Image.Image) -> FileProperties:
    """Return the properties that Pillow exposes alike for every format."""
    block = _get_info_bytes(image, "exif").removeprefix(exif.PREFIX)
    dpi = image.info.get("dpi")
    has_dpi = isinstance(dpi, tuple) and min(dpi) > 0
    return FileProperties(
        Metadata(block, _get_info_bytes(image, "xmp"), dpi=dpi if has_dpi else None),
        profile=_get_info_bytes(image, "icc_profile"),
        orientation=exif.read_orientation(block),
        is_cmyk=image.mode == "CMYK",
    )


def save_image(image: Image.Image, format: str, **options: Any) -> bytes:
    with _open_memory_file() as file:
        image.save(file, format, **options)
        file.seek(0)
        return file.read()


def _open_memory_file() -> BinaryIO:
    """Pillow releases the GIL while it encodes only if the file has a descriptor."""
    return open(os.memfd_create("unhaze"), "w+b") if hasattr(os, "memfd_create") else io.BytesIO()


def _get_info_bytes(image: Image.Image, name: str) -> bytes:
    block = image.info.get(name)
    return block if isinstance(block, bytes) else b""  # a PNG text chunk may have the same key


def _is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):  # a palette's profile is an RGB profile, which is invalid for grey samples
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3] and not image.info.get("icc_profile")
    return image.mode in ("1", "L", "LA")
