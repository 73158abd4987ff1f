"""From a model's name, as users give it, to a `StoredModel`. Every interface resolves names here."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from unhaze.models.weights import ModelName, StoredModel, find_model_directory
from unhaze.storage import Location

_MLFLOW_SCHEME = "models:"


def resolve_model(name: ModelName, overrides: Mapping[str, Any] | None = None) -> StoredModel:
    """Read a bundled model, a model directory or URI, or an MLflow `models:/` name.

    `overrides` changes keys of the config, and so the digest. The result is plain data, which can be
    sent to workers that cannot see the directory.
    """
    model = replace(StoredModel.read(_locate_model(name)), name=str(name))
    if not overrides:
        return model
    from unhaze.models.registry import apply_overrides  # imports torch

    return apply_overrides(model, overrides)


def resolve_depth_model(name: ModelName) -> StoredModel:
    """Read the depth estimator in any model that `resolve_model` accepts, or a Hugging Face one."""
    from unhaze.models.depth.loading import is_hub_model, load_depth_estimator  # imports torch
    from unhaze.models.registry import pack_model

    if is_hub_model(name):
        return pack_model(load_depth_estimator(name))
    model = resolve_model(name)
    return model if model.family == "depth" else pack_model(load_depth_estimator(model))


def get_model_label(directory: Location) -> str:
    """Return the directory's name. Training always writes `RUN/model`, which is labelled `RUN`."""
    return (directory.name == "model" and directory.parent.name) or directory.name


def _is_mlflow_name(name: ModelName) -> bool:
    return str(name).startswith(_MLFLOW_SCHEME)


def _locate_model(name: ModelName) -> Location:
    if not _is_mlflow_name(name):
        return find_model_directory(name)
    from unhaze.platform import mlflow_registry

    return mlflow_registry.download_model(str(name))
