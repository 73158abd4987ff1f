"""From the name of a depth model, as users give it, to the model."""

import json
import re

from unhaze.errors import ModelError
from unhaze.models.depth.hub import read_hub_model
from unhaze.models.depth.model import DepthEstimator
from unhaze.models.registry import get_family_name, load_model
from unhaze.models.selfpromer.model import SelfPromer
from unhaze.models.weights import CONFIG_FILE, ModelName, StoredModel, is_model_directory, list_bundled_models
from unhaze.storage import Location

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def load_depth_estimator(name: ModelName | StoredModel) -> DepthEstimator:
    """`depth`, an unhaze model that holds an estimator, or a Hugging Face model's name or directory."""
    if not isinstance(name, StoredModel) and is_hub_model(name):
        directory = Location.parse(name)
        config, weights = read_hub_model(str(directory if directory.exists() else name))
        estimator = DepthEstimator(config)
        estimator.source.load_state_dict(weights)
        return estimator.eval()
    model = load_model(name)
    if isinstance(model, SelfPromer):
        return model.depth
    if not isinstance(model, DepthEstimator):
        raise ModelError(f"{name} is of the family {get_family_name(model.config)}, which estimates no depth")
    return model


def is_hub_model(name: ModelName) -> bool:
    """Whether `name` is a Hugging Face model's directory, or has the form `OWNER/NAME` and is no path."""
    if name in list_bundled_models():
        return False
    directory = Location.parse(name)
    if not is_model_directory(directory):
        return bool(_HUB_NAME.fullmatch(str(name))) and not directory.exists()
    try:
        return "model_type" in json.loads((directory / CONFIG_FILE).read())
    except (ValueError, TypeError):
        return False  # `StoredModel.read` reports what is wrong with the config
