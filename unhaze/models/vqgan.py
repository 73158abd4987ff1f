"""The VQGAN that both families build on (Esser et al., "Taming Transformers", 2021).

The layout is that of IPC-Dehaze's Table 3.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from unhaze.models.blocks import ResidualBlock, build_conv
from unhaze.models.quantizer import Codebook

Fuse = Callable[[int, Tensor], Tensor]
"""Called with a decoder block's index and input; returns what the block gets instead."""


@dataclass(frozen=True)
class VQGANConfig:
    channels: tuple[int, ...] = (64, 128, 256)
    """The width after the stem, then after each halving."""
    stem_stride: int = 1
    residual_blocks: int = 2
    norm_groups: int = 32
    codes: int = 1024
    code_dim: int = 256
    unit_codes: bool = False

    @property
    def factor(self) -> int:
        """Pixels along one side of a token."""
        return self.stem_stride * 2 ** (len(self.channels) - 1)

    @property
    def entry_scale(self) -> float:
        """Unit-length tokens have small entries; this brings them to the size that layers expect."""
        return self.code_dim**0.5 if self.unit_codes else 1.0

    @property
    def fused_channels(self) -> tuple[int, ...]:
        """The width of each decoder block's input, coarsest first."""
        return self.channels[:0:-1]


def _build_residual_blocks(config: VQGANConfig, channels: int) -> list[nn.Module]:
    return [ResidualBlock(channels, config.norm_groups) for _ in range(config.residual_blocks)]


class Encoder(nn.Module):
    def __init__(self, config: VQGANConfig) -> None:
        super().__init__()
        self.unit_codes = config.unit_codes
        self.stem = nn.Conv2d(3, config.channels[0], 4, config.stem_stride, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(build_conv(fine, coarse, stride=2), *_build_residual_blocks(config, coarse))
            for fine, coarse in pairwise(config.channels)
        )
        self.to_latent = build_conv(config.channels[-1], config.code_dim, 1)

    def forward(self, image: Tensor, context: nn.Module | None = None) -> tuple[Tensor, list[Tensor]]:
        """An image (B, 3, H, W) in [0, 1] to its latent and each block's features, coarsest first.

        `context(image, features)` returns a residual for the coarsest features.
        """
        features, skips = self.stem(image), []
        for block in self.blocks:
            features = block(features)
            skips.append(features)
        if context is not None:
            features = skips[-1] = features + context(image, features)
        latent = self.to_latent(features)
        return F.normalize(latent, dim=1) if self.unit_codes else latent, skips[::-1]


class Decoder(nn.Module):
    def __init__(self, config: VQGANConfig) -> None:
        super().__init__()
        self.from_latent = build_conv(config.code_dim, config.channels[-1])
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Upsample(scale_factor=2), build_conv(coarse, fine), *_build_residual_blocks(config, fine)
            )
            for coarse, fine in pairwise(config.channels[::-1])
        )
        self.to_pixels = build_conv(config.channels[0], 3 * config.stem_stride**2)
        self.unfold = nn.PixelShuffle(config.stem_stride)

    def forward(self, latent: Tensor, fuse: Fuse | None = None) -> tuple[Tensor, list[Tensor]]:
        """A latent to an unclamped image and the features at each scale, coarsest first."""
        features, scales = self.from_latent(latent), []
        for index, block in enumerate(self.blocks):
            scales.append(fuse(index, features) if fuse else features)
            features = block(scales[-1])
        return self.unfold(self.to_pixels(features)), [*scales, features]


class VQGAN(nn.Module):
    def __init__(self, config: VQGANConfig) -> None:
        super().__init__()
        self.encoder = Encoder(config)
        self.codebook = Codebook(config.codes, config.code_dim, config.unit_codes)
        self.decoder = Decoder(config)
