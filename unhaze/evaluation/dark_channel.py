"""The dark channel prior (He, Sun and Tang, 2009): the classical baseline in every table."""

import cv2
import numpy as np

_PATCH_SIZE = 15
_HAZE_REMOVED = 0.95
_MIN_TRANSMISSION = 0.1


def dehaze_by_dark_channel(hazy: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8 in and out."""
    image = hazy.astype(np.float32) / 255
    haziest = np.argsort(_compute_dark_channel(image), axis=None)[-max(1, image[..., 0].size // 1000) :]
    airlight = np.maximum(image.reshape(-1, 3)[haziest].mean(0), 1e-3)
    transmission = _apply_guided_filter(
        1 - _HAZE_REMOVED * _compute_dark_channel(image / airlight), image.mean(2)
    )
    radiance = (image - airlight) / transmission.clip(_MIN_TRANSMISSION, 1)[..., None] + airlight
    return (radiance.clip(0, 1) * 255).round().astype(np.uint8)


def _compute_dark_channel(image: np.ndarray) -> np.ndarray:
    return cv2.erode(image.min(2), np.ones((_PATCH_SIZE, _PATCH_SIZE), np.uint8))


def _apply_guided_filter(values: np.ndarray, guide: np.ndarray) -> np.ndarray:
    def apply_box_filter(plane: np.ndarray) -> np.ndarray:
        return cv2.blur(plane, (4 * _PATCH_SIZE + 1, 4 * _PATCH_SIZE + 1))

    slope = (apply_box_filter(guide * values) - apply_box_filter(guide) * apply_box_filter(values)) / (
        apply_box_filter(guide**2) - apply_box_filter(guide) ** 2 + 1e-3
    )
    return apply_box_filter(slope) * guide + apply_box_filter(
        apply_box_filter(values) - slope * apply_box_filter(guide)
    )
