"""Conversion between CMYK and RGB that is exact for pixels whose colour did not change."""

from collections.abc import Iterator

import numpy as np

_STRIP_PIXELS = 2**16


def convert_cmyk_to_rgb(cmyk: np.ndarray) -> np.ndarray:
    """Convert (H, W, 4) to (H, W, 3) of the same dtype."""
    rgb = np.empty((*cmyk.shape[:2], 3), cmyk.dtype)
    for rows in _iterate_strips(cmyk):
        rgb[rows] = _compute_reflectance(cmyk[rows]).round()
    return rgb


def convert_rgb_to_cmyk(rgb: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Return CMYK samples for `rgb` with the K channel of `original`, reduced where `rgb` is brighter."""
    cmyk, maximum = original.copy(), np.iinfo(original.dtype).max
    for rows in _iterate_strips(original):
        source = _compute_reflectance(original[rows])
        reflectance = (rgb[rows] + (source - source.round())).clip(0, maximum)  # restores the rounding error
        inverse_k = np.maximum(maximum - original[rows, :, 3:], reflectance.max(2, keepdims=True).round())
        cmy = (maximum - reflectance * maximum / np.maximum(inverse_k, 1)).round().clip(0, maximum)
        cmyk[rows, :, :3] = np.where(inverse_k > 0, cmy, original[rows, :, :3])
        cmyk[rows, :, 3:] = maximum - inverse_k
    return cmyk


def _compute_reflectance(cmyk: np.ndarray) -> np.ndarray:
    maximum = np.iinfo(cmyk.dtype).max
    return (maximum - cmyk[..., :3]) * ((maximum - cmyk[..., 3:]) / maximum)


def _iterate_strips(image: np.ndarray) -> Iterator[slice]:
    """Yield row ranges of about `_STRIP_PIXELS` pixels, which bounds the size of float temporaries."""
    row_count = max(1, _STRIP_PIXELS // image.shape[1])
    return (slice(top, top + row_count) for top in range(0, len(image), row_count))
