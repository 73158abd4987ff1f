"""From an image (H, W, 1 or 3) of any size and sample type to the network's input."""

import cv2
import numpy as np

from unhaze.images.orientation import make_contiguous, map_in_stored_orientation

_SENSOR_WHITE_LEVELS = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))


def get_dtype_white_level(dtype: np.dtype) -> float:
    return float(np.iinfo(dtype).max) if dtype.kind == "u" else 1.0


def find_white_level(
    pixels: np.ndarray, valid_mask: np.ndarray | None = None, declared: int | None = None
) -> float:
    """Return the sample value of white. Only uint16 samples can have another than their type's maximum.

    Without a `declared` level, it is that of the smallest common bit depth that holds the valid samples.
    """
    if pixels.dtype != np.uint16:
        return get_dtype_white_level(pixels.dtype)
    if declared is not None:
        return float(declared)
    where = True if valid_mask is None else valid_mask[..., None] > 0
    maximum = pixels.max(initial=0, where=where)
    return float(next(level for level in _SENSOR_WHITE_LEVELS if maximum <= level))


def extract_grey_channel(pixels: np.ndarray) -> np.ndarray | None:
    """Return (H, W, 1) if `pixels` is a greyscale image that is stored as RGB."""
    if pixels.shape[2] != 3:
        return None
    tolerance = 3 if pixels.dtype == np.uint8 else 0  # lossy WebP leaves grey's channels this far apart
    for sample in (pixels[::32, ::32], pixels):  # the sparse sample rules out most colour images
        red, green, blue = cv2.split(make_contiguous(sample))
        if max(cv2.norm(green, other, cv2.NORM_INF) for other in (red, blue)) > tolerance:
            return None
    return green[..., None]


def build_working_copy(
    pixels: np.ndarray, size: int, white_level: float, valid_mask: np.ndarray | None = None
) -> np.ndarray:
    """Resize the image to float32 (size, size, 3) in [0, 1], ignoring pixels where `valid_mask` is 0."""
    if valid_mask is None or valid_mask.all():
        resized = _resize_to_square(pixels, size) / white_level
        if white_level < get_dtype_white_level(pixels.dtype):
            resized = np.minimum(resized, 1)
    else:
        weights = (valid_mask > 0).astype(pixels.dtype)[..., None]
        weighted = _resize_to_square(pixels * weights, size) / white_level
        resized = _fill_holes(weighted, _resize_to_square(weights.astype(np.float32), size))
    return resized if resized.shape[2] == 3 else resized.repeat(3, 2)


def fill_invalid_cells(working_copy: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Interpolate the cells where `is_valid`, bool (size, size), is false from the others."""
    if is_valid.all():
        return working_copy
    coverage = is_valid[..., None].astype(np.float32)
    return _fill_holes(working_copy * coverage, coverage)


def fill_invalid_pixels(pixels: np.ndarray, valid_mask: np.ndarray | None) -> np.ndarray:
    """Replace the pixels where `valid_mask` is 0 with the mean of the others."""
    if valid_mask is None or valid_mask.all() or not valid_mask.any():
        return pixels
    is_valid = valid_mask > 0
    return np.where(is_valid[..., None], pixels, pixels[is_valid].mean(0).astype(pixels.dtype))


def _resize_to_square(pixels: np.ndarray, size: int) -> np.ndarray:
    """Return area means as float32 in the units of `pixels`, without a float copy of a large image."""
    while min(pixels.shape[:2]) >= 4 * size:
        pixels = map_in_stored_orientation(
            _halve_size, pixels[: len(pixels) // 2 * 2, : pixels.shape[1] // 2 * 2]
        )
    pixels = make_contiguous(pixels)
    if pixels.shape[0] * pixels.shape[1] > 64 * size**2:  # one side is very long
        shape = (min(pixels.shape[1], 4 * size), min(pixels.shape[0], 4 * size))
        pixels = cv2.resize(pixels, shape, interpolation=cv2.INTER_AREA)
    resized = cv2.resize(pixels.astype(np.float32), (size, size), interpolation=cv2.INTER_AREA)
    return resized.reshape(size, size, -1)


def _halve_size(pixels: np.ndarray) -> np.ndarray:
    """Halving has a vectorised path in OpenCV, several times faster than any other ratio."""
    return np.atleast_3d(cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA))


def _fill_holes(weighted: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """Divide `weighted` by `coverage`, and interpolate the cells with no coverage from coarser scales."""
    size = len(weighted)
    background = np.full_like(weighted, 0.5)
    if size > 1:
        coarse = _fill_holes(_resize_to_square(weighted, size // 2), _resize_to_square(coverage, size // 2))
        background = cv2.resize(coarse, (size, size)).reshape(weighted.shape)
    return np.where(coverage > 1e-3, weighted / np.maximum(coverage, 1e-3), background).clip(0, 1)
