"""Changes to a source photo before haze is added."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unhaze.data.haze.operations import (
    apply_ramp,
    build_coordinates,
    build_temperature_axis,
    compute_black_level,
    compute_mean,
    convert_to_grey,
    raise_to_power,
    sample_smooth_noise,
    scale_saturation,
)
from unhaze.data.rng import PerSampleRng
from unhaze.models.correction import resize_bilinear
from unhaze.models.windows import compute_local_mean


def jitter_colour(image: Tensor, rng: PerSampleRng) -> Tensor:
    """Vary saturation, white balance, gamma and sharpness, as different cameras do."""
    image = image + rng.sample_uniform(-0.3, 0.9).clamp(min=0) * (image - compute_local_mean(image))
    image = scale_saturation(image, rng.sample_uniform(0.55, 1.15) * ~rng.sample_bernoulli(0.025))
    balance = 0.03 * rng.sample_normal() * build_temperature_axis(image) + 0.01 * rng.sample_normal((3, 1, 1))
    return raise_to_power((image * balance.exp()).clamp(0, 1), rng.sample_log_uniform(0.82, 1.25))


def add_foreground(
    image: Tensor, nearness: Tensor, sky: Tensor, is_selected: Tensor, rng: PerSampleRng
) -> tuple[Tensor, Tensor, Tensor]:
    """Composite the nearest parts of the mirrored photo over it. Return the new image, nearness and sky."""
    front, front_nearness = image.flip(3), nearness.flip(3)
    # Dark pixels join the mask, which gives it the photo's own twigs and poles.
    score = front_nearness - rng.sample_uniform(0, 0.8) * convert_to_grey(front)
    threshold = compute_mean(score) + rng.sample_uniform(0.3, 1.5) * score.std((2, 3), keepdim=True)
    mask = (0.5 + 40 * (score - threshold)).clamp(0, 1) * (1 - sky.flip(3)) * rng.sample_bernoulli(0.85)
    occluders = _generate_occluder_mask(image, rng) * rng.sample_bernoulli(0.4)
    image = torch.lerp(image, front * rng.sample_uniform(0.15, 1.3).clamp(max=1), mask * is_selected)
    image = torch.lerp(image, front * rng.sample_uniform(0.05, 0.4), occluders * is_selected)
    mask = torch.maximum(mask, occluders) * is_selected
    background_nearness = nearness * torch.where(is_selected, rng.sample_uniform(0.3, 0.8), 1.0)
    return image, torch.lerp(background_nearness, 0.7 + 0.3 * front_nearness, mask), sky * (1 - mask)


def _generate_occluder_mask(like: Tensor, rng: PerSampleRng) -> Tensor:
    """Return a mask of branches, or of a railing's bars."""
    x, y = build_coordinates(like)
    noise = sample_smooth_noise(like, 7, rng) + 0.3 * sample_smooth_noise(like, 20, rng)
    width = rng.sample_uniform(0.03, 0.2) * sample_smooth_noise(like, 2, rng).clamp(0, 1.5)
    branches = (width - noise.abs()) * like.shape[-1] / 10

    spacing, top = rng.sample_log_uniform(0.04, 0.6), rng.sample_uniform(-0.4, 0.75)
    bar_distance = ((x + 0.05 * rng.sample_normal() * y + rng.sample_uniform()) % spacing - spacing / 2).abs()
    rail_distance = (y - top + 0.1 * rng.sample_normal() * x).abs()
    inside = rng.sample_uniform(0.003, 0.014) - torch.minimum(bar_distance + (y < top), rail_distance)
    return torch.where(rng.sample_bernoulli(0.7), branches, 0.5 + like.shape[-1] * inside).clamp(0, 1)


def remove_existing_haze(image: Tensor, nearness: Tensor, sky: Tensor, amount: float) -> Tensor:
    """Remove a landscape's own distant haze, which in a target would teach a model to leave haze."""
    cell_size = max(2, image.shape[-1] // 16)
    pooled = F.avg_pool2d(image, 2)
    airlight = convert_to_grey(pooled).amax((2, 3), keepdim=True).clamp(min=0.6)
    dark_channel = -F.max_pool2d(-pooled.amin(1, keepdim=True), cell_size // 2) / airlight
    is_far = F.avg_pool2d(apply_ramp(nearness, 0.6, 0.15) * (1 - sky), cell_size)
    # A region nearly as bright as the airlight is snow or a wall.
    veil = amount * is_far * (dark_channel - 0.05).clamp(min=0) * apply_ramp(dark_channel, 0.87, 0.57)
    veil = resize_bilinear(compute_local_mean(veil), image) * (1 - sky)
    return ((image - veil * airlight) / (1 - veil)).clamp(0, 1)


def stretch_range(image: Tensor, amount: float) -> Tensor:
    """Move the black level towards 0 and the white level towards 1 by the fraction `amount`."""
    black = amount * compute_black_level(image).clamp(max=0.3)
    white = 1 - amount * (1 - F.avg_pool2d(image, 4).amax((1, 2, 3), keepdim=True).clamp(min=0.7))
    return ((image - black) / (white - black)).clamp(0, 1)


def normalise_exposure(image: Tensor, sky: Tensor, mid_grey: float, amount: float) -> Tensor:
    """Move the mean outside the sky towards `mid_grey`, since a model regresses to the mean target."""
    grey = convert_to_grey(image)
    ground_level = compute_mean(grey * (1 - sky)) / compute_mean(1 - sky).clamp(min=0.02)
    exponent = torch.full_like(ground_level, mid_grey).log() / ground_level.clamp(0.05, 0.9).log()
    exponent = exponent.clamp(0.5, 1.4) ** amount
    # The offset of 0.03 bounds the curve's slope at black.
    return (image * raise_to_power((grey + 0.03) / 1.03, exponent - 1)).clamp(0, 1)
