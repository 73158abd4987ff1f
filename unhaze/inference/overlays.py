"""Burned-in text, such as a camera's timestamp.

Its pure black and white pixels are not part of the scene, but would shift the whole estimate.
"""

from functools import partial, reduce

import cv2
import numpy as np

from unhaze.images.orientation import make_contiguous, map_in_stored_orientation

_BAND_SHARE = 0.2
"""Text is sought in this share of the rows at the top and at the bottom."""
_PREVIEW_SIDE = 720
# In levels of 255.
_MAX_BLACK, _MIN_BLACK_CONTRAST = 30, 60
_MIN_WHITE, _MIN_WHITE_CONTRAST = 240, 20  # white text is often on a bright sky
# The shape of a line of text.
_MIN_LINE_HEIGHT = 5
_MIN_ASPECT_RATIO = 5
_MIN_STROKE_DENSITY = 0.2
_MIN_COLUMN_COVERAGE = 0.6
_MAX_SURROUNDING_RATIO = 0.15


def find_overlay_cells(pixels: np.ndarray, white_level: float, size: int) -> np.ndarray:
    """Return bool (size, size): the cells of the working copy that a line of text covers."""
    height, width, _ = pixels.shape
    cells = np.zeros((size, size), bool)
    scale = min(1, _PREVIEW_SIDE / min(height, width), 2 * _PREVIEW_SIDE / max(height, width))
    band_height = int(height * _BAND_SHARE)
    if min(band_height, width) * scale < 2 * _MIN_LINE_HEIGHT:
        return cells
    row_scale, column_scale = size / height, size / width
    for band_top in (0, height - band_height):
        preview = _build_preview(pixels[band_top : band_top + band_height], white_level, scale)
        for left, top, line_width, line_height in _find_text_lines(preview) / scale:
            margin = 0.4 * line_height  # for an outline or a box behind the text
            rows = _get_cell_range(band_top + top - margin, line_height + 2 * margin, row_scale)
            cells[rows, _get_cell_range(left - 2 * margin, line_width + 4 * margin, column_scale)] = True
    return cells


def _get_cell_range(start: float, length: float, scale: float) -> slice:
    return slice(max(int(start * scale), 0), int((start + length) * scale) + 1)


def _build_preview(band: np.ndarray, white_level: float, scale: float) -> np.ndarray:
    """Return each pixel's darkest channel as uint8 (h, w), in which text of a pure colour is black.

    Nearest-neighbour sampling keeps the contrast of thin strokes.
    """
    resize = partial(cv2.resize, dsize=None, fx=scale, fy=scale, interpolation=cv2.INTER_NEAREST)
    sampled = make_contiguous(map_in_stored_orientation(lambda stored: np.atleast_3d(resize(stored)), band))
    return cv2.convertScaleAbs(reduce(cv2.min, cv2.split(sampled)), alpha=255 / white_level)


def _find_text_lines(preview: np.ndarray) -> np.ndarray:
    """Return (n, 4) boxes as left, top, width and height: dense rows of black or white vertical strokes."""
    kernel = np.ones((1, 3), np.uint8)
    brightest, darkest = cv2.dilate(preview, kernel), cv2.erode(preview, kernel)
    contrast = brightest - darkest
    strokes = (darkest <= _MAX_BLACK) & (contrast >= _MIN_BLACK_CONTRAST)
    strokes |= (brightest >= _MIN_WHITE) & (contrast >= _MIN_WHITE_CONTRAST)
    if np.count_nonzero(strokes) < _MIN_LINE_HEIGHT**2:
        return np.empty((0, 4))
    gap = max(9, len(preview) // 5) | 1  # the widest space between words
    lines = cv2.morphologyEx(strokes.view(np.uint8), cv2.MORPH_CLOSE, np.ones((1, gap), np.uint8))
    lines = cv2.morphologyEx(lines, cv2.MORPH_OPEN, np.ones((3, gap), np.uint8))
    contours, _ = cv2.findContours(lines, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    boxes = [box for box in map(cv2.boundingRect, contours) if _is_text_line(strokes, *box)]
    return np.array(boxes).reshape(-1, 4)


def _is_text_line(strokes: np.ndarray, left: int, top: int, width: int, height: int) -> bool:
    """Unlike foliage or a facade, text fills a long box evenly and stops at its top and bottom."""
    if not _MIN_LINE_HEIGHT <= height <= width / _MIN_ASPECT_RATIO:
        return False
    columns = strokes[:, left : left + width]
    inside = columns[top : top + height]
    margin = max(2, height // 4)
    above = columns[max(top - 1 - margin, 0) : max(top - 1, 0)]
    below = columns[top + height + 1 : top + height + 1 + margin]
    if inside.mean() < _MIN_STROKE_DENSITY or inside.any(0).mean() < _MIN_COLUMN_COVERAGE:
        return False
    return all(part.mean() <= _MAX_SURROUNDING_RATIO * inside.mean() for part in (above, below) if part.size)
