"""A spectral-norm U-Net discriminator (Wang et al., "Real-ESRGAN", 2021), and its hinge losses."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import spectral_norm

from unhaze.models.blocks import build_conv
from unhaze.models.correction import resize_bilinear


def _build_layer(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 2 + stride, stride, padding=1, bias=False)
    return nn.Sequential(spectral_norm(convolution), nn.LeakyReLU(0.2))


class Discriminator(nn.Module):
    """Images (B, 3, H, W) to a realness logit for each pixel. Keep it in evaluation mode."""

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width]
        self.stem = nn.Sequential(build_conv(3, width), nn.LeakyReLU(0.2))
        self.down = nn.ModuleList(_build_layer(fine, 2 * fine, stride=2) for fine in widths)
        self.up = nn.ModuleList(_build_layer(2 * fine, fine) for fine in reversed(widths))
        self.judge = nn.Sequential(
            _build_layer(width, width), _build_layer(width, width), build_conv(width, 1)
        )

    def forward(self, image: Tensor) -> Tensor:
        features, skips = self.stem(image), []
        for layer in self.down:
            skips.append(features)
            features = layer(features)
        for layer, skip in zip(self.up, reversed(skips), strict=True):
            features = layer(resize_bilinear(features, skip)) + skip
        return self.judge(features)

    def compute_generator_loss(self, fake: Tensor) -> Tensor:
        """Its gradient reaches `fake` but not this network, so one backward pass trains both networks."""
        constants = {name: weight.detach() for name, weight in self.named_parameters()}
        return -torch.func.functional_call(self, constants, fake).mean()

    def compute_discriminator_loss(self, fake: Tensor, real: Tensor) -> Tensor:
        return F.relu(1 - self(real)).mean() + F.relu(1 + self(fake.detach())).mean()

    @torch.no_grad()
    def refresh_norms(self) -> None:
        """One power iteration. Doing it once a step keeps it independent of ranks and accumulation."""
        for layer in self.modules():
            if parametrize.is_parametrized(layer):
                _ = layer.train().weight
                layer.eval()
