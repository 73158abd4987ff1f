"""PNG. Pillow codes the pixels, or libvips for 16 bits in several channels; ancillary chunks are copied."""

import binascii
import io
import re
import struct
import textwrap
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
from PIL import PngImagePlugin

from unhaze.errors import ImageError, UnsupportedImageError
from unhaze.images import exif
from unhaze.images.codecs import photoshop, pillow, vips
from unhaze.images.codecs.spec import CodecSpec, FormatCapabilities
from unhaze.images.limits import check_single_image, check_size
from unhaze.images.photo import C2PA_MANIFEST, FileProperties, Metadata

Chunk = tuple[bytes, bytes]
"""A chunk's type and body."""

MAX_INFLATED_BYTES = 64 * 2**20
"""The limit for an ICC profile, EXIF or XMP. Other compressed text is copied without being inflated."""

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COMPRESSION_LEVEL = 4  # on photos, the default of 6 takes far longer to save a few percent
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_COLOUR_CHUNKS = (b"cICP", b"mDCV", b"cLLI", b"mDCv", b"cLLi", b"cHRM", b"gAMA", b"sRGB")
_COLOUR_SPACE = "PNG colour space"
_XMP_KEY = b"XML:com.adobe.xmp"
_RAW_PROFILE = b"Raw profile type "  # the key prefix of a hex-encoded block, from ImageMagick and ExifTool
_BLOCK_KEYS = {
    _XMP_KEY: "xmp",
    _RAW_PROFILE + b"xmp": "xmp",
    _RAW_PROFILE + b"exif": "exif",
    _RAW_PROFILE + b"APP1": "exif",
}
_METRES_PER_INCH = 0.0254


def read_png(content: bytes, max_pixels: int) -> tuple[np.ndarray, FileProperties]:
    header = pillow.open_header(PngImagePlugin.PngImageFile, _build_header(content))
    check_size(*header.size, max_pixels)
    chunks = [(kind, bytes(body)) for kind, body in _iterate_chunks(content) if kind != b"IDAT"]
    bodies = dict(reversed(chunks))  # the first chunk of each type
    check_single_image(int.from_bytes(bodies.get(b"acTL", b"")[:4]), "an animation", "frames")

    metadata, profile = _read_metadata(chunks, bodies), b""
    with suppress(zlib.error):  # viewers also ignore a damaged profile
        profile = _inflate(bodies.get(b"iCCP", b"").partition(b"\0")[2][1:], "ICC profile")
    header.info["icc_profile"] = profile
    colour_chunks = {kind: bodies[kind] for kind in _COLOUR_CHUNKS if kind in bodies}
    # A profile or sRGB overrides the other colour chunks, except cICP, so a conversion loses nothing.
    has_own_colour_space = b"cICP" in bodies or (colour_chunks and not profile and b"sRGB" not in bodies)
    return _decode_samples(header, content), FileProperties(
        metadata,
        profile=profile,
        orientation=exif.read_orientation(metadata.exif),
        encoding={_COLOUR_SPACE: colour_chunks},
        native={_COLOUR_SPACE: colour_chunks} if has_own_colour_space else {},
        dropped_features=(C2PA_MANIFEST,) if b"caBX" in bodies else (),
    )


def write_png(samples: np.ndarray, properties: FileProperties, quality: int | None) -> bytes:
    if samples.dtype == np.uint8 or samples.shape[2] == 1:
        encoded = pillow.save_image(pillow.to_image(samples), "PNG", compress_level=_COMPRESSION_LEVEL)
    else:
        encoded = vips.to_image(samples).pngsave_buffer(
            compression=_COMPRESSION_LEVEL, filter="paeth", bitdepth=16, keep="none"
        )
    pixels_start = encoded.index(b"IDAT", 33) - 4  # the signature and IHDR take 33 bytes
    ancillary = _pack_chunks(_build_ancillary_chunks(properties))
    return b"".join([encoded[:33], ancillary, memoryview(encoded)[pixels_start:]])


def _build_header(content: bytes) -> bytes:
    """Return a PNG with only the chunks that define the sample layout, and an empty IDAT."""
    chunks: list[Chunk] = []
    for kind, body in _iterate_chunks(content):
        if kind == b"IDAT":
            return _SIGNATURE + _pack_chunks([*chunks, (kind, b"")])
        if kind in (b"IHDR", b"PLTE", b"tRNS"):
            chunks.append((kind, bytes(body)))
    raise ImageError("damaged image: the PNG ends before its pixel data")


def _decode_samples(header: PngImagePlugin.PngImageFile, content: bytes) -> np.ndarray:
    data = b"".join(body for kind, body in _iterate_chunks(content, check_crc=True) if kind == b"IDAT")
    if ";16" in str(header.tile[0].args) and (header.mode != "I;16" or header.has_transparency_data):
        stream = _build_header(content)[:-12] + _pack_chunks([(b"IDAT", data), (b"IEND", b"")])
        del data
        return vips.to_samples(vips.open_header("png", stream))
    image = pillow.decode_tile(header, data, header.info.get("interlace", 0))
    del data
    return pillow.to_samples(image)


