"""The scattering model, and the tensor operations that the recipes share."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unhaze.data.rng import PerSampleRng

_LABEL_RAMP = (0.015, 0.07)


class Pair(NamedTuple):
    hazy: Tensor  # (B, 3, H, W)
    target: Tensor  # (B, 3, H, W)
    haze_label: Tensor  # (B,): the classifier's target probability


def label_by_difference(hazy: Tensor, source: Tensor) -> Tensor:
    """Return a soft label (B,). It rises gradually with the haze, so the classifier learns no step."""
    return apply_ramp((hazy - source).abs().mean((1, 2, 3)), *_LABEL_RAMP)


def apply_scattering(scene: Tensor, airlight: Tensor, thickness: Tensor) -> Tensor:
    """The atmospheric scattering model, with transmission `exp(-thickness)`."""
    return torch.lerp(airlight, scene, torch.exp(-thickness))


def compute_mean(planes: Tensor) -> Tensor:
    return planes.mean((1, 2, 3), keepdim=True)


def compute_black_level(image: Tensor) -> Tensor:
    return F.avg_pool2d(image, 2).amin((1, 2, 3), keepdim=True).clamp(0, 0.9)


def convert_to_grey(image: Tensor) -> Tensor:
    return image.mean(1, keepdim=True)


def scale_saturation(image: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(convert_to_grey(image), image, factor)


def build_coordinates(like: Tensor) -> tuple[Tensor, Tensor]:
    """Return x (W,) and y (H, 1) in [0, 1] for the square images `like`."""
    x = torch.linspace(0, 1, like.shape[-1], device=like.device)
    return x, x[:, None]


def sample_smooth_noise(like: Tensor, cell_count: int, rng: PerSampleRng, channels: int = 1) -> Tensor:
    return interpolate_cells(rng.sample_normal((channels, cell_count, cell_count)), like)


def interpolate_cells(cells: Tensor, like: Tensor) -> Tensor:
    """Enlarge (B, C, n, n) to the size of `like` with a Gaussian kernel, which leaves no grid pattern."""
    count = cells.shape[-1]
    distances = build_coordinates(like)[1] * count - 0.5 - torch.arange(count, device=like.device)
    weights = (-2.5 * distances.square()).softmax(-1)
    return weights @ cells @ weights.T


def raise_to_power(values: Tensor, exponent: Tensor) -> Tensor:
    """Several times faster on a CPU than `**` with a tensor exponent."""
    return values.clamp(min=1e-6).log_().mul_(exponent).exp_()


def apply_ramp(values: Tensor, zero_at: float, one_at: float) -> Tensor:
    return ((values - zero_at) / (one_at - zero_at)).clamp(0, 1)


def build_temperature_axis(like: Tensor) -> Tensor:
    """Return the direction (3, 1, 1) in log RGB from warm to cool light."""
    return (1.1 * torch.arange(3, device=like.device) - 1.05).view(3, 1, 1)
