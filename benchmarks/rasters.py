"""`unhaze dehaze` on a tiled GeoTIFF, against a copy of it through rasterio."""

import tempfile
from pathlib import Path

import rasterio

from benchmarks.measure import UNHAZE, Table, measure_seconds, run_command
from benchmarks.photos import create_hazy_pixels

_PATCH_SIDE = 2048
_PATCHES_PER_SIDE = (5, 16)  # 0.1 and 1.07 gigapixels
_CREATION_OPTIONS = {
    "driver": "GTiff",
    "count": 3,
    "dtype": "uint8",
    "crs": "EPSG:32632",
    "transform": rasterio.Affine(0.05, 0, 465_000, 0, -0.05, 5_247_000),
    "tiled": True,
    "blockxsize": 512,
    "blockysize": 512,
    "compress": "deflate",
    "predictor": 2,
    "bigtiff": "if_safer",
    "num_threads": "all_cpus",
}


def list_patch_windows(side: int) -> list[tuple[tuple[int, int], ...]]:
    ranges = [(start, start + _PATCH_SIDE) for start in range(0, side, _PATCH_SIDE)]
    return [(rows, columns) for rows in ranges for columns in ranges]


def write_raster(path: Path, side: int) -> None:
    patch = create_hazy_pixels(_PATCH_SIDE, _PATCH_SIDE).transpose(2, 0, 1)
    with rasterio.open(path, "w", width=side, height=side, **_CREATION_OPTIONS) as dataset:
        for window in list_patch_windows(side):
            dataset.write(patch, window=window)


def copy_raster(source_path: Path, target_path: Path, side: int) -> None:
    with (
        rasterio.open(source_path) as source,
        rasterio.open(target_path, "w", width=side, height=side, **_CREATION_OPTIONS) as target,
    ):
        for window in list_patch_windows(side):
            target.write(source.read(window=window), window=window)


def measure_raster(side: int) -> tuple[float, float, int]:
    """Return the seconds of the command and of the copy, and the command's peak megabytes."""
    with tempfile.TemporaryDirectory() as directory, rasterio.Env(GDAL_CACHEMAX=128 * 2**20):
        source_path, copy_path = Path(directory, "map.tif"), Path(directory, "copy.tif")
        write_raster(source_path, side)
        copy_seconds = measure_seconds(lambda: copy_raster(source_path, copy_path, side))
        copy_path.unlink()
        options = ("-o", Path(directory, "out"), "--force", "--device", "cpu")
        result = run_command(*UNHAZE, "dehaze", source_path, *options)
    return result.seconds, copy_seconds, result.peak_megabytes


def run_benchmark(quick: bool) -> list[Table]:
    table = Table(
        "A GeoTIFF",
        "`unhaze dehaze --force` on an 8-bit RGB raster with deflate-compressed tiles and no overviews, from "
        "launch to exit. The copy reads and writes the same windows through rasterio, with the same options.",
        ["Gigapixels", "Seconds", "Copy, seconds", "Times the copy", "Peak MB"],
    )
    for patch_count in (1,) if quick else _PATCHES_PER_SIDE:
        side = patch_count * _PATCH_SIDE
        seconds, copy_seconds, peak_megabytes = measure_raster(side)
        table.add_row(side**2 / 1e9, seconds, copy_seconds, seconds / copy_seconds, peak_megabytes)
    return [table]
