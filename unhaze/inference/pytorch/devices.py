"""Choosing a device and a precision, and preparing a model for them."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from unhaze.errors import ConfigError, DeviceError, get_first_line
from unhaze.inference.pytorch.onednn import use_onednn
from unhaze.options import Precision

Model = TypeVar("Model", bound=nn.Module)

_HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if _can_run_cuda_kernels() else "cpu")
    if name.partition(":")[0] not in ("cpu", "cuda"):
        raise ConfigError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    try:
        return torch.ones(1, device=name).device  # fails on a GPU that this build of torch has no kernels for
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(f"cannot use device {name!r}: {get_first_line(error)}") from None


def _can_run_cuda_kernels() -> bool:
    """`torch.cuda.is_available` is also true for a GPU that this build of torch has no kernels for."""
    if not torch.cuda.is_available():
        return False
    try:
        choose_device("cuda")
    except ConfigError as error:
        warnings.warn(f"using the CPU: {error}", stacklevel=1)
        return False
    return True


def choose_precision(precision: Precision, device: torch.device) -> Precision:
    if precision == "int8" and device.type != "cpu":
        raise ConfigError("precision int8 runs on the CPU only; use fp16 or bf16 on a GPU")
    if precision == "auto":
        return "fp16" if device.type == "cuda" else "fp32"
    return precision


def prepare_model(model: Model, device: torch.device, precision: Precision) -> Model:
    """Return a copy of `model` on `device`, for inference only."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    model = model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if precision == "int8":
        _quantize_linear_layers(model)
    if device.type == "cpu" and precision not in _HALF_DTYPES:
        use_onednn(model)
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # other streams will read the weights
    return model


def _quantize_linear_layers(model: nn.Module) -> None:
    with warnings.catch_warnings(action="ignore"):  # deprecated, but its successor is slow unless compiled
        from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic

        quantize_dynamic(model, {nn.Linear: per_channel_dynamic_qconfig}, inplace=True)


def create_autocast_context(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _HALF_DTYPES.get(precision), enabled=precision in _HALF_DTYPES)


def move_input_to_device(image: Tensor, device: torch.device) -> Tensor:
    return image.to(device).contiguous(memory_format=torch.channels_last)


@contextmanager
def translate_torch_errors() -> Iterator[None]:
    """Raise `MemoryError` for a failed allocation, and `DeviceError` for a failed GPU."""
    try:
        yield
    except torch.AcceleratorError as error:
        raise DeviceError(f"the GPU failed: {get_first_line(error)}") from error
    except RuntimeError as error:
        # torch has an exception class for the GPU's allocator only.
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise MemoryError(get_first_line(error)) from None
        raise
