"""Runs a dehazing model with PyTorch, on a CPU or a CUDA device."""

import threading
from collections.abc import Iterator
from contextlib import nullcontext
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from unhaze.errors import ConfigError
from unhaze.inference.estimate import CorrectionMaps, Prediction
from unhaze.inference.pytorch.devices import (
    choose_device,
    choose_precision,
    create_autocast_context,
    move_input_to_device,
    prepare_model,
    translate_torch_errors,
)
from unhaze.inference.pytorch.predictor import build_predictor, pack_prediction, unpack_prediction
from unhaze.inference.pytorch.tensors import convert_to_pixels, convert_to_tensor
from unhaze.inference.pytorch.tiling import fits_in_one_tile, match_tone, pad_to_multiple, run_tiled
from unhaze.inference.pytorch.transfer import apply_correction
from unhaze.models.base import Decoding, DehazingModel, Restored
from unhaze.models.ipc.model import IPCDehaze
from unhaze.models.registry import load_dehazing_model
from unhaze.models.weights import StoredModel
from unhaze.options import RuntimeOptions


class TorchBackend:
    """Implements `unhaze.inference.backend.Backend`."""

    def __init__(self, model: StoredModel | DehazingModel, runtime: RuntimeOptions) -> None:
        self._device = choose_device(runtime.device)
        self._precision = choose_precision(runtime.precision, self._device)
        module = load_dehazing_model(model) if isinstance(model, StoredModel) else model
        self._model = prepare_model(module, self._device, self._precision)
        self.config, self.device_type = module.config, self._device.type
        # Concurrent full-size passes would be no faster on a GPU, and their memory would add up.
        self._device_lock = nullcontext() if self.device_type == "cpu" else threading.Lock()
        # Calls with the same `Decoding` share a predictor, with its batches and its recorded graphs.
        self._get_predictor = lru_cache(8)(
            partial(build_predictor, self._model, self._device, self._precision)
        )

    @translate_torch_errors()
    @torch.inference_mode()
    def predict_correction(
        self, working_copy: np.ndarray, decoding: Decoding, reference: np.ndarray | None = None
    ) -> Prediction:
        if reference is None:
            return self._get_predictor(decoding)(convert_to_tensor(working_copy))
        hazy, guide = (self._upload_image(convert_to_tensor(image)) for image in (working_copy, reference))
        with create_autocast_context(self._precision, self._device):
            restored = self._model(hazy, decoding, guide)
        return unpack_prediction(pack_prediction(hazy, restored)[0])

    @translate_torch_errors()
    @torch.inference_mode()
    def apply_correction(self, pixels: np.ndarray, maps: CorrectionMaps, white_level: float) -> np.ndarray:
        return apply_correction(pixels, maps, white_level, self._device)

    @translate_torch_errors()
    @torch.inference_mode()
    def decode_pixels(
        self, pixels: np.ndarray, decoding: Decoding, strength: float, white_level: float
    ) -> np.ndarray:
        def decode_tile(tile: Tensor) -> Tensor:
            with self._device_lock, create_autocast_context(self._precision, self._device):
                hazy = self._upload_image(tile)
                return torch.lerp(hazy, self._model(hazy, decoding).decoded.float(), strength).cpu()

        multiple, max_pixels = self._model.size_multiple, self._model.max_pixels
        decoded = run_tiled(decode_tile, pixels, multiple, max_pixels, white_level)
        if fits_in_one_tile(pixels, multiple, max_pixels):
            return decoded
        return match_tone(decode_tile, pixels, decoded, multiple, white_level)

    def check_stepwise(self) -> None:
        self._get_stepwise_model()

    @torch.inference_mode()
    def trace_corrections(
        self, working_copy: np.ndarray, decoding: Decoding
    ) -> Iterator[tuple[Prediction, np.ndarray]]:
        for hazy, restored, token_mask in self._trace_model(convert_to_tensor(working_copy), decoding):
            yield unpack_prediction(pack_prediction(hazy, restored)[0]), token_mask

    @torch.inference_mode()
    def trace_decoded_pixels(
        self, pixels: np.ndarray, decoding: Decoding, strength: float, white_level: float
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        height, width, _ = pixels.shape
        if height * width > self._model.max_pixels:
            raise ConfigError(
                f"steps are saved for at most {self._model.max_pixels} pixels; use --render transfer"
            )
        for hazy, restored, token_mask in self._trace_model(convert_to_tensor(pixels, white_level), decoding):
            blended = torch.lerp(hazy, restored.decoded.float(), strength)[..., :height, :width]
            yield convert_to_pixels(blended, pixels, white_level), token_mask

    def _trace_model(
        self, image: Tensor, decoding: Decoding
    ) -> Iterator[tuple[Tensor, Restored, np.ndarray]]:
        """Yield the padded input, each step's output, and its token mask at the size of `image`."""
        model = self._get_stepwise_model()
        hazy = self._upload_image(pad_to_multiple(image, model.size_multiple))
        with translate_torch_errors(), create_autocast_context(self._precision, self._device):
            steps = list(model.trace(hazy, decoding))
        for restored, mask in steps:
            factor = hazy.shape[-1] // mask.shape[-1]
            token_mask = mask[0].repeat_interleave(factor, 0).repeat_interleave(factor, 1)
            yield hazy, restored, token_mask[: image.shape[2], : image.shape[3]].cpu().numpy()

    def _get_stepwise_model(self) -> IPCDehaze:
        if not isinstance(self._model, IPCDehaze):
            raise ConfigError("only IPC models decode step by step")
        return self._model

    def _upload_image(self, image: Tensor) -> Tensor:
        return move_input_to_device(image, self._device)
