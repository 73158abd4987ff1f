"""Conversion between arrays (H, W, 1 or 3) of any sample type and tensors (1, 3, H, W) in [0, 1]."""

import numpy as np
import torch
from torch import Tensor

from unhaze.inference.preprocess import get_dtype_white_level


def convert_to_tensor(pixels: np.ndarray, white_level: float | None = None) -> Tensor:
    """The default `white_level` is that of the dtype."""
    values = torch.from_numpy(pixels.astype(np.float32)).div_(
        white_level or get_dtype_white_level(pixels.dtype)
    )
    return values.permute(2, 0, 1).expand(3, -1, -1)[None]


def convert_to_pixels(image: Tensor, like: np.ndarray, white_level: float | None = None) -> np.ndarray:
    """Return an array with the channel count and dtype of `like`."""
    values = image[0].permute(1, 2, 0).float().clamp(0, 1)
    if like.shape[2] == 1:
        values = values.mean(2, keepdim=True)
    if like.dtype.kind == "u":
        values = (values * (white_level or get_dtype_white_level(like.dtype))).round()
    return values.cpu().numpy().astype(like.dtype, order="C")
