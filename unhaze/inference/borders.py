"""Black borders: letterbox bars, a fisheye's round mask, the corners of a rotated frame.

A network takes black pixels as evidence that there is no haze. So the estimate is made from the content
alone, and the border keeps its pixels.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

_PREVIEW_SIDE = 256
# As shares of the white level.
_MAX_BLACK_LEVEL = 0.1  # video black is 16 of 255
_NOISE_MARGIN = 0.04
# As shares of an area.
_MIN_CONTENT_SHARE, _MAX_CONTENT_SHARE = 0.2, 0.995
_MIN_COMPONENT_SHARE = 0.02  # a smaller component is text in the border
_MIN_BLACK_SHARE = 0.8  # of the border
_MIN_SHARP_SHARE = 0.9  # of the content's outline
_MIN_RECTANGLE_SHARE = 0.995  # of the content's bounding box


@dataclass(frozen=True)
class Border:
    content_box: tuple[float, float, float, float]
    """Top, bottom, left and right, as shares of the image's height and width."""
    content_mask: np.ndarray | None
    """uint8 (h, w) that spans the box and is 0 on the border. `None` if the content fills the box."""
    black_threshold: float
    """No sample of a border pixel exceeds this."""

    def crop_content(self, image: np.ndarray) -> np.ndarray:
        """Return a view of the box."""
        (height, width), (top, bottom, left, right) = image.shape[:2], self.content_box
        return image[round(top * height) : round(bottom * height), round(left * width) : round(right * width)]

    def get_content_cells(self, size: int) -> np.ndarray:
        """Return bool (size, size): the cells of the box's working copy that are well inside the content."""
        if self.content_mask is None:
            return np.ones((size, size), bool)
        return (
            cv2.resize(_erode_mask(self.content_mask, 3), (size, size), interpolation=cv2.INTER_NEAREST) > 0
        )

    def correct_content(self, pixels: np.ndarray, correct: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return a copy of `pixels` in which `correct` has been applied to the content only."""
        original = self.crop_content(pixels)
        corrected = correct(original)
        if self.content_mask is not None:
            # The mask is coarse, so near its outline a pixel's own value decides.
            inner, outer = (
                cv2.resize(mask, original.shape[1::-1], interpolation=cv2.INTER_NEAREST)
                for mask in (_erode_mask(self.content_mask, 3), 1 - _erode_mask(1 - self.content_mask, 3))
            )
            is_border = (outer == 0) | ((inner == 0) & (_get_brightness(original) <= self.black_threshold))
            np.copyto(corrected, original, where=is_border[..., None])
        result = pixels.copy(order="K")
        self.crop_content(result)[...] = corrected
        return result


def find_border(pixels: np.ndarray, white_level: float) -> Border | None:
    """Find a black area around convex content with a sharp outline. A night sky has no such outline."""
    corner_levels = _get_brightness(pixels[[0, 0, -1, -1], [0, -1, 0, -1]])
    black_corners = corner_levels[corner_levels <= _MAX_BLACK_LEVEL * white_level]
    if len(black_corners) < 2 or min(pixels.shape[:2]) < 32:
        return None
    threshold = float(np.median(black_corners)) + _NOISE_MARGIN * white_level
    rows, columns = (
        np.linspace(0, side - 1, min(side, _PREVIEW_SIDE)).round().astype(int) for side in pixels.shape[:2]
    )
    preview = _get_brightness(pixels[rows[:, None], columns])
    hull = _fill_convex_hull(preview > threshold)
    if not _MIN_CONTENT_SHARE <= hull.mean() <= _MAX_CONTENT_SHARE:
        return None
    outline = _erode_mask(hull, 2) > _erode_mask(hull, 3)
    is_sharp = (
        outline.any()
        and (preview[outline] > threshold + _NOISE_MARGIN * white_level).mean() >= _MIN_SHARP_SHARE
    )
    if not is_sharp or (preview[hull == 0] <= threshold).mean() < _MIN_BLACK_SHARE:
        return None

    left, top, width, height = cv2.boundingRect(hull)
    box = slice(top, top + height), slice(left, left + width)
    if hull[box].mean() >= _MIN_RECTANGLE_SHARE:
        vertical = _find_exact_span(pixels, rows, box[0], columns[box[1]], threshold)
        horizontal = _find_exact_span(pixels.swapaxes(0, 1), columns, box[1], rows[box[0]], threshold)
        return Border((*vertical, *horizontal), None, threshold)
    # One more sample on each side, since the content may end anywhere between two samples.
    top, bottom = max(top - 1, 0), min(top + height + 1, len(rows))
    left, right = max(left - 1, 0), min(left + width + 1, len(columns))
    content_box = (top / len(rows), bottom / len(rows), left / len(columns), right / len(columns))
    return Border(content_box, hull[top:bottom, left:right], threshold)


def _get_brightness(pixels: np.ndarray) -> np.ndarray:
    """Return the maximum over the last axis, many times faster than `max` does for so short an axis."""
    return np.maximum(np.maximum(pixels[..., 0], pixels[..., pixels.shape[-1] // 2]), pixels[..., -1])


def _erode_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """The image's own edges do not erode it."""
    return cv2.erode(mask, np.ones((2 * radius + 1,) * 2, np.uint8))


def _fill_convex_hull(is_content: np.ndarray) -> np.ndarray:
    """Return the uint8 mask of the convex hull of the large components."""
    opened = cv2.morphologyEx(is_content.astype(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))
    contours, _ = cv2.findContours(opened, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    large = [
        contour for contour in contours if cv2.contourArea(contour) >= _MIN_COMPONENT_SHARE * opened.size
    ]
    hull = np.zeros_like(opened)
    if large:
        cv2.fillConvexPoly(hull, cv2.convexHull(np.concatenate(large)), (1,))
    return hull


def _find_exact_span(
    pixels: np.ndarray, rows: np.ndarray, span: slice, columns: np.ndarray, threshold: float
) -> tuple[float, float]:
    """Refine `span`, an index range of the sampled `rows`, to the exact rows, as shares of the height."""
    first, last = rows[max(span.start - 1, 0)], rows[min(span.stop, len(rows) - 1)]
    is_content = (_get_brightness(pixels[first : last + 1, columns[::4]]) > threshold).mean(1) > 0.5
    top, bottom = first + is_content.argmax(), last + 1 - is_content[::-1].argmax()
    return float(top / len(pixels)), float(bottom / len(pixels))
