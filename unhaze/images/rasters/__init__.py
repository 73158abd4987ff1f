"""TIFF rasters, such as GeoTIFFs, read and written window by window through rasterio.

rasterio is imported only when a raster is opened.
"""

from unhaze.images.rasters.detection import is_raster, read_raster_directories
from unhaze.images.rasters.reading import Raster, Window, interleave_bands, open_raster
from unhaze.images.rasters.samples import normalise_samples, restore_samples
from unhaze.images.rasters.writing import create_raster, remove_statistics

__all__ = [
    "Raster",
    "Window",
    "create_raster",
    "interleave_bands",
    "is_raster",
    "normalise_samples",
    "open_raster",
    "read_raster_directories",
    "remove_statistics",
    "restore_samples",
]
