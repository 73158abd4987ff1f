"""How much of an estimate is applied. These are pure functions, so one estimate serves any options."""

from typing import TYPE_CHECKING

import cv2
import numpy as np

from unhaze.inference.estimate import DETAIL_KEPT, CorrectionMaps, HazeEstimate
from unhaze.options import DehazeOptions

if TYPE_CHECKING:
    from unhaze.models.base import ClassifierConfig

MIN_MEAN_CHANGE = 0.015
"""For a model with no classifier, a photo is clear if its correction changes it by less than this."""


def compute_strength(estimate: HazeEstimate, options: DehazeOptions, classifier: "ClassifierConfig") -> float:
    """Return the strength at which to apply `estimate`. 0 means that the photo is clear."""
    if options.force:
        return options.strength
    if estimate.haze_probability is None:
        mean_change = compute_mean_change(estimate.maps, estimate.working_copy)
        return options.strength if mean_change * max(1, options.strength) >= MIN_MEAN_CHANGE else 0.0
    thresholds = (classifier.clear_probability, classifier.hazy_probability)
    return options.strength * float(np.interp(estimate.haze_probability, thresholds, (0, 1)))


def compute_mean_change(maps: CorrectionMaps, working_copy: np.ndarray) -> float:
    """Return the mean absolute change of a sample under `maps`, as a share of the range."""
    gain, offset = (cv2.resize(plane, working_copy.shape[1::-1]) for plane in maps)
    clipped = np.clip((gain - DETAIL_KEPT) * working_copy + offset, 0, 1 - DETAIL_KEPT)
    return compute_mean_difference(clipped, (1 - DETAIL_KEPT) * working_copy)


def compute_mean_difference(first: np.ndarray, second: np.ndarray) -> float:
    return cv2.norm(first, second, cv2.NORM_L1) / first.size
