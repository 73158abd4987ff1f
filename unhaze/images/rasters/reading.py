"""Reading a raster's colour bands and valid mask, in windows."""

import errno
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import cv2
import numpy as np

from unhaze.errors import ImageError, ImageTooLargeError, UnsupportedImageError
from unhaze.images.codecs import tiff_tags
from unhaze.images.codecs.tiff_tags import Directory
from unhaze.images.failures import translate_codec_errors
from unhaze.images.limits import check_size
from unhaze.images.rasters.detection import is_sparse

_GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 128 * 2**20,  # the default is 5% of the machine's memory
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",  # a sidecar could be a VRT that refers to any file or URL
    "GDAL_PAM_ENABLED": False,
    "GDAL_TIFF_INTERNAL_MASK": True,
}
_DTYPES = ("uint8", "int8", "uint16", "int16", "float32", "float64")
_COLOURS = ("red", "green", "blue")
_MAX_BLOCK_BYTES = 2**30
_WINDOW_BYTES = 16 * 2**20
_MIN_WINDOW_HEIGHT = 512
_MAX_REFLECTANCE = 2  # clouds, snow and glint exceed 1
_VIRTUAL_NAME = "raster.tif"
_WARNINGS_LOCK = threading.Lock()


class Window(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    @property
    def ranges(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """In the form that rasterio accepts."""
        return (self.top, self.top + self.height), (self.left, self.left + self.width)


@dataclass(frozen=True)
class Raster:
    """An open raster. It is not thread-safe."""

    dataset: Any
    """A rasterio dataset."""
    directories: list[Directory]
    colour_bands: list[int]
    """The 1-based indices of red, green and blue, or of one grey band."""
    nodata: float | None
    has_mask: bool
    """Whether the file has an internal mask."""

    @property
    def extent(self) -> Window:
        return Window(0, 0, self.dataset.height, self.dataset.width)

    @property
    def alpha_bands(self) -> list[int]:
        roles = enumerate(self.dataset.colorinterp, 1)
        return [band for band, role in roles if role.name == "alpha" and band not in self.colour_bands]

    def list_windows(self, alignment: int = 1) -> list[Window]:
        """Partition the raster along its blocks. Each window starts at a multiple of `alignment`."""
        _, _, height, width = self.extent
        block_height, block_width = self.dataset.block_shapes[0]
        pixel_count = _WINDOW_BYTES // (self.dataset.count * np.dtype(self.dataset.dtypes[0]).itemsize)
        column_step = min(width, _round_up(pixel_count // _MIN_WINDOW_HEIGHT, block_width, alignment))
        row_step = _round_up(pixel_count // column_step, block_height, alignment)
        return [
            Window(top, left, min(row_step, height - top), min(column_step, width - left))
            for top in range(0, height, row_step)
            for left in range(0, width, column_step)
        ]

    def read_bands(self, window: Window, bands: Sequence[int] | None = None, step: int = 1) -> np.ndarray:
        """Return (C, H, W) of `bands`, by default all. With `step` above 1, GDAL reads an overview."""
        bands = list(bands or self.dataset.indexes)
        with translate_codec_errors("damaged image"):
            return self.dataset.read(
                bands, window=window.ranges, out_shape=(len(bands), *_get_shape(window, step))
            )

    def read_internal_mask(self, window: Window, step: int = 1) -> np.ndarray:
        with translate_codec_errors("damaged image"):
            return self.dataset.read_masks(1, window=window.ranges, out_shape=_get_shape(window, step))

    def read_valid_mask(self, window: Window, colours: np.ndarray, step: int = 1) -> np.ndarray | None:
        """Return bool (H, W) for the colour bands `colours` of `window`, or `None` if all pixels are valid.

        GDAL applies only one of mask, no-data and alpha. This combines all three.
        """
        masks = [self.read_internal_mask(window, step) > 0] if self.has_mask else []
        masks += [self.read_bands(window, [band], step)[0] > 0 for band in self.alpha_bands]
        if colours.dtype.kind == "f":
            masks.append(np.isfinite(colours).all(0))
        if self.nodata is not None:
            # 0 and 8-bit values also occur as real samples of single bands. Other no-data values do not.
            combine = np.any if self.nodata == 0 or colours.dtype == np.uint8 else np.all
            masks.append(combine(colours != self.nodata, axis=0))
        valid_mask = np.logical_and.reduce(masks)
        return None if valid_mask.all() else valid_mask

    def read_pixels(self, window: Window, step: int = 1) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the colour bands as (H, W, 1 or 3) with invalid pixels set to 0, and the valid mask."""
        colours = self.read_bands(window, self.colour_bands, step)
        valid_mask = self.read_valid_mask(window, colours, step)
        return interleave_bands(colours, valid_mask), valid_mask

    def find_white_level(self, pixels: np.ndarray, declared: int | None) -> float:
        """Return the sample value of white: `declared`, or that of the tags, or one that fits `pixels`."""
        dtype = np.dtype(self.dataset.dtypes[0])
        if dtype.itemsize == 1:
            return np.iinfo(dtype).max
        if declared:
            return declared
        if dtype.kind == "f":
            if (maximum := float(np.quantile(pixels[::3, ::3], 0.999))) > _MAX_REFLECTANCE:
                raise ImageError(
                    f"its floating-point samples reach {maximum:g}, so they are not reflectance from 0 to 1: "
                    "give the value of white with --white-level"
                )
            return 1.0
        tags, maximum = self.directories[0]["tags"], pixels.max()
        bits = int(self.dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 0))
        levels = [
            tiff_tags.read_white_level(tags) or 2**bits - 1,
            255,
            1023,
            4095,
            16383,
            np.iinfo(dtype).max,
        ]
        return next(level for level in levels if level >= max(maximum, 1))

    def replace_colours(self, bands: np.ndarray, pixels: np.ndarray, valid_mask: np.ndarray | None) -> None:
        """Write `pixels` (H, W, C) into all `bands`, in place. The set of no-data samples does not change."""
        for band, plane in zip(self.colour_bands, cv2.split(pixels), strict=True):
            original, is_writable = bands[band - 1], valid_mask
            if self.nodata is not None:
                is_data = original != self.nodata
                is_writable = is_data if valid_mask is None else is_data & valid_mask
                if (collisions := (plane == self.nodata) & is_writable).any():
                    plane[collisions] = _step_towards(plane[collisions], original[collisions])
            np.copyto(original, plane, where=True if is_writable is None else is_writable)


@contextmanager
def open_raster(
    open_file: Callable[[], IO[bytes]],
    directories: list[Directory],
    max_pixels: int,
    bands: Sequence[int] | None = None,
) -> Iterator[Raster]:
    """Open the file that has `directories` with the GeoTIFF driver. GDAL is given no other file.

    Args:
        open_file: returns a new reader on each call.
        bands: the 1-based colour bands. By default they follow the file's colour interpretation.
    """

    def open_virtual_file(path: str, mode: str = "rb") -> IO[bytes]:
        if path != _VIRTUAL_NAME:
            raise FileNotFoundError(errno.ENOENT, "not part of the raster", path)
        return open_file()

    with translate_codec_errors("damaged image"):
        import rasterio
    with rasterio.Env(session=rasterio.session.DummySession(), **_GDAL_OPTIONS):  # no cloud credentials
        with translate_codec_errors("GDAL cannot open it"):
            dataset = open_dataset(_VIRTUAL_NAME, opener=open_virtual_file)
        with dataset:
            _check_supported(dataset, directories, max_pixels)
            # GDAL reads the omitted blocks of a sparse file as 0.
            nodata = 0 if dataset.nodata is None and is_sparse(directories[0]["tags"]) else dataset.nodata
            has_mask = any(tiff_tags.get_subfile_type(part) == tiff_tags.MASK for part in directories)
            yield Raster(dataset, directories, _select_colour_bands(dataset, bands), nodata, has_mask)


def open_dataset(path: str, mode: str = "r", **options: Any) -> Any:
    """Call `rasterio.open` with the GeoTIFF driver, without its warning about missing georeferencing."""
    import rasterio

    with _WARNINGS_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        return rasterio.open(path, mode, driver="GTiff", **options)


def interleave_bands(bands: np.ndarray, valid_mask: np.ndarray | None) -> np.ndarray:
    """Convert (C, H, W) to (H, W, C), with 0 where `valid_mask` is false."""
    return np.atleast_3d(cv2.merge(list(bands if valid_mask is None else np.where(valid_mask, bands, 0))))


def _check_supported(dataset: Any, directories: list[Directory], max_pixels: int) -> None:
    # GDAL would open this path or URL, with any driver, on the first query for a mask or an overview.
    if dataset.get_tag_item("OVERVIEW_FILE", "OVERVIEWS"):
        raise UnsupportedImageError("its OVERVIEW_FILE item refers to another file, which is not supported")
    check_size(dataset.width, dataset.height, max_pixels)
    if dataset.width * dataset.height * dataset.count > 16 * max_pixels:
        raise ImageTooLargeError(f"its {dataset.count:,} bands hold more than {16 * max_pixels:,} samples")
    tags, dtype = directories[0]["tags"], dataset.dtypes[0]
    if dtype not in _DTYPES:
        raise UnsupportedImageError(
            f"{dtype} samples are not supported: use integers of 8 to 16 bits, or floats"
        )
    is_plain_colour = tiff_tags.get_photometric(tags) in (tiff_tags.GREY, tiff_tags.RGB, tiff_tags.YCBCR)
    if not is_plain_colour or int(dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8)) < 8:
        raise UnsupportedImageError(
            "a raster with a palette, CMYK or fewer than 8 bits is not supported: convert it to grey or RGB"
        )
    if math.prod(dataset.block_shapes[0]) * dataset.count * np.dtype(dtype).itemsize > _MAX_BLOCK_BYTES:
        raise ImageTooLargeError("one of its strips or tiles is over the limit of 1 GiB: use smaller tiles")


def _select_colour_bands(dataset: Any, bands: Sequence[int] | None) -> list[int]:
    if bands:
        if max(bands) > dataset.count:
            raise ImageError(f"--bands names band {max(bands)}, but the raster has {dataset.count}")
        return list(bands)
    roles = [role.name for role in dataset.colorinterp]
    for names in (roles, [(text or "").lower() for text in dataset.descriptions]):
        if all(names.count(colour) == 1 for colour in _COLOURS):
            return [names.index(colour) + 1 for colour in _COLOURS]
    candidates = [band for band, role in enumerate(roles, 1) if role != "alpha"]
    if 1 <= len(candidates) <= 3 and set(roles) <= {"gray", "grey", "undefined", "alpha"}:
        return candidates if len(candidates) == 3 else candidates[:1]
    raise ImageError(
        f"the raster does not say which of its {dataset.count} bands are red, green and blue: "
        "name them with --bands, such as --bands 3,2,1"
    )


def _step_towards(values: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the representable values next to `values`, on the side of `targets`."""
    if values.dtype.kind == "f":  # GDAL compares floats with no-data within a few units in the last place
        return values + np.copysign(np.maximum(np.abs(values), 1) * 1e-5, targets - values)
    return np.where(targets > values, values + 1, values - 1)


def _get_shape(window: Window, step: int) -> tuple[int, int]:
    return math.ceil(window.height / step), math.ceil(window.width / step)


def _round_up(length: int, *factors: int) -> int:
    multiple = math.lcm(*factors)
    return max(1, math.ceil(length / multiple)) * multiple
