"""IPC-Dehaze's presets."""

from dataclasses import replace

from unhaze.data.haze import HazeConfig
from unhaze.data.scenes import DataConfig
from unhaze.models.base import ClassifierConfig, Decoding
from unhaze.models.context import ContextConfig
from unhaze.models.finish import FinishConfig
from unhaze.models.guided_head import GuidedHeadConfig
from unhaze.models.ipc.config import IPCConfig
from unhaze.models.swin import SwinConfig
from unhaze.models.vqgan import VQGANConfig
from unhaze.training.recipe import IPCRecipe, LossNetworks, LossWeights, RunConfig, StageConfig


def build_paper_preset() -> IPCRecipe:
    """Section 4.2 and appendix B. Days on several GPUs."""
    picture = LossWeights(perceptual=1.0, adversarial=0.1)
    return IPCRecipe(
        model=IPCConfig(),
        haze=HazeConfig(recipe="paper"),
        vqgan=StageConfig(steps=400_000, batch=32, micro_batch=4, losses=replace(picture, semantic=0.1)),
        predictor=StageConfig(steps=100_000, batch=16, micro_batch=4, losses=replace(picture, latent=1.0)),
        critic=StageConfig(steps=20_000, batch=16, micro_batch=4),
        run=RunConfig(checkpoint_every=2000, validate_every=5000),
    )


def build_context_preset() -> IPCRecipe:
    """The bundled `ipc`: `compact` with a context encoder and the guided head. It needs a GPU."""
    recipe = build_compact_preset()
    stage = replace(recipe.vqgan, batch=128, micro_batch=16, lr=2e-3, weight_decay=0.05, warmup=100)
    losses = LossWeights(
        contrast=1.2,
        boldness=0.15,
        contrast_windows=(8, 32),
        structure=0.15,
        gradient=0.5,
        haze_free=0.15,
        code=0.01,
        latent=0.3,
        decoded=0.1,
    )
    return IPCRecipe(
        model=replace(
            recipe.model,
            vqgan=replace(recipe.model.vqgan, channels=(16, 32, 64, 128), codes=512),
            predictor=SwinConfig(width=96, groups=1, depth=2, heads=3, mlp_ratio=2),
            context=ContextConfig(enabled=True),
            guided_head=GuidedHeadConfig(enabled=True, clarity=0.3),
            classifier=ClassifierConfig(clear_probability=0.4, hazy_probability=0.95),
            finish=FinishConfig(),
            working_size=256,
            downscale=2,
            keep_frozen_encoder=True,
            store_half=True,
        ),
        data=DataConfig(
            crop="device", min_extent=0.6, haze_free_share=0.27, unpaired_share=0.12, validation_images=128
        ),
        haze=HazeConfig(
            clear_share=0.17,
            plain_share=0.24,
            veil_share=0.3,
            max_gain=10.0,
            layered_share=0.3,
            patchiness=0.35,
            min_exposure=0.45,
            exposure_restored=0.85,
            normalise=0.7,
            max_lift=2.0,
        ),
        vqgan=replace(stage, steps=1000, losses=LossWeights(code=0.5)),
        predictor=replace(stage, steps=20_000, end_to_end=True, own_codes=True, grain=0.006, losses=losses),
        critic=replace(stage, steps=500),
    )


def build_tune_preset() -> IPCRecipe:
    """Fine-tuning a `context` model: a short schedule at a low learning rate."""
    recipe = build_context_preset()
    predictor, critic = (
        replace(stage, steps=steps, batch=16, lr=1e-4, warmup=30)
        for stage, steps in ((recipe.predictor, 500), (recipe.critic, 100))
    )
    return replace(recipe, predictor=predictor, critic=critic)


def build_compact_preset() -> IPCRecipe:
    """The network of the bundled `ipc-fast`. It trains on a CPU."""
    stage = StageConfig(
        batch=8, optimizer="muon", lr=4e-3, weight_decay=0.02, warmup=30, decay_share=0.7, clip=1.0
    )
    return IPCRecipe(
        model=IPCConfig(
            vqgan=VQGANConfig(
                channels=(16, 32, 64),
                stem_stride=2,
                residual_blocks=1,
                norm_groups=4,
                codes=256,
                code_dim=32,
                unit_codes=True,
            ),
            predictor=SwinConfig(width=64, groups=1, depth=4, heads=2, mlp_ratio=2),
            critic=SwinConfig(width=32, groups=1, depth=2, heads=2, mlp_ratio=2),
            fusion_kernel=1,
            correction_head=True,
            finish=FinishConfig(
                enabled=True, blank_roughness=0.003, clarity=3.6, ample_contrast=0.04, veil=1.6
            ),
            working_size=128,
            decoding=Decoding(steps=1, temperature=0.0, render="transfer"),
        ),
        data=DataConfig(size=128, crop="scene", min_extent=0.4, sharpen_depth=True, validation_images=64),
        networks=LossNetworks(backbone="resnet18.a1_in1k", discriminator_width=16),
        vqgan=replace(stage, steps=1200, losses=LossWeights(code=0.5)),
        predictor=replace(
            stage,
            steps=19_000,
            lr=3e-3,
            end_to_end=True,
            own_codes=True,
            losses=LossWeights(ssim=0.2, contrast=2.2, boldness=0.3, code=0.01, latent=0.1, decoded=0.1),
        ),
        critic=replace(stage, steps=500),
        run=RunConfig(reader_threads=1),
    )


def build_tiny_preset() -> IPCRecipe:
    """Seconds on a CPU, with no download. For tests and for trying out a cluster."""
    recipe = build_compact_preset()
    transformer = SwinConfig(width=16, groups=1, depth=2, heads=2, window=2, mlp_ratio=1)
    vqgan = replace(recipe.model.vqgan, channels=(8, 8, 16), norm_groups=2, codes=32, code_dim=8)
    vqgan_stage, predictor, critic = (
        replace(stage, steps=20, batch=4, warmup=2) for stage in recipe.stages.values()
    )
    return replace(
        recipe,
        model=replace(recipe.model, vqgan=vqgan, predictor=transformer, critic=transformer, working_size=32),
        data=DataConfig(size=32, crop="scene", validation_images=4),
        run=RunConfig(log_every=5, checkpoint_every=10, validate_every=20, reader_threads=1),
        vqgan=vqgan_stage,
        predictor=predictor,
        critic=critic,
    )
