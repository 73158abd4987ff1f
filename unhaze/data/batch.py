"""A batch of samples on the training device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unhaze.data.corpus import ExampleKind
from unhaze.data.haze import HazeConfig, Pair, synthesise_haze
from unhaze.data.haze.operations import label_by_difference
from unhaze.data.rng import PerSampleRng


@dataclass(frozen=True)
class Batch:
    image: Tensor  # (B, 3, H, W) in [0, 1]
    nearness: Tensor  # (B, 1, H, W)
    sky: Tensor  # (B, 1, H, W)
    real_hazy: Tensor  # (B, 3, H, W); undefined where `is_pair` is false
    is_pair: Tensor  # (B, 1, 1, 1)
    kind: Tensor  # (B, 1, 1, 1): an `ExampleKind`
    rng: PerSampleRng

    @property
    def has_target(self) -> Tensor:
        """(B,): false for unpaired real haze."""
        return self.kind.flatten() != int(ExampleKind.UNPAIRED)

    def build_pair(self, config: HazeConfig) -> Pair:
        """Return real pairs unchanged, and synthetic haze on the other samples."""
        with torch.autocast(self.image.device.type, enabled=False):
            synthetic = synthesise_haze(self.image, self.nearness, self.sky, self.kind, self.rng, config)
        hazy = torch.where(self.is_pair, self.real_hazy, synthetic.hazy)
        target = torch.where(self.is_pair, self.image, synthetic.target)
        label = torch.where(self.is_pair.flatten(), label_by_difference(hazy, target), synthetic.haze_label)
        return Pair(hazy.contiguous(memory_format=torch.channels_last), target, label)
