"""CUDA streams, so that copies overlap with kernels, and CUDA graphs, so that a pass is one launch."""

import threading
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unhaze.inference.pytorch.replay import RUNS_BEFORE_RECORDING, Network

_thread_state = threading.local()
# Only one graph may be captured at a time. Graphs share scratch memory, so replays hold the lock too.
_graph_lock = threading.Lock()


def use_thread_stream(device: torch.device) -> AbstractContextManager[Any]:
    """Select the calling thread's own CUDA stream, so that its copies overlap with other threads' kernels.

    Tensors pass between threads only through the host, so the streams need no synchronisation.
    """
    if device.type != "cuda":
        return nullcontext()
    streams = vars(_thread_state)
    if str(device) not in streams:
        streams[str(device)] = torch.cuda.Stream(device)
    return torch.cuda.stream(streams[str(device)])


def upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Return float32 on `device`. A GPU receives the samples in their own dtype, from pinned memory."""
    if device.type != "cuda":
        return torch.from_numpy(array.astype(np.float32, order="C")).to(device)
    pinned = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
    pinned.numpy()[...] = array
    return pinned.to(device, non_blocking=True).float()


def download_tensor(values: Tensor, target: np.ndarray) -> None:
    """Copy `values` into `target`. They are truncated to its dtype, not rounded."""
    if values.is_cuda:
        narrow = values.to(getattr(torch, target.dtype.name))
        values = torch.empty(narrow.shape, dtype=narrow.dtype, pin_memory=True).copy_(narrow)
    target[...] = values.cpu().numpy()  # NumPy converts four times faster than torch


class TensorRecorder(TorchFunctionMode):
    """Records the tensors passed to torch functions. `alive` holds those that are still referenced."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            for value in argument if isinstance(argument, list | tuple) else [argument]:
                if isinstance(value, Tensor):
                    self.alive[id(value)] = value
        return function(*args, **kwargs or {})


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    outputs: Tensor
    referenced_tensors: list[Tensor]
    """A graph holds raw pointers, so a cache must not free the masks and tables that it reads."""


class GraphedNetwork:
    """Runs a batch from the host on a GPU and brings the result back. Every image must have one shape.

    A small network's hundreds of kernels take far longer to launch than to run. So they are recorded
    as a CUDA graph, one for each batch size up to the next power of two, and launched with one call.
    """

    def __init__(self, network: Network, device: torch.device) -> None:
        self._network, self._device = network, device
        self._run_counts: Counter[int] = Counter()
        self.recordings: dict[int, _Recording | None] = {}

    def __call__(self, batch: Tensor) -> Tensor:
        count = len(batch)
        size = 1 << (count - 1).bit_length()
        with use_thread_stream(self._device), _graph_lock:
            batch = batch.pin_memory().to(self._device, non_blocking=True)
            self._run_counts[size] += 1
            if self._run_counts[size] > RUNS_BEFORE_RECORDING and size not in self.recordings:
                self.recordings[size] = self._capture_graph(batch[:1].repeat(size, 1, 1, 1))
            if (recording := self.recordings.get(size)) is None:
                return self._network(batch).cpu()
            recording.inputs[:count] = batch
            recording.graph.replay()
            return recording.outputs[:count].cpu()

    def _capture_graph(self, inputs: Tensor) -> _Recording | None:
        """Return `None` if the network synchronises with the host, or memory runs out."""
        # torch allocates streams from one small pool per priority; no other thread may share this one.
        stream = torch.cuda.Stream(self._device, priority=-1)
        stream.wait_stream(torch.cuda.current_stream())
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.stream(stream):
                self._network(inputs)  # cuBLAS and cuDNN initialise for each thread and stream
                with (
                    torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
                    TensorRecorder() as recorder,
                ):
                    outputs = self._network(inputs)
        except RuntimeError:
            return None
        finally:
            stream.synchronize()
        return _Recording(graph, inputs, outputs, list(recorder.alive.values()))
