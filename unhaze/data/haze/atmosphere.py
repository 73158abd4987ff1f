"""The airlight and the optical thickness of each type of haze."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unhaze.data.haze.operations import (
    apply_scattering,
    build_coordinates,
    build_temperature_axis,
    compute_mean,
    interpolate_cells,
    raise_to_power,
    sample_smooth_noise,
)
from unhaze.data.rng import PerSampleRng


class HazeType(NamedTuple):
    """Boolean masks (B, 1, 1, 1). Exactly one of the first two is true."""

    is_uniform: Tensor  # smoke, glare or a view from above: barely dependent on depth
    is_fog: Tensor  # fog, smog or dust that thickens with distance
    is_night: Tensor  # fog in a dark scene
    is_distant: Tensor  # fog that covers only the distance of a sunlit scene


class Airlight(NamedTuple):
    level: Tensor  # (B, 1, 1, 1)
    colour: Tensor  # (B, 3, 1, 1), at most 1
    pattern: Tensor  # (B, 3, H, W), near 1
    has_cast: Tensor  # (B, 1, 1, 1): the light is strongly coloured, as in a sandstorm or at dusk
    field: Tensor  # (B, 3, H, W): the product of the above, with hue drift and the glow of lamps


def sample_airlight(image: Tensor, haze: HazeType, rng: PerSampleRng) -> Airlight:
    level = torch.where(haze.is_uniform, rng.sample_uniform(0.4, 0.9), rng.sample_uniform(0.58, 1))
    level = torch.where(rng.sample_bernoulli(0.1), rng.sample_uniform(0.28, 0.6), level)
    level = torch.where(haze.is_distant, rng.sample_uniform(0.75, 1), level)
    level = torch.where(haze.is_night, rng.sample_uniform(0.1, 0.42), level)

    temperature_axis = build_temperature_axis(image)
    has_cast = rng.sample_bernoulli(torch.where(haze.is_night, 0.6, 0.18)) & haze.is_fog & ~haze.is_distant
    # Fine particles scatter blue most, so smoke and distant haze tend to be cool.
    coolness = 0.06 * rng.sample_normal() + 0.03 * haze.is_uniform + 0.06 * haze.is_distant
    coolness = torch.where(has_cast, rng.sample_uniform(-0.55, 0.3), rng.sample_bernoulli(0.7) * coolness)
    # More green turns an orange cast yellow, and a blue one cyan.
    green = has_cast * rng.sample_uniform(-0.05, 0.7) * coolness.abs() * (temperature_axis.abs() < 0.5)
    colour = torch.exp(coolness * temperature_axis + green + 0.016 * rng.sample_normal((3, 1, 1)))
    colour = colour / colour.amax(1, keepdim=True)

    pattern = sample_airlight_pattern(image, haze.is_uniform, rng)
    lamps = interpolate_cells(F.avg_pool2d(image.square(), image.shape[-1] // 8), image)
    field = level * colour * pattern * sample_hue_drift(image, rng)
    field = field + haze.is_night * rng.sample_uniform(0.3, 2) * lamps
    return Airlight(level, colour, pattern, has_cast, field.clamp(max=1.03))


def sample_airlight_pattern(image: Tensor, is_uniform: Tensor, rng: PerSampleRng) -> Tensor:
    """Return a factor near 1. Nearby haze is lit by the scene, and fog is brighter towards the sky."""
    scene_light = interpolate_cells(F.avg_pool2d(image, image.shape[-1] // 4), image)
    scene_weight = rng.sample_uniform(0, 1) * torch.where(is_uniform, 1.0, 0.25)
    return torch.exp(
        scene_weight * (scene_light - compute_mean(scene_light))
        + rng.sample_uniform(0, 0.08) * (1 + is_uniform) * sample_smooth_noise(image, 3, rng)
        + ~is_uniform * rng.sample_uniform(-0.08, 0.25) * (0.3 - build_coordinates(image)[1])
    )


def sample_hue_drift(like: Tensor, rng: PerSampleRng) -> Tensor:
    """Return a factor with faint variations of hue, which a model must learn not to amplify."""
    drift = rng.sample_normal((1, 3, 3)) * build_temperature_axis(like) + 0.5 * rng.sample_normal((3, 3, 3))
    return torch.exp(rng.sample_uniform(0, 0.04) * interpolate_cells(drift, like))


def sample_thickness(
    nearness: Tensor, is_uniform: Tensor, is_distant: Tensor, patchiness: float, rng: PerSampleRng
) -> tuple[Tensor, Tensor]:
    """Return the optical thickness in two parts: one that grows with distance, and one that does not."""
    # Nearness is about 1 / distance. A small horizon gives a landscape's depth range, a large one a room's.
    horizon = torch.where(is_distant, rng.sample_log_uniform(0.05, 0.5), rng.sample_log_uniform(0.08, 3.5))
    nearest = (rng.sample_uniform(0.75, 1) * nearness.amax((2, 3), keepdim=True)).clamp(min=0.1)
    nearness = (nearness / nearest).clamp(max=1)
    distance = horizon * (1 - nearness) / (nearness + horizon)
    distant = distance * torch.where(is_uniform, rng.sample_uniform(0, 0.7), rng.sample_log_uniform(0.6, 6.5))
    fog_veil = 1.1 * rng.sample_uniform(-0.15, 1).clamp(min=0).square() * ~is_distant
    veil = torch.where(is_uniform, rng.sample_log_uniform(0.3, 3), fog_veil)
    noise = sample_smooth_noise(nearness, 4, rng)
    noise = noise + rng.sample_uniform(0, 0.7) * sample_smooth_noise(nearness, 9, rng)
    patches = torch.exp(patchiness * rng.sample_uniform(-0.25, 1).clamp(min=0) * (1 + is_uniform) * noise)
    return distant * patches, veil * patches


def sample_extinction(is_uniform: Tensor, rng: PerSampleRng) -> Tensor:
    """Return each channel's factor on the thickness, (B, 3, 1, 1)."""
    slope = rng.sample_uniform(0, 0.12) * (1 + 0.7 * is_uniform) * rng.sample_bernoulli(0.45)
    return 1 + slope * build_temperature_axis(is_uniform)


def add_white_haze(image: Tensor, nearness: Tensor, rng: PerSampleRng) -> Tensor:
    """Add thin haze with a white, constant airlight."""
    thickness = rng.sample_log_uniform(0.15, 0.8) * (1 + rng.sample_uniform(0.2, 1.8) * (1 - nearness))
    return apply_scattering(image, rng.sample_uniform(0.77, 1.03).clamp(max=1), thickness)


def mix_haze(scene: Tensor, airlight: Tensor, thickness: Tensor, gamma: Tensor) -> Tensor:
    """Apply the scattering model in a space that is `gamma` closer to linear light."""
    mixed = apply_scattering(raise_to_power(scene, gamma), raise_to_power(airlight, gamma), thickness)
    return raise_to_power(mixed, 1 / gamma)


def sample_gamma(is_uniform: Tensor, rng: PerSampleRng) -> Tensor:
    """Real haze mixes in linear light, and a camera's tone curve partly compensates for that."""
    return 1 + rng.sample_bernoulli(0.6) * rng.sample_uniform(0, 0.7) * (1 + is_uniform)
