"""Writing a raster in its source's layout. GDAL codes the pixels, and tifftools copies the tags unchanged."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL.ExifTags import Base

from unhaze.images.codecs import tiff_metadata, tiff_tags
from unhaze.images.codecs.tiff_metadata import GDAL_METADATA_TAG, LAYOUT_TAGS, NODATA_TAG, PROFILE_TAG
from unhaze.images.codecs.tiff_tags import Directory, Tags
from unhaze.images.limits import get_codec_thread_limit
from unhaze.images.rasters.detection import is_cloud_optimised, is_sparse
from unhaze.images.rasters.reading import Raster, Window, open_dataset

_PHOTOMETRIC_NAMES = {tiff_tags.GREY: "MINISBLACK", tiff_tags.RGB: "RGB", tiff_tags.YCBCR: "YCBCR"}
_COG_PREDICTORS = {"2": "STANDARD", "3": "FLOATING_POINT"}
_DEFAULT_QUALITY = 90
# Image viewers show an omitted uncompressed block as noise, so a raster that they can open is written dense.
_MAX_FILLED_PIXELS = 4096**2
# Statistics and histograms, in the GDAL_METADATA tag and in an .aux.xml file. LERC is written lossless.
_STALE_XML = re.compile(
    rb"""\s*<(?:Item|MDI)\s[^<>]*?(?:name|key)=["'](?:STATISTICS_|MAX_Z_ERROR)[^<]*(?:</(?:Item|MDI)>|/>)"""
    rb"|\s*<Histograms>(?:(?!</?Histograms>).)*+</Histograms>",
    re.DOTALL,
)
_COG_TAGS = {  # those that GDAL copies into a COG
    *(*tiff_metadata.GEOTIFF_TAGS, *LAYOUT_TAGS, PROFILE_TAG, tiff_metadata.XMP_TAG),
    *(Base.DocumentName, Base.ImageDescription, Base.Software, Base.DateTime, Base.Artist, Base.Copyright),
    *(Base.HostComputer, Base.XResolution, Base.YResolution, Base.ResolutionUnit),
}


class RasterWriter:
    """Call `write_window` for each window of the source, and then `finish`."""

    def __init__(self, source: Raster, path: Path, quality: int | None, strip_metadata: bool) -> None:
        self._source, self._path, self._strip_metadata = source, path, strip_metadata
        self._pixels_path = path.with_name("pixels.tmp")
        structure = source.dataset.tags(ns="IMAGE_STRUCTURE")
        self._is_cog = structure.get("LAYOUT") == "COG" or is_cloud_optimised(source.directories)
        self._options = _build_creation_options(source, quality)
        options = dict(self._options)
        if self._is_cog:  # this file is only the input of the COG driver, so it is lossless and fast
            options |= {"compress": "zstd", "zstd_level": 1, "predictor": 1}
            options["photometric"] = options["photometric"].replace("YCBCR", "RGB")
        self._dataset = open_dataset(str(self._pixels_path), "w", **options)
        self._dataset.colorinterp = source.dataset.colorinterp

    def write_window(self, window: Window, bands: np.ndarray) -> None:
        self._dataset.write(bands, window=window.ranges)
        if self._source.has_mask:
            self._dataset.write_mask(self._source.read_internal_mask(window), window=window.ranges)

    def finish(self) -> tuple[str, ...]:
        """Build the overviews, add the tags, and return the dropped features."""
        from rasterio.enums import Resampling

        factors = self._source.dataset.overviews(1)
        if factors and not self._is_cog:
            self._dataset.build_overviews(factors, Resampling.average)
        self.close()
        tagged_path = self._path.with_name("tagged.tmp") if self._is_cog else self._path
        tags = _select_source_tags(self._source.directories, self._strip_metadata)
        with self._pixels_path.open("rb") as pixels_file, tagged_path.open("w+b") as tagged_file:
            pages = tiff_tags.read_directories(pixels_file)
            if is_sparse(pages[0]["tags"]) and not self._options["sparse_ok"]:
                raise OSError("GDAL did not write every block")  # it only logs errors while it closes a file
            layout_tags = {number: tag for number, tag in pages[0]["tags"].items() if number in LAYOUT_TAGS}
            pages[0]["tags"] = layout_tags | tags
            tiff_tags.write_directories(pages, tagged_file)
        self._pixels_path.unlink()
        if self._is_cog:
            self._convert_to_cog(tagged_path, len(factors))
        return self._list_dropped_features(tags)

    def close(self) -> None:
        self._dataset.close()

    def _convert_to_cog(self, tagged_path: Path, overview_count: int) -> None:
        import rasterio.shutil

        options = self._options
        shared_names = ("compress", "bigtiff", "sparse_ok", "num_threads", "nbits")
        cog_options = {name: options[name] for name in shared_names if name in options} | {
            "blocksize": options["blockxsize"],
            "predictor": _COG_PREDICTORS.get(options["predictor"], "NO"),
            "overview_resampling": "AVERAGE",
            **({"overview_count": overview_count} if overview_count else {"overviews": "NONE"}),
        }
        if options["compress"] in ("JPEG", "WEBP"):
            cog_options["quality"] = options.get("jpeg_quality") or options.get("webp_level", 100)
        if options["interleave"] == "BAND" and options["count"] > 1:
            cog_options["interleave"] = "BAND"
        with open_dataset(str(tagged_path)) as dataset:
            rasterio.shutil.copy(dataset, str(self._path), driver="COG", **cog_options)

    def _list_dropped_features(self, tags: Tags) -> tuple[str, ...]:
        source, options = self._source, self._options
        features = list(tiff_metadata.find_stale_tags(source.directories).values())
        if self._is_cog and tags.keys() - _COG_TAGS:
            features.append("EXIF and private tags, which GDAL does not write to a COG")
        has_other_bands = source.dataset.count > len(source.colour_bands)
        is_lossy = "jpeg_quality" in options or "webp_level" in options
        if is_lossy and (source.nodata is not None or (has_other_bands and "jpeg_quality" in options)):
            features.append(f"exact no-data and extra bands, as {options['compress']} compression is lossy")
        return tuple(features)


