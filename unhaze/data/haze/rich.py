"""The bundled models' haze: fog, smog, dust and smoke as a camera records them, with well-exposed targets."""

import torch
from torch import Tensor

from unhaze.data.corpus import ExampleKind
from unhaze.data.haze import atmosphere
from unhaze.data.haze.atmosphere import Airlight, HazeType
from unhaze.data.haze.augmentation import (
    add_foreground,
    jitter_colour,
    normalise_exposure,
    remove_existing_haze,
    stretch_range,
)
from unhaze.data.haze.camera import sample_overlay, sample_vignette, simulate_camera
from unhaze.data.haze.config import HazeConfig
from unhaze.data.haze.operations import (
    Pair,
    compute_black_level,
    compute_mean,
    convert_to_grey,
    label_by_difference,
    scale_saturation,
)
from unhaze.data.rng import PerSampleRng
from unhaze.models.windows import compute_local_mean

_HAZE_FREE_UNCHANGED_SHARE = 0.66
"""The other haze-free photos get haze that needs no depth, so their subjects do not imply the label."""
_MAX_SKY_GAIN = 2.5
_UNIFORM_MID_GREY = 0.39


def synthesise_rich_haze(
    image: Tensor, nearness: Tensor, sky: Tensor, kind: Tensor, rng: PerSampleRng, config: HazeConfig
) -> Pair:
    is_scene, is_unpaired = kind == int(ExampleKind.SCENE), kind == int(ExampleKind.UNPAIRED)
    unchanged_share = torch.where(is_scene, config.clear_share, _HAZE_FREE_UNCHANGED_SHARE)
    is_unchanged = rng.sample_bernoulli(unchanged_share) | is_unpaired
    exposure = torch.where(is_unchanged, rng.sample_uniform(0.7, 1.3).clamp(max=1.08), 1.0)
    image = (jitter_colour(image, rng) * exposure).clamp(max=1)

    haze = _sample_haze_type(image, sky, is_scene, rng, config)
    is_white = rng.sample_bernoulli(config.plain_share) & ~haze.is_night
    is_layered = rng.sample_bernoulli(config.layered_share * (1 + haze.is_distant)) & haze.is_fog & ~is_white
    image, nearness, sky = add_foreground(image, nearness, sky, is_layered, rng)
    # Indoors or from above, a scene has no fixed orientation.
    is_transposed = haze.is_uniform & ~is_unpaired & rng.sample_bernoulli(0.3)
    image, nearness, sky = (
        torch.where(is_transposed, planes.mT, planes) for planes in (image, nearness, sky)
    )

    hazy, target = _render_weather(image, nearness, sky, haze, rng, config)
    hazy = torch.where(is_white, atmosphere.add_white_haze(image, nearness, rng), hazy)
    target = torch.where(is_white, image, target)

    # Blending with the source makes the target and the label continuous as the haze vanishes.
    severity = torch.where(rng.sample_bernoulli(config.thin_share), rng.sample_uniform(0, 0.5), 1.0)
    severity = severity * ~is_unchanged
    hazy, target = torch.lerp(image, hazy, severity), torch.lerp(image, target, severity)
    is_certain = is_unpaired | ((severity == 1) & haze.is_fog & ~is_white)
    haze_label = torch.where(is_certain.flatten(), 1.0, label_by_difference(hazy, image))

    mask, colour = sample_overlay(image, rng)
    hazy, target = torch.where(mask, colour, hazy), torch.where(mask, colour, target)
    # Every kind of sample passes through the camera, so that noise does not imply the label.
    return Pair(simulate_camera(hazy, rng), target, haze_label)


def _sample_haze_type(
    image: Tensor, sky: Tensor, is_scene: Tensor, rng: PerSampleRng, config: HazeConfig
) -> HazeType:
    sky_share = compute_mean(sky)
    has_dark_sky = compute_mean(convert_to_grey(image) * sky) <= 0.3 * sky_share
    is_night = (compute_mean(image) < 0.2) & has_dark_sky & is_scene
    uniform_share = config.veil_share * (1 - sky_share / 0.3)
    is_uniform = (rng.sample_bernoulli(uniform_share) & ~is_night) | ~is_scene
    return HazeType(is_uniform, ~is_uniform, is_night, rng.sample_bernoulli(0.15) & ~is_uniform & ~is_night)


