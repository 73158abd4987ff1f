"""The description of a file format."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from unhaze.images.photo import FileProperties


@dataclass(frozen=True)
class FormatCapabilities:
    """What a format can store. `convert` drops the rest and records it."""

    max_bits: int = 8
    max_grey_bits: int = 16
    """Grey with more bits than this is stored as RGB."""
    has_alpha: bool = True
    has_cmyk: bool = False
    has_exif_and_xmp: bool = True
    has_iptc: bool = False
    has_dpi_field: bool = False
    """Otherwise the resolution is stored in EXIF."""


@dataclass(frozen=True)
class CodecSpec:
    name: str
    extensions: tuple[str, ...]
    """With their dots. The first is given to converted files."""
    signature: re.Pattern[bytes]
    """Matches at the start of a file."""
    read: Callable[[bytes, int], tuple[np.ndarray, FileProperties]]
    """`read(content, max_pixels)` returns the samples (H, W, C) in their stored orientation."""
    write: Callable[[np.ndarray, FileProperties, int | None], bytes]
    """`write(samples, properties, quality)` is the inverse."""
    capabilities: FormatCapabilities
    is_lossy: bool = False
    max_side: int | None = None
    strip_metadata: Callable[[bytes, FileProperties], bytes] | None = None
    """Removes metadata without encoding the pixels again. Required if encoding can change them."""
    import_encoder: Callable[[], object] | None = None
    """For an optional dependency: raises `MissingExtraError` if it is not installed."""
