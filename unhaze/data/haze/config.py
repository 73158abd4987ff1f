"""The parameters of synthetic haze."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class HazeConfig:
    """All keys but `recipe` apply only to `rich`."""

    recipe: Literal["paper", "rich"] = "rich"
    clear_share: float = 0.035
    """The fraction of scenes without haze, which teach the model to leave such photos unchanged."""
    plain_share: float = 0.155
    """The fraction with thin, white haze, whose target is exactly the source photo."""
    veil_share: float = 0.42
    """Of the other scenes, the fraction whose haze barely depends on depth: smoke, glare, aerial views."""
    max_gain: float = 8.0
    """Regions that need a higher gain than this keep some haze in the target."""
    layered_share: float = 0.65
    """The fraction of scenes that get a sharp-edged foreground, which estimated depth maps lack."""
    patchiness: float = 0.23
    """The largest standard deviation of the haze's log density."""
    min_exposure: float = 0.26
    """The lowest brightness of a scene under fog, as a fraction of the photo's own."""
    exposure_restored: float = 0.85
    """For the `veil_share` samples, the fraction of the scene's darkening that the target reverses."""
    normalise: float = 0.6
    """How far a hazy sample's scene is moved towards a zero black level and a medium exposure."""
    native_haze_removed: float = 0.9
    """The fraction of a source photo's own distant haze that is removed first."""
    max_lift: float = 1.4
    """The largest factor by which the target brightens a dull day's sky."""
    thin_share: float = 0.15
    """The fraction of hazy samples that are blended with their source, down to no haze at all."""
    mid_grey: float = 0.46
    """The mean brightness, outside the sky, towards which `normalise` moves a scene."""
    sky_level: float = 0.93
    """The brightness of an overcast sky in the target."""
    sharpen: float = 0.15
    """The unsharp-mask amount in the target of depth-dependent haze."""
    saturation: float = 1.05
    """The saturation factor in the same target."""
