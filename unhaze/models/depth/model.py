"""The one interface to depth, whichever network is behind it."""

import torch.nn.functional as F
from torch import Tensor, nn

from unhaze.models.depth.compact import CompactDepth
from unhaze.models.depth.config import DepthConfig
from unhaze.models.depth.hub import HubDepth


class DepthEstimator(nn.Module):
    def __init__(self, config: DepthConfig) -> None:
        super().__init__()
        self.config = config
        self.source = HubDepth(config) if config.hub_config else CompactDepth(config)

    def forward(self, image: Tensor) -> Tensor:
        """(B, 3, H, W) in [0, 1] to nearness (B, 1, H, W): 0 is a photo's farthest point, 1 its nearest."""
        input_shape = self.config.get_input_shape(*map(int, image.shape[-2:]))
        nearness = _resize_image(self.source(_resize_image(image, input_shape)), image.shape[-2:]).float()
        nearness = nearness - nearness.amin((2, 3), keepdim=True)
        return nearness / nearness.amax((2, 3), keepdim=True).clamp(min=1e-6)


def _resize_image(image: Tensor, size: tuple[int, ...]) -> Tensor:
    if image.shape[-2:] == size:
        return image
    return F.interpolate(image.float(), size, mode="bilinear", antialias=image.shape[-1] > size[-1])
