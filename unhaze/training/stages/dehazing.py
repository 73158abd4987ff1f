"""The base of the stages that train a family's path from a hazy image to its result."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unhaze.data.batch import Batch
from unhaze.data.corpus import Example
from unhaze.data.haze import Pair
from unhaze.models.base import DehazingModel, Restored
from unhaze.models.windows import compute_local_mean
from unhaze.training.losses import clamp_overshoot
from unhaze.training.stages.image import ImageStage

_LABEL_SMOOTHING = 0.01


class DehazingStage(ImageStage):
    model: DehazingModel

    def get_shared_modules(self) -> list[nn.Module]:
        """Return the trainable modules that both families have, apart from the encoder."""
        model = self.model
        optional = [model.head, model.vqgan.decoder if self.config.end_to_end else None]
        return [
            *filter(None, optional),
            *(model.context.split_trainable_modules()[0] if model.context else []),
        ]

    def get_trainable_backbone(self) -> list[nn.Module]:
        return self.model.context.split_trainable_modules()[1] if self.model.context else []

    def accepts_example(self, example: Example) -> bool:
        return self.model.config.guided_head.enabled or super().accepts_example(example)

    def compute_restoration_losses(self, restored: Restored, pair: Pair, batch: Batch) -> dict[str, Tensor]:
        """The image losses apply to what users get: the correction, if the model has a head."""
        weights = self.config.losses
        if restored.correction is None:
            return self.compute_image_losses(restored.decoded, pair.target)
        result = clamp_overshoot(restored.correction.apply(self._add_grain(pair.hazy, batch)), pair.target)
        result = torch.where(batch.has_target.view(-1, 1, 1, 1), result, pair.target)
        sample_weights = weights.haze_free + (1 - weights.haze_free) * pair.haze_label
        losses = self.compute_image_losses(result, pair.target, sample_weights)
        decoded_error = (restored.decoded - self.model.downscale_image(pair.target)).abs()
        losses["decoded"] = weights.decoded * compute_masked_mean(decoded_error, batch.has_target)
        if restored.haze_logit is not None:
            labels = _LABEL_SMOOTHING + (1 - 2 * _LABEL_SMOOTHING) * pair.haze_label
            losses["classifier"] = weights.classifier * F.binary_cross_entropy_with_logits(
                restored.haze_logit, labels
            )
        return losses

    def _add_grain(self, hazy: Tensor, batch: Batch) -> Tensor:
        if not self.config.grain:
            return hazy
        noise = batch.rng.sample_normal((1, *hazy.shape[2:]))
        level = batch.rng.sample_log_uniform(self.config.grain / 6, self.config.grain)
        return hazy.contiguous() + level * (noise - compute_local_mean(noise))


def compute_masked_mean(values: Tensor, is_included: Tensor) -> Tensor:
    """Count excluded samples (B,) as 0, so that the mean does not depend on how a batch is split."""
    return (values.flatten(1).mean(1) * is_included).mean()
