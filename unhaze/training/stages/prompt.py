"""Training SelfPromer's dehazing network (section 3.1, equations 7 and 8)."""

import torch
import torch.nn.functional as F
from torch import nn

from unhaze.data.batch import Batch
from unhaze.models.selfpromer.model import SelfPromer
from unhaze.training.recipe import SelfPromerRecipe
from unhaze.training.stages.base import StageOutput
from unhaze.training.stages.dehazing import DehazingStage, compute_masked_mean


class PromptStage(DehazingStage):
    model: SelfPromer
    recipe: SelfPromerRecipe
    perceptual_norm = staticmethod(F.mse_loss)

    def get_trainable_modules(self) -> list[nn.Module]:
        model = self.model
        return [
            model.vqgan.encoder,
            model.transformer,
            model.to_latent,
            model.fusions,
            *self.get_shared_modules(),
        ]

    def forward(self, batch: Batch) -> StageOutput:
        model, codebook = self.model, self.model.vqgan.codebook
        pair = self.build_pair(batch)
        true_codes = self.compute_true_codes(pair.target)
        encoded = model.encode_image(pair.hazy)

        difference = torch.zeros_like(encoded[0])
        is_prompted = batch.rng.sample_bernoulli(self.recipe.prompted_share).flatten() & batch.has_target
        if model.config.prompt != "none" and is_prompted.any():
            prompted = model.compute_depth_difference(pair.hazy[is_prompted], pair.target[is_prompted])
            difference[is_prompted] = prompted.to(difference)
        restored, latent = model.run_single_pass(pair.hazy, encoded, difference)

        losses = self.compute_restoration_losses(restored, pair, batch)
        code_error = (latent - codebook(true_codes)).square()
        losses["code"] = self.config.losses.code * compute_masked_mean(code_error, batch.has_target)
        return StageOutput(
            losses, {"code_accuracy": (codebook.find_nearest(latent) == true_codes).float().mean()}
        )
