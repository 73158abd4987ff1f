"""Hazy JPEGs of any size, made from the bundled samples. The same call gives the same bytes."""

import io
import os
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from unhaze.sample_photos import PHOTOS

SIZES = {0.3: (640, 480), 2: (1920, 1080), 12: (4000, 3000), 50: (8192, 6144)}
"""Megapixels to width and height."""

_DISTINCT_PHOTO_COUNT = 4


def create_hazy_pixels(width: int, height: int, seed: int = 0) -> np.ndarray:
    """A sample, enlarged, under synthetic haze that thickens towards the top. (H, W, 3) uint8."""
    sample = np.asarray(Image.open(PHOTOS[seed % len(PHOTOS)]).convert("RGB"))
    # A photo that is only enlarged is smooth, and its JPEG far smaller and quicker than a camera's.
    # So the sample's own fine detail is tiled over it, with a sensor's noise.
    noise = np.random.default_rng(seed).normal(0, 3, sample.shape)
    detail = (0.5 * (sample - cv2.GaussianBlur(sample.astype(np.float32), (0, 0), 1)) + noise).round()
    repeats = (-(-height // len(sample)), -(-width // sample.shape[1]), 1)
    grain = np.tile(detail.astype(np.int16), repeats)[:height, :width]
    pixels = cv2.add(cv2.resize(sample, (width, height)), grain, dtype=cv2.CV_8U)
    for row, transmission in zip(pixels, np.linspace(0.4, 0.7, height), strict=True):
        row[:] = cv2.convertScaleAbs(row, alpha=transmission, beta=210 * (1 - transmission))
    return pixels


@cache
def create_hazy_jpeg(megapixels: float, seed: int = 0) -> bytes:
    """At quality 95. `megapixels` is one of `SIZES`."""
    buffer = io.BytesIO()
    Image.fromarray(create_hazy_pixels(*SIZES[megapixels], seed)).save(buffer, "jpeg", quality=95)
    return buffer.getvalue()


def write_photos(directory: Path, megapixels: float, count: int) -> list[Path]:
    """`count` files in a new `directory`. They are hard links to a few distinct photos."""
    directory.mkdir(parents=True)
    files = [directory / f"{index:06d}.jpg" for index in range(count)]
    for index, file in enumerate(files):
        if index < _DISTINCT_PHOTO_COUNT:
            file.write_bytes(create_hazy_jpeg(megapixels, index))
        else:
            os.link(files[index % _DISTINCT_PHOTO_COUNT], file)
    return files
