"""Sending a model's float32 layers to oneDNN, which torch bundles but does not use for many of them.

torch gives linear layers and small convolutions to MKL, which runs at half speed on AMD's processors.
"""

import torch
from torch import Tensor, nn

# Elsewhere, torch's own choice of library is as good or better.
_AVAILABLE = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
# For a linear layer with fewer weights, calling oneDNN takes longer than it saves.
_MIN_WEIGHT_COUNT = 2**15


class _Linear(nn.Linear):
    """As a 1 x 1 convolution, the only oneDNN entry point that can be traced."""

    def forward(self, features: Tensor) -> Tensor:
        column = features.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
        kernel = self.weight[..., None, None]
        result = torch.mkldnn_convolution(column, kernel, self.bias, (0, 0), (1, 1), (1, 1), 1)
        return result.permute(0, 2, 3, 1).reshape(*features.shape[:-1], -1)


class _Conv2d(nn.Conv2d):
    padding: tuple[int, ...]

    def forward(self, features: Tensor) -> Tensor:
        return torch.mkldnn_convolution(
            features, self.weight, self.bias, self.padding, self.stride, self.dilation, self.groups
        )


def use_onednn(model: nn.Module) -> None:
    """Changes `model` in place. Its weights and their names stay as they are. Not for use under autocast."""
    if not _AVAILABLE:
        return
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.numel() >= _MIN_WEIGHT_COUNT:
            layer.__class__ = _Linear
        elif type(layer) is nn.Conv2d and _is_supported_by_onednn(layer):
            layer.__class__ = _Conv2d


def _is_supported_by_onednn(layer: nn.Conv2d) -> bool:
    return layer.kernel_size != (1, 1) and layer.padding_mode == "zeros" and isinstance(layer.padding, tuple)
