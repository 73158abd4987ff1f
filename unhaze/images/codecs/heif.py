"""What AVIF and HEIC share. Their container rotates the image, and readers ignore the EXIF orientation."""

import math
from collections.abc import Callable

import numpy as np

from unhaze.images import exif, xmp
from unhaze.images.codecs.heif_container import (
    Container,
    Item,
    iterate_boxes,
    parse_container,
    serialise_container,
)
from unhaze.images.photo import C2PA_MANIFEST, GAIN_MAP, MOTION_VIDEO, FileProperties, Metadata

DEFAULT_HIGH_BIT_DEPTH = 10
LOSSLESS_QUALITY = 100
COLOUR_CODES = "the wide gamut or HDR"

_CONVERSION_QUALITY = 90
_MIN_QUALITY, _FIRST_QUALITY, _MAX_QUALITY = 30, 60, 95
_SIZE_FACTOR = 1.3  # dehazing raises contrast, which takes more bits at equal quality
_LOG_SIZE_PER_QUALITY = 0.04  # typical of x265 and libaom
_PATCH_SIDE, _PATCHES_PER_SIDE = 128, 4
_SRGB_PRIMARIES, _SRGB_TRANSFERS = (1, 2), (1, 2, 6, 13)  # 2 is "unspecified"
_HDR_PROPERTIES = (b"mdcv", b"clli", b"cclv", b"amve", b"ndwt", b"reve")
_METADATA_ITEMS = (b"Exif", b"mime", b"uri ")
_METADATA_PROPERTIES = (b"udes", b"crtt", b"mdft", b"altt")  # descriptions and dates
_C2PA_UUID = bytes.fromhex("d8fec3d61b0e483c92975828877ec481")


def is_srgb(primaries: int, transfer: int) -> bool:
    """A file may name its colour space by the codes of ITU-T H.273 instead of a profile."""
    return primaries in _SRGB_PRIMARIES and transfer in _SRGB_TRANSFERS


def read_properties(
    content: bytes, container: Container, block: bytes, packet: bytes, bits: int
) -> FileProperties:
    """Return the properties that do not depend on the codec. `block` is the EXIF and `packet` the XMP."""
    boxes = list(iterate_boxes(content))
    has_feature = {
        GAIN_MAP: any(item.type == b"tmap" for item in container.items.values()),
        MOTION_VIDEO: xmp.has_video_flag(packet) or any(kind == b"mpvd" for kind, _ in boxes),
        C2PA_MANIFEST: any(kind == b"uuid" and body[:16] == _C2PA_UUID for kind, body in boxes),
    }
    primary = container.items[container.primary_id]
    return FileProperties(
        Metadata(exif.reset_orientation(block.removeprefix(exif.PREFIX)), xmp.reset_orientation(packet)),
        white_level=2**16 - 1 if bits > 8 else None,
        encoding={
            "bits": bits,
            "coded_size": sum(len(item.data) for item in container.list_coded_items()),
            "hdr_properties": [box for box in primary.properties if box[0] in _HDR_PROPERTIES],
        },
        dropped_features=tuple(feature for feature, is_present in has_feature.items() if is_present),
    )


def fill_low_bits(samples: np.ndarray, bits: int) -> np.ndarray:
    """Decoders shift 10 or 12 bits to the top of 16, which leaves white and opaque below 65535."""
    return samples | (samples >> bits) if samples.dtype == np.uint16 else samples


def choose_quality(
    samples: np.ndarray, properties: FileProperties, encode: Callable[[np.ndarray, int], bytes]
) -> int:
    """Return the quality at which `encode(samples, quality)` gives about the source's size.

    Neither format records its quality, so up to three trial encodings of a mosaic of patches estimate it.
    """
    if samples.shape[2] in (2, 4):  # alpha is compressed like colour, so only lossless leaves it unchanged
        return LOSSLESS_QUALITY
    if not (source_size := properties.encoding.get("coded_size")):
        return _CONVERSION_QUALITY
    mosaic = _build_mosaic(samples)
    target_size = _SIZE_FACTOR * source_size * mosaic.size / samples.size
    quality, slope, previous = _FIRST_QUALITY, _LOG_SIZE_PER_QUALITY, None
    for _ in range(3):
        size = sum(len(item.data) for item in parse_container(encode(mosaic, quality)).list_coded_items())
        error = math.log(size / target_size)
        if previous:
            slope = max((error - previous[1]) / (quality - previous[0]), _LOG_SIZE_PER_QUALITY / 4)
        previous = (quality, error)
        quality = min(max(round(quality - error / slope), _MIN_QUALITY), _MAX_QUALITY)
        if abs(quality - previous[0]) <= 5:
            break
    return quality


def add_metadata(container: Container, properties: FileProperties) -> None:
    """Add EXIF, XMP and the source's HDR properties to a file that an encoder wrote without them."""
    metadata = properties.metadata
    if metadata.exif:
        container.add_metadata_item(Item(b"Exif", len(exif.PREFIX).to_bytes(4) + exif.PREFIX + metadata.exif))
    if metadata.xmp:
        container.add_metadata_item(Item(b"mime", metadata.xmp, b"\0application/rdf+xml\0"))
    hdr_properties = properties.encoding.get("hdr_properties", [])
    container.items[container.primary_id].properties |= dict.fromkeys(hdr_properties, False)


def strip_heif_metadata(content: bytes, properties: FileProperties) -> bytes:
    container = parse_container(content)
    container.items = {key: item for key, item in container.items.items() if item.type not in _METADATA_ITEMS}
    for item in container.items.values():
        item.properties = {
            box: flag for box, flag in item.properties.items() if box[0] not in _METADATA_PROPERTIES
        }
    return serialise_container(container)


def _build_mosaic(samples: np.ndarray) -> np.ndarray:
    """Return evenly spaced patches of `samples`, at most `_PATCHES_PER_SIDE` along each axis."""
    for axis in (0, 1):
        if (length := samples.shape[axis]) > _PATCH_SIDE * _PATCHES_PER_SIDE:
            centres = (np.arange(_PATCHES_PER_SIDE) + 0.5) * length / _PATCHES_PER_SIDE
            starts = (centres - _PATCH_SIDE / 2).astype(int)
            samples = samples.take((starts[:, None] + np.arange(_PATCH_SIDE)).ravel(), axis)
    return samples
