"""Nearness maps for images of any size."""

import cv2
import numpy as np

from unhaze.inference.preprocess import build_working_copy, find_white_level
from unhaze.models.weights import ModelName, StoredModel

_NEAREST = np.iinfo(np.uint16).max


class DepthEngine:
    """Thread-safe."""

    def __init__(self, model: ModelName | StoredModel, device: str) -> None:
        from unhaze.inference.pytorch.depth import TorchDepthBackend

        self._backend = TorchDepthBackend(model, device)

    def nearness(self, pixels: np.ndarray, alpha: np.ndarray | None = None) -> np.ndarray:
        """Map an upright (H, W, 1 or 3) of any sample type to uint16 (H, W), in which near is bright."""
        height, width = self._backend.config.get_input_shape(*pixels.shape[:2])
        square = build_working_copy(pixels, max(height, width), find_white_level(pixels, alpha), alpha)
        working_copy = cv2.resize(square, (width, height), interpolation=cv2.INTER_AREA)
        levels = (self._backend.predict_nearness(working_copy) * _NEAREST).round().astype(np.uint16)
        return cv2.resize(levels, pixels.shape[1::-1])


def open_depth_engine(name: ModelName | StoredModel = "depth", device: str = "auto") -> DepthEngine:
    return DepthEngine(name, device)
