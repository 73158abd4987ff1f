"""What the engine needs from a runtime. Only NumPy arrays cross this interface."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

import numpy as np

from unhaze.inference.estimate import CorrectionMaps, Prediction
from unhaze.models.weights import StoredModel
from unhaze.options import RuntimeOptions

if TYPE_CHECKING:
    from unhaze.models.base import Decoding, DehazerConfig, DehazingModel


class Backend(Protocol):
    """Thread-safe. Raises `MemoryError` if an allocation fails, and `DeviceError` if the device does."""

    config: "DehazerConfig"
    device_type: str
    """`cpu` or `cuda`."""

    def predict_correction(
        self, working_copy: np.ndarray, decoding: "Decoding", reference: np.ndarray | None = None
    ) -> Prediction:
        """Run the network. `reference` is the working copy of the ground truth, for an ablation."""

    def apply_correction(self, pixels: np.ndarray, maps: CorrectionMaps, white_level: float) -> np.ndarray:
        """Return new pixels with the shape and dtype of `pixels`."""

    def decode_pixels(
        self, pixels: np.ndarray, decoding: "Decoding", strength: float, white_level: float
    ) -> np.ndarray:
        """Return the decoder's output at full resolution, blended with `pixels` by `strength`."""

    def check_stepwise(self) -> None:
        """Raise `ConfigError` unless the two `trace_` methods work for this model."""

    def trace_corrections(
        self, working_copy: np.ndarray, decoding: "Decoding"
    ) -> Iterator[tuple[Prediction, np.ndarray]]:
        """Yield `predict_correction` after each step, with the mask of the tokens that were still open."""

    def trace_decoded_pixels(
        self, pixels: np.ndarray, decoding: "Decoding", strength: float, white_level: float
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield `decode_pixels` after each step, with the mask of the tokens that were still open."""


def create_backend(model: "StoredModel | DehazingModel", runtime: RuntimeOptions) -> Backend:
    from unhaze.inference.pytorch.backend import TorchBackend

    return TorchBackend(model, runtime)
