"""How close a result is to its reference. Images are (B, C, H, W) in [0, 1]; scores are (B,)."""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_PSNR = 50.0


def compute_psnr(result: Tensor, reference: Tensor) -> Tensor:
    """In dB, on RGB. Capped, so that one perfect copy cannot dominate a mean."""
    return (-10 * torch.log10((result - reference).square().mean((1, 2, 3)))).clamp(max=MAX_PSNR)


def compute_ssim(result: Tensor, reference: Tensor, stride: int = 1) -> Tensor:
    """Structural similarity (Wang et al., 2004), from every `stride`-th Gaussian window."""
    size = min(11, *reference.shape[-2:])
    window = torch.softmax(-((torch.arange(size).to(reference) - (size - 1) / 2) ** 2) / (2 * 1.5**2), 0)
    channels = reference.shape[1]

    def apply_window(values: Tensor) -> Tensor:
        rows = F.conv2d(
            values, window.view(1, 1, -1, 1).repeat(channels, 1, 1, 1), stride=(stride, 1), groups=channels
        )
        return F.conv2d(
            rows, window.view(1, 1, 1, -1).repeat(channels, 1, 1, 1), stride=(1, stride), groups=channels
        )

    a, b = apply_window(result), apply_window(reference)
    variances = apply_window(result.square() + reference.square()) - a.square() - b.square()
    covariance = apply_window(result * reference) - a * b
    luminance = (2 * a * b + 0.01**2) / (a.square() + b.square() + 0.01**2)
    return (luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean((1, 2, 3))


def compute_rank_correlation(first: Tensor, second: Tensor) -> Tensor:
    """Spearman's, over the pixels of each pair of maps. Equal values share their mean rank."""

    def compute_ranks(maps: Tensor) -> Tensor:
        values = maps.flatten(1).contiguous()
        ordered = values.sort().values
        doubled_ranks = torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)
        return doubled_ranks - doubled_ranks.float().mean(1, keepdim=True)

    return F.cosine_similarity(compute_ranks(first), compute_ranks(second))
