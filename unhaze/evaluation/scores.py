"""Scoring one image, and averaging the scores of many."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from unhaze.errors import ImageError
from unhaze.evaluation.fidelity import compute_psnr, compute_ssim
from unhaze.evaluation.no_reference import Metric

BRIGHTNESS = "brightness"
"""The one score that measures no quality, and so ranks nothing."""


@dataclass(frozen=True)
class ImageScores:
    dataset: str
    image: str
    method: str
    scores: dict[str, float]


@dataclass(frozen=True)
class MeanScores:
    dataset: str
    method: str
    images: int
    scores: dict[str, float]


def score_image(
    result: np.ndarray, hazy: np.ndarray, reference: np.ndarray | None, metrics: Sequence[Metric]
) -> dict[str, float]:
    """All images are (H, W, 3) uint8."""
    scores = {}
    if reference is not None:
        if result.shape != reference.shape:
            raise ImageError(
                f"its size {result.shape[1::-1]} is not the reference's, {reference.shape[1::-1]}"
            )
        pair = [torch.tensor(pixels).permute(2, 0, 1)[None] / 255 for pixels in (result, reference)]
        scores = {
            "psnr": compute_psnr(pair[0], pair[1]).item(),
            "ssim": compute_ssim(pair[0], pair[1]).item(),
        }
    for metric in metrics:
        try:
            scores[metric.name] = metric.score(result)
        except Exception as error:  # most often an image smaller than the metric's patches
            raise ImageError(f"{metric.name} cannot score it: {error}") from error
        if not math.isfinite(scores[metric.name]):
            raise ImageError(f"{metric.name} has no value for it; it may be too small or too plain")
    # Darkening an image also lowers its fog density, and this column exposes that.
    scores[BRIGHTNESS] = float(result.mean() / hazy.mean()) if hazy.any() else 1.0
    return scores


def compute_means(rows: Sequence[ImageScores]) -> list[MeanScores]:
    """Return one mean for each dataset and method, in order of appearance."""
    groups: dict[tuple[str, str], list[dict[str, float]]] = {}
    for row in rows:
        groups.setdefault((row.dataset, row.method), []).append(row.scores)
    return [
        MeanScores(
            dataset, method, len(group), {name: fmean(scores[name] for scores in group) for name in group[0]}
        )
        for (dataset, method), group in groups.items()
    ]


def list_score_names(rows: Sequence[ImageScores | MeanScores]) -> list[str]:
    """Return every score's name, in the order of the row that has the most."""
    widest_first = sorted((row.scores for row in rows), key=len, reverse=True)
    return list(dict.fromkeys(name for scores in widest_first for name in scores))


def format_score(scores: dict[str, float], name: str) -> str:
    """Return a dash where a dataset has no references to compare with."""
    return f"{scores[name]:.{3 if name == 'ssim' else 2}f}" if name in scores else "-"
