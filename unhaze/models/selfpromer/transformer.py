"""Prompt embedding, prompt attention and the prompt Transformer blocks (section 3.2)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unhaze.models.blocks import build_conv
from unhaze.models.correction import resize_bilinear
from unhaze.models.selfpromer.config import SelfPromerConfig
from unhaze.models.swin import build_mlp


class PromptBlock(nn.Module):
    """Equations 9 and 10. Tokens and prompt are (B, N, C)."""

    def __init__(self, config: SelfPromerConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.attention_norm = nn.LayerNorm(config.width)
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.project = nn.Linear(config.width, config.width)
        self.mlp_norm = nn.LayerNorm(config.width)
        self.mlp = build_mlp(config.width, config.mlp_ratio)

    def forward(self, tokens: Tensor, prompt: Tensor | None) -> Tensor:
        query, key, value = self.qkv(self.attention_norm(tokens)).chunk(3, -1)
        if prompt is not None:
            query = query + prompt.to(query.dtype)
        query, key, value = (
            each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in (query, key, value)
        )
        attended = F.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.project(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.mlp_norm(tokens))


class PromptTransformer(nn.Module):
    """Equation 4: a latent and a depth difference, both (B, d, h, w), to features (B, C, h, w)."""

    def __init__(self, config: SelfPromerConfig) -> None:
        super().__init__()
        self.config, dim = config, config.vqgan.code_dim
        # With no bias, a zero prompt stays zero, and widening commutes with equation 4b.
        self.widen = nn.Identity() if dim == config.width else nn.Conv2d(dim, config.width, 1, bias=False)
        self.blocks = nn.ModuleList(PromptBlock(config) for _ in range(config.blocks))
        self.norm = nn.LayerNorm(config.width)
        if config.prompt == "concatenate":
            self.merge = build_conv(2 * dim, dim, 1)
        if config.embedding == "position":
            side = config.working_size // (config.downscale * config.vqgan.factor)
            self.positions = nn.Parameter(0.02 * torch.randn(1, config.width, side, side))

    def forward(self, latent: Tensor, difference: Tensor | None) -> Tensor:
        """`None` is a difference of zero, and skips its arithmetic."""
        config = self.config
        latent, prompt = config.vqgan.entry_scale * latent, None
        if config.prompt == "concatenate":
            beside = torch.zeros_like(latent) if difference is None else config.vqgan.entry_scale * difference
            latent = self.merge(torch.cat([latent, beside], 1))
        elif difference is not None:
            prompt = self.widen(config.vqgan.entry_scale * difference * latent)  # 4a

        features = self.widen(latent)
        if config.embedding == "position":
            features = features + resize_bilinear(self.positions, features)
        elif config.embedding == "prompt" and prompt is not None:
            features = features + prompt  # 4b

        tokens = _flatten_to_tokens(features)
        in_query = _flatten_to_tokens(prompt) if prompt is not None and config.attention == "prompt" else None
        for block in self.blocks:  # 4c
            tokens = block(tokens, in_query)
        return self.norm(tokens).transpose(1, 2).unflatten(2, features.shape[2:])


def _flatten_to_tokens(features: Tensor) -> Tensor:
    return features.flatten(2).transpose(1, 2)
