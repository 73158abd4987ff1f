"""Reading and cropping one example."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unhaze import images
from unhaze.config import require_positive
from unhaze.data.corpus import Example
from unhaze.data.rng import PerSampleRng
from unhaze.errors import ConfigError, ImageError
from unhaze.storage import Location

LABEL_SCALE = 65535


@dataclass(frozen=True)
class DataConfig:
    size: int = 256
    """The side of a training crop."""
    crop: Literal["patch", "scene", "device"] = "patch"
    """A `patch` is near the photo's own resolution. A `scene` is most of the photo, resized to a square.
    `device` is a `scene` crop that is sampled on the training device, which keeps a GPU supplied."""
    min_extent: float = 0.55
    """The smallest fraction of each side that a `scene` or `device` crop covers."""
    sharpen_depth: bool = False
    """Align the depth maps' edges with the photo's."""
    haze_free_share: float = 0.0
    """The fraction of samples from `haze-free/`, if the data has it."""
    unpaired_share: float = 0.0
    """The fraction of samples from `hazy-unpaired/`, if the data has it."""
    held_out_share: float = 0.06
    validation_images: int = 32

    def __post_init__(self) -> None:
        require_positive(self, "size", "min_extent", "validation_images")
        shares = (self.haze_free_share, self.unpaired_share)
        if min(shares) < 0 or sum(shares) >= 1:
            raise ConfigError(
                f"haze_free_share and unpaired_share must be 0 or more and sum to under 1: {shares}"
            )


class Scene(NamedTuple):
    """Arrays of one height and width."""

    image: np.ndarray  # (H, W, 3) uint8
    labels: np.ndarray  # (H, W, 2) uint16: nearness and sky, from 0 to LABEL_SCALE
    hazy: np.ndarray  # (H, W, 3) uint8; `image` itself unless the example is a pair


def read_scene(example: Example, config: DataConfig) -> Scene:
    image = _read_rgb(example.image)
    hazy = _read_rgb(example.hazy) if example.hazy else image
    if hazy.shape != image.shape:
        raise ImageError(f"its hazy twin {example.hazy} has another size")
    if config.crop != "patch":  # crops need no more resolution, and smaller scenes fit in the cache
        side = round(config.size * (1.25 if config.crop == "device" else max(2, 1 / config.min_extent)))
        image = cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)
        hazy = cv2.resize(hazy, (side, side), interpolation=cv2.INTER_AREA) if example.hazy else image

    size = image.shape[1::-1]
    vertical_ramp = np.linspace(0, 1, len(image), dtype=np.float32)[:, None]
    nearness = cv2.resize(_read_map(example.depth) if example.depth else vertical_ramp, size)
    if config.sharpen_depth:
        nearness = _align_edges(nearness, image)
    if example.sky:
        sky = cv2.resize(_read_map(example.sky), size)
    elif example.depth:  # far and bright; the brightness gives the mask the photo's own edges
        sky = ((0.14 - nearness) / 0.1).clip(0, 1) * (image.max(2) / 64 - 1).clip(0, 1)
    else:
        sky = np.zeros_like(nearness)
    return Scene(image, (np.dstack([nearness, sky]) * LABEL_SCALE).round().astype(np.uint16), hazy)


def crop_scene(scene: Scene, config: DataConfig, generator: np.random.Generator) -> Scene:
    """Return a random square crop, mirrored with probability 0.5."""
    shape = np.array(scene.image.shape[:2])
    if config.crop == "scene":
        extent = shape * generator.uniform(min(config.min_extent, 1), 1, 2)
    else:
        extent = np.full(2, min(config.size * generator.uniform(1, 2), *shape))
    height, width = np.maximum(extent.astype(int), 1)
    top, left = generator.integers(shape - (height, width) + 1)
    step = generator.choice([1, -1])
    crops = (layer[top : top + height, left : left + width] for layer in scene)
    size = (config.size, config.size)
    return Scene(*(cv2.resize(crop, size, interpolation=cv2.INTER_AREA)[:, ::step] for crop in crops))


def crop_batch(planes: Tensor, config: DataConfig, rng: PerSampleRng) -> Tensor:
    """Return a random, possibly mirrored crop of each sample of (B, C, H, W) in [0, 1]."""
    # The upper bound is above 1 so that some crops span a whole side, as inference does.
    extent = rng.sample_uniform(min(config.min_extent, 1), 1.08, (1, 1, 2)).clamp(max=1)
    centre = (1 - extent) * rng.sample_uniform(-1, 1, (1, 1, 2))
    axis = (2 * torch.arange(config.size, device=planes.device) + 1) / config.size - 1
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1) * extent + centre
    grid = torch.where(rng.sample_bernoulli(0.5), grid.flip(2), grid)
    return F.grid_sample(planes, grid, "bicubic", "border", align_corners=False).clamp_(0, 1)


def _read_rgb(file: Location) -> np.ndarray:
    return images.to_rgb8(images.decode(file.read()).pixels)


def _read_map(file: Location) -> np.ndarray:
    stored = images.decode(file.read()).pixels[..., 0]
    return stored.astype(np.float32) / np.iinfo(stored.dtype).max


def _align_edges(nearness: np.ndarray, photo: np.ndarray) -> np.ndarray:
    """A guided filter (He et al., 2010) with the colour photo as its guide, fitted at 64 px."""
    guide = photo.astype(np.float32) / 255

    def compute_coarse_mean(values: np.ndarray) -> np.ndarray:
        small = cv2.resize(values.reshape(*nearness.shape, -1), (64, 64), interpolation=cv2.INTER_AREA)
        return cv2.blur(small, (7, 7)).reshape(64, 64, *values.shape[2:])

    colour = compute_coarse_mean(guide)
    colour_covariance = np.stack(
        [compute_coarse_mean(guide * guide[..., [c]]) - colour * colour[..., [c]] for c in range(3)], -1
    )
    inverse = np.linalg.inv(colour_covariance + 2e-3 * np.eye(3, dtype=np.float32))
    for _ in range(2):
        level = compute_coarse_mean(nearness)
        covariance = compute_coarse_mean(guide * nearness[..., None]) - colour * level[..., None]
        slope = np.einsum("hwij,hwj->hwi", inverse, covariance)
        line = np.dstack([slope, level - (slope * colour).sum(-1)])
        line = cv2.resize(cv2.blur(line, (5, 5)), nearness.shape[::-1])
        nearness = ((line[..., :3] * guide).sum(-1) + line[..., 3]).clip(0, 1)
    return nearness
