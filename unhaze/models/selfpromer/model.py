"""SelfPromer's network (section 3.1) and its continuous self-prompt inference (section 3.4)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unhaze.errors import ConfigError
from unhaze.models.base import MAX_ATTENTION_TOKENS, Decoding, DehazingModel, Render, Restored
from unhaze.models.blocks import build_conv
from unhaze.models.depth.model import DepthEstimator
from unhaze.models.quantizer import apply_straight_through
from unhaze.models.selfpromer.config import SelfPromerConfig
from unhaze.models.selfpromer.fusion import MutualDeformableFusion
from unhaze.models.selfpromer.transformer import PromptTransformer
from unhaze.models.vqgan import Encoder


class Pass(NamedTuple):
    restored: Restored
    latent: Tensor  # the Transformer's output, before the codebook lookup


class SelfPromer(DehazingModel):
    config: SelfPromerConfig
    frozen_encoder: Encoder

    def __init__(self, config: SelfPromerConfig) -> None:
        super().__init__(config)
        self.depth = DepthEstimator(config.depth)
        self.frozen_encoder = Encoder(config.vqgan)
        self.transformer = PromptTransformer(config)
        self.to_latent = build_conv(config.width, config.vqgan.code_dim, 1)
        self.fusions = nn.ModuleList(
            MutualDeformableFusion(channels, config.width, config.fusion_reduction)
            for channels in config.vqgan.fused_channels
        )

    @property
    def size_multiple(self) -> int:
        return 2 * super().size_multiple  # the head needs more than one token for a standard deviation

    @property
    def max_pixels(self) -> int:
        return min(super().max_pixels, MAX_ATTENTION_TOKENS * self.config.vqgan.factor**2)

    def restore(self, hazy: Tensor, decoding: Decoding, reference: Tensor | None = None) -> Restored:
        """Equation 12. Each round works on the result of the one before."""
        image, whole, haze_logit = hazy, None, None
        for _ in range(decoding.steps):
            encoded = self.encode_image(image, decoding.render)
            difference = self._compute_prompt_difference(image, encoded, decoding, reference)
            restored = self.run_single_pass(image, encoded, difference).restored  # 12b, 12c
            if part := restored.correction:
                whole = whole.compose_with(part) if whole else part
            if haze_logit is None:  # later rounds classify a dehazed image
                haze_logit = restored.haze_logit
            image = restored.picture(image, decoding.render)  # 12d
        return Restored(restored.decoded, whole, haze_logit)

    def run_single_pass(
        self, image: Tensor, encoded: tuple[Tensor, list[Tensor]], difference: Tensor | None
    ) -> Pass:
        """Equations 4 to 6. With no `difference`, this is the network without a prompt."""
        latent, skips = encoded
        features = self.transformer(latent, difference)
        latent = self.to_latent(features)
        if self.config.vqgan.unit_codes:
            latent = F.normalize(latent, dim=1)
        codebook = self.vqgan.codebook
        matched = apply_straight_through(codebook(codebook.find_nearest(latent)), latent)

        def fuse(scale: int, decoded: Tensor) -> Tensor:
            return decoded + self.fusions[scale](skips[scale], features)

        return Pass(self.render(image, matched, fuse), latent)

    def compute_depth_difference(
        self, hazy: Tensor, reference: Tensor, render: Render = "transfer"
    ) -> Tensor:
        """Equation 3."""
        depths = self.depth(self.downscale_image(torch.cat([hazy, reference]), render))
        if self.config.prompt == "image":
            return self._encode_depth(torch.sub(*depths.chunk(2)).abs())
        return torch.sub(*self._encode_depth(depths).chunk(2)).abs()

    def _encode_depth(self, nearness: Tensor) -> Tensor:
        return self.frozen_encoder(nearness.expand(-1, 3, -1, -1))[0]

    def _compute_prompt_difference(
        self,
        image: Tensor,
        encoded: tuple[Tensor, list[Tensor]],
        decoding: Decoding,
        reference: Tensor | None,
    ) -> Tensor | None:
        if self.config.prompt == "none" or self.config.inference == "recurrent":
            return None
        if self.config.inference == "self_prompt":
            reference = self.run_single_pass(image, encoded, None).restored.picture(
                image, decoding.render
            )  # 12a
        elif reference is None:
            raise ConfigError("inference=ground_truth needs the clear photo; use it with `unhaze evaluate`")
        return self.compute_depth_difference(image, reference, decoding.render)
