"""IPC-Dehaze's sizes and switches. The defaults are the paper's."""

from dataclasses import dataclass
from typing import Literal

from unhaze.models.base import DehazerConfig
from unhaze.models.swin import SwinConfig


@dataclass(frozen=True)
class IPCConfig(DehazerConfig):
    predictor: SwinConfig = SwinConfig(groups=4)
    critic: SwinConfig = SwinConfig(groups=2)
    fusion_kernel: int = 3
    keep_frozen_encoder: bool = False
    """Store the encoder as the `vqgan` stage left it, so that fine-tuning has the true codes."""
    matching: Literal["predictor", "nearest"] = "predictor"
    """`nearest` is the ablation that matches each token to its closest code."""
    selection: Literal["critic", "confidence"] = "critic"
    """`confidence` is the ablation that masks the least likely codes."""
    shuffle_codes: bool = False
    """The ablation that permutes the codes before decoding, to measure their contribution."""
