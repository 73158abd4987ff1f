"""The model families, and the conversion between a `StoredModel` and a torch module."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import safetensors.torch
import torch
from torch import nn

from unhaze.config import flatten, from_dict, override, to_dict, unflatten
from unhaze.errors import ModelError
from unhaze.models.base import DehazingModel
from unhaze.models.depth.config import DepthConfig
from unhaze.models.depth.model import DepthEstimator
from unhaze.models.ipc.config import IPCConfig
from unhaze.models.ipc.model import IPCDehaze
from unhaze.models.selfpromer.config import SelfPromerConfig
from unhaze.models.selfpromer.model import SelfPromer
from unhaze.models.weights import ModelName, StoredModel, check_tensors, find_model_directory
from unhaze.storage import Location


@dataclass(frozen=True)
class Family:
    config: type
    build: Callable[[Any], nn.Module]


FAMILIES = {
    "ipc": Family(IPCConfig, IPCDehaze),
    "selfpromer": Family(SelfPromerConfig, SelfPromer),
    "depth": Family(DepthConfig, DepthEstimator),
}


def get_family_name(config: Any) -> str:
    return next(name for name, family in FAMILIES.items() if type(config) is family.config)


def build_model(config: Any) -> nn.Module:
    """A network with fresh weights."""
    return FAMILIES[get_family_name(config)].build(config)


def read_config(stored: StoredModel) -> Any:
    if stored.family not in FAMILIES:
        raise ModelError(f"unknown model family {stored.family!r}; upgrade unhaze to read it")
    return from_dict(FAMILIES[stored.family].config, stored.config)


def apply_overrides(stored: StoredModel, overrides: Mapping[str, Any]) -> StoredModel:
    """Return `stored` with `overrides` in its config.

    Keys that neither mentions stay absent, so that the digest does not change when a config class
    gains a field.
    """
    values = flatten(to_dict(override(read_config(stored), overrides)))
    keys = flatten(stored.config) | flatten(overrides)
    return replace(stored, config=unflatten({key: values[key] for key in keys}))


def load_model(name: ModelName | StoredModel, overrides: Mapping[str, Any] | None = None) -> nn.Module:
    """A model on the CPU, in evaluation mode. `overrides` changes keys of its config."""
    stored = name if isinstance(name, StoredModel) else StoredModel.read(find_model_directory(name))
    # Building draws initial weights, which must not disturb the caller's random numbers.
    with torch.random.fork_rng(devices=[]):
        model = build_model(override(read_config(stored), overrides or {}))
    tensors = stored.load_tensors()
    check_tensors(tensors, model.state_dict(), str(name))
    model.load_state_dict(tensors)
    return model.eval()


def load_dehazing_model(
    name: ModelName | StoredModel, overrides: Mapping[str, Any] | None = None
) -> DehazingModel:
    model = load_model(name, overrides)
    if not isinstance(model, DehazingModel):
        raise ModelError(f"{name} is a {get_family_name(model.config)} model, which does not dehaze")
    return model


def pack_model(model: nn.Module) -> StoredModel:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in model.state_dict().items()}
    config: Any = model.config
    if config.store_half:
        tensors = {
            name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()
        }
    return StoredModel(get_family_name(config), to_dict(config), safetensors.torch.save(tensors))


def save_model(model: nn.Module, directory: Location) -> None:
    pack_model(model).write(directory)
