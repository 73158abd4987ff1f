"""Convolutional blocks that the networks share."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn

Layer = TypeVar("Layer", bound=nn.Module)


def build_conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    """A convolution that keeps the size, or divides it by `stride`."""
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2)


def zero_parameters(layer: Layer) -> Layer:
    """Start a branch at zero, so that adding it leaves a trained network as it was."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def build_residual_branch(
    inputs: int, outputs: int, groups: int, activation: Callable[[], nn.Module]
) -> nn.Sequential:
    return nn.Sequential(
        nn.GroupNorm(groups, inputs, eps=1e-6),
        activation(),
        build_conv(inputs, outputs),
        nn.GroupNorm(groups, outputs, eps=1e-6),
        activation(),
        build_conv(outputs, outputs),
    )


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        self.branch = build_residual_branch(channels, channels, groups, nn.SiLU)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.branch(features)
