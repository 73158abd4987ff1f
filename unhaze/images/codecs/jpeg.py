"""JPEG. simplejpeg decodes, because it reports damaged scan data and Pillow does not; Pillow encodes."""

import re
import struct
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile, get_sampling

from unhaze.errors import UnsupportedImageError
from unhaze.images import exif
from unhaze.images.codecs import jpeg_metadata, jpeg_stream, jpeg_trailer, pillow
from unhaze.images.codecs.jpeg_stream import APP0, APP1, APP2, EOI, SOI, JpegStream
from unhaze.images.codecs.spec import CodecSpec, FormatCapabilities
from unhaze.images.limits import check_size
from unhaze.images.photo import C2PA_MANIFEST, FileProperties

_DEFAULT_QUALITY = 95
# Dehazing raises contrast, so a coarse source's own tables would add new block artefacts to amplified ones.
_MIN_QUALITY = 90
_FULL_CHROMA_MIN_QUALITY = 90
_COLOUR_SPACES = {"L": "GRAY", "RGB": "RGB", "CMYK": "CMYK"}
_FATAL_ERROR = re.compile(r"premature end|bad (Huffman|arithmetic) code|instead of RST|memory", re.IGNORECASE)
_STRAY_BYTES_WARNING = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")
_MAX_STRAY_BYTES = 32


def read_jpeg(content: bytes, max_pixels: int) -> tuple[np.ndarray, FileProperties]:
    stream = jpeg_stream.parse_stream(content)
    bits, height, width = struct.unpack_from(">BHH", stream.frame.payload)
    check_size(width, height, max_pixels)
    if bits != 8:
        raise UnsupportedImageError(f"{bits}-bit JPEG is not supported: convert it to a 16-bit TIFF first")
    jpeg_stream.check_scans_complete(stream)
    decodable = jpeg_stream.build_decodable_stream(stream)
    header = pillow.open_header(JpegImageFile, decodable)

    metadata = jpeg_metadata.read_metadata(stream.segments)
    trailer, packet, dropped_features = jpeg_trailer.read_trailer(content, stream, metadata.xmp)
    if jpeg_metadata.find_c2pa_box_ids(stream.segments):
        dropped_features.append(C2PA_MANIFEST)
    return _decode_samples(header, decodable, stream), FileProperties(
        replace(metadata, xmp=packet),
        profile=jpeg_metadata.read_profile(stream.segments),
        orientation=exif.read_orientation(metadata.exif),
        is_cmyk=header.mode == "CMYK",
        encoding=_read_encoder_options(header),
        attachments={trailer.describe_content(): trailer} if trailer else {},
        dropped_features=tuple(dict.fromkeys(dropped_features)),
    )


def write_jpeg(samples: np.ndarray, properties: FileProperties, quality: int | None) -> bytes:
    options, metadata = dict(properties.encoding), properties.metadata
    if quality or "qtables" not in options:
        quality = quality or _DEFAULT_QUALITY
        options.pop("qtables", None)
        subsampling = 0 if quality >= _FULL_CHROMA_MIN_QUALITY else 2
        options = {"quality": quality, "subsampling": subsampling} | options
    options["extra"] = jpeg_stream.pack_segments(list(jpeg_metadata.build_metadata_segments(metadata)))
    options["icc_profile"] = properties.profile
    if metadata.dpi and max(metadata.dpi) < 2**16:
        options["dpi"] = metadata.dpi
    content = _encode_samples(samples, properties.is_cmyk, options)
    for trailer in properties.attachments.values():
        content = jpeg_trailer.append_trailer(content, trailer)
    return content


