"""A timm encoder under a light feature pyramid (Lin et al., "Feature Pyramid Networks", 2017)."""

import torch
from torch import Tensor, nn

from unhaze.models.backbone import Backbone
from unhaze.models.blocks import ResidualBlock, build_conv
from unhaze.models.correction import resize_bilinear
from unhaze.models.depth.config import DepthConfig


class CompactDepth(nn.Module):
    """(B, 3, H, W) in [0, 1] to nearness (B, 1, H / 4, W / 4), up to a scale and a shift."""

    def __init__(self, config: DepthConfig) -> None:
        super().__init__()
        self.encoder = Backbone(config.backbone, pretrained=False, scales=config.scales)
        channels = self.encoder.channels[:0:-1]  # the finest scale is costly and adds little
        self.laterals = nn.ModuleList(build_conv(each, config.width, 1) for each in channels)
        self.blocks = nn.ModuleList(ResidualBlock(config.width, groups=4) for _ in channels)
        self.read_scene = build_conv(channels[0], config.width, 1)
        self.read_row = build_conv(1, config.width, 1)
        self.to_nearness = build_conv(config.width, 1)

    def forward(self, image: Tensor) -> Tensor:
        scales = self.encoder(image)[:0:-1]
        # Convolutions lack global context and position, and lower rows are usually nearer.
        rows = torch.linspace(-2, 2, scales[0].shape[2], device=image.device).view(1, 1, -1, 1)
        features = self.read_scene(scales[0].mean((2, 3), keepdim=True)) + self.read_row(rows)
        for scale, lateral, block in zip(scales, self.laterals, self.blocks, strict=True):
            features = block(resize_bilinear(features, scale) + lateral(scale))
        return self.to_nearness(features)
