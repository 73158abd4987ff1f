"""The models that a server offers, under the names that requests use."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from unhaze import images
from unhaze.errors import ConfigError
from unhaze.inference.depth import open_depth_engine
from unhaze.inference.engine import Engine
from unhaze.media.process import process_bytes
from unhaze.model_resolver import get_model_label, resolve_depth_model, resolve_model
from unhaze.models.registry import load_dehazing_model
from unhaze.models.weights import StoredModel
from unhaze.options import DehazeOptions, RuntimeOptions
from unhaze.serve.config import ServeConfig
from unhaze.storage import Location

_NAME_PATTERN = re.compile(r"[\w.-]+", re.ASCII)


@dataclass(frozen=True)
class StoredModels:
    """Plain data, which is sent to every replica."""

    dehazers: Mapping[str, StoredModel]
    """By name. The first is the default."""
    depth: StoredModel


def parse_model_argument(argument: str) -> tuple[str, str]:
    """Split `[NAME=]MODEL`. By default, `runs/night/model` is `night`; `models:/a@b` is `a`."""
    name, separator, source = argument.partition("=")
    if separator and _NAME_PATTERN.fullmatch(name):
        return name, source
    if argument.startswith("models:/"):
        name = re.split("[/@]", argument.removeprefix("models:/"))[0]
    else:
        name = get_model_label(Location.parse(argument))
    # Names appear in URLs and headers.
    return "-".join(_NAME_PATTERN.findall(name)) or "model", argument


def read_models(config: ServeConfig) -> StoredModels:
    """Called once, so that every replica serves the same weights even after an alias has moved."""
    dehazers = {}
    for name, source in map(parse_model_argument, config.models):
        if name in dehazers:
            raise ConfigError(f"two models would be named {name}; give one another name, as NAME={source}")
        dehazers[name] = resolve_model(source)
        load_dehazing_model(dehazers[name])  # fail here, with the cause, rather than in every replica
    return StoredModels(dehazers, resolve_depth_model(config.depth_model))


class Catalog:
    """A replica's engines. The constructor runs each once, so that no request pays for the first call."""

    def __init__(self, models: StoredModels, runtime: RuntimeOptions) -> None:
        self._models = models.dehazers
        self._engines = {name: Engine(model, runtime) for name, model in models.dehazers.items()}
        self.hashes = {name: model.digest for name, model in models.dehazers.items()}
        self.default_name = next(iter(models.dehazers))
        self.depth_engine, self.depth_hash = (
            open_depth_engine(models.depth, runtime.device),
            models.depth.digest,
        )
        self._warm_up_engines()

    def get_engine(self, name: str) -> Engine:
        if name not in self._engines:
            raise ConfigError(f"model must be one of {', '.join(self._engines)}")
        return self._engines[name]

    def describe_models(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "family": self._models[name].family,
                "hash": self.hashes[name],
                "steps": engine.config.decoding.steps,
                "device": engine.device_type,
                "default": name == self.default_name,
            }
            for name, engine in self._engines.items()
        ]

    def _warm_up_engines(self) -> None:
        pixels = np.random.default_rng(0).integers(140, 220, (64, 64, 3), np.uint8)
        content = images.encode_pixels(pixels, "jpeg")
        for engine in self._engines.values():
            process_bytes(engine, content, DehazeOptions(force=True)).raise_for_error()
        process_bytes(self.depth_engine, content).raise_for_error()
