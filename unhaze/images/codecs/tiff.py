"""TIFF photos: libvips codes the pixels and tifftools copies the tags. Either alone loses something."""

import io
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from PIL.ExifTags import Base

from unhaze.errors import ImageError, UnsupportedImageError
from unhaze.images import exif, rasters
from unhaze.images.codecs import tiff_jpeg, vips
from unhaze.images.codecs.spec import CodecSpec, FormatCapabilities
from unhaze.images.codecs.tiff_metadata import (
    LAYOUT_TAGS,
    PROFILE_TAG,
    build_metadata_tags,
    find_stale_tags,
    read_metadata,
)
from unhaze.images.codecs.tiff_tags import (
    CMYK,
    GREY,
    OVERVIEW,
    PALETTE,
    RGB,
    SHORT,
    SIGNATURE,
    UNDEFINED,
    WHITE_LEVELS,
    YCBCR,
    Directory,
    Tags,
    check_directory_chain,
    check_single_picture,
    check_within_file,
    get_photometric,
    get_subfile_type,
    get_tag_bytes,
    get_tag_value,
    read_directories,
    read_white_level,
    serialise_directories,
    walk_directories,
)
from unhaze.images.limits import check_size
from unhaze.images.orientation import ORIENTATIONS
from unhaze.images.photo import FileProperties

_ALPHA = 2  # a value of ExtraSamples
_COLOUR_MODELS = (0, GREY, RGB, PALETTE, CMYK, YCBCR)  # 0 is inverted grey
_COMPRESSIONS = {1: "none", 5: "lzw", 32773: "packbits"}  # all others but JPEG become deflate
_UNREADABLE = {6: "old-style JPEG", 34712: "JPEG 2000", 34887: "LERC", 34925: "LZMA", 50000: "ZSTD"}
_IGNORED_LAYOUT_TAGS = {Base.Orientation, Base.SubIFDs, Base.FreeOffsets, *range(512, 522)}
_DEFAULT_TILE_SIDE, _TILE_SIDES = 256, range(16, 4097, 16)


def read_tiff(
    content: bytes, max_pixels: int, bands: Sequence[int] | None = None, white_level: int | None = None
) -> tuple[np.ndarray, FileProperties]:
    """Of a raster, return only the colour bands. `bands` and `white_level` override the tags."""
    content, directories, dropped_entries = _read_valid_directories(content)
    check_single_picture(directories)
    page = directories[0]
    tags: Tags = page["tags"]
    check_size(get_tag_value(tags, Base.ImageWidth, 0), get_tag_value(tags, Base.ImageLength, 0), max_pixels)
    if rasters.is_raster(directories, bands is not None):
        with rasters.open_raster(partial(io.BytesIO, content), directories, max_pixels, bands) as raster:
            samples, properties = _read_raster_samples(raster, white_level)
    else:
        samples, properties = _read_photo_samples(content, directories)
        properties = replace(properties, white_level=white_level or properties.white_level)
    orientation = get_tag_value(tags, Base.Orientation, 1)
    return samples, replace(
        properties,
        metadata=read_metadata(content, page),
        profile=get_tag_bytes(content, tags, PROFILE_TAG),
        orientation=orientation if orientation in ORIENTATIONS else 1,
        dropped_features=(*dropped_entries, *find_stale_tags(directories).values()),
    )


def write_tiff(samples: np.ndarray, properties: FileProperties, quality: int | None) -> bytes:
    encoding = properties.encoding
    has_overviews = encoding.get("has_overviews", False)
    tile_width, tile_height = encoding.get("tile_size", (0, 0))
    encoded = vips.to_image(samples, properties.is_cmyk).tiffsave_buffer(
        compression=encoding.get("compression", "deflate"),
        tile=bool(tile_width) or has_overviews,
        tile_width=tile_width if tile_width in _TILE_SIDES else _DEFAULT_TILE_SIDE,
        tile_height=tile_height if tile_height in _TILE_SIDES else _DEFAULT_TILE_SIDE,
        pyramid=has_overviews,
        bigtiff=encoding.get("is_bigtiff", False) or samples.nbytes >= 2**31,
    )
    directories = read_directories(io.BytesIO(encoded))
    if jpeg_options := encoding.get("jpeg_options"):
        jpeg_options = jpeg_options | ({"qtables": None, "quality": quality} if quality else {})
        directories = [tiff_jpeg.compress_page(encoded, page, jpeg_options) for page in directories]

    for page in directories:
        page["tags"] = {number: tag for number, tag in page["tags"].items() if number in LAYOUT_TAGS}
        page["tags"][Base.Orientation] = {"datatype": SHORT, "data": [properties.orientation]}
    tags: Tags = directories[0]["tags"]
    tags |= build_metadata_tags(properties.metadata)
    if properties.profile:
        tags[PROFILE_TAG] = {"datatype": UNDEFINED, "data": properties.profile}
    if properties.white_level in WHITE_LEVELS:
        tags[Base.MaxSampleValue] = {"datatype": SHORT, "data": [properties.white_level] * samples.shape[2]}
    return serialise_directories(directories)


def strip_tiff_metadata(content: bytes, properties: FileProperties) -> bytes:
    pages = [page for page in _read_valid_directories(content)[1] if Base.ImageWidth in page["tags"]]
    for page in list(walk_directories(pages)):
        page["tags"] = {
            number: tag for number, tag in page["tags"].items() if number in LAYOUT_TAGS | {PROFILE_TAG}
        }
    return serialise_directories(pages)


