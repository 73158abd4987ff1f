"""Conversion between a raster's samples and the sample types that the engine accepts."""

import numpy as np


def normalise_samples(pixels: np.ndarray, white_level: float) -> np.ndarray:
    """Return float32 in [0, 1]. Values outside [0, `white_level`] are clipped."""
    return np.multiply(pixels.clip(0, white_level), 1 / white_level, dtype=np.float32).clip(max=1)


def restore_samples(normalised: np.ndarray, original: np.ndarray, white_level: float) -> np.ndarray:
    """The inverse of `normalise_samples`. What it clipped from `original`, such as glint, is added back."""
    values = normalised * np.float32(white_level) + (original - original.clip(0, white_level))
    if original.dtype.kind != "f":
        limits = np.iinfo(original.dtype)
        values = values.round().clip(limits.min, limits.max)
    return values.astype(original.dtype, copy=False)
