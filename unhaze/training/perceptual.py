"""Features of a pretrained timm model, for the perceptual loss (Johnson et al., 2016)."""

from collections.abc import Callable

from torch import Tensor, nn

from unhaze.models.backbone import Backbone
from unhaze.training.recipe import LossNetworks


class PerceptualFeatures(nn.Module):
    def __init__(self, config: LossNetworks) -> None:
        super().__init__()
        self.backbone = Backbone(config.backbone, config.pretrained, scales=4)

    @property
    def deepest_channels(self) -> int:
        return self.backbone.channels[-1]

    def extract_deepest(self, image: Tensor) -> Tensor:
        return self.backbone(image)[-1]

    def compute_distance(
        self, result: Tensor, target: Tensor, norm: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        pairs = list(zip(self.backbone(result), self.backbone(target), strict=True))
        return sum((norm(*pair) for pair in pairs), result.new_zeros(())) / len(pairs)