@contextmanager
def create_raster(
    source: Raster, path: Path, quality: int | None, strip_metadata: bool
) -> Iterator[RasterWriter]:
    """Yield a writer of `path`. It creates temporary files beside `path`, which the caller deletes."""
    writer = RasterWriter(source, path, quality, strip_metadata)
    try:
        yield writer
    finally:
        writer.close()


def remove_statistics(xml: bytes) -> bytes:
    """Remove the statistics and histograms from GDAL's metadata."""
    return _STALE_XML.sub(b"", xml)


def _build_creation_options(source: Raster, quality: int | None) -> dict[str, Any]:
    dataset, page = source.dataset, source.directories[0]
    structure = dataset.tags(ns="IMAGE_STRUCTURE") | dataset.tags(1, "IMAGE_STRUCTURE")
    compression = structure.get("COMPRESSION", "NONE").removeprefix("YCbCr ").replace("OJPEG", "JPEG")
    photometric = _PHOTOMETRIC_NAMES[tiff_tags.get_photometric(page["tags"])]
    block_height, block_width = dataset.block_shapes[0]
    pixel_count = dataset.width * dataset.height
    options = {
        "width": dataset.width,
        "height": dataset.height,
        "count": dataset.count,
        "dtype": dataset.dtypes[0],
        "nodata": dataset.nodata,
        "photometric": photometric if compression == "JPEG" else photometric.replace("YCBCR", "RGB"),
        "interleave": structure.get("INTERLEAVE", "PIXEL"),
        "compress": compression,
        "predictor": structure.get("PREDICTOR", "1"),
        "endianness": "BIG" if page["bigEndian"] else "LITTLE",
        "bigtiff": "YES" if page["bigtiff"] else "IF_SAFER",
        "sparse_ok": is_sparse(page["tags"]) and (compression != "NONE" or pixel_count > _MAX_FILLED_PIXELS),
        "num_threads": get_codec_thread_limit(),
    }
    if Base.TileWidth in page["tags"]:
        options |= {"tiled": True, "blockxsize": block_width, "blockysize": block_height}
    elif compression != "JPEG" or block_height % 16 == 0:  # GDAL reads a single JPEG strip as single rows
        options["blockysize"] = block_height
    if "NBITS" in structure:
        options["nbits"] = structure["NBITS"]
    if compression == "JPEG":
        options["jpeg_quality"] = quality or int(structure.get("JPEG_QUALITY", _DEFAULT_QUALITY))
    elif compression == "WEBP":
        is_lossless = structure.get("COMPRESSION_REVERSIBILITY", "").startswith("LOSSLESS")
        level = quality or (100 if is_lossless else int(structure.get("WEBP_LEVEL", _DEFAULT_QUALITY)))
        options |= {"webp_lossless": True} if level == 100 else {"webp_level": level}
    return options


def _select_source_tags(directories: list[Directory], strip_metadata: bool) -> Tags:
    """Return the tags of the source's page that stay true of the result."""
    source_tags: Tags = directories[0]["tags"]
    numbers = {PROFILE_TAG, NODATA_TAG, Base.Orientation, Base.ExtraSamples}
    if tiff_tags.read_white_level(source_tags):
        numbers |= {Base.MaxSampleValue, Base.SMaxSampleValue}
    if not strip_metadata:
        numbers |= source_tags.keys() - LAYOUT_TAGS - tiff_metadata.find_stale_tags(directories).keys()
    tags = {number: tag for number, tag in source_tags.items() if number in numbers}
    if tag := tags.get(GDAL_METADATA_TAG):
        xml = tag["data"].encode() if isinstance(tag["data"], str) else bytes(tag["data"])
        tags[GDAL_METADATA_TAG] = {"datatype": tiff_tags.ASCII, "data": remove_statistics(xml)}
    return tags
