"""The weights that a stage starts from."""

from dataclasses import replace

from torch import nn

from unhaze.errors import TrainingError
from unhaze.models.backbone import Backbone
from unhaze.models.base import DehazingModel
from unhaze.models.context import BACKBONE_SCALE_COUNT
from unhaze.models.depth.compact import CompactDepth
from unhaze.models.depth.loading import load_depth_estimator
from unhaze.models.registry import build_model, get_family_name
from unhaze.models.selfpromer.model import SelfPromer
from unhaze.models.weights import check_tensors
from unhaze.training.recipe import DepthRecipe, Recipe, SelfPromerRecipe

_SHARED_PARTS = ("vqgan.", "head.", "context.", "frozen_encoder.")


def build_starting_model(recipe: Recipe, source_model: nn.Module | None) -> nn.Module:
    """Fresh weights, then what the `source_model` has, and whatever pretrained parts the family needs."""
    model = (
        _build_with_depth_estimator(recipe, source_model)
        if isinstance(recipe, SelfPromerRecipe)
        else build_model(recipe.model)
    )
    if source_model is not None:
        _copy_shared_weights(model, source_model)
    elif isinstance(recipe, DepthRecipe) and isinstance(model.source, CompactDepth):
        encoder = Backbone(recipe.model.backbone, recipe.networks.pretrained, recipe.model.scales)
        model.source.encoder.load_state_dict(encoder.state_dict())
    if isinstance(model, DehazingModel) and model.context and not getattr(source_model, "context", None):
        backbone = Backbone(recipe.model.context.backbone, recipe.networks.pretrained, BACKBONE_SCALE_COUNT)
        model.context.backbone.load_state_dict(backbone.state_dict())
    return model


def _build_with_depth_estimator(recipe: SelfPromerRecipe, source_model: nn.Module | None) -> SelfPromer:
    if isinstance(source_model, SelfPromer) and not recipe.depth_model:
        estimator = source_model.depth
    else:
        estimator = load_depth_estimator(recipe.depth_model or "depth")
    model = SelfPromer(replace(recipe.model, depth=estimator.config))
    model.depth.load_state_dict(estimator.state_dict())
    return model


def _copy_shared_weights(model: nn.Module, source_model: nn.Module) -> None:
    """Take every part that the two share: all of them within a family, and `_SHARED_PARTS` across."""
    related = type(model) is type(source_model)
    if not related and not (isinstance(model, DehazingModel) and isinstance(source_model, DehazingModel)):
        raise TrainingError(
            f"{get_family_name(model.config)} cannot start from {get_family_name(source_model.config)}"
        )
    own = model.state_dict()
    shared = {
        name: tensor
        for name, tensor in source_model.state_dict().items()
        if name in own and not name.startswith("depth.") and (related or name.startswith(_SHARED_PARTS))
    }
    check_tensors(shared, {name: own[name] for name in shared}, "the starting model")
    model.load_state_dict(shared, strict=False)
    if isinstance(model, DehazingModel) and not source_model.frozen_encoder:
        model.freeze_encoder_copy()
