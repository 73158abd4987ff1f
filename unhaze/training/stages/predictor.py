"""Training the Code-Predictor (IPC-Dehaze, section 3.2; Algorithm 1, lines 2 to 7)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unhaze.data.batch import Batch
from unhaze.data.rng import PerSampleRng
from unhaze.models.ipc.masking import mask_highest, mix_tokens
from unhaze.models.ipc.model import IPCDehaze
from unhaze.models.quantizer import apply_straight_through
from unhaze.training.stages.base import StageOutput
from unhaze.training.stages.dehazing import DehazingStage, compute_masked_mean


def sample_mask(codes: Tensor, rng: PerSampleRng) -> Tensor:
    """Algorithm 1, lines 2 and 3: a mask for each (h, w) grid, at a random point of the cosine schedule."""
    counts = (torch.cos(math.pi / 2 * rng.sample_uniform(shape=(1,))) * math.prod(codes.shape[1:])).ceil()
    return mask_highest(rng.sample_uniform(shape=codes.shape[1:]), counts)


class PredictorStage(DehazingStage):
    model: IPCDehaze
    needs_true_codes = True

    def get_trainable_modules(self) -> list[nn.Module]:
        model = self.model
        return [model.vqgan.encoder, model.predictor, model.fusions, *self.get_shared_modules()]

    def forward(self, batch: Batch) -> StageOutput:
        model, codebook, weights = self.model, self.model.vqgan.codebook, self.config.losses
        pair = self.build_pair(batch)
        true_codes = self.compute_true_codes(pair.target)
        true_vectors = codebook(true_codes)
        latent, skips = model.encode_image(pair.hazy)

        mask = sample_mask(true_codes, batch.rng)
        if self.config.end_to_end:
            # A decoder that often saw true codes would rely too much on predicted ones.
            mask = mask | batch.rng.sample_bernoulli(0.5 if self.config.own_codes else 0.75)[:, 0]
        known_vectors = self._predict_first_step(latent) if self.config.own_codes else true_vectors
        logits = model.predictor(mix_tokens(latent, known_vectors, mask))
        codes = logits.argmax(-1)
        vectors = codebook(codes)
        if self.config.end_to_end:
            expected = logits.softmax(-1) @ codebook.vectors
            vectors = apply_straight_through(vectors, expected.permute(0, 3, 1, 2))

        losses = self.compute_restoration_losses(model.decode(pair.hazy, vectors, skips), pair, batch)
        cross_entropy = F.cross_entropy(logits.flatten(0, 2), true_codes.flatten(), reduction="none")
        losses["code"] = weights.code * compute_masked_mean(cross_entropy.view_as(codes), batch.has_target)
        losses["latent"] = weights.latent * compute_masked_mean(
            (latent - true_vectors).square(), batch.has_target
        )
        is_scored = mask & batch.has_target[:, None, None]
        accuracy = ((codes == true_codes) & is_scored).sum() / is_scored.sum().clamp(min=1).float()
        return StageOutput(losses, {"code_accuracy": accuracy})

    @torch.no_grad()
    def _predict_first_step(self, latent: Tensor) -> Tensor:
        return self.model.vqgan.codebook(self.model.predictor(latent).argmax(-1))
