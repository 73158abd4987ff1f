"""The depth estimator's presets. The papers train none, so there is no `paper`."""

from dataclasses import replace

from unhaze.data.scenes import DataConfig
from unhaze.models.depth.config import DepthConfig
from unhaze.training.recipe import DepthRecipe, LossNetworks, RunConfig, StageConfig


def build_compact_preset() -> DepthRecipe:
    """The bundled model."""
    return DepthRecipe(
        model=DepthConfig(size=160),
        data=DataConfig(size=160, crop="scene", held_out_share=0.2, validation_images=64),
        depth=StageConfig(
            steps=1500, batch=8, lr=4e-4, weight_decay=0.05, warmup=50, decay_share=0.8, clip=1.0
        ),
        run=RunConfig(validate_every=500, reader_threads=1),
    )


def build_tiny_preset() -> DepthRecipe:
    """Seconds on a CPU, with no download."""
    recipe = build_compact_preset()
    return replace(
        recipe,
        model=DepthConfig(size=32, scales=2, width=8, store_half=False),
        data=DataConfig(size=32, crop="scene", validation_images=4),
        networks=LossNetworks(pretrained=False),
        depth=replace(recipe.depth, steps=20, batch=4, warmup=2),
        run=RunConfig(log_every=5, checkpoint_every=10, validate_every=20, reader_threads=1),
    )
