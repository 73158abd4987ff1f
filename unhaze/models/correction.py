"""A correction is a gain and an offset for each position and channel: the scattering model, inverted.

With haze `I = J t + A (1 - t)`, the clear photo is `J = A + (I - A) / t`. Such maps are smooth,
so they can be found on a small copy and applied to the original pixels at any size.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unhaze.models.blocks import build_conv
from unhaze.models.vqgan import VQGANConfig
from unhaze.models.windows import compute_local_max, compute_local_mean

MAX_GAIN = 12.0
_CUES = 8


def resize_bilinear(maps: Tensor, like: Tensor) -> Tensor:
    if maps.shape[-2:] == like.shape[-2:]:
        return maps
    return F.interpolate(maps, like.shape[-2:], mode="bilinear")


class Correction(NamedTuple):
    gain: Tensor  # (B, 3, h, w)
    offset: Tensor  # (B, 3, h, w)

    def apply(self, image: Tensor) -> Tensor:
        """Correct (B, 3, H, W) of any size. Not clamped, so that a loss sees overshoot."""
        return torch.addcmul(resize_bilinear(self.offset, image), resize_bilinear(self.gain, image), image)

    def compose_with(self, later: "Correction") -> "Correction":
        return Correction(later.gain * self.gain, later.gain * self.offset + later.offset)

    def scale_strength(self, strength: float | Tensor) -> "Correction":
        """0 changes nothing, and 1 is the whole correction."""
        return Correction(1 + strength * (self.gain - 1), strength * self.offset)


class ScatteringTerms(NamedTuple):
    """A head's raw outputs, in float32. The maps have the size of the decoder's finest features."""

    airlight: Tensor  # (B, 3, 1, 1)
    exposure: Tensor  # (B, 3, 1, 1)
    gate: Tensor  # (B, 1, 1, 1)
    fine_maps: Tensor
    smooth_maps: Tensor


class ScatteringHead(nn.Module):
    """The layers that both heads share: from the decoder's features to the terms of the scattering model.

    The airlight is a weighted mean of the photo's own pixels plus a field. A sky that equals
    it is invariant under any gain, which prevents halos around branches and rooflines.
    """

    def __init__(
        self, config: VQGANConfig, fine_outputs: int, smooth_outputs: int, normalise_summary: bool
    ) -> None:
        super().__init__()
        fine, coarse = config.channels[0], config.channels[-1]
        self.normalise_summary = normalise_summary
        self.read_cues = build_conv(_CUES, fine)
        self.read_regions = nn.Sequential(
            build_conv(fine + _CUES, coarse), nn.SiLU(), build_conv(coarse, coarse, 1)
        )
        self.to_airlight_weights = nn.Sequential(nn.SiLU(), build_conv(fine, 1, 1))
        self.summarise = nn.Sequential(nn.Linear(2 * coarse + 3 + _CUES, coarse), nn.SiLU())
        self.to_exposure_and_gate = nn.Linear(coarse, 4)
        self.to_modulation = nn.Linear(coarse, 2 * fine + coarse)
        self.to_smooth_fields = nn.Sequential(
            nn.SiLU(), build_conv(coarse, coarse, 1), nn.SiLU(), build_conv(coarse, smooth_outputs, 1)
        )
        self.to_density = nn.Sequential(
            nn.SiLU(), build_conv(fine, fine), nn.SiLU(), build_conv(fine, fine_outputs, 1)
        )

    def predict_terms(self, hazy: Tensor, features: list[Tensor]) -> ScatteringTerms:
        coarse, fine = features[0], features[-1]
        photo, cues = _compute_haze_cues(hazy, hazy.shape[-1] // fine.shape[-1])
        cue_features = self.read_cues(cues)
        regions = F.avg_pool2d(
            torch.cat([F.silu(cue_features), cues.to(cue_features)], 1), fine.shape[-1] // coarse.shape[-1]
        )
        fine, coarse = fine + cue_features, coarse + self.read_regions(regions)

        weights = self.to_airlight_weights(fine) + 20 * photo.amin(1, keepdim=True)
        airlight = (weights.flatten(2).softmax(-1) * photo.flatten(2)).sum(-1)  # (B, 3)
        statistics = torch.cat(
            [coarse.mean((2, 3)), coarse.std((2, 3)), 4 * airlight - 2, cues.mean((2, 3))], 1
        )
        if self.normalise_summary:
            statistics = statistics * torch.rsqrt(statistics.square().mean(1, keepdim=True) + 1e-4)
        summary = self.summarise(statistics)

        widths = [fine.shape[1], fine.shape[1], coarse.shape[1]]
        scale, shift, context = self.to_modulation(summary)[..., None, None].split(widths, 1)
        fine = fine * (1 + scale) + shift
        fields = F.avg_pool2d(
            self.to_smooth_fields(coarse + context).float(), 3, 1, 1, count_include_pad=False
        )
        exposure, gate = self.to_exposure_and_gate(summary).float()[..., None, None].split([3, 1], 1)
        fine_maps = self.to_density(fine).float()
        return ScatteringTerms(
            airlight[..., None, None], exposure, gate, fine_maps, resize_bilinear(fields, fine)
        )


class CorrectionHead(ScatteringHead):
    """Predicts a correction at the size of the decoder's finest features. It has no classifier."""

    def __init__(self, config: VQGANConfig) -> None:
        super().__init__(config, fine_outputs=4, smooth_outputs=7, normalise_summary=False)

    def forward(self, hazy: Tensor, features: list[Tensor]) -> tuple[Correction, None]:
        terms = self.predict_terms(hazy, features)
        density, local_airlight = terms.fine_maps.split([1, 3], 1)
        depth, smooth_airlight, tint = terms.smooth_maps.split([1, 3, 3], 1)
        gain = MAX_GAIN ** torch.sigmoid(density + 0.5 * depth - 1 + 0.1 * tint)
        offset = (terms.airlight + 0.1 * smooth_airlight + 0.03 * local_airlight) * (1 - gain)
        exposure = torch.exp(0.1 * terms.exposure)
        # A gate near 0 makes the correction the identity, for haze-free photos.
        return Correction(exposure * gain, exposure * offset).scale_strength(
            torch.sigmoid(terms.gate + 3)
        ), None


def _compute_haze_cues(hazy: Tensor, shrink: int) -> tuple[Tensor, Tensor]:
    """Return the downscaled photo and classical haze features, which convolutions learn only slowly."""
    photo = F.avg_pool2d(hazy.float(), shrink)
    darkest, brightest = photo.aminmax(dim=1, keepdim=True)
    extremes = compute_local_max(torch.cat([-darkest, brightest], 1), 5)
    spread = F.avg_pool2d(hazy.float().square(), shrink) - photo.square()
    contrast = compute_local_mean(spread.mean(1, keepdim=True))
    ranges = torch.cat([contrast.clamp(min=0).sqrt(), extremes.sum(1, keepdim=True), brightest - darkest], 1)
    return photo, torch.cat([4 * photo - 2, 4 * extremes.abs() - 2, (ranges + 0.004).log() + 3], 1)
