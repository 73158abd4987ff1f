"""What the engine needs from a dehazing family."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from unhaze.config import require_positive
from unhaze.errors import ConfigError
from unhaze.models.context import ContextConfig, ContextEncoder
from unhaze.models.correction import Correction, CorrectionHead
from unhaze.models.finish import FinishConfig, finish
from unhaze.models.guided_head import GuidedHead, GuidedHeadConfig, add_clarity
from unhaze.models.vqgan import VQGAN, Encoder, Fuse, VQGANConfig

Render = Literal["decode", "transfer"]

MAX_ATTENTION_TOKENS = 96**2
"""The time of global attention grows with the square of the token count."""


@dataclass(frozen=True)
class Decoding:
    """The decoding settings that can change at inference."""

    steps: int = 8
    """IPC's T, or SelfPromer's rounds."""
    temperature: float = 1.0
    """1 samples codes from the predicted distribution, and 0 takes the likeliest."""
    render: Render = "decode"

    def __post_init__(self) -> None:
        require_positive(self, "steps")
        if not self.temperature >= 0:
            raise ConfigError(f"temperature must be 0 or more, not {self.temperature}")


@dataclass(frozen=True)
class ClassifierConfig:
    """Thresholds on the guided head's probability of haze. Between them the correction fades in linearly."""

    clear_probability: float = 0.15
    """At or below this, the photo is `reference` and is copied."""
    hazy_probability: float = 0.6
    """At or above this, the whole correction applies."""

    def __post_init__(self) -> None:
        if not 0 <= self.clear_probability < self.hazy_probability <= 1:
            raise ConfigError(
                "clear_probability must be below hazy_probability, and both from 0 to 1, "
                f"not {self.clear_probability} and {self.hazy_probability}"
            )


@dataclass(frozen=True)
class DehazerConfig:
    vqgan: VQGANConfig = VQGANConfig()
    correction_head: bool = False
    finish: FinishConfig = FinishConfig()
    working_size: int = 256
    """The side of the square copy that the network sees when rendering by transfer."""
    decoding: Decoding = Decoding()
    context: ContextConfig = ContextConfig()
    guided_head: GuidedHeadConfig = GuidedHeadConfig()
    """Replaces the plain correction head, and adds the haze classifier."""
    classifier: ClassifierConfig = ClassifierConfig()
    downscale: int = 1
    """When rendering by transfer, the VQGAN sees the working copy reduced by this factor."""
    store_half: bool = False
    """Store the weights in float16."""

    def __post_init__(self) -> None:
        require_positive(self, "working_size", "downscale")
        if self.guided_head.enabled and not (self.correction_head and self.vqgan.stem_stride == 2):
            raise ConfigError("guided_head.enabled requires correction_head=true and vqgan.stem_stride=2")
        if self.downscale > 1 and not self.correction_head:
            raise ConfigError(f"downscale={self.downscale} requires correction_head=true")


class Restored(NamedTuple):
    decoded: Tensor  # the decoder's pixels, (B, 3, H, W), not clamped
    correction: Correction | None  # from the input to the result, where the model has a head
    haze_logit: Tensor | None = None  # (B,), where the model has a classifier

    def picture(self, hazy: Tensor, render: Render = "transfer") -> Tensor:
        """The result at the size of the input, in [0, 1]."""
        if self.correction and render == "transfer":
            return self.correction.apply(hazy).clamp(0, 1)
        return self.decoded.clamp(0, 1)


class DehazingModel(nn.Module):
    """A VQGAN, an optional correction head, and a family's way from hazy pixels to codes."""

    config: DehazerConfig
    frozen_encoder: Encoder | None
    """The encoder before any training on haze. It defines the true codes of a haze-free photo."""

    def __init__(self, config: DehazerConfig) -> None:
        super().__init__()
        self.config = config
        self.vqgan = VQGAN(config.vqgan)
        self.head: CorrectionHead | GuidedHead | None = None
        if config.guided_head.enabled:
            self.head = GuidedHead(config.vqgan)
        elif config.correction_head:
            self.head = CorrectionHead(config.vqgan)
        self.context = (
            ContextEncoder(config.context, config.vqgan.channels[-1]) if config.context.enabled else None
        )

    @property
    def size_multiple(self) -> int:
        """Both sides of an input must be multiples of this."""
        return self.config.vqgan.factor * self.config.downscale

    @property
    def max_pixels(self) -> int:
        """The largest input, by float32 activations of about 4 GiB."""
        sizes = self.config.vqgan
        widest = sizes.channels[1] / sizes.stem_stride**2
        limit = int(2**30 / (6 * widest + 4 * sizes.codes / sizes.factor**2 + 32))
        return min(limit, MAX_ATTENTION_TOKENS * sizes.factor**2) if self.context else limit

    def forward(self, hazy: Tensor, decoding: Decoding, reference: Tensor | None = None) -> Restored:
        """Dehaze (B, 3, H, W) in [0, 1]. No image's result depends on the others in its batch.

        Only the ground-truth ablation reads `reference`.
        """
        return self.apply_finish(hazy, self.restore(hazy, decoding, reference), decoding)

    def restore(self, hazy: Tensor, decoding: Decoding, reference: Tensor | None = None) -> Restored:
        """The family's own inference."""
        raise NotImplementedError

    def freeze_encoder_copy(self) -> None:
        """Copy the encoder to `frozen_encoder`, once the VQGAN has been trained on haze-free photos."""
        if self.frozen_encoder:
            self.frozen_encoder.load_state_dict(self.vqgan.encoder.state_dict())

    def apply_finish(self, hazy: Tensor, restored: Restored, decoding: Decoding) -> Restored:
        if restored.correction is None or decoding.render == "decode":
            return restored
        correction, guided_head = restored.correction, self.config.guided_head
        if guided_head.enabled and guided_head.clarity:
            correction = add_clarity(correction, hazy, guided_head.clarity)
        return restored._replace(correction=finish(correction, hazy, self.config.finish))

    def downscale_image(self, image: Tensor, render: Render = "transfer") -> Tensor:
        """Return `image` at the size that the VQGAN sees."""
        factor = self.config.downscale
        return F.avg_pool2d(image, factor) if factor > 1 and render == "transfer" else image

    def encode_image(self, hazy: Tensor, render: Render = "transfer") -> tuple[Tensor, list[Tensor]]:
        """Return the latent and the encoder's features, coarsest first, with context if there is any."""
        return self.vqgan.encoder(self.downscale_image(hazy, render), self.context)

    def render(self, hazy: Tensor, latent: Tensor, fuse: Fuse) -> Restored:
        decoded, features = self.vqgan.decoder(latent, fuse)
        return Restored(decoded, *self.head(hazy, features)) if self.head else Restored(decoded, None)
