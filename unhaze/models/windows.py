"""Means and maxima over the square window around each pixel, clipped to the image.

On a CPU, torch's pooling is vectorised only across channels. For a few planes, combining shifted copies
along each axis in turn is about eight times faster.
"""

from collections.abc import Callable
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_local_mean(planes: Tensor, size: int = 3) -> Tensor:
    """(B, C, H, W) in and out; `size` is odd."""
    return _reduce_windows(planes, size, torch.add, 0) / _reduce_windows(
        torch.ones_like(planes[:1, :1]), size, torch.add, 0
    )


def compute_local_max(planes: Tensor, size: int) -> Tensor:
    return _reduce_windows(planes, size, torch.maximum, -torch.inf)


def _reduce_windows(
    planes: Tensor, size: int, pair: Callable[[Tensor, Tensor], Tensor], outside: float
) -> Tensor:
    planes = F.pad(planes, (size // 2,) * 4, value=outside)
    for axis in (2, 3):
        length = planes.shape[axis] - size + 1
        planes = reduce(pair, (planes.narrow(axis, start, length) for start in range(size)))
    return planes
