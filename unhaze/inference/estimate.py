"""What the engine knows about a photo's haze: plain arrays, which do not depend on the strength."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unhaze.inference.borders import Border

DETAIL_KEPT = 0.1
"""The share of a sample that bypasses clipping, so that shadows and highlights keep some contrast."""


class CorrectionMaps(NamedTuple):
    """`gain * sample + offset`, for samples in [0, 1]. Both maps are float32 (h, w, 3) and span the photo."""

    gain: np.ndarray
    offset: np.ndarray

    def scale_strength(self, strength: float) -> "CorrectionMaps":
        """A `strength` of 0 gives the identity, and 1 these maps."""
        if strength == 1:
            return self
        factor = np.float32(strength)
        return CorrectionMaps(1 + factor * (self.gain - 1), factor * self.offset)


class Prediction(NamedTuple):
    """A network's output for one working copy."""

    maps: CorrectionMaps
    haze_probability: float | None
    """`None` if the model has no classifier."""


@dataclass(frozen=True)
class HazeEstimate:
    maps: CorrectionMaps
    haze_probability: float | None
    """`None` if the model has no classifier."""
    working_copy: np.ndarray
    """The network's input: float32 (size, size, 3) in [0, 1]."""
    white_level: float
    """The sample value that 1 in `working_copy` stands for."""
    border: Border | None = None
    """If set, `maps` and `working_copy` span only its content box."""
