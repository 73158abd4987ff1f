"""Conversion of any photo's pixels to 8-bit RGB for display."""

import cv2
import numpy as np

from unhaze.images.orientation import make_contiguous

PREVIEW_SIDE = 2048

_GUTTER_FRACTION = 1 / 200


def convert_to_uint8(samples: np.ndarray) -> np.ndarray:
    if samples.dtype == np.uint16:
        return cv2.convertScaleAbs(samples, alpha=1 / 257).reshape(samples.shape)
    return samples


def to_rgb8(pixels: np.ndarray) -> np.ndarray:
    """Return (H, W, 3) uint8, for training, scoring and previews."""
    pixels = convert_to_uint8(make_contiguous(pixels))
    return pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels


def composite_on_white(pixels: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return `pixels` (H, W, C) composited over a white background with `alpha` (H, W)."""
    white = np.iinfo(pixels.dtype).max
    opacity = alpha[..., None].repeat(pixels.shape[2], 2)
    return white - cv2.multiply(white - pixels, opacity, scale=1 / white).reshape(pixels.shape)


def shrink_to_fit(pixels: np.ndarray, longest_side: int) -> np.ndarray:
    """Reduce (H, W, C) so that no side exceeds `longest_side`. A resizeder image is returned as it is."""
    height, width, channels = pixels.shape
    scale = longest_side / max(height, width)
    if scale >= 1:
        return pixels
    width, height = max(1, round(width * scale)), max(1, round(height * scale))
    resized = cv2.resize(make_contiguous(pixels), (width, height), interpolation=cv2.INTER_AREA)
    return resized.reshape(height, width, channels)


def build_comparison_image(
    before: np.ndarray, after: np.ndarray, longest_side: int = PREVIEW_SIDE
) -> np.ndarray:
    """Join two (H, W, C) images, each reduced to fit, as (H, W, 3) uint8. Panoramas are stacked."""
    first, second = (to_rgb8(shrink_to_fit(pixels, longest_side)) for pixels in (before, after))
    height, width, _ = first.shape
    gap = max(2, round(_GUTTER_FRACTION * max(height, width)))
    axis, gutter = (0, (gap, width, 3)) if width > 2.5 * height else (1, (height, gap, 3))
    return np.concatenate([first, np.full(gutter, 255, np.uint8), second], axis)
