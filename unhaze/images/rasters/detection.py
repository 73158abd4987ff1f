"""Telling a raster from a TIFF photo, by its tags."""

from typing import IO

from PIL.ExifTags import Base

from unhaze.images.codecs import tiff_tags
from unhaze.images.codecs.tiff_metadata import GDAL_METADATA_TAG, GEOTIFF_TAGS, NODATA_TAG
from unhaze.images.codecs.tiff_tags import Directory, Tags, get_tag_value, get_tag_values
from unhaze.images.failures import translate_codec_errors
from unhaze.images.limits import MAX_PIXELS

_GDAL_COMPRESSIONS = (34887, 34925, 50000, 50001)  # LERC, LZMA, ZSTD, WebP
_UNSPECIFIED_SAMPLE, _SEPARATE_PLANES, _UNSIGNED = 0, 2, 1


def read_raster_directories(file: IO[bytes], has_band_selection: bool = False) -> list[Directory] | None:
    """Return the directories of `file` if it is a raster, and `None` for any other file."""
    file.seek(0)
    if not tiff_tags.SIGNATURE.match(file.read(4)):
        return None
    with translate_codec_errors("damaged image"):
        tiff_tags.check_directory_chain(file)
        directories = tiff_tags.read_directories(file)
        if not is_raster(directories, has_band_selection):
            return None
        tiff_tags.check_single_picture(directories)
        tiff_tags.check_within_file(directories)
    return directories


def is_raster(directories: list[Directory], has_band_selection: bool = False) -> bool:
    """Whether the file has georeferencing, or a layout or size that the photo codec cannot preserve."""
    tags: Tags = directories[0]["tags"]
    has_mask = any(tiff_tags.get_subfile_type(part) & tiff_tags.MASK for part in directories)
    if has_mask or NODATA_TAG in tags or GDAL_METADATA_TAG in tags:
        return True
    bits = get_tag_value(tags, Base.BitsPerSample, 1)
    if tiff_tags.get_photometric(tags) not in (tiff_tags.GREY, tiff_tags.RGB, tiff_tags.YCBCR) or bits < 8:
        return False  # the photo codec expands palettes and CMYK, and copies any georeferencing
    is_planar = get_tag_value(tags, Base.PlanarConfiguration, 1) == _SEPARATE_PLANES
    band_count = get_tag_value(tags, Base.SamplesPerPixel, 1)
    return any(
        [
            has_band_selection,
            GEOTIFF_TAGS & tags.keys(),
            band_count > (2 if tiff_tags.get_photometric(tags) == tiff_tags.GREY else 4),
            _UNSPECIFIED_SAMPLE in get_tag_values(tags, Base.ExtraSamples),
            is_planar and band_count > 1,
            is_sparse(tags),
            bits not in (8, 16) or get_tag_value(tags, Base.SampleFormat, _UNSIGNED) != _UNSIGNED,
            get_tag_value(tags, Base.Compression, 1) in _GDAL_COMPRESSIONS,
            get_tag_value(tags, Base.ImageWidth, 0) * get_tag_value(tags, Base.ImageLength, 0) > MAX_PIXELS,
        ]
    )


def is_sparse(tags: Tags) -> bool:
    return (0, 0) in tiff_tags.list_blocks(tags)


def is_cloud_optimised(directories: list[Directory]) -> bool:
    """Whether the file is tiled, has overviews, and has all its directories before its pixels."""
    offsets = [offset for part in directories for offset, _ in tiff_tags.list_blocks(part["tags"]) if offset]
    has_overviews = any(tiff_tags.get_subfile_type(part) == tiff_tags.OVERVIEW for part in directories)
    is_header_first = max(part["offset"] for part in directories) < min(offsets, default=0)
    return Base.TileWidth in directories[0]["tags"] and has_overviews and is_header_first
