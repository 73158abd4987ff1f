"""From a working copy to its `Prediction`, by the fastest path for the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from unhaze.inference.estimate import CorrectionMaps, Prediction
from unhaze.inference.pytorch.batching import Batcher
from unhaze.inference.pytorch.cuda import GraphedNetwork
from unhaze.inference.pytorch.devices import create_autocast_context, move_input_to_device
from unhaze.inference.pytorch.replay import Network, TracedNetwork
from unhaze.inference.pytorch.transfer import fit_correction
from unhaze.models.base import Decoding, DehazingModel, Restored
from unhaze.options import Precision

_MAX_GPU_BATCH_SIZE = 32
_MAX_TRACED_PARAMETERS = 20_000_000  # a larger network spends a negligible share of its time in Python


def build_predictor(
    model: DehazingModel, device: torch.device, precision: Precision, decoding: Decoding
) -> Callable[[Tensor], Prediction]:
    """Return a function of one host tensor (1, 3, h, w). On a GPU, concurrent calls run as one batch."""
    network = build_network_function(model, device, precision, decoding)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    if device.type == "cuda":
        network = GraphedNetwork(network, device)
    elif device.type == "cpu" and precision == "fp32" and parameter_count < _MAX_TRACED_PARAMETERS:
        network = TracedNetwork(network)

    def predict_batch(working_copies: list[Tensor]) -> list[Prediction]:
        return [unpack_prediction(packed) for packed in network(torch.cat(working_copies))]

    return Batcher(predict_batch, _MAX_GPU_BATCH_SIZE if device.type == "cuda" else 1)


def build_network_function(
    model: DehazingModel, device: torch.device, precision: Precision, decoding: Decoding
) -> Network:
    """Wrap `model` as a function from one tensor to one tensor, which a trace or a CUDA graph requires."""

    def run_network(working_copies: Tensor) -> Tensor:
        hazy = move_input_to_device(working_copies, device)
        with create_autocast_context(precision, device):
            restored = model(hazy, decoding)
        return pack_prediction(hazy, restored)

    return run_network


def pack_prediction(hazy: Tensor, restored: Restored) -> Tensor:
    """Return float32 (B, planes, h, w, 3): gain, offset and, with a classifier, the probability of haze.

    For a model without a correction head, the maps are fitted to the decoder's output.
    """
    gain, offset = restored.correction or fit_correction(hazy, restored.decoded.float().clamp(0, 1))
    planes = [gain.float(), offset.float()]
    if restored.haze_logit is not None:
        planes.append(restored.haze_logit.float().sigmoid()[:, None, None, None].expand_as(gain))
    return torch.stack([plane.permute(0, 2, 3, 1) for plane in planes], 1)


def unpack_prediction(packed: Tensor) -> Prediction:
    """`packed` is one item of the batch that `pack_prediction` returns."""
    gain, offset, *probability = packed.contiguous().cpu().numpy()
    return Prediction(CorrectionMaps(gain, offset), float(probability[0].flat[0]) if probability else None)
