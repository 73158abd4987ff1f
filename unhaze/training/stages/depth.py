"""Training the compact depth estimator, with the losses of MiDaS (Ranftl et al., 2020)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unhaze.data.batch import Batch
from unhaze.evaluation.fidelity import compute_rank_correlation
from unhaze.models.depth.compact import CompactDepth
from unhaze.models.depth.model import DepthEstimator
from unhaze.training.stages.base import Stage, StageOutput
from unhaze.training.validation import Validation, build_image_grid

_GRADIENT_WEIGHT = 0.5


class DepthStage(Stage):
    model: DepthEstimator

    def get_trainable_modules(self) -> list[nn.Module]:
        source = self.model.source
        if not isinstance(source, CompactDepth):
            return [source]
        # The encoder's early layers stay as they were pretrained: a small corpus would degrade them.
        encoder, *decoder = source.children()
        return [list(encoder.get_submodule("layers").children())[-1], *decoder]

    def forward(self, batch: Batch) -> StageOutput:
        # Colour jitter reduces overfitting on a few hundred photos. No haze is added, because
        # SelfPromer relies on haze changing the estimate.
        rng, photos = batch.rng, batch.image
        photos = torch.lerp(photos.mean(1, keepdim=True), photos, rng.sample_uniform(0.3, 1.3))
        photos = photos * rng.sample_uniform(0.7, 1.2) * rng.sample_uniform(0.92, 1.08, (3, 1, 1))
        predicted = self.model(photos.clamp(0, 1).contiguous(memory_format=torch.channels_last))

        error = standardise_nearness(predicted) - standardise_nearness(batch.nearness)
        shrunk = [F.avg_pool2d(error, factor) for factor in (2, 4, 8)]
        slopes = torch.stack([each.diff(dim=axis).abs().mean() for each in shrunk for axis in (2, 3)])
        return StageOutput({"depth": error.abs().mean(), "gradient": _GRADIENT_WEIGHT * slopes.sum()}, {})

    def validate(self, batch: Batch) -> Validation:
        predicted = self.model(batch.image)
        scores = {
            "rank_correlation": compute_rank_correlation(predicted, batch.nearness).quantile(0.5).item()
        }
        return Validation(scores, build_image_grid(batch.image, predicted, batch.nearness))


def standardise_nearness(nearness: Tensor) -> Tensor:
    """Remove each map's shift and scale, which one photo cannot reveal."""
    centred = nearness - nearness.mean((2, 3), keepdim=True)
    return centred / (centred.abs().mean((2, 3), keepdim=True) + 1e-3)
