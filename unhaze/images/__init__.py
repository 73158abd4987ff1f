"""Conversion between file content and pixels with metadata. No other package calls a codec.

`decode` returns a `Photo`, `convert` fits it to a format and records what is dropped, and `encode` writes it.
"""

from unhaze.images.arrays import from_array, to_array
from unhaze.images.conversion import convert, render_preview
from unhaze.images.decoding import decode
from unhaze.images.encoding import check_writable, copy_without_metadata, encode, encode_pixels
from unhaze.images.formats import (
    EXTENSION_FORMATS,
    FORMAT_EXTENSIONS,
    LOSSY_FORMATS,
    MEDIA_TYPES,
    is_image_name,
    is_raw_name,
    parse_format_name,
)
from unhaze.images.limits import MAX_PIXELS, check_size, limit_codec_threads
from unhaze.images.photo import FileProperties, Metadata, Photo
from unhaze.images.pil import from_pil, to_pil
from unhaze.images.previews import build_comparison_image, shrink_to_fit, to_rgb8

__all__ = [
    "EXTENSION_FORMATS",
    "FORMAT_EXTENSIONS",
    "LOSSY_FORMATS",
    "MAX_PIXELS",
    "MEDIA_TYPES",
    "FileProperties",
    "Metadata",
    "Photo",
    "build_comparison_image",
    "check_size",
    "check_writable",
    "convert",
    "copy_without_metadata",
    "decode",
    "encode",
    "encode_pixels",
    "from_array",
    "from_pil",
    "is_image_name",
    "is_raw_name",
    "limit_codec_threads",
    "parse_format_name",
    "render_preview",
    "shrink_to_fit",
    "to_array",
    "to_pil",
    "to_rgb8",
]
