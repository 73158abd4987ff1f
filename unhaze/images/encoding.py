"""Encoding of a `Photo` to file content."""

from dataclasses import replace

import numpy as np

from unhaze.errors import UnsupportedImageError
from unhaze.images import exif, xmp
from unhaze.images.codecs import CODECS
from unhaze.images.conversion import convert
from unhaze.images.failures import translate_codec_errors
from unhaze.images.formats import parse_format_name
from unhaze.images.photo import FileProperties, Photo


def encode(photo: Photo, quality: int | None = None) -> bytes:
    """Encode in `photo.format`, which `convert` sets. `quality=None` follows the source's compression."""
    codec, longest_side = CODECS[photo.format], max(photo.pixels.shape[:2])
    if codec.max_side and longest_side > codec.max_side:
        raise UnsupportedImageError(
            f"{codec.name} holds at most {codec.max_side:,} pixels a side, not {longest_side:,}: "
            "use png or tiff"
        )
    properties = photo.properties
    with translate_codec_errors(f"cannot write it as {codec.name}"):
        metadata = replace(
            properties.metadata,
            exif=exif.replace_thumbnail(properties.metadata.exif, photo.pixels, properties.orientation),
            xmp=xmp.remove_stale_properties(properties.metadata.xmp, bool(properties.attachments)),
        )
        return codec.write(photo.to_samples(), replace(properties, metadata=metadata), quality)


def encode_pixels(pixels: np.ndarray, format: str, quality: int = 95) -> bytes:
    """Encode (H, W) or (H, W, C) of uint8 or uint16 as a new file without metadata."""
    photo = convert(
        Photo.from_samples(np.atleast_3d(pixels), "", FileProperties()), parse_format_name(format)
    )
    if photo.format == "jpeg":  # 4:2:0 as in cameras, which the JPEG artefacts of synthetic haze rely on
        photo = replace(photo, properties=FileProperties(encoding={"subsampling": 2}))
    return encode(photo, quality)


def copy_without_metadata(content: bytes, photo: Photo) -> tuple[bytes, tuple[str, ...]]:
    """Return `content`, which decodes to `photo`, without metadata, and the features dropped with it.

    The pixels do not change: lossily compressed data is copied, and lossless data is encoded again.
    """
    if strip_metadata := CODECS[photo.format].strip_metadata:
        with translate_codec_errors("cannot strip its metadata"):
            stripped = strip_metadata(content, photo.properties)
        return stripped, photo.record_loss(*photo.properties.attachments).dropped_features
    photo = convert(photo, strip_metadata=True)
    return encode(photo), photo.dropped_features


def check_writable(format: str) -> None:
    """Raise `MissingExtraError` if the encoder is not installed, so that a job fails before it starts."""
    if import_encoder := CODECS[format].import_encoder:
        import_encoder()