def _read_metadata(chunks: list[Chunk], bodies: dict[bytes, bytes]) -> Metadata:
    blocks = {"exif": bodies.get(b"eXIf", b"").removeprefix(exif.PREFIX), "xmp": b""}
    native: dict[str, list[Chunk]] = {}
    for kind, body in chunks:
        if kind not in _TEXT_CHUNKS:
            continue
        key = body[:80].partition(b"\0")[0]
        if (name := _BLOCK_KEYS.get(key)) and not blocks[name]:
            with suppress(zlib.error, binascii.Error):  # an unreadable block is kept as text
                blocks[name] = _read_text_block(kind, body).removeprefix(exif.PREFIX)
                continue
        native.setdefault("IPTC" if key == _RAW_PROFILE + b"iptc" else "PNG text", []).append((kind, body))
    x_density, y_density, unit = struct.unpack(">LLB", bodies.get(b"pHYs", b"")[:9].ljust(9, b"\0"))
    dpi = (x_density * _METRES_PER_INCH, y_density * _METRES_PER_INCH)
    return Metadata(blocks["exif"], blocks["xmp"], dpi=dpi if unit == 1 and min(dpi) else None, native=native)


def _read_text_block(kind: bytes, body: bytes) -> bytes:
    key, _, text = body.partition(b"\0")
    is_compressed = kind == b"zTXt" or (kind == b"iTXt" and text[:1] == b"\1")
    if kind == b"zTXt":
        text = text[1:]
    elif kind == b"iTXt":
        text = text[2:].split(b"\0", 2)[-1]  # after the language and the translated key
    if is_compressed:
        text = _inflate(text, f"text {key.decode('latin-1')!r}")
    return text if key == _XMP_KEY else binascii.unhexlify(b"".join(text.split(b"\n", 3)[-1].split()))


def _build_ancillary_chunks(properties: FileProperties) -> Iterator[Chunk]:
    metadata = properties.metadata
    if properties.profile:
        yield b"iCCP", b"ICC Profile\0\0" + zlib.compress(properties.profile)
    for kind, body in properties.encoding.get(_COLOUR_SPACE, {}).items():
        if not (kind == b"sRGB" and properties.profile):  # the two exclude each other
            yield kind, body
    if metadata.dpi and max(metadata.dpi) / _METRES_PER_INCH < 2**31:
        yield b"pHYs", struct.pack(">LLB", *(round(dpi / _METRES_PER_INCH) for dpi in metadata.dpi), 1)
    if metadata.exif:
        yield b"eXIf", metadata.exif
    if metadata.xmp:
        yield b"iTXt", _XMP_KEY + bytes(5) + metadata.xmp
    if metadata.iptc:
        block = photoshop.build_resource(photoshop.IPTC, metadata.iptc)
        text = f"\nIPTC profile\n{len(block):8}\n{textwrap.fill(block.hex(), 72)}\n"
        yield b"tEXt", _RAW_PROFILE + b"iptc\0" + text.encode()
    for chunks in metadata.native.values():
        yield from chunks


def _inflate(data: bytes, description: str) -> bytes:
    inflated = zlib.decompressobj().decompress(data, MAX_INFLATED_BYTES + 1)
    if len(inflated) > MAX_INFLATED_BYTES:
        raise UnsupportedImageError(
            f"the PNG's {description} inflates to more than the limit of {MAX_INFLATED_BYTES // 2**20} MiB"
        )
    return inflated


def _iterate_chunks(content: bytes, check_crc: bool = False) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the chunks before IEND. `check_crc` verifies the critical ones, as libpng does."""
    offset, view = len(_SIGNATURE), memoryview(content)
    while offset + 8 <= len(content):
        length, kind = struct.unpack_from(">L4s", content, offset)
        end = offset + 8 + length
        if kind == b"IEND" or not kind.isalpha() or (end > len(content) and kind != b"IDAT"):
            return
        crc = content[end : end + 4] if check_crc and kind[:1].isupper() else b""
        if len(crc) == 4 and zlib.crc32(view[offset + 4 : end]) != int.from_bytes(crc):
            raise ImageError(f"damaged image: the PNG's {kind.decode()} chunk has a wrong checksum")
        yield kind, view[offset + 8 : end]
        offset = end + 4


def _pack_chunks(chunks: Iterable[Chunk]) -> bytes:
    buffer = io.BytesIO()
    for kind, body in chunks:
        PngImagePlugin.putchunk(buffer, kind, body)
    return buffer.getvalue()


CODEC = CodecSpec(
    name="png",
    extensions=(".png",),
    signature=re.compile(re.escape(_SIGNATURE)),
    read=read_png,
    write=write_png,
    capabilities=FormatCapabilities(max_bits=16, has_iptc=True, has_dpi_field=True),
)
