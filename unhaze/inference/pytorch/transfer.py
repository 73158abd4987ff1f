"""Applying correction maps to full-size pixels, and fitting maps for a model without a head."""

from functools import partial

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unhaze.images.orientation import (
    apply_orientation,
    detect_memory_orientation,
    invert_orientation,
    make_contiguous,
)
from unhaze.inference.estimate import DETAIL_KEPT, CorrectionMaps
from unhaze.inference.pytorch.cuda import download_tensor, upload_array, use_thread_stream
from unhaze.models.correction import MAX_GAIN, Correction
from unhaze.models.windows import compute_local_mean

# On a CPU, a strip's float copies fit in the cache. A GPU is faster with few kernel launches.
_SAMPLES_PER_STRIP = {"cpu": 2**18, "cuda": 2**23}
_MAX_WIDTH = 2**16
_TRANSPOSED = 5  # as an EXIF orientation
_CPU = torch.device("cpu")


def apply_correction(
    pixels: np.ndarray, maps: CorrectionMaps, white_level: float, device: torch.device = _CPU
) -> np.ndarray:
    """Correct (H, W, C) on `device`. If `pixels` is a rotated or flipped view, so is the result."""
    orientation = detect_memory_orientation(pixels)
    stored, maps = invert_orientation(pixels, orientation), _reorient_maps(maps, orientation)
    if stored.shape[1] <= max(len(stored), _MAX_WIDTH):
        return apply_orientation(_apply_in_strips(stored, maps, white_level, device), orientation)
    # Resized to this width, the maps would take more memory than the image.
    transposed = _apply_in_strips(
        invert_orientation(stored, _TRANSPOSED), _reorient_maps(maps, _TRANSPOSED), white_level, device
    )
    return apply_orientation(make_contiguous(apply_orientation(transposed, _TRANSPOSED)), orientation)


def _reorient_maps(maps: CorrectionMaps, orientation: int) -> CorrectionMaps:
    return CorrectionMaps(*(invert_orientation(plane, orientation) for plane in maps))


def _apply_in_strips(
    pixels: np.ndarray, maps: CorrectionMaps, white_level: float, device: torch.device
) -> np.ndarray:
    """Make one pass over `pixels`. The maps are resized in width once, and in height for each strip."""
    height, width, channel_count = pixels.shape
    # For integer dtypes, 0.5 is added to the offset so that the truncating cast rounds to nearest.
    black = 0.5 if pixels.dtype.kind == "u" else 0.0
    clip_limit = black + (1 - DETAIL_KEPT) * white_level
    planes = torch.from_numpy(np.stack([maps.gain - DETAIL_KEPT, maps.offset * white_level + black], 1))
    if channel_count == 1:
        planes = planes.mean(3, keepdim=True)

    result = np.empty(pixels.shape, pixels.dtype)
    strip_height = max(1, _SAMPLES_PER_STRIP[device.type] // (width * channel_count))
    with use_thread_stream(device):
        rows = _resize_map_width(planes, width, device)
        indices, weights = (
            part.to(device).split(strip_height) for part in _compute_row_weights(len(rows), height)
        )
        for top, row_indices, row_weights in zip(
            range(0, height, strip_height), indices, weights, strict=True
        ):
            # `embedding_bag` computes the weighted sums of arbitrary rows in one vectorised pass.
            interpolated = F.embedding_bag(row_indices, rows, mode="sum", per_sample_weights=row_weights)
            gain, offset = interpolated.view(-1, 2, width, channel_count).unbind(1)
            original = upload_array(pixels[top : top + strip_height], device)
            corrected = (
                offset.addcmul_(gain, original).clamp_(black, clip_limit).add_(original, alpha=DETAIL_KEPT)
            )
            download_tensor(corrected, result[top : top + strip_height])
    return result


def _resize_map_width(planes: Tensor, width: int, device: torch.device) -> Tensor:
    """Resize gain and offset (h, 2, w, C) to h rows, each laid out as (2, width, C)."""
    row_count = len(planes)
    lines = planes.flatten(0, 1).contiguous()
    if device.type == "cpu":  # six times faster than torch
        return torch.from_numpy(cv2.resize(lines.numpy(), (width, 2 * row_count))).view(row_count, -1)
    return F.interpolate(lines.to(device).mT, width, mode="linear").mT.reshape(row_count, -1)


def _compute_row_weights(row_count: int, height: int) -> tuple[Tensor, Tensor]:
    """For each image row, return the indices of the two nearest map rows and their weights, both (H, 2)."""
    coordinates = ((torch.arange(height) + 0.5) * (row_count / height) - 0.5).clamp(0, row_count - 1)
    above, fraction = coordinates.int(), coordinates.frac()
    indices = torch.stack([above, (above + 1).clamp(max=row_count - 1)], 1)
    return indices, torch.stack([1 - fraction, fraction], 1)


def fit_correction(hazy: Tensor, target: Tensor) -> Correction:
    """Return the maps that best turn `hazy` into `target`, by local least squares."""
    mean = partial(compute_local_mean, size=2 * max(1, hazy.shape[-1] // 32) + 1)
    x, y = mean(hazy), mean(target)
    variance, covariance = mean(hazy * hazy) - x * x, mean(hazy * target) - x * y
    # One gain for all colours keeps hues. The prior gives flat areas a gain of 1.
    prior = 1e-4
    gain = (covariance.mean(1, keepdim=True) + prior) / (variance.mean(1, keepdim=True) + prior)
    gain = gain.clamp(0.5, MAX_GAIN).expand_as(hazy)
    return Correction(mean(gain), mean(y - gain * x))
