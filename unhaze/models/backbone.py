"""The first layers of a timm image model."""

from typing import Any

import torch
from torch import Tensor, nn

from unhaze.errors import ModelError, get_first_line


class Backbone(nn.Module):
    """An image (B, 3, H, W) in [0, 1] to its features at the first `scales` sizes, finest first."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, pretrained: bool, scales: int) -> None:
        super().__init__()
        import timm  # takes seconds, and most runs need no backbone

        try:
            layers: Any = timm.create_model(
                name, pretrained=pretrained, features_only=True, out_indices=tuple(range(scales))
            )
        except Exception as error:  # the hub client has many exception classes
            raise ModelError(f"cannot load the timm model {name}: {get_first_line(error)}") from error
        self.layers = layers
        self.channels: list[int] = layers.feature_info.channels()
        for statistic in ("mean", "std"):
            values = torch.tensor(layers.pretrained_cfg[statistic]).view(3, 1, 1)
            self.register_buffer(statistic, values, persistent=False)

    def forward(self, image: Tensor) -> list[Tensor]:
        return self.layers((image - self.mean) / self.std)
