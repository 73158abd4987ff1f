"""A depth estimator's config."""

from dataclasses import dataclass

from unhaze.config import require_positive

_MAX_ASPECT_RATIO = 4  # bounds the memory that a panorama takes


@dataclass(frozen=True)
class DepthConfig:
    size: int = 128
    """The side of the square copy that the network sees."""
    backbone: str = "resnet18.a1_in1k"
    """The compact network's timm encoder."""
    scales: int = 4
    """Where the encoder is cut. A ResNet's fourth scale is its third layer."""
    width: int = 32
    hub_config: str = ""
    """A Hugging Face model's own config, as JSON. That model then stands in for the compact network."""
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    """How the Hugging Face model wants its input normalised."""
    keep_aspect_ratio: bool = False
    """Scale only one side to `size`, as some Hugging Face models' processors do."""
    size_multiple: int = 1
    """With `keep_aspect_ratio`, both sides are rounded to a multiple of this."""
    store_half: bool = True
    """Keep the weights on disk in float16."""

    def __post_init__(self) -> None:
        require_positive(self, "size", "scales", "width", "size_multiple")

    def get_input_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width at which the network sees an image."""
        if not self.keep_aspect_ratio:
            return self.size, self.size
        scale = min(self.size / height, self.size / width, key=lambda factor: abs(1 - factor))

        def scale_side(side: int) -> int:
            limited = min(max(side * scale, self.size / _MAX_ASPECT_RATIO), self.size * _MAX_ASPECT_RATIO)
            return max(1, round(limited / self.size_multiple)) * self.size_multiple

        return scale_side(height), scale_side(width)
