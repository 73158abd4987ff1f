"""Running a network at full resolution: padded to its size rule, and in blended tiles when large."""

import math
from collections.abc import Callable

import cv2
import numpy as np
import torch
from torch import Tensor

from unhaze.inference.estimate import CorrectionMaps
from unhaze.inference.preprocess import build_working_copy
from unhaze.inference.pytorch.tensors import convert_to_pixels, convert_to_tensor
from unhaze.inference.pytorch.transfer import apply_correction

_GUIDE_SIZE = 256
_OFFSET_BLUR_SIGMA = 1.0

Network = Callable[[Tensor], Tensor]
"""(1, 3, H, W) in and out."""


def pad_to_multiple(image: Tensor, multiple: int) -> Tensor:
    """Mirror at the bottom and right, as often as a tiny image needs."""
    for axis in (2, 3):
        size = image.shape[axis]
        indices = np.pad(np.arange(size), (0, -size % multiple), mode="symmetric")
        image = image.index_select(axis, torch.from_numpy(indices).to(image.device))
    return image


def fits_in_one_tile(pixels: np.ndarray, multiple: int, max_pixels: int) -> bool:
    return math.prod(math.ceil(side / multiple) * multiple for side in pixels.shape[:2]) <= max_pixels


def match_tone(
    network: Network, pixels: np.ndarray, tiled: np.ndarray, multiple: int, white_level: float
) -> np.ndarray:
    """Give `tiled`, the output of `run_tiled`, the tone of one pass over a reduced copy of all `pixels`.

    A network normalises over what it sees, so each tile has a tone of its own. The details stay the tiles'.
    """
    size = math.ceil(_GUIDE_SIZE / multiple) * multiple
    hazy, actual = (build_working_copy(image, size, white_level) for image in (pixels, tiled))
    guide = convert_to_pixels(network(convert_to_tensor(hazy)), hazy)
    # An offset alone: the guide is softer than the tiles, so a fitted gain would flatten their details.
    offset = cv2.GaussianBlur(guide - actual, (0, 0), _OFFSET_BLUR_SIGMA)
    return apply_correction(tiled, CorrectionMaps(np.ones_like(offset), offset), white_level)


def run_tiled(
    network: Network, pixels: np.ndarray, multiple: int, max_pixels: int, white_level: float | None = None
) -> np.ndarray:
    """No call sees much more than `max_pixels`, and only one row of tiles is held as floats."""
    height, width, _ = pixels.shape

    def run_tile(tile: np.ndarray) -> Tensor:
        return network(pad_to_multiple(convert_to_tensor(tile, white_level), multiple))[
            ..., : tile.shape[0], : tile.shape[1]
        ].cpu()

    if fits_in_one_tile(pixels, multiple, max_pixels):
        return convert_to_pixels(run_tile(pixels), pixels, white_level)

    side = max(math.isqrt(max_pixels) // multiple, 1) * multiple
    result = np.empty(pixels.shape, pixels.dtype)
    overlap = torch.zeros(1, 3, 0, width)  # the previous row's share of the overlap
    for top, bottom, next_top, row_weights in _plan_spans(height, side):
        band = torch.zeros(1, 3, bottom - top, width)
        band[:, :, : overlap.shape[2]] = overlap
        for left, right, _, column_weights in _plan_spans(width, side):
            band[..., left:right] += run_tile(pixels[top:bottom, left:right]) * (
                row_weights[:, None] * column_weights
            )
        result[top:next_top] = convert_to_pixels(band[:, :, : next_top - top], pixels, white_level)
        overlap = band[:, :, next_top - top :]
    return result


def _plan_spans(length: int, side: int) -> list[tuple[int, int, int, Tensor]]:
    """Return each tile's start and end along one axis, the next tile's start, and weights that sum to 1."""
    side = min(side, length)
    count = 1 + math.ceil((length - side) / (side - side // 4))
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    # Weights fall to 0 at a tile's edge, where the network has the least context.
    window = torch.sin((torch.arange(side) + 0.5) * (math.pi / side)).square()
    total = torch.zeros(length)
    for start in starts:
        total[start : start + side] += window
    return [
        (start, start + side, next_start, window / total[start : start + side])
        for start, next_start in zip(starts, [*starts[1:], length], strict=True)
    ]