def _render_weather(
    image: Tensor, nearness: Tensor, sky: Tensor, haze: HazeType, rng: PerSampleRng, config: HazeConfig
) -> tuple[Tensor, Tensor]:
    """Return the hazy image and its target."""
    foggy_scene = remove_existing_haze(image, nearness, sky, config.native_haze_removed)
    foggy_scene = normalise_exposure(
        stretch_range(foggy_scene, config.normalise), sky, config.mid_grey, 0.75 * config.normalise
    )
    # Uniform haze hides the scene's brightness, so its targets are normalised further.
    veiled_scene = normalise_exposure(image, sky, _UNIFORM_MID_GREY, config.normalise)
    image = torch.where(haze.is_night, image, torch.where(haze.is_uniform, veiled_scene, foggy_scene))

    airlight = atmosphere.sample_airlight(image, haze, rng)
    distant, veil = atmosphere.sample_thickness(
        nearness, haze.is_uniform, haze.is_distant, config.patchiness, rng
    )
    thickness = distant + veil
    transmission = torch.exp(-thickness)

    # In fog the sky is the light source, so the scene is darker than in a photo exposed for it.
    exposure = torch.where(
        haze.is_uniform | haze.is_distant,
        rng.sample_uniform(0.8, 1.05),
        rng.sample_uniform(config.min_exposure, 1),
    ) * (airlight.level / 0.85).clamp(max=1) ** rng.sample_uniform(0.3, 1)
    exposure = torch.where(haze.is_night, rng.sample_uniform(0.7, 1), exposure)
    # Forward scattering blurs and desaturates the scene.
    scene = torch.lerp(
        image, compute_local_mean(image), haze.is_fog * rng.sample_uniform(0, 0.7) * (1 - transmission)
    )
    scene = scale_saturation(scene, torch.where(haze.is_fog, rng.sample_uniform(0.7, 1), 1.0))
    cast = torch.where(
        airlight.has_cast, rng.sample_uniform(0.5, 1.1), rng.sample_uniform(-0.3, 1).clamp(min=0)
    )
    overcast = sky * (rng.sample_bernoulli(torch.where(haze.is_distant, 0.4, 0.85)) & haze.is_fog)
    hazy = atmosphere.mix_haze(
        torch.lerp(scene * exposure * airlight.colour**cast, airlight.field, overcast),
        airlight.field,
        thickness * atmosphere.sample_extinction(haze.is_uniform, rng),
        atmosphere.sample_gamma(haze.is_uniform, rng),
    )
    # Cameras and editors move the darkest point towards black, whatever haze lies behind it.
    black = compute_black_level(hazy) * (rng.sample_bernoulli(0.5) & haze.is_fog) * rng.sample_uniform(0.3, 1)
    hazy = (hazy - black) / (1 - black)

    image = image * torch.where(haze.is_uniform, exposure ** (1 - config.exposure_restored), 1.0)
    target = _render_target(image, sky, overcast, transmission, airlight, haze, config)
    vignette = sample_vignette(image, rng)
    return (hazy * vignette).clamp(0, 1), (target * vignette.sqrt()).clamp(0, 1)


def _render_target(
    image: Tensor,
    sky: Tensor,
    overcast: Tensor,
    transmission: Tensor,
    airlight: Airlight,
    haze: HazeType,
    config: HazeConfig,
) -> Tensor:
    """Return `image`, sharpened, with bright and nearly neutral mist where it is not recoverable."""
    max_gain = torch.where(haze.is_fog, config.max_gain + (_MAX_SKY_GAIN - config.max_gain) * sky, 60.0)
    visibility = torch.tanh(max_gain * transmission) / torch.tanh(max_gain) * (1 - overcast)

    day_level = airlight.level + 0.8 * (config.sky_level - airlight.level).clamp(min=0)
    day_level = torch.minimum(day_level, config.max_lift * airlight.level)
    is_cool = airlight.colour[:, 2:] > airlight.colour[:, :1]
    tint = airlight.colour ** torch.where(haze.is_night | is_cool, 0.4, 0.2)
    mist = torch.where(haze.is_night, 0.5 * airlight.level, day_level) * tint * airlight.pattern**0.4

    grey = convert_to_grey(image)
    blurred = compute_local_mean(grey)
    detail = 2 * grey - blurred - compute_local_mean(blurred, 7)
    enhanced = image + haze.is_fog * (1 - sky) * config.sharpen * detail
    enhanced = scale_saturation(enhanced, torch.where(haze.is_fog, config.saturation, 1.0))
    return torch.lerp(mist.clamp(max=1), enhanced, visibility)
