"""The context encoder: a pretrained backbone's features, added to the VQGAN encoder's coarsest ones.

Local statistics cannot separate fog from snow or a white wall. An ImageNet backbone recognises the scene.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unhaze.config import require_positive
from unhaze.errors import ConfigError
from unhaze.models.backbone import Backbone
from unhaze.models.blocks import build_conv
from unhaze.models.correction import resize_bilinear
from unhaze.models.swin import build_mlp

_HEAD_WIDTH = 32
_POSITION_GRID_SIZE = 8
BACKBONE_SCALE_COUNT = 5
_MIN_LEVEL_RANGE = 0.12


@dataclass(frozen=True)
class ContextConfig:
    enabled: bool = False
    backbone: str = "mobilenetv3_large_100.ra_in1k"
    """A timm model with five feature scales. The last two are used."""
    width: int = 160
    blocks: int = 3

    def __post_init__(self) -> None:
        require_positive(self, "width", "blocks")
        if self.width % _HEAD_WIDTH:
            raise ConfigError(f"width must be a multiple of {_HEAD_WIDTH}, not {self.width}")


class TransformerBlock(nn.Module):
    """Global self-attention and an MLP. (B, N, C) in and out."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = build_mlp(width, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(tokens)).unflatten(-1, (3, -1, _HEAD_WIDTH))
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        tokens = tokens + self.project(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.mlp_norm(tokens))


class PositionEmbedding(nn.Module):
    """Adds a learned grid, resized to any input, to (B, C, h, w)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.1 * torch.randn(1, width, _POSITION_GRID_SIZE, _POSITION_GRID_SIZE))

    def forward(self, grid: Tensor) -> Tensor:
        return grid + resize_bilinear(self.weight, grid)


class ContextEncoder(nn.Module):
    def __init__(self, config: ContextConfig, channels: int) -> None:
        super().__init__()
        self.backbone = Backbone(config.backbone, pretrained=False, scales=BACKBONE_SCALE_COUNT)
        self.backbone_projections = nn.ModuleList(
            build_conv(width, config.width, 1) for width in self.backbone.channels[-2:]
        )
        self.encoder_projection = build_conv(channels, config.width, 1)
        self.position_embedding = PositionEmbedding(config.width)
        self.blocks = nn.Sequential(*(TransformerBlock(config.width) for _ in range(config.blocks)))
        self.norm = nn.LayerNorm(config.width)
        self.output_projection = nn.Linear(config.width, channels)

    def split_trainable_modules(self) -> tuple[list[nn.Module], list[nn.Module]]:
        """Return the layers that are trained from scratch, and the backbone's later stages.

        The first stages stay frozen: they are generic, and cost most of the backward pass.
        """
        stages = list(getattr(self.backbone.layers, "blocks", self.backbone.layers).children())
        return [child for child in self.children() if child is not self.backbone], stages[len(stages) // 2 :]

    def forward(self, image: Tensor, features: Tensor) -> Tensor:
        """Return a residual for `features` (B, C, h, w), which encode `image` (B, 3, H, W) in [0, 1]."""
        scales = self.backbone(stretch_levels(image))[-2:]
        fine, coarse = (
            projection(scale) for projection, scale in zip(self.backbone_projections, scales, strict=True)
        )
        grid = 0.3 * resize_bilinear(
            fine + resize_bilinear(coarse, fine), features
        ) + self.encoder_projection(features)
        tokens = self.position_embedding(grid).flatten(2).mT
        return self.output_projection(self.norm(self.blocks(tokens))).mT.reshape(features.shape)


def stretch_levels(image: Tensor) -> Tensor:
    """Stretch each image to the full range, because ImageNet contains few low-contrast images."""
    pooled = F.avg_pool2d(image, 4)
    low, high = pooled.amin((2, 3), keepdim=True), pooled.amax((2, 3), keepdim=True)
    level_range = (high - low).mean(1, keepdim=True).clamp(min=_MIN_LEVEL_RANGE)
    return ((image - (low + high) / 2) / level_range * 0.9 + 0.5).clamp(0, 1)
