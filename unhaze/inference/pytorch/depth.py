"""Runs a depth estimator with PyTorch."""

import numpy as np
import torch

from unhaze.inference.pytorch.devices import (
    choose_device,
    choose_precision,
    create_autocast_context,
    move_input_to_device,
    prepare_model,
    translate_torch_errors,
)
from unhaze.inference.pytorch.tensors import convert_to_tensor
from unhaze.models.depth.loading import load_depth_estimator
from unhaze.models.weights import ModelName, StoredModel


class TorchDepthBackend:
    def __init__(self, model: ModelName | StoredModel, device: str) -> None:
        self._device = choose_device(device)
        self._precision = choose_precision("auto", self._device)
        self._model = prepare_model(load_depth_estimator(model), self._device, self._precision)
        self.config = self._model.config

    @translate_torch_errors()
    @torch.inference_mode()
    def predict_nearness(self, working_copy: np.ndarray) -> np.ndarray:
        """Map float32 (h, w, 3) to float32 (h, w), both in [0, 1]."""
        image = move_input_to_device(convert_to_tensor(working_copy), self._device)
        with create_autocast_context(self._precision, self._device):
            return self._model(image)[0, 0].cpu().numpy()
