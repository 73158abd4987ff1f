"""Losses between a result and its target that need no network. Each returns one value for each sample."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unhaze.evaluation.fidelity import compute_ssim
from unhaze.training.recipe import LossWeights


def compute_pixel_losses(result: Tensor, target: Tensor, weights: LossWeights) -> dict[str, Tensor]:
    """Return each weighted loss as (B,), for images (B, 3, H, W)."""
    with torch.autocast(target.device.type, enabled=False):  # variances cancel in half precision
        result = result.float()
        losses = {"pixel": weights.pixel * (result - target).abs().mean((1, 2, 3))}
        if weights.ssim:
            losses["ssim"] = weights.ssim * (1 - compute_ssim(result, target, stride=3))
        if weights.gradient:
            losses["gradient"] = weights.gradient * _compute_gradient_loss(result - target)
        if weights.contrast or weights.structure:
            contrast, structure = _compute_window_losses(result, target, weights)
            losses |= {"contrast": weights.contrast * contrast, "structure": weights.structure * structure}
    return losses


def clamp_overshoot(result: Tensor, target: Tensor) -> Tensor:
    """Clamp `result` where `target` is clipped, since the true value there is unknown."""
    return torch.where((target > 0.99) | (target < 0.01), result.clamp(0, 1), result)


def _compute_gradient_loss(error: Tensor) -> Tensor:
    terms = [
        F.avg_pool2d(error, factor).diff(dim=axis).abs().mean((1, 2, 3)) / factor**0.5
        for factor in (1, 4)
        for axis in (2, 3)
    ]
    return torch.stack(terms).sum(0)


def _compute_window_losses(result: Tensor, target: Tensor, weights: LossWeights) -> tuple[Tensor, Tensor]:
    """Return the contrast and structure losses. Unlike L1, they penalise a low-contrast average."""
    moments = torch.cat([result, target, result.square(), target.square(), result * target], 1)
    contrast, structure, previous_size = [], [], 1
    for size in weights.contrast_windows:
        moments, previous_size = F.avg_pool2d(moments, size // previous_size), size
        result_mean, target_mean, result_square, target_square, product = moments.chunk(5, 1)
        result_variance = (result_square - result_mean.square()).clamp(min=0)
        target_variance = (target_square - target_mean.square()).clamp(min=0)
        deficit = (target_variance + 1e-4).sqrt() - (result_variance + 1e-4).sqrt()
        contrast.append((deficit.abs() + weights.boldness * deficit).mean((1, 2, 3)))
        covariance = product - result_mean * target_mean
        structure.append(
            1 - ((2 * covariance + 1e-3) / (result_variance + target_variance + 1e-3)).mean((1, 2, 3))
        )
    return torch.stack(contrast).mean(0), torch.stack(structure).mean(0)
