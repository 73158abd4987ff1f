"""Synthetic haze. Images are (B, 3, H, W) in [0, 1]. Nearness and sky are (B, 1, H, W); nearness 0 is far."""

import torch
from torch import Tensor

from unhaze.data.corpus import ExampleKind
from unhaze.data.haze.config import HazeConfig
from unhaze.data.haze.operations import Pair, label_by_difference
from unhaze.data.haze.paper import synthesise_paper_haze
from unhaze.data.haze.rich import synthesise_rich_haze
from unhaze.data.rng import PerSampleRng

__all__ = ["HazeConfig", "Pair", "synthesise_haze"]


def synthesise_haze(
    image: Tensor, nearness: Tensor, sky: Tensor, kind: Tensor, rng: PerSampleRng, config: HazeConfig
) -> Pair:
    """`kind` (B, 1, 1, 1) holds each sample's `ExampleKind`. An unpaired sample's target is its input."""
    if config.recipe == "rich":
        return synthesise_rich_haze(image, nearness, sky, kind, rng, config)
    hazy = torch.where(kind == int(ExampleKind.SCENE), synthesise_paper_haze(image, nearness, rng), image)
    is_unpaired = kind.flatten() == int(ExampleKind.UNPAIRED)
    return Pair(hazy, image, torch.where(is_unpaired, 1.0, label_by_difference(hazy, image)))
