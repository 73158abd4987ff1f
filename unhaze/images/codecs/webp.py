"""WebP, through Pillow."""

import re
import struct
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
from PIL import WebPImagePlugin

from unhaze.images import exif
from unhaze.images.codecs import pillow
from unhaze.images.codecs.spec import CodecSpec, FormatCapabilities
from unhaze.images.limits import check_memory, check_size
from unhaze.images.photo import C2PA_MANIFEST, FileProperties

_DEFAULT_QUALITY = 95
_LOSSLESS_EFFORT = 25
_IMAGE_CHUNKS = (b"VP8X", b"ICCP", b"ANIM", b"ANMF", b"ALPH", b"VP8 ", b"VP8L")
_EXIF_FLAG, _XMP_FLAG = 0x08, 0x04  # in the first byte of VP8X


def read_webp(content: bytes, max_pixels: int) -> tuple[np.ndarray, FileProperties]:
    width, height = _read_size(content)
    check_size(width, height, max_pixels)
    check_memory(width, height, 12)
    with closing(pillow.open_header(WebPImagePlugin.WebPImageFile, content)) as image:
        pillow.check_not_animated(image)
        chunk_types = {chunk_type for chunk_type, _ in _iterate_chunks(content)}
        return pillow.to_samples(image), replace(
            pillow.read_properties(image),
            encoding={"is_lossless": b"VP8 " not in chunk_types},
            dropped_features=(C2PA_MANIFEST,) if b"C2PA" in chunk_types else (),
        )


def write_webp(samples: np.ndarray, properties: FileProperties, quality: int | None) -> bytes:
    is_lossless = properties.encoding.get("is_lossless", False) if quality is None else quality == 100
    return pillow.save_image(
        pillow.to_image(samples),
        "WEBP",
        lossless=is_lossless,
        quality=_LOSSLESS_EFFORT if is_lossless else quality or _DEFAULT_QUALITY,
        exact=True,  # keeps the colour of transparent pixels
        icc_profile=properties.profile,
        exif=properties.metadata.exif,
        xmp=properties.metadata.xmp,
    )


def strip_webp_metadata(content: bytes, properties: FileProperties) -> bytes:
    chunks = {kind: bytes(body) for kind, body in _iterate_chunks(content) if kind in _IMAGE_CHUNKS}
    if header := chunks.get(b"VP8X"):
        flags = header[0] & ~(_EXIF_FLAG | _XMP_FLAG)
        if block := exif.build_orientation_block(properties.orientation):
            chunks[b"EXIF"], flags = block, flags | _EXIF_FLAG
        chunks[b"VP8X"] = bytes([flags]) + header[1:]
    return _pack_chunk(b"RIFF", b"WEBP" + b"".join(_pack_chunk(*chunk) for chunk in chunks.items()))


def _read_size(content: bytes) -> tuple[int, int]:
    """Read the size from the first chunk, because Pillow allocates the canvas as it opens a file."""
    chunk_type, body = content[12:16], content[20:30]
    if chunk_type == b"VP8X":
        return 1 + int.from_bytes(body[4:7], "little"), 1 + int.from_bytes(body[7:], "little")
    if chunk_type == b"VP8L":
        fields = int.from_bytes(body[1:5], "little")
        return 1 + (fields & 0x3FFF), 1 + (fields >> 14 & 0x3FFF)
    fields = int.from_bytes(body[6:], "little")
    return fields & 0x3FFF, fields >> 16 & 0x3FFF


def _iterate_chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    offset = 12
    while offset + 8 <= len(content):
        chunk_type, length = struct.unpack_from("<4sL", content, offset)
        yield chunk_type, memoryview(content)[offset + 8 : offset + 8 + length]
        offset += 8 + length + length % 2


def _pack_chunk(chunk_type: bytes, body: bytes) -> bytes:
    return struct.pack("<4sL", chunk_type, len(body)) + body + b"\0" * (len(body) % 2)


CODEC = CodecSpec(
    name="webp",
    extensions=(".webp",),
    signature=re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    read=read_webp,
    write=write_webp,
    capabilities=FormatCapabilities(max_grey_bits=0),
    is_lossy=True,
    max_side=16_383,
    strip_metadata=strip_webp_metadata,
)
