"""Scores and sample images on held-out photos."""

from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from unhaze.data.haze import Pair
from unhaze.evaluation.fidelity import compute_psnr, compute_ssim
from unhaze.inference.engine import Engine
from unhaze.models.base import DehazingModel
from unhaze.options import RuntimeOptions

_MAX_GRID_COLUMNS = 8


class Validation(NamedTuple):
    scores: dict[str, float]
    picture: np.ndarray  # (H, W, 3) uint8


def validate_dehazing(model: DehazingModel, pair: Pair) -> Validation:
    """Through the engine with the model's own defaults: the decoding that users get."""
    engine = Engine(model, RuntimeOptions(device=str(pair.hazy.device), precision="fp32"))
    photos = pair.hazy.permute(0, 2, 3, 1).contiguous().cpu().numpy()
    results = np.stack([engine.dehaze(photo).pixels for photo in photos])
    result = torch.from_numpy(results).permute(0, 3, 1, 2).to(pair.target)
    scores = {
        "psnr": compute_psnr(result, pair.target),
        "ssim": compute_ssim(result, pair.target),
        "hazy_psnr": compute_psnr(pair.hazy, pair.target),
    }
    means = {name: values.mean().item() for name, values in scores.items()}
    return Validation(means, build_image_grid(pair.hazy, result, pair.target))


def build_image_grid(*rows: Tensor) -> np.ndarray:
    """One row for each batch of (B, 1 or 3, H, W) in [0, 1]."""
    cells = torch.stack([row[:_MAX_GRID_COLUMNS].expand(-1, 3, -1, -1) for row in rows])
    return (
        rearrange(cells, "row b c h w -> (row h) (b w) c").clamp(0, 1).mul(255).round().byte().cpu().numpy()
    )
