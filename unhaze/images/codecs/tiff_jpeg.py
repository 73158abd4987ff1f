"""JPEG compression of a TIFF's strips or tiles with the source's tables and subsampling.

libvips accepts only a quality, and from quality 90 it stores RGB, which is several times larger than YCbCr.
"""

import io
from itertools import accumulate
from typing import Any

import numpy as np
from PIL.ExifTags import Base
from PIL.JpegImagePlugin import JpegImageFile, get_sampling

from unhaze.images.codecs import jpeg_stream, pillow
from unhaze.images.codecs.tiff_tags import (
    LONG,
    SHORT,
    UNDEFINED,
    YCBCR,
    Directory,
    Tags,
    get_tag_bytes,
    get_tag_value,
    list_blocks,
)

JPEG_COMPRESSION = 7

_TABLES_ONLY, _IMAGE_ONLY = 1, 2  # values of Pillow's `streamtype`; all blocks share one set of tables
_SUBSAMPLING_FACTORS = {0: [1, 1], 1: [2, 1], 2: [2, 2]}  # by Pillow's `subsampling`


def read_jpeg_options(content: bytes, tags: Tags) -> dict[str, Any]:
    """Return the Pillow options that reproduce the compression of the page's first block."""
    offset, size = list_blocks(tags)[0]
    tables = get_tag_bytes(content, tags, Base.JPEGTables).removesuffix(jpeg_stream.EOI) or jpeg_stream.SOI
    header = pillow.open_header(JpegImageFile, tables + content[offset + 2 : offset + size])
    is_ycbcr = get_tag_value(tags, Base.PhotometricInterpretation, 0) == YCBCR
    return {
        "qtables": [header.quantization[table] for *_, table in header.layer],
        "subsampling": max(0, get_sampling(header)) if is_ycbcr else 0,
        "keep_rgb": not is_ycbcr,
    }


def compress_page(content: bytes, page: Directory, options: dict[str, Any]) -> Directory:
    """Return `page`, which is 8-bit and uncompressed in `content`, with each block as a JPEG stream."""
    tags: Tags = page["tags"]
    is_tiled = Base.TileWidth in tags
    width = get_tag_value(tags, Base.TileWidth if is_tiled else Base.ImageWidth, 0)
    channel_count = get_tag_value(tags, Base.SamplesPerPixel, 1)
    blocks = []
    for offset, size in list_blocks(tags):
        samples = np.frombuffer(content, np.uint8, size, offset).reshape(-1, width, channel_count)
        # Pillow inverts CMYK, as Adobe's JPEG files do; a TIFF's are not inverted.
        image = pillow.to_image(~samples, is_cmyk=True) if channel_count == 4 else pillow.to_image(samples)
        blocks.append(pillow.save_image(image, "JPEG", streamtype=_IMAGE_ONLY, **options))
    tables = pillow.save_image(image, "JPEG", streamtype=_TABLES_ONLY, **options)

    sizes = [len(block) for block in blocks]
    offsets = list(accumulate(sizes, initial=8))  # tifftools ignores offsets within a TIFF's header
    offsets_tag, sizes_tag = (
        (Base.TileOffsets, Base.TileByteCounts) if is_tiled else (Base.StripOffsets, Base.StripByteCounts)
    )
    changes: Tags = {
        Base.Compression: {"datatype": SHORT, "data": [JPEG_COMPRESSION]},
        Base.JPEGTables: {"datatype": UNDEFINED, "data": tables},
        offsets_tag: {"datatype": LONG, "data": offsets[:-1]},
        sizes_tag: {"datatype": LONG, "data": sizes},
    }
    if channel_count == 3 and not options["keep_rgb"]:
        changes[Base.PhotometricInterpretation] = {"datatype": SHORT, "data": [YCBCR]}
        changes[Base.YCbCrSubSampling] = {
            "datatype": SHORT,
            "data": _SUBSAMPLING_FACTORS[options["subsampling"]],
        }
    file = io.BytesIO(b"".join([bytes(8), *blocks]))
    return page | {"tags": tags | changes, "path_or_fobj": file, "size": offsets[-1]}
