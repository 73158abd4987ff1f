"""The mutual deformable fusion module (section 3.3), on modulated deformable convolutions."""

import torch
from torch import Tensor, nn

from unhaze.models.blocks import build_conv, zero_parameters
from unhaze.models.correction import resize_bilinear
from unhaze.models.selfpromer.deformable import TAPS, DeformableConv


class GuidedDeformation(nn.Module):
    """One half of equations 11a and 11b: `own` is sampled where it and `other` together point."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.to_offsets = zero_parameters(build_conv(2 * channels, 3 * TAPS, 1))
        self.deform = DeformableConv(channels)

    def forward(self, own: Tensor, other: Tensor) -> Tensor:
        offsets, weights = self.to_offsets(torch.cat([own, other], 1)).split([2 * TAPS, TAPS], 1)
        return self.deform(own, offsets, 2 * weights.sigmoid())


class MutualDeformableFusion(nn.Module):
    """Equation 11: the encoder's features at one scale and the Transformer's, to a residual at that scale."""

    def __init__(self, channels: int, transformer_width: int, reduction: int) -> None:
        super().__init__()
        inner = max(1, channels // reduction)
        self.read_encoded = build_conv(channels, inner, 1) if reduction > 1 else nn.Identity()
        self.read_transformed = build_conv(transformer_width, inner, 1)
        self.deform_encoded, self.deform_transformed = GuidedDeformation(inner), GuidedDeformation(inner)
        self.merge = zero_parameters(build_conv(2 * inner, channels, 1))

    def forward(self, encoded: Tensor, transformed: Tensor) -> Tensor:
        encoded = self.read_encoded(encoded)
        transformed = resize_bilinear(self.read_transformed(transformed), encoded)
        halves = self.deform_encoded(encoded, transformed), self.deform_transformed(transformed, encoded)
        return self.merge(torch.cat(halves, 1).contiguous(memory_format=torch.channels_last))
