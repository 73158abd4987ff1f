"""The finishing step: a guided filter (He et al., 2010) that fits the head's maps to the photo's edges.

The head's gain suits the scene, but enlarged as it is, it spills over outlines and multiplies the noise
and JPEG blocks of a blank sky. So each small window gets the line that best maps the photo to the head's
result. An outline dictates that line's slope. Texture takes the head's gain, and blank areas take 1.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from unhaze.models.correction import Correction, resize_bilinear
from unhaze.models.windows import compute_local_max, compute_local_mean

_DARK_CHANNEL_FLOOR = 0.07  # a dark channel below this is not haze
_PIVOT_LEVEL = 0.7  # the brightness that removing residual haze leaves unchanged
_UNDERCORRECTION_RANGE = (0.016, 0.087)  # mean changes between a haze-free photo and a full correction


@dataclass(frozen=True)
class FinishConfig:
    """A window is 3 x 3 pixels of the working copy, whose values run from 0 to 1."""

    enabled: bool = False
    edge_contrast: float = 0.05
    """Above this standard deviation, a window contains an edge."""
    blank_roughness: float = 0.002
    """Below this departure from a smooth slope, a window is blank, and its noise is not amplified."""
    clarity: float = 1.0
    """The extra gain on texture where the haze was densest, for the fine contrast that haze scatters away."""
    ample_contrast: float = 1.0
    """A result with this standard deviation gets half of that extra gain, which limits it on texture."""
    max_detail_gain: float = 8.0
    """The gain on texture approaches this limit, above which 8-bit quantisation shows."""
    veil: float = 0.0
    """The strength of residual-haze removal in photos that the head corrected only slightly."""


def finish(correction: Correction, hazy: Tensor, config: FinishConfig) -> Correction:
    if not config.enabled:
        return correction
    hazy = hazy.float().contiguous()
    gain, offset = resize_bilinear(torch.cat(correction, 1), hazy).contiguous().chunk(2, 1)
    result = torch.addcmul(offset, gain, hazy).clamp(0, 1)
    grey, result_grey, level = (each.mean(1, keepdim=True) for each in (hazy, result, gain))

    means = compute_local_mean(torch.cat([hazy, result, grey * grey, grey * result_grey], 1))
    before, after, square, product = means.split([3, 3, 1, 1], 1)
    grey_before, grey_after = before.mean(1, keepdim=True), after.mean(1, keepdim=True)
    variance = (square - grey_before.square()).clamp(min=0)
    covariance = product - grey_before * grey_after

    roughness = compute_local_mean((grey - grey_before).square())
    textured = roughness / (roughness + config.blank_roughness**2 + 1e-12)
    room = config.max_detail_gain - 1
    flat = 1 / (1 + compute_local_mean(variance * level.square(), 5) / config.ample_contrast**2)
    extra = room * torch.tanh((1 + config.clarity * flat) * (level - 1) / room)
    prior = config.edge_contrast**2
    slope = (covariance + prior * (1 + textured * extra)) / (variance + prior)

    recoloured = (after - grey_after) - (before - grey_before)
    specks = (recoloured - compute_local_mean(recoloured, 9)) * (1 - textured.square())
    lines = compute_local_mean(torch.cat([slope, after - specks - slope * before], 1))
    fitted = Correction(lines[:, :1], lines[:, 1:])
    if config.veil:
        fitted = fitted.compose_with(_remove_residual_haze(hazy, result, textured, config.veil))
    return Correction(fitted.gain.expand_as(hazy), fitted.offset)


def _remove_residual_haze(hazy: Tensor, result: Tensor, textured: Tensor, strength: float) -> Correction:
    """Return a correction that removes residual haze from texture whose dark channel is above the floor.

    The head underestimates the gain when the foreground is dark. Blank regions, such as sky, are unchanged.
    """
    change = (result - hazy).abs().mean((1, 2, 3), keepdim=True)
    undercorrection = (1 - 1 / (1 + (change / _UNDERCORRECTION_RANGE[0]) ** 4)) * torch.exp(
        -(change / _UNDERCORRECTION_RANGE[1]).square()
    )
    darkest, textured = F.avg_pool2d(torch.cat([result.amin(1, keepdim=True), textured], 1), 2).chunk(2, 1)
    dark = -compute_local_max(-darkest, 5)
    # Very bright texture is more likely snow or a white wall.
    veil = 2 * (dark - _DARK_CHANNEL_FLOOR).clamp(min=0) * (1 - dark).square() * textured
    veil = resize_bilinear(strength * undercorrection * compute_local_mean(veil, 7), hazy).clamp(
        max=_PIVOT_LEVEL / 2
    )
    gain = 1 / (1 - veil / _PIVOT_LEVEL)
    return Correction(gain, _PIVOT_LEVEL * (1 - gain))
