"""Metrics that need no reference. Their libraries have restrictive licences, so they are an extra."""

import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from unhaze.errors import ConfigError, MissingExtraError
from unhaze.storage import Location


@dataclass(frozen=True)
class Metric:
    name: str
    score: Callable[[np.ndarray], float]
    """Takes (H, W, 3) uint8."""
    lower_is_better: bool


def load_metric(spec: str, device: torch.device | None = None) -> Metric:
    """`fade`, a pyiqa metric's name, or `name=FILE` to read its parameters from a file."""
    name, _, parameters = spec.partition("=")
    name = name.lower()
    try:
        return _load_fade() if name == "fade" else _load_pyiqa(name, parameters, device)
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"the metric {name}", "iqa") from error


def _load_fade() -> Metric:
    import pyfade

    return Metric("fade", lambda pixels: float(pyfade.fade(pixels)), lower_is_better=True)


def _load_pyiqa(name: str, parameters: str, device: torch.device | None) -> Metric:
    import pyiqa

    if name not in (known := pyiqa.list_models(metric_mode="NR")):
        raise ConfigError(f"{name!r} is not a no-reference metric; choose fade or one of {', '.join(known)}")
    if parameters and not Location.parse(parameters).exists():
        raise ConfigError(f"cannot load the metric {name}: no such file: {parameters}")
    options = {"pretrained_model_path": str(Location.parse(parameters))} if parameters else {}
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it prints where its weights come from
            network = pyiqa.create_metric(name, device=device, **options)
    except Exception as error:  # downloads and checkpoints fail in many ways
        raise ConfigError(
            f"cannot load the metric {name}: {error}. If you have its parameters, give --metric {name}=FILE"
        ) from error

    def score_pixels(pixels: np.ndarray) -> float:
        return float(network(torch.tensor(pixels).permute(2, 0, 1)[None] / 255))

    return Metric(name, score_pixels, network.lower_better)
