"""The modulated deformable convolution (Zhu et al., "Deformable ConvNets v2", 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TAPS = 9


class DeformableConv(nn.Conv2d):
    """torchvision's `DeformConv2d` at 3 x 3, but several times faster on a CPU, forwards and back."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3)

    def forward(self, features: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        """Each tap is read at its offset, (B, 2 * TAPS, H, W) with y first, and weighted, (B, TAPS, H, W)."""
        batch, channels, height, width = features.shape
        taps, rows, columns = (torch.arange(size, device=features.device) for size in (3, height, width))
        dy, dx = offsets.float().unflatten(1, (3, 3, 2)).unbind(3)  # each (B, 3, 3, H, W)
        y = dy + (taps.view(3, 1, 1, 1) + rows[:, None] - 1)
        x = dx + (taps.view(3, 1, 1) + columns - 1)
        coordinates = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1).view(
            batch, TAPS, -1, 2
        )
        read = F.grid_sample(features.float(), coordinates, align_corners=False) * weights.flatten(2)[:, None]
        kernel = self.weight.reshape(channels, -1, 1, 1)
        return F.conv2d(read.reshape(batch, -1, height, width), kernel, self.bias)
