"""What the loop needs from a stage."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unhaze.data.batch import Batch
from unhaze.data.corpus import Example, ExampleKind
from unhaze.data.haze import Pair
from unhaze.models.vqgan import VQGAN
from unhaze.training.discriminator import Discriminator
from unhaze.training.recipe import Recipe, StageConfig
from unhaze.training.validation import Validation, validate_dehazing


class StageOutput(NamedTuple):
    losses: dict[str, Tensor]
    """Weighted means over the batch. The loop minimises their sum."""
    metrics: dict[str, Tensor]
    """Only logged."""


class Stage(nn.Module):
    """Holds the model and whatever else its losses need; a checkpoint stores all of it.

    A stage is never put in training mode: no layer may keep batch statistics, or ranks would drift apart.
    """

    model: Any
    """Each stage narrows this to its family's network."""
    needs_true_codes = False

    def __init__(self, model: nn.Module, recipe: Recipe, config: StageConfig) -> None:
        super().__init__()
        self.model, self.recipe, self.config = model, recipe, config
        self.discriminator: Discriminator | None = None
        self.adversarial = False
        # Training on haze changes the model's encoder, so a frozen copy defines the true codes.
        self.clear_encoder = (
            copy.deepcopy(model.get_submodule("vqgan.encoder")) if self.needs_true_codes else None
        )

    def get_trainable_modules(self) -> list[nn.Module]:
        raise NotImplementedError

    def get_trainable_backbone(self) -> list[nn.Module]:
        """Return the pretrained modules to fine-tune at a lower learning rate."""
        return []

    def accepts_example(self, example: Example) -> bool:
        return example.kind is not ExampleKind.UNPAIRED

    def forward(self, batch: Batch) -> StageOutput:
        raise NotImplementedError

    def build_pair(self, batch: Batch) -> Pair:
        return batch.build_pair(self.recipe.haze)

    def compute_true_codes(self, target: Tensor) -> Tensor:
        image = self.model.downscale_image(target).contiguous(memory_format=torch.channels_last)
        return self.model.vqgan.codebook.find_nearest(
            (self.clear_encoder or self.model.frozen_encoder)(image)[0]
        )

    def compile_networks(self) -> None:
        """Compile the haze synthesis and each network separately, so that stages share compiled graphs."""
        self.build_pair = torch.compile(self.build_pair, dynamic=False)  # type: ignore[method-assign]
        parts = [self.clear_encoder, *self.model.children()]
        while parts:
            part = parts.pop()
            if isinstance(part, VQGAN | nn.ModuleList):
                parts.extend(part.children())
            elif part is not None:
                part.compile(dynamic=False)

    def on_step_start(self, step: int) -> None:
        self.adversarial = step >= self.config.adversarial_from
        if self.discriminator and self.adversarial:
            self.discriminator.refresh_norms()

    def on_step_end(self, step: int) -> None:
        """Runs after the update, while gradients (equal on all ranks) are still in place."""

    def validate(self, batch: Batch) -> Validation:
        return validate_dehazing(self.model, self.build_pair(batch))
