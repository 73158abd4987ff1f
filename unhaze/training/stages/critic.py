"""Training the Code-Critic (IPC-Dehaze, section 3.3; Algorithm 1, lines 8 to 11)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unhaze.data.batch import Batch
from unhaze.models.ipc.masking import mix_tokens, sample_codes
from unhaze.models.ipc.model import IPCDehaze
from unhaze.training.stages.base import Stage, StageOutput
from unhaze.training.stages.predictor import sample_mask

TEMPERATURE = 2.0


class CriticStage(Stage):
    model: IPCDehaze
    needs_true_codes = True

    def get_trainable_modules(self) -> list[nn.Module]:
        return [self.model.critic]

    def forward(self, batch: Batch) -> StageOutput:
        model, codebook = self.model, self.model.vqgan.codebook
        pair = self.build_pair(batch)
        true_codes = self.compute_true_codes(pair.target)
        latent, _ = model.encode_image(pair.hazy)
        logits = model.predictor(mix_tokens(latent, codebook(true_codes), sample_mask(true_codes, batch.rng)))

        codes = sample_codes(logits, TEMPERATURE, batch.rng.sample_uniform(shape=true_codes.shape[1:]))
        wrong = codes != true_codes
        rejection_logits = model.critic(codes)
        loss = self.config.losses.code * F.binary_cross_entropy_with_logits(
            rejection_logits, wrong.to(rejection_logits)
        )
        return StageOutput(
            {"critic": loss}, {"critic_auc": compute_roc_auc(rejection_logits.detach(), wrong)}
        )


def compute_roc_auc(scores: Tensor, positive: Tensor) -> Tensor:
    """Return the probability that a positive scores above a negative, or 0.5 if a class is absent."""
    ordered = positive.flatten()[scores.flatten().argsort()].float()
    wins = ((1 - ordered).cumsum(0) * ordered).sum()
    pair_count = ordered.sum() * (1 - ordered).sum()
    return torch.where(pair_count > 0, wins / pair_count, 0.5)
