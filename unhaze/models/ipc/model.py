"""IPC-Dehaze's iterative decoding (Algorithm 2)."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unhaze.models.base import Decoding, DehazingModel, Restored
from unhaze.models.ipc.config import IPCConfig
from unhaze.models.ipc.masking import (
    count_masked_tokens,
    get_fixed_uniforms,
    mask_highest,
    mix_tokens,
    sample_codes,
    shuffle_codes,
)
from unhaze.models.ipc.networks import CodeCritic, CodePredictor, FeatureFusion
from unhaze.models.vqgan import Encoder


class Step(NamedTuple):
    mask: Tensor  # (B, h, w): true where this step saw the hazy latent, false where it saw a kept code
    codes: Tensor  # (B, h, w)


class IPCDehaze(DehazingModel):
    config: IPCConfig

    def __init__(self, config: IPCConfig) -> None:
        super().__init__(config)
        self.predictor = CodePredictor(config.predictor, config.vqgan)
        self.critic = CodeCritic(config.critic, config.vqgan)
        self.fusions = nn.ModuleList(
            FeatureFusion(channels, config.vqgan.norm_groups, config.fusion_kernel)
            for channels in config.vqgan.fused_channels
        )
        self.frozen_encoder = Encoder(config.vqgan) if config.keep_frozen_encoder else None

    @property
    def size_multiple(self) -> int:
        return super().size_multiple * math.lcm(self.config.predictor.window, self.config.critic.window)

    def restore(self, hazy: Tensor, decoding: Decoding, reference: Tensor | None = None) -> Restored:
        latent, skips = self.encode_image(hazy, decoding.render)
        *_, last = self.iterate_steps(latent, decoding)
        codes = shuffle_codes(last.codes) if self.config.shuffle_codes else last.codes
        return self.decode(hazy, self.vqgan.codebook(codes), skips)

    def trace(self, hazy: Tensor, decoding: Decoding) -> Iterator[tuple[Restored, Tensor]]:
        """Yield each step's result and mask, as in Figure 8."""
        latent, skips = self.encode_image(hazy, decoding.render)
        for step in self.iterate_steps(latent, decoding):
            restored = self.decode(hazy, self.vqgan.codebook(step.codes), skips)
            yield self.apply_finish(hazy, restored, decoding), step.mask

    def iterate_steps(self, latent: Tensor, decoding: Decoding) -> Iterator[Step]:
        """Algorithm 2, lines 2 to 10."""
        batch, _, rows, columns = map(int, latent.shape)  # in a trace, sizes are tensors
        uniforms = get_fixed_uniforms(decoding.steps, rows, columns, latent.device)
        mask = latent.new_ones(batch, rows, columns, dtype=torch.bool)
        tokens = latent
        for step, uniform in enumerate(uniforms, start=1):
            logits = self._compute_logits(tokens)
            temperature = decoding.temperature if self.config.matching == "predictor" else 0
            codes = sample_codes(logits, temperature, uniform)
            yield Step(mask, codes)
            if step < decoding.steps:  # nothing would read the last mask
                count = count_masked_tokens(step / decoding.steps, rows * columns)
                mask = mask_highest(self._compute_rejection_scores(logits, codes), count)
                tokens = mix_tokens(latent, self.vqgan.codebook(codes), mask)

    def decode(self, hazy: Tensor, vectors: Tensor, skips: list[Tensor]) -> Restored:
        """Algorithm 2, line 11, with the encoder's features fused in."""
        return self.render(hazy, vectors, lambda scale, features: self.fusions[scale](skips[scale], features))

    def _compute_logits(self, tokens: Tensor) -> Tensor:
        if self.config.matching == "nearest":
            return -self.vqgan.codebook.compute_distances(tokens)
        return self.predictor(tokens)

    def _compute_rejection_scores(self, logits: Tensor, codes: Tensor) -> Tensor:
        if self.config.selection == "critic":
            return self.critic(codes)
        # Nearest-neighbour matching is ranked by distance, as in section 4.4.
        scores = logits.log_softmax(-1) if self.config.matching == "predictor" else logits
        return -scores.gather(-1, codes[..., None]).squeeze(-1)
