"""A model in MLflow's `python_function` flavour. It holds the model's directory, and no pickled code."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
from mlflow.models import ModelSignature
from mlflow.types import ParamSchema, ParamSpec, Schema, TensorSpec

from unhaze.inference.engine import Engine
from unhaze.models.base import DehazingModel
from unhaze.models.registry import load_model
from unhaze.models.weights import StoredModel
from unhaze.options import DehazeOptions, list_options
from unhaze.storage import Location

_PHOTO_SCHEMA = Schema([TensorSpec(np.dtype(np.uint8), (-1, -1, -1, 3))])
_DEPTH_SCHEMA = Schema([TensorSpec(np.dtype(np.uint16), (-1, -1, -1))])
_PARAM_TYPES = {float: "double", int: "long", bool: "boolean", str: "string"}
_PARAMS = ParamSchema(
    [
        ParamSpec(option.name, _PARAM_TYPES[option.type], option.default)
        for option in list_options(DehazeOptions)
        if option.spec.mlflow
    ]
)
_DEHAZING_SIGNATURE = ModelSignature(_PHOTO_SCHEMA, _PHOTO_SCHEMA, _PARAMS)


class PhotoModel:
    """Photos (N, H, W, 3) in; dehazed photos, or a depth model's nearness maps, out."""

    def __init__(self, process: Callable[..., np.ndarray]) -> None:
        self._process = process

    def predict(self, model_input: np.ndarray, params: Mapping[str, Any] | None = None) -> np.ndarray:
        return np.stack([self._process(photo, **(params or {})) for photo in model_input])


def save_pyfunc_model(model: StoredModel, path: Path) -> None:
    is_dehazer = isinstance(load_model(model), DehazingModel)
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_directory = Location.parse(temporary_directory) / "model"
        model.write(model_directory)
        mlflow.pyfunc.save_model(
            str(path),
            loader_module=__name__,
            data_path=str(model_directory),
            signature=_DEHAZING_SIGNATURE if is_dehazer else ModelSignature(_PHOTO_SCHEMA, _DEPTH_SCHEMA),
            input_example=np.full((1, 8, 8, 3), 200, np.uint8),
            # unhaze is installed from its checkout: a package of that name on an index would be unrelated.
            pip_requirements=[f"mlflow=={mlflow.__version__}"],
        )


def _load_pyfunc(path: str) -> PhotoModel:
    """MLflow calls this by name."""
    model = load_model(path)
    if not isinstance(model, DehazingModel):
        from unhaze.inference.depth import open_depth_engine

        return PhotoModel(open_depth_engine(path).nearness)
    engine = Engine(model)
    return PhotoModel(lambda photo, **params: engine.dehaze(photo, options=DehazeOptions(**params)).pixels)
