"""Hugging Face depth models, such as DPT (Ranftl et al., 2021) and Depth Anything V2 (Yang et al., 2024)."""

import json
import os
from types import ModuleType

import torch
from torch import Tensor, nn

from unhaze.errors import MissingExtraError, ModelError, get_first_line
from unhaze.models.depth.config import DepthConfig


class HubDepth(nn.Module):
    """(B, 3, H, W) in [0, 1] to nearness (B, 1, h, w), up to a scale and a shift."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: DepthConfig) -> None:
        super().__init__()
        transformers, settings = _import_transformers(), json.loads(config.hub_config)
        self.network = transformers.AutoModelForDepthEstimation.from_config(
            transformers.AutoConfig.for_model(**settings)
        )
        self.gives_distance = settings["model_type"] in ("zoedepth", "glpn") or (
            settings.get("depth_estimation_type") == "metric"
        )
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(config, name)).view(3, 1, 1), persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        predicted = self.network(pixel_values=(image - self.mean) / self.std).predicted_depth[:, None]
        return 1 / predicted.clamp(min=1e-3) if self.gives_distance else predicted


def read_hub_model(name: str) -> tuple[DepthConfig, dict[str, Tensor]]:
    """Return the config and weights of the `HubDepth` that equals a model on the hub or in a directory."""
    transformers = _import_transformers()
    try:
        network = transformers.AutoModelForDepthEstimation.from_pretrained(name, dtype=torch.float32)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
    except Exception as error:  # the hub client has many exception classes
        raise ModelError(
            f"cannot load the Hugging Face depth model {name}: {get_first_line(error)}"
        ) from error
    normalises = getattr(processor, "do_normalize", False)
    config = DepthConfig(
        size=(processor.size or {}).get("height") or 384,
        hub_config=network.config.to_json_string(use_diff=False),
        mean=tuple(processor.image_mean) if normalises else (0.0, 0.0, 0.0),
        std=tuple(processor.image_std) if normalises else (1.0, 1.0, 1.0),
        keep_aspect_ratio=getattr(processor, "keep_aspect_ratio", False),
        size_multiple=getattr(processor, "ensure_multiple_of", 1),
        store_half=False,
    )
    return config, network.state_dict(prefix="network.")


def _import_transformers() -> ModuleType:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read once, on import
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise MissingExtraError("a Hugging Face depth model", "hub") from error
    transformers.logging.disable_progress_bar()
    return transformers
