"""SelfPromer's sizes and switches. The defaults are the paper's."""

from dataclasses import dataclass
from typing import Literal

from unhaze.config import require_positive
from unhaze.models.base import Decoding, DehazerConfig
from unhaze.models.depth.config import DepthConfig
from unhaze.models.vqgan import VQGANConfig


@dataclass(frozen=True)
class SelfPromerConfig(DehazerConfig):
    vqgan: VQGANConfig = VQGANConfig(channels=(64, 128, 128, 256), code_dim=512)
    decoding: Decoding = Decoding(steps=3, temperature=0.0)
    depth: DepthConfig = DepthConfig()
    """Training copies it, with the weights, from the recipe's `depth_model`."""
    width: int = 512
    blocks: int = 10
    heads: int = 8
    mlp_ratio: int = 2
    fusion_reduction: int = 1
    """The deformable convolutions are this many times narrower than the features that they fuse."""

    prompt: Literal["feature", "image", "concatenate", "none"] = "feature"
    """Table 4: where depths are compared, or their features beside the photo's, or no prompt."""
    embedding: Literal["prompt", "position", "none"] = "prompt"
    """Table 5."""
    attention: Literal["prompt", "regular"] = "prompt"
    """Table 6."""
    inference: Literal["self_prompt", "recurrent", "ground_truth"] = "self_prompt"
    """Section 4.3: rounds with no prompt, or with the clear photo's depth in it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "width", "blocks", "heads", "mlp_ratio", "fusion_reduction")
