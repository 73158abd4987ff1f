"""The eight EXIF orientations, for arrays (H, W, C).

Rotating a photo takes as long as dehazing it, so an upright photo is only a view of the stored samples.
Orientation-independent operations run on the stored samples, through `map_in_stored_orientation`.
"""

from collections.abc import Callable

import cv2
import numpy as np

ORIENTATIONS = range(1, 9)
SIDEWAYS = range(5, 9)

# The row and column steps that give the upright image, after a `SIDEWAYS` one is transposed.
_STEPS = {1: (1, 1), 2: (1, -1), 3: (-1, -1), 4: (-1, 1), 5: (1, 1), 6: (1, -1), 7: (-1, -1), 8: (-1, 1)}
_FLIP_CODES = {(1, -1): 1, (-1, 1): 0, (-1, -1): -1}  # OpenCV's
_INVERSES = {6: 8, 8: 6}


def apply_orientation(stored: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of `stored` in display orientation."""
    row_step, column_step = _STEPS[orientation]
    return (stored.swapaxes(0, 1) if orientation in SIDEWAYS else stored)[::row_step, ::column_step]


def invert_orientation(upright: np.ndarray, orientation: int) -> np.ndarray:
    return apply_orientation(upright, _INVERSES.get(orientation, orientation))


def detect_memory_orientation(pixels: np.ndarray) -> int:
    """Return the orientation for which `invert_orientation(pixels, orientation)` has row-major strides."""
    row_step, column_step = pixels.strides[:2]
    is_sideways, steps = (
        abs(row_step) < abs(column_step),
        (-1 if row_step < 0 else 1, -1 if column_step < 0 else 1),
    )
    return next(
        orientation
        for orientation in ORIENTATIONS
        if (orientation in SIDEWAYS, _STEPS[orientation]) == (is_sideways, steps)
    )


def map_in_stored_orientation(function: Callable[[np.ndarray], np.ndarray], pixels: np.ndarray) -> np.ndarray:
    """Return `function(pixels)`, computed in memory order. `function` must commute with rotations."""
    orientation = detect_memory_orientation(pixels)
    return apply_orientation(function(invert_orientation(pixels, orientation)), orientation)


def make_contiguous(pixels: np.ndarray) -> np.ndarray:
    """`np.ascontiguousarray`, several times faster for a rotated view."""
    orientation = detect_memory_orientation(pixels)
    oriented = invert_orientation(pixels, orientation)
    if orientation in SIDEWAYS:
        oriented = cv2.transpose(oriented)
    if (code := _FLIP_CODES.get(_STEPS[orientation])) is not None:
        oriented = cv2.flip(oriented, code, dst=oriented if orientation in SIDEWAYS else None)
    return np.ascontiguousarray(oriented).reshape(pixels.shape)
