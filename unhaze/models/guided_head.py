"""The guided head: a correction at the input's resolution, a learned detail gain, and a haze classifier.

The decoder's features give the scattering model's terms on a coarse grid. A guided filter
(He et al., 2010) converts their result to locally linear maps, which follow the input's edges and stay
valid when they are enlarged to the original pixels.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from unhaze.models.blocks import zero_parameters
from unhaze.models.correction import MAX_GAIN, Correction, ScatteringHead, resize_bilinear
from unhaze.models.vqgan import VQGANConfig
from unhaze.models.windows import compute_local_mean

_EDGE_CONTRAST = 0.04
"""In a 3 x 3 window with a larger standard deviation, the edge determines the slope, not the detail gain."""
_NOISE_CONTRAST = 0.004
_STRONG_CONTRAST = 0.08
_MAX_CLARITY_GAIN = 3.0


@dataclass(frozen=True)
class GuidedHeadConfig:
    enabled: bool = False
    clarity: float = 0.0
    """The extra gain on faint texture at inference, which the losses leave too low."""


class GuidedHead(ScatteringHead):
    def __init__(self, vqgan: VQGANConfig) -> None:
        super().__init__(vqgan, fine_outputs=8, smooth_outputs=10, normalise_summary=True)
        for layer in (self.to_density[-1], self.to_smooth_fields[-1], self.to_modulation):
            zero_parameters(layer)

    def forward(self, hazy: Tensor, features: list[Tensor]) -> tuple[Correction, Tensor]:
        """Return the correction at the size of `hazy`, and the logit (B,) that `hazy` contains haze."""
        hazy = hazy.float().contiguous()
        terms = self.predict_terms(
            F.avg_pool2d(hazy, hazy.shape[-1] // (2 * features[-1].shape[-1])), features
        )
        density, local_airlight, local_shift, sharpness = terms.fine_maps.split([1, 3, 3, 1], 1)
        depth, smooth_airlight, tint, smooth_shift = terms.smooth_maps.split([1, 3, 3, 3], 1)

        exposure = torch.exp(0.1 * terms.exposure)
        gain = exposure * MAX_GAIN ** (1.25 * torch.sigmoid(density + 0.5 * depth - 0.7 + 0.1 * tint) - 0.15)
        airlight = terms.airlight + 0.1 * smooth_airlight + 0.03 * local_airlight
        corrected_airlight = exposure * (airlight + 0.05 * (local_shift + smooth_shift))
        coarse_maps = torch.cat([gain, airlight, corrected_airlight, sharpness], 1).contiguous()
        gain, airlight, corrected_airlight, sharpness = resize_bilinear(coarse_maps, hazy).split(
            [3, 3, 3, 1], 1
        )

        result = corrected_airlight + gain * (hazy - airlight)
        detail_gain = gain.mean(1, keepdim=True) * torch.exp(1.2 * torch.tanh(0.5 * sharpness))
        return fit_guided_filter(hazy, result, detail_gain), 2 * terms.gate.flatten()


def fit_guided_filter(hazy: Tensor, result: Tensor, detail_gain: Tensor) -> Correction:
    """Fit a line from `hazy` to `result` in each 3 x 3 window, with `detail_gain` as the slope's prior."""
    grey = hazy.mean(1, keepdim=True)
    means = compute_local_mean(torch.cat([hazy, result, grey * grey, grey * result.mean(1, keepdim=True)], 1))
    hazy_mean, result_mean, square_mean, product_mean = means.split([3, 3, 1, 1], 1)
    grey_mean = hazy_mean.mean(1, keepdim=True)
    variance = (square_mean - grey_mean.square()).clamp(min=0)
    covariance = product_mean - grey_mean * result_mean.mean(1, keepdim=True)
    slope = (covariance + _EDGE_CONTRAST**2 * detail_gain) / (variance + _EDGE_CONTRAST**2)
    gain, offset = compute_local_mean(torch.cat([slope, result_mean - slope * hazy_mean], 1)).split([1, 3], 1)
    return Correction(gain.expand_as(offset), offset)


def add_clarity(correction: Correction, hazy: Tensor, amount: float) -> Correction:
    """Raise the gain on fine detail without moving local means.

    Noise in blank regions and strong edges are excluded, since they would give grain and rims.
    """
    hazy, gain = hazy.float().contiguous(), correction.gain[:, :1]
    local_colour = compute_local_mean(hazy)
    variance = compute_local_mean((hazy - local_colour).mean(1, keepdim=True).square(), 5)
    is_textured = variance / (variance + _NOISE_CONTRAST**2)
    is_faint = 1 / (1 + variance * (gain / _STRONG_CONTRAST).square())
    extra_gain = amount * gain.clamp(0, _MAX_CLARITY_GAIN) * is_textured * is_faint
    return Correction((gain + extra_gain).expand_as(hazy), correction.offset - extra_gain * local_colour)