def _read_photo_samples(content: bytes, directories: list[Directory]) -> tuple[np.ndarray, FileProperties]:
    tags: Tags = directories[0]["tags"]
    _check_supported(tags)
    samples = vips.to_samples(vips.open_header("tiff", _strip_non_layout_tags(directories[0])))
    photometric, compression = get_photometric(tags), get_tag_value(tags, Base.Compression, 1)
    if (
        photometric == PALETTE
        and samples.dtype == np.uint16
        and get_tag_value(tags, Base.BitsPerSample, 1) <= 8
    ):
        samples = (samples >> 8).astype(np.uint8)  # a palette's entries have 16 bits in any TIFF
    # Alpha must not change, so a JPEG-compressed file with alpha becomes deflate.
    is_jpeg = compression == tiff_jpeg.JPEG_COMPRESSION and (
        samples.shape[2] in (1, 3) or photometric == CMYK
    )
    white_level = read_white_level(tags)
    return samples, FileProperties(
        is_cmyk=photometric == CMYK,
        white_level=white_level if white_level and samples.max() <= white_level else None,
        encoding={
            "compression": "none" if is_jpeg else _COMPRESSIONS.get(compression, "deflate"),
            "jpeg_options": tiff_jpeg.read_jpeg_options(content, tags) if is_jpeg else None,
            "tile_size": [get_tag_value(tags, number, 0) for number in (Base.TileWidth, Base.TileLength)],
            "has_overviews": any(
                get_subfile_type(part) == OVERVIEW for part in walk_directories(directories)
            ),
            "is_bigtiff": directories[0]["bigtiff"],
        },
    )


def _read_raster_samples(
    raster: "rasters.Raster", declared_white_level: int | None
) -> tuple[np.ndarray, FileProperties]:
    """Return the colour bands and alpha. Signed and floating-point samples are scaled to 16 bits."""
    colours = raster.read_bands(raster.extent, raster.colour_bands)
    valid_mask = raster.read_valid_mask(raster.extent, colours)
    valid_pixels = rasters.interleave_bands(colours, valid_mask)
    white_level = raster.find_white_level(valid_pixels, declared_white_level)
    is_unsigned = colours.dtype.kind == "u"
    alpha_bands = raster.alpha_bands[:1] if is_unsigned else []
    if is_unsigned:
        alpha = [raster.read_bands(raster.extent, [band])[0] for band in alpha_bands]
        samples = np.dstack([*colours, *alpha])
    else:
        samples = (rasters.normalise_samples(valid_pixels, white_level) * 65535).round().astype(np.uint16)
    has_feature = {
        "the bands that are not colour or alpha": raster.dataset.count > len(colours) + len(alpha_bands),
        "the TIFF's mask": raster.has_mask,
        f"{colours.dtype} samples (now 16 bits)": not is_unsigned,
    }
    return samples, FileProperties(
        white_level=int(white_level) if is_unsigned else 65535,
        valid_mask=valid_mask,
        native=dict.fromkeys(feature for feature, is_present in has_feature.items() if is_present),
    )


def _read_valid_directories(content: bytes) -> tuple[bytes, list[Directory], list[str]]:
    """Return the content without invalid entries, its directories, and descriptions of those entries."""
    check_directory_chain(io.BytesIO(content))
    valid_content, invalid_tags = exif.drop_invalid_entries(content, is_tiff_file=True)
    if required_tags := (LAYOUT_TAGS - _IGNORED_LAYOUT_TAGS).intersection(invalid_tags):
        raise ImageError(f"damaged image: the TIFF is truncated, or its tag {min(required_tags)} is invalid")
    content = valid_content or content  # a BigTIFF has no EXIF structure
    directories = read_directories(io.BytesIO(content))
    check_within_file(directories)
    return content, directories, exif.describe_invalid_entries(invalid_tags)


def _check_supported(tags: Tags) -> None:
    photometric, band_count = get_photometric(tags), get_tag_value(tags, Base.SamplesPerPixel, 1)
    if photometric not in _COLOUR_MODELS or (photometric == CMYK and band_count != 4):
        raise UnsupportedImageError("its colour model is not supported: use grey, RGB or CMYK")
    bits = get_tag_value(tags, Base.BitsPerSample, 1)
    if bits not in (1, 2, 4, 8, 16) or get_tag_value(tags, Base.SampleFormat, 1) != 1:
        raise UnsupportedImageError("its samples are not supported in this colour model: use 8 or 16 bits")
    if compression := _UNREADABLE.get(get_tag_value(tags, Base.Compression, 1)):
        raise UnsupportedImageError(f"{compression} compression is not supported: use deflate or LZW")


def _strip_non_layout_tags(page: Directory) -> bytes:
    """libvips must fail on any warning, and libtiff also warns about harmless defects in other tags."""
    tags = {
        number: tag for number, tag in page["tags"].items() if number in LAYOUT_TAGS - _IGNORED_LAYOUT_TAGS
    }
    if get_photometric(tags) == RGB and get_tag_value(tags, Base.SamplesPerPixel, 1) == 4:
        tags.setdefault(Base.ExtraSamples, {"datatype": SHORT, "data": [_ALPHA]})
    return serialise_directories([page | {"tags": tags}])


CODEC = CodecSpec(
    name="tiff",
    extensions=(".tif", ".tiff"),
    signature=SIGNATURE,
    read=read_tiff,
    write=write_tiff,
    capabilities=FormatCapabilities(max_bits=16, has_cmyk=True, has_iptc=True, has_dpi_field=True),
    strip_metadata=strip_tiff_metadata,
)
