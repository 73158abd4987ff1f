"""BMP, through Pillow. This module adds the colour profile, which only a version 5 header can reference."""

import re
import struct
from dataclasses import replace

import numpy as np
from PIL import BmpImagePlugin, Image

from unhaze.images.codecs import pillow
from unhaze.images.codecs.spec import CodecSpec, FormatCapabilities
from unhaze.images.limits import check_size
from unhaze.images.photo import FileProperties

_FILE_HEADER = struct.Struct("<2sL4xL")  # signature, file size, offset of the pixels
# Header size, layout fields, colour space type, end points, intent, profile offset, profile size.
_V5_HEADER = struct.Struct("<L52s4s48xLLL4x")
_EMBEDDED, _PERCEPTUAL = b"DEBM", 4


def read_bmp(content: bytes, max_pixels: int) -> tuple[np.ndarray, FileProperties]:
    header = pillow.open_header(BmpImagePlugin.BmpImageFile, content)
    check_size(*header.size, max_pixels)
    tile = header.tile[0]
    # The run-length decoder reads from the file object, and raises on incomplete data by itself.
    image: Image.Image = (
        pillow.decode_tile(header, content[tile.offset :]) if tile.codec_name == "raw" else header
    )
    profile = _read_profile(content)
    if profile and image.mode != "RGBA":  # an RGB profile is invalid for grey samples
        image = image.convert("RGB")
    return pillow.to_samples(image), replace(pillow.read_properties(image), profile=profile)


def write_bmp(samples: np.ndarray, properties: FileProperties, quality: int | None) -> bytes:
    image = pillow.to_image(samples)
    if image.mode == "LA":
        image = image.convert("RGBA")
    content = pillow.save_image(image, "BMP", dpi=properties.metadata.dpi or (0, 0))
    return _embed_profile(content, properties.profile) if properties.profile else content


def _read_profile(content: bytes) -> bytes:
    body = memoryview(content)[_FILE_HEADER.size :]
    size, _, space, _, start, length = _V5_HEADER.unpack(
        bytes(body[: _V5_HEADER.size]).ljust(_V5_HEADER.size)
    )
    return bytes(body[start : start + length]) if (size, space) == (_V5_HEADER.size, _EMBEDDED) else b""


def _embed_profile(content: bytes, profile: bytes) -> bytes:
    """Extend the header of a file without a palette to version 5, and append `profile`."""
    signature, _, start = _FILE_HEADER.unpack_from(content)
    layout, pixels = content[_FILE_HEADER.size + 4 : start], content[start:]
    end = _V5_HEADER.size + len(pixels)
    header = _V5_HEADER.pack(_V5_HEADER.size, layout, _EMBEDDED, _PERCEPTUAL, end, len(profile))
    file_size = _FILE_HEADER.size + end + len(profile)
    return (
        _FILE_HEADER.pack(signature, file_size, _FILE_HEADER.size + len(header)) + header + pixels + profile
    )


CODEC = CodecSpec(
    name="bmp",
    extensions=(".bmp",),
    signature=re.compile(rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0", re.DOTALL),
    read=read_bmp,
    write=write_bmp,
    capabilities=FormatCapabilities(max_grey_bits=0, has_exif_and_xmp=False, has_dpi_field=True),
)
