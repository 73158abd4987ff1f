"""A decoded photo: its pixels, and all other content that is written back with them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from unhaze.images import xmp
from unhaze.images.cmyk import convert_cmyk_to_rgb, convert_rgb_to_cmyk
from unhaze.images.orientation import apply_orientation, invert_orientation, make_contiguous

# Dropped features that several codecs report.
C2PA_MANIFEST = "the C2PA content credentials, which sign the source file"
GAIN_MAP = "the gain map"
MOTION_VIDEO = "the motion photo's video"


@dataclass(frozen=True)
class Metadata:
    """What `--strip-metadata` drops. The blocks are the source's own bytes."""

    exif: bytes = b""
    xmp: bytes = b""
    iptc: bytes = b""
    dpi: tuple[float, float] | None = None
    native: Mapping[str, Any] = field(default_factory=dict)
    """Metadata that only the source's format can store, keyed by its description in a loss note."""


@dataclass(frozen=True)
class FileProperties:
    """Everything that a codec reads and writes besides the samples."""

    metadata: Metadata = Metadata()
    profile: bytes = b""
    """The ICC profile. Samples stay in its colour space, so no colour is clipped."""
    orientation: int = 1
    """The EXIF orientation of the stored samples."""
    is_cmyk: bool = False
    white_level: int | None = None
    valid_mask: np.ndarray | None = None
    """Bool (H, W) in stored orientation: false for a raster's masked, no-data and transparent pixels."""
    encoding: Mapping[str, Any] = field(default_factory=dict)
    """The source's compression settings, which its own codec reuses."""
    native: Mapping[str, Any] = field(default_factory=dict)
    """As `Metadata.native`, for properties of the image itself, which are never stripped."""
    attachments: Mapping[str, Any] = field(default_factory=dict)
    """As `Metadata.native`, for embedded files. Stripping drops them with a note."""
    dropped_features: tuple[str, ...] = ()


@dataclass(frozen=True)
class Photo:
    pixels: np.ndarray
    """Upright, (H, W, 3) for colour or (H, W, 1) for grey; uint8 or uint16. It may be a rotated view."""
    format: str
    alpha: np.ndarray | None = None
    """(H, W), of the pixels' dtype."""
    properties: FileProperties = FileProperties()
    cmyk_samples: np.ndarray | None = None
    """(H, W, 4): the samples of a CMYK source."""

    @property
    def dropped_features(self) -> tuple[str, ...]:
        """Descriptions of what the source contains and the encoded result will not."""
        return self.properties.dropped_features

    @property
    def white_level(self) -> int | None:
        """The sample value of white, if the file declares it."""
        return self.properties.white_level

    @property
    def is_panorama(self) -> bool:
        """Whether the left and right edges meet, as in a 360-degree photo."""
        return xmp.is_full_panorama(self.properties.metadata.xmp)

    @classmethod
    def from_samples(cls, samples: np.ndarray, format: str, properties: FileProperties) -> "Photo":
        """Build a photo from (H, W, C) in stored orientation: grey or RGB with optional alpha, or CMYK."""
        samples = apply_orientation(samples, properties.orientation)
        if samples.shape[2] in (1, 3):
            return cls(samples, format, properties=properties)
        samples = make_contiguous(samples)
        if properties.is_cmyk:
            return cls(convert_cmyk_to_rgb(samples), format, properties=properties, cmyk_samples=samples)
        return cls(samples[..., :-1].copy(), format, samples[..., -1].copy(), properties)

    def to_samples(self) -> np.ndarray:
        """The inverse of `from_samples`."""
        samples = self.pixels
        if self.cmyk_samples is not None:
            samples = convert_rgb_to_cmyk(samples, self.cmyk_samples)
        elif self.alpha is not None:
            samples = np.dstack([samples, self.alpha])
        return make_contiguous(invert_orientation(samples, self.properties.orientation))

    def get_valid_mask(self) -> np.ndarray | None:
        """Return (H, W) that is 0 for transparent and masked pixels, or `None` if the photo has neither."""
        if self.properties.valid_mask is None:
            return self.alpha
        return apply_orientation(self.properties.valid_mask, self.properties.orientation)

    def replace_pixels(self, pixels: np.ndarray) -> "Photo":
        """Return a copy with `pixels`, except where a raster's pixels are masked."""
        if self.properties.valid_mask is not None:
            pixels = np.where(
                apply_orientation(self.properties.valid_mask[..., None], self.properties.orientation),
                pixels,
                self.pixels,
            )
        return replace(self, pixels=pixels)

    def replace_properties(self, **changes: Any) -> "Photo":
        return replace(self, properties=replace(self.properties, **changes))

    def record_loss(self, *features: str) -> "Photo":
        """Return a copy with `features` added to `dropped_features`, without duplicates."""
        return self.replace_properties(
            dropped_features=tuple(dict.fromkeys((*self.dropped_features, *features)))
        )
