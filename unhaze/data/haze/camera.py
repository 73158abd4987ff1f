"""What a camera and an editor add: vignetting, noise, JPEG artefacts, borders and captions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from unhaze.data.haze.operations import build_coordinates, convert_to_grey
from unhaze.data.rng import PerSampleRng
from unhaze.models.correction import resize_bilinear

_BLOCK_SIZE = 8


def sample_vignette(like: Tensor, rng: PerSampleRng) -> Tensor:
    """Return a factor that darkens the corners, which in even fog resemble thinner haze."""
    x, y = build_coordinates(like)
    return torch.exp(-rng.sample_uniform(-0.5, 0.5).clamp(min=0) * ((x - 0.5).square() + (y - 0.5).square()))


def simulate_camera(image: Tensor, rng: PerSampleRng) -> Tensor:
    """Add sensor noise, compress some samples, and quantise to 8 bits."""
    noise = rng.sample_normal((1, *image.shape[2:])) + 0.4 * rng.sample_normal(image.shape[1:])
    image = image + rng.sample_log_uniform(0.0005, 0.008) * noise
    image = torch.where(rng.sample_bernoulli(0.45), _simulate_jpeg(image, rng), image)
    return (image.clamp(0, 1) * 255).round() / 255


def _simulate_jpeg(image: Tensor, rng: PerSampleRng) -> Tensor:
    """Quantise the DCT of the luma at full size and of the chroma at half size."""
    step = rng.sample_log_uniform(0.1, 1.0) / 255
    luma = convert_to_grey(image)
    chroma = F.avg_pool2d(image - luma, 2)
    chroma_error = _compute_quantisation_error(chroma, 1.3 * step)
    chroma_error = chroma_error - convert_to_grey(chroma_error)
    return image + _compute_quantisation_error(luma, step) + resize_bilinear(chroma_error, image)


def _compute_quantisation_error(planes: Tensor, step: Tensor) -> Tensor:
    indices = torch.arange(planes.shape[-1], device=planes.device)
    block, frequency = indices // _BLOCK_SIZE, indices % _BLOCK_SIZE
    basis = torch.cos((2 * frequency + 1) * frequency[:, None] * (math.pi / (2 * _BLOCK_SIZE)))
    # A block-diagonal matrix transforms every block in two matrix products.
    basis = F.normalize(basis * (block == block[:, None]), dim=1)
    steps = step * (10 + 7 * (frequency + frequency[:, None]))
    spectrum = basis @ planes @ basis.T
    return basis.T @ ((spectrum / steps).round() * steps - spectrum) @ basis


def sample_overlay(like: Tensor, rng: PerSampleRng) -> tuple[Tensor, Tensor]:
    """Return the mask and the colour of bars, a round border or a caption. Most masks are empty."""
    x, y = build_coordinates(like)
    kind, half_extent = rng.sample_uniform(), rng.sample_uniform(0.3, 0.48)
    bars = torch.where(rng.sample_bernoulli(0.6), (y - 0.5).abs(), (x - 0.5).abs()) > half_extent
    ring = (x - 0.5).square() + (y - 0.5).square() > rng.sample_uniform(0.22, 0.4)
    caption = (
        ((y - rng.sample_uniform(0.02, 0.98)).abs() < rng.sample_uniform(0.008, 0.025))
        & ((x - rng.sample_uniform()).abs() < rng.sample_uniform(0.05, 0.3))
        & (F.interpolate(rng.sample_normal((1, 128, 128)), like.shape[-1]) > rng.sample_uniform(-1.5, 0.5))
    )
    mask = torch.where(kind < 0.03, bars, torch.where(kind < 0.04, ring, caption & (kind > 0.92)))
    return mask, rng.sample_bernoulli(torch.where(kind > 0.5, 0.6, 0.2)).float()