def strip_jpeg_metadata(content: bytes, properties: FileProperties) -> bytes:
    """Keep the scans and the segments that affect their display: colour transform, profile, orientation."""
    segments = jpeg_stream.parse_stream(content).segments
    has_jfif = any(item.marker == APP0 and item.payload.startswith(b"JFIF\0") for item in segments)
    kept = [jpeg_stream.build_plain_jfif_segment()] if has_jfif else []
    kept += jpeg_metadata.split_block(APP1, exif.PREFIX, exif.build_orientation_block(properties.orientation))
    kept += [
        segment
        for segment in segments
        if not segment.is_metadata
        or jpeg_stream.is_adobe_segment(segment)
        or (segment.marker == APP2 and segment.payload.startswith(jpeg_metadata.ICC_PREFIX))
    ]
    return SOI + jpeg_stream.pack_segments(kept) + EOI


def _decode_samples(header: JpegImageFile, decodable: bytes, stream: JpegStream) -> np.ndarray:
    try:
        import simplejpeg

        samples = simplejpeg.decode_jpeg(decodable, _COLOUR_SPACES[header.mode], strict=True)
    except (ValueError, ImportError) as error:
        if _is_fatal_error(str(error), header, decodable):
            raise
        # Pillow accepts stray bytes and every sampling factor, and is present on a minimal training host.
        jpeg_stream.check_restart_markers(stream)
        return pillow.to_samples(pillow.decode_tile(header, decodable))
    return np.invert(samples, out=samples) if header.mode == "CMYK" else samples  # Adobe's convention


def _is_fatal_error(message: str, header: JpegImageFile, decodable: bytes) -> bool:
    """Whether libjpeg's `message` means that pixels are missing.

    Unread bytes before a marker are either padding, or scan data left over after a gap. Webcams pad restart
    intervals with a few bytes, and the end of a sequential image with any number.
    """
    if not (match := _STRAY_BYTES_WARNING.search(message)):
        return bool(_FATAL_ERROR.search(message))
    marker = bytes.fromhex("ff" + match[2])
    is_sequential_end = marker == EOI and "progressive" not in header.info
    is_padding = int(match[1]) <= _MAX_STRAY_BYTES or bytes(_MAX_STRAY_BYTES) + marker in decodable
    return not (is_sequential_end or is_padding)


def _encode_samples(samples: np.ndarray, is_cmyk: bool, options: dict[str, Any]) -> bytes:
    image = pillow.to_rgbx_image(samples) if samples.shape[2] == 3 else pillow.to_image(samples, is_cmyk)
    if options.pop("progressive", False):
        with suppress(OSError):  # Pillow preallocates a progressive file's buffer, too small for pure noise
            return pillow.save_image(image, "JPEG", progressive=True, **options)
    return pillow.save_image(image, "JPEG", **options)


def _read_encoder_options(header: JpegImageFile) -> dict[str, Any]:
    if not header.quantization:  # lossless JPEG, which Pillow does not write
        return {"qtables": [[1] * 64], "subsampling": 0}
    tables = [
        np.minimum(header.quantization[table], _get_coarsest_tables()[min(channel, 1)]).clip(1).tolist()
        for channel, (*_, table) in enumerate(header.layer)
    ]
    if tables[1:2] == tables[2:]:
        del tables[2:]  # the last table applies to the remaining channels
    return {
        "qtables": tables,
        "subsampling": max(0, get_sampling(header)),
        "progressive": "progressive" in header.info,
    }


@cache
def _get_coarsest_tables() -> dict[int, list[int]]:
    content = pillow.save_image(Image.new("RGB", (1, 1)), "JPEG", quality=_MIN_QUALITY)
    return dict(pillow.open_header(JpegImageFile, content).quantization)


CODEC = CodecSpec(
    name="jpeg",
    extensions=(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    signature=re.compile(SOI + b"\xff"),
    read=read_jpeg,
    write=write_jpeg,
    capabilities=FormatCapabilities(has_alpha=False, has_cmyk=True, has_iptc=True, has_dpi_field=True),
    is_lossy=True,
    max_side=65_500,
    strip_metadata=strip_jpeg_metadata,
)
