"""360-degree images, whose left and right edges meet."""

from collections.abc import Callable

import numpy as np

from unhaze.inference.estimate import CorrectionMaps, Prediction

_MIN_EDGE_CONTRAST = 4
"""Distant columns must differ this many times more than the two edges do."""


def has_matching_edges(pixels: np.ndarray) -> bool:
    """Recognise an equirectangular image without its tags: it is 2:1, and its edges continue each other."""
    height, width, _ = pixels.shape
    if width != 2 * height or height < 32:
        return False
    last, first, second, *distant = (
        pixels[:, [-1, 0, 1, width // 8, -width // 8]].swapaxes(0, 1).astype(np.float32)
    )
    edge, neighbour, *far = (np.abs(first - column).mean() for column in (last, second, *distant))
    return bool(edge <= 2 * neighbour and _MIN_EDGE_CONTRAST * edge < min(far))


def predict_without_seam(predict: Callable[[np.ndarray], Prediction], working_copy: np.ndarray) -> Prediction:
    """Blend the predictions for the image and for the image turned by 180 degrees.

    Each has weight 0 at its own edges, where the network cannot see what lies beyond.
    """
    direct, turned = predict(working_copy), predict(_turn_half_circle(working_copy))
    width = direct.maps.gain.shape[1]
    weights = np.sin(np.pi * (np.arange(width, dtype=np.float32)[:, None] + 0.5) / width) ** 2
    planes = [
        weights * own + (1 - weights) * _turn_half_circle(other)
        for own, other in zip(direct.maps, turned.maps, strict=True)
    ]
    for plane in planes:  # resizing repeats the outermost columns, so they must be equal
        plane[:, [0, -1]] = plane[:, [0, -1]].mean(1, keepdims=True)
    if direct.haze_probability is None or turned.haze_probability is None:
        return Prediction(CorrectionMaps(*planes), None)
    return Prediction(CorrectionMaps(*planes), (direct.haze_probability + turned.haze_probability) / 2)


def _turn_half_circle(image: np.ndarray) -> np.ndarray:
    return np.roll(image, image.shape[1] // 2, axis=1)
