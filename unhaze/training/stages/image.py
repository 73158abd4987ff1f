"""The base of the stages whose losses compare images."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unhaze.training.discriminator import Discriminator
from unhaze.training.losses import compute_pixel_losses
from unhaze.training.perceptual import PerceptualFeatures
from unhaze.training.recipe import Recipe, StageConfig
from unhaze.training.stages.base import Stage


class ImageStage(Stage):
    perceptual_norm = staticmethod(F.l1_loss)

    def __init__(self, model: nn.Module, recipe: Recipe, config: StageConfig) -> None:
        super().__init__(model, recipe, config)
        weights = config.losses
        self.compute_pixel_losses = compute_pixel_losses
        self.features = (
            PerceptualFeatures(recipe.networks) if weights.perceptual or weights.semantic else None
        )
        if weights.adversarial:
            self.discriminator = Discriminator(recipe.networks.discriminator_width)

    def compile_networks(self) -> None:
        super().compile_networks()
        self.compute_pixel_losses = torch.compile(compute_pixel_losses, dynamic=False)

    def compute_image_losses(
        self, result: Tensor, target: Tensor, sample_weights: Tensor | float = 1.0
    ) -> dict[str, Tensor]:
        """`sample_weights` (B,) scales the losses that need no network."""
        weights = self.config.losses
        losses = {
            name: (sample_weights * values).mean()
            for name, values in self.compute_pixel_losses(result, target, weights).items()
        }
        if self.features and weights.perceptual:
            losses["perceptual"] = weights.perceptual * self.features.compute_distance(
                result, target, self.perceptual_norm
            )
        if self.discriminator and self.adversarial:
            losses["adversarial"] = weights.adversarial * self.discriminator.compute_generator_loss(result)
            losses["discriminator"] = self.discriminator.compute_discriminator_loss(result, target)
        return losses
