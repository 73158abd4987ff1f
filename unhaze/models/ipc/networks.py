"""The Code-Predictor, the Code-Critic and the feature fusion."""

from functools import partial

import torch
from torch import Tensor, nn

from unhaze.models.blocks import build_conv, build_residual_branch, zero_parameters
from unhaze.models.swin import SwinConfig, SwinTransformer
from unhaze.models.vqgan import VQGANConfig

_leaky_relu = partial(nn.LeakyReLU, 0.2)


class CodePredictor(nn.Module):
    """Tokens (B, d, h, w) to logits over the codebook (B, h, w, K)."""

    def __init__(self, config: SwinConfig, vqgan: VQGANConfig) -> None:
        super().__init__()
        same_width = config.width == vqgan.code_dim
        self.embed = nn.Identity() if same_width else nn.Linear(vqgan.code_dim, config.width)
        self.transformer = SwinTransformer(config)
        self.to_logits = nn.Linear(config.width, vqgan.codes, bias=False)
        self.input_scale = vqgan.entry_scale

    def forward(self, tokens: Tensor) -> Tensor:
        grid = self.embed(self.input_scale * tokens.permute(0, 2, 3, 1))
        return self.to_logits(self.transformer(grid))


class CodeCritic(nn.Module):
    """Codes (B, h, w) to one logit each. A high logit means "reject"."""

    def __init__(self, config: SwinConfig, vqgan: VQGANConfig) -> None:
        super().__init__()
        self.embed = nn.Embedding(vqgan.codes, config.width)
        self.transformer = SwinTransformer(config)
        self.to_logit = nn.Linear(config.width, 1)

    def forward(self, codes: Tensor) -> Tensor:
        return self.to_logit(self.transformer(self.embed(codes))).squeeze(-1)


class FeatureFusion(nn.Module):
    """The spatial feature transform of equation 4."""

    def __init__(self, channels: int, groups: int, kernel: int) -> None:
        super().__init__()
        self.merge = build_residual_branch(2 * channels, channels, groups, _leaky_relu)
        self.mix = nn.Conv2d(channels, channels, 1, bias=False)
        self.scale, self.shift = (
            nn.Sequential(
                build_conv(channels, channels, kernel),
                _leaky_relu(),
                zero_parameters(build_conv(channels, channels, kernel)),
            )
            for _ in range(2)
        )

    def forward(self, encoded: Tensor, decoded: Tensor) -> Tensor:
        merged = self.merge(torch.cat([encoded, decoded], 1))
        merged = merged + self.mix(merged)
        return decoded + decoded * self.scale(merged) + self.shift(merged)
