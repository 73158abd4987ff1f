"""One correction for a raster that is larger than a photo, blended from estimates of overlapping regions."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any

import cv2
import numpy as np

from unhaze.images.rasters import Raster, Window, normalise_samples
from unhaze.inference.adjustments import compute_mean_change, compute_strength
from unhaze.inference.engine import Engine
from unhaze.inference.estimate import CorrectionMaps, HazeEstimate
from unhaze.inference.preprocess import extract_grey_channel
from unhaze.options import DehazeOptions

REGION_SIDE = 4096
"""In pixels. A mosaic has the resolution of its source photos, so a region shows about one photo's ground."""

_REGION_OVERLAP = 0.25
_MIN_REGION_CELLS = 256
_CELL_SIDES = (16, 8, 4)

Tracker = Callable[[list[Any]], Iterable[Any]]
"""Iterates over the items of one phase, and reports progress after each."""


@dataclass(frozen=True)
class Overview:
    """A raster reduced to cells of `cell_side` pixels, each the mean of its valid pixels."""

    pixels: np.ndarray
    valid_mask: np.ndarray
    cell_side: int


@dataclass(frozen=True)
class RasterCorrection:
    maps: np.ndarray
    """(2, h + 2, w + 2, 3): gain and offset for each cell, with a replicated border of one cell."""
    cell_side: int
    is_grey: bool
    haze_removed: float

    def correct_window(
        self, engine: Engine, window: Window, pixels: np.ndarray, white_level: float
    ) -> np.ndarray:
        """Correct the `pixels` of `window`. The result does not depend on how the raster is partitioned.

        The window is padded to whole cells plus one on each side, so that its edges are interpolated too.
        """
        side = self.cell_side
        first_row, top = divmod(window.top, side)
        first_column, left = divmod(window.left, side)
        bottom, right = -(top + window.height) % side, -(left + window.width) % side
        margins = (top + side, bottom + side, left + side, right + side)
        # The engine corrects a grey image as one channel. A red margin prevents that for a grey window.
        colour = (0 if self.is_grey else white_level, 0, 0)
        padded = np.atleast_3d(cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_CONSTANT, value=colour))
        row_count, column_count = (length // side for length in padded.shape[:2])
        maps = self.maps[:, first_row : first_row + row_count, first_column : first_column + column_count]
        estimate = HazeEstimate(CorrectionMaps(*maps), None, np.zeros((1, 1, 3), np.float32), white_level)
        corrected = engine.apply_estimate(padded, estimate, DehazeOptions(force=True)).pixels
        return corrected[Window(top + side, left + side, window.height, window.width).slices]


def read_overview(raster: Raster, track: Tracker) -> Overview:
    """Reduce the file's nearest overview, or its full resolution if it has none."""
    _, _, height, width = raster.extent
    side = next(
        (side for side in _CELL_SIDES if min(height, width) >= side * _MIN_REGION_CELLS), _CELL_SIDES[-1]
    )
    step = max(factor for factor in (1, *raster.dataset.overviews(1)) if side % factor == 0)
    shape = (math.ceil(height / side), math.ceil(width / side))
    sums, coverage = np.zeros((*shape, len(raster.colour_bands)), np.float32), np.ones(shape, np.float32)
    for window in track(raster.list_windows(alignment=side)):
        pixels, valid_mask = raster.read_pixels(window, step)
        cells = Window(*(math.ceil(length / side) for length in window)).slices
        sums[cells] = np.atleast_3d(_average_cells(pixels, side // step, is_exact=valid_mask is not None))
        if valid_mask is not None:
            coverage[cells] = _average_cells(valid_mask, side // step, is_exact=True)
    sums /= np.maximum(coverage, 1e-6)[..., None]
    return Overview(sums, coverage > 0, side)


def estimate_correction(
    engine: Engine, overview: Overview, white_level: float, options: DehazeOptions, track: Tracker
) -> RasterCorrection | None:
    """Return `None` if no region has haze to remove."""
    height, width, _ = overview.pixels.shape
    # The identity has a negligible weight, so that it remains only where no region has valid pixels.
    weight_sums = np.full((height, width, 1), 1e-12, np.float32)
    maps = np.zeros((2, height + 2, width + 2, 3), np.float32)
    inner_maps = maps[:, 1:-1, 1:-1]
    inner_maps[0] = weight_sums
    changes, coverages, is_grey = [], [], True
    for region in track(_list_regions(height, width, REGION_SIDE // overview.cell_side)):
        valid_mask = overview.valid_mask[region.slices]
        if not valid_mask.any():
            continue
        pixels = normalise_samples(overview.pixels[region.slices], white_level)
        is_grey = is_grey and (pixels.shape[2] == 1 or extract_grey_channel(pixels) is not None)
        estimate = engine.estimate_haze(pixels, valid_mask, options, layout="plain")
        strength = compute_strength(estimate, options, engine.config.classifier)
        region_maps = estimate.maps.scale_strength(strength)
        changes.append(compute_mean_change(region_maps, estimate.working_copy) if strength else 0.0)
        coverages.append(float(valid_mask.mean()))
        weights = coverages[-1] * np.outer(_build_taper(region.height), _build_taper(region.width))[..., None]
        weight_sums[region.slices] += weights
        for total, plane in zip(inner_maps, region_maps, strict=True):
            total[region.slices] += weights * cv2.resize(plane, (region.width, region.height))
    if not any(changes):
        return None
    inner_maps /= weight_sums
    maps[:, 0], maps[:, -1] = maps[:, 1], maps[:, -2]
    maps[:, :, 0], maps[:, :, -1] = maps[:, :, 1], maps[:, :, -2]
    return RasterCorrection(maps, overview.cell_side, is_grey, float(np.average(changes, weights=coverages)))


def _list_regions(height: int, width: int, side: int) -> list[Window]:
    """Cover the area with evenly spaced regions that overlap by at least `_REGION_OVERLAP`."""

    def list_starts(length: int) -> list[int]:
        count = 1 + math.ceil(max(length - side, 0) / (side * (1 - _REGION_OVERLAP)))
        return np.linspace(0, max(length - side, 0), count).round().astype(int).tolist()

    return [
        Window(top, left, min(side, height), min(side, width))
        for top, left in product(list_starts(height), list_starts(width))
    ]


def _build_taper(length: int) -> np.ndarray:
    """Return weights that fall linearly from the centre to almost 0 at both ends."""
    positions = np.arange(length, dtype=np.float32) + 0.5
    return np.minimum(positions, length - positions) / length


def _average_cells(samples: np.ndarray, side: int, is_exact: bool) -> np.ndarray:
    """Return the means of `side` x `side` cells. Unless `is_exact`, uint8 and uint16 means are rounded."""
    if is_exact or samples.dtype not in (np.uint8, np.uint16):
        samples = samples.astype(np.float32)
    if any(margins := [-length % side for length in samples.shape[:2]]):
        samples = cv2.copyMakeBorder(samples, 0, margins[0], 0, margins[1], cv2.BORDER_REPLICATE)
    for _ in range(side.bit_length() - 1):  # halving has a vectorised path in OpenCV
        samples = cv2.resize(samples, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return samples
