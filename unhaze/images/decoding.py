"""Decoding of file content to a `Photo`. The signature selects the codec; the file name does not."""

from collections.abc import Sequence
from dataclasses import replace

from unhaze.errors import UnsupportedImageError
from unhaze.images import exif, xmp
from unhaze.images.codecs import CODECS, tiff
from unhaze.images.codecs.spec import CodecSpec
from unhaze.images.failures import translate_codec_errors
from unhaze.images.formats import is_raw_name
from unhaze.images.limits import CAMERA_RAW, MAX_PIXELS
from unhaze.images.photo import C2PA_MANIFEST, Photo

_UNSUPPORTED_SIGNATURES = {
    "GIF": (b"GIF87a", b"GIF89a"),
    "JPEG 2000": (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"),
    "JPEG XL": (b"\0\0\0\x0cJXL ", b"\xff\x0a"),
}


def decode(
    content: bytes,
    max_pixels: int = MAX_PIXELS,
    name: str = "",
    bands: Sequence[int] | None = None,
    white_level: int | None = None,
) -> Photo:
    """Raise `ImageError` for a file that is damaged, unsupported or larger than `max_pixels`.

    `name` only identifies camera RAW, which often has a TIFF signature or an unknown one.
    `bands` selects the colour bands of a TIFF. `white_level` overrides the one that the file declares.
    """
    codec = _select_codec(content, name)
    with translate_codec_errors("damaged image"):
        if codec is tiff.CODEC:
            samples, properties = tiff.read_tiff(content, max_pixels, bands, white_level)
        else:
            samples, properties = codec.read(content, max_pixels)
            properties = replace(properties, white_level=white_level or properties.white_level)
        metadata = properties.metadata
        metadata = replace(metadata, dpi=metadata.dpi or exif.read_dpi(metadata.exif))
        photo = Photo.from_samples(samples, codec.name, replace(properties, metadata=metadata))
    return photo.record_loss(C2PA_MANIFEST) if xmp.has_provenance(metadata.xmp) else photo


def _select_codec(content: bytes, name: str) -> CodecSpec:
    if not content:
        raise UnsupportedImageError("the file is empty")
    codec = next((codec for codec in CODECS.values() if codec.signature.match(content)), None)
    if is_raw_name(name) and (codec is None or codec is tiff.CODEC):
        raise UnsupportedImageError(CAMERA_RAW)
    if codec:
        return codec
    for format, signatures in _UNSUPPORTED_SIGNATURES.items():
        if content.startswith(signatures):
            raise UnsupportedImageError(f"{format} is not supported: convert it to PNG first")
    raise UnsupportedImageError(
        f"not an image, or cut short in its header (known formats: {', '.join(CODECS)})"
    )
