"""Validation of the arrays that callers pass to the Python interface."""

import numpy as np

from unhaze.errors import ImageError

_SHAPES = "(H, W, 3) for RGB, (H, W, 4) for RGBA, or (H, W) or (H, W, 1) for grey"
_VALUES = "uint8, uint16, or floats from 0 to 1"
_ROUNDING_TOLERANCE = 1e-3  # covers the float16 successor of 1


def from_array(array: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the pixels (H, W, 1 or 3) as uint8, uint16 or float32, and the alpha channel or `None`."""
    if not array.size or array.ndim < 2 or array.shape[2:] not in [(), (1,), (3,), (4,)]:
        raise ImageError(f"expected an array of shape {_SHAPES}; got {array.shape}")
    if array.dtype.kind == "f":
        dtype = np.dtype(np.float32)
        minimum, maximum = float(array.min()), float(array.max())
        if not -_ROUNDING_TOLERANCE <= minimum <= maximum <= 1 + _ROUNDING_TOLERANCE:
            raise ImageError(f"expected {_VALUES}; got floats from {minimum:g} to {maximum:g}")
        if minimum < 0 or maximum > 1:
            array = array.clip(0, 1)
    elif (dtype := array.dtype.newbyteorder("=")) not in (np.uint8, np.uint16):
        raise ImageError(f"expected {_VALUES}; got {array.dtype}")
    samples = np.atleast_3d(array)
    alpha = np.ascontiguousarray(samples[..., 3], dtype) if samples.shape[2] == 4 else None
    return np.ascontiguousarray(samples[..., :3], dtype), alpha


def to_array(pixels: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Return `pixels` with the shape, dtype and alpha channel of `like`."""
    if like.shape[2:] == (4,):
        pixels = np.dstack([pixels, like[..., 3]])
    return pixels.astype(like.dtype, copy=False).reshape(like.shape)
