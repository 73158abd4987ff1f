"""SelfPromer's presets."""

from dataclasses import fields, replace

from unhaze.data.haze import HazeConfig
from unhaze.models.base import DehazerConfig
from unhaze.models.selfpromer.config import SelfPromerConfig
from unhaze.training.presets import ipc
from unhaze.training.recipe import IPCRecipe, LossWeights, SelfPromerRecipe, StageConfig


def build_paper_preset() -> SelfPromerRecipe:
    """Section 4.1. Days on one GPU. The paper trains on RESIDE's indoor pairs."""
    return SelfPromerRecipe(
        model=SelfPromerConfig(),
        depth_model="Intel/dpt-hybrid-midas",
        haze=HazeConfig(recipe="paper"),
        vqgan=ipc.build_paper_preset().vqgan,
        prompt=StageConfig(
            steps=500_000,
            batch=10,
            beta2=0.999,
            halve_at=(160_000, 320_000, 400_000),
            losses=LossWeights(ssim=0.5, perceptual=1.0, adversarial=0.1),
            adversarial_from=0,
        ),
        run=ipc.build_paper_preset().run,
    )


def build_context_preset() -> SelfPromerRecipe:
    """The bundled `selfpromer`, which starts from the bundled `ipc`."""
    recipe = _build_from_ipc_recipe(ipc.build_context_preset(), width=96, blocks=3)
    return replace(recipe, prompt=replace(recipe.prompt, steps=3000, decay_share=0.9))


def build_tune_preset() -> SelfPromerRecipe:
    """Fine-tuning a `context` model."""
    return _build_from_ipc_recipe(ipc.build_tune_preset(), width=96, blocks=3)


def build_compact_preset() -> SelfPromerRecipe:
    """A network that trains on a CPU, starting from `ipc-fast`."""
    recipe = _build_from_ipc_recipe(ipc.build_compact_preset(), width=64, blocks=3)
    losses = replace(recipe.prompt.losses, boldness=0.15)
    prompt = replace(recipe.prompt, steps=1500, lr=2.5e-3, decay_share=0.9, losses=losses)
    haze = HazeConfig(
        clear_share=0.025,
        plain_share=0.13,
        veil_share=0.45,
        max_lift=1.3,
        exposure_restored=0.65,
        normalise=0.7,
    )
    return replace(recipe, model=replace(recipe.model, store_half=True), haze=haze, prompt=prompt)


def build_tiny_preset() -> SelfPromerRecipe:
    """Seconds on a CPU, with no download."""
    return _build_from_ipc_recipe(ipc.build_tiny_preset(), width=16, blocks=2)


def _build_from_ipc_recipe(ipc_recipe: IPCRecipe, width: int, blocks: int) -> SelfPromerRecipe:
    """With the VQGAN, head and data of an IPC recipe, so that `--from` can cross between the two."""
    return SelfPromerRecipe(
        model=SelfPromerConfig(
            **{field.name: getattr(ipc_recipe.model, field.name) for field in fields(DehazerConfig)},
            width=width,
            blocks=blocks,
            heads=2,
            fusion_reduction=4,
        ),
        prompted_share=0.5,
        data=ipc_recipe.data,
        haze=ipc_recipe.haze,
        networks=ipc_recipe.networks,
        run=ipc_recipe.run,
        vqgan=ipc_recipe.vqgan,
        prompt=replace(
            ipc_recipe.predictor, losses=replace(ipc_recipe.predictor.losses, code=0.3, latent=0.0)
        ),
    )
