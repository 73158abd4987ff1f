"""Each faster way of running a model must give what the eager one gives."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import lru_cache

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import create_hazy_scene
from unhaze.inference.engine import Engine
from unhaze.inference.estimate import CorrectionMaps
from unhaze.inference.preprocess import build_working_copy
from unhaze.inference.pytorch.cuda import GraphedNetwork, TensorRecorder
from unhaze.inference.pytorch.devices import move_input_to_device, prepare_model
from unhaze.inference.pytorch.predictor import build_network_function
from unhaze.inference.pytorch.replay import TracedNetwork
from unhaze.inference.pytorch.tensors import convert_to_tensor
from unhaze.inference.pytorch.transfer import apply_correction
from unhaze.models.registry import load_dehazing_model
from unhaze.options import RuntimeOptions

CPU, CUDA, META = (torch.device(name) for name in ("cpu", "cuda", "meta"))

for_bundled_models = pytest.mark.parametrize("name", ["ipc", "ipc-fast", "selfpromer"])


def build_network(name, device):
    model = prepare_model(load_dehazing_model(name), device, "fp32")
    return build_network_function(model, device, "fp32", model.config.decoding)


def create_working_copies(name, count):
    size = load_dehazing_model(name).config.working_size
    return [
        convert_to_tensor(build_working_copy(create_hazy_scene(seed=seed), size, 255))
        for seed in range(count)
    ]


@torch.inference_mode()
def test_a_prepared_model_computes_the_same_and_does_not_modify_the_original():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.Linear(256, 256), nn.Linear(256, 256, bias=False))
    image = torch.rand(2, 3, 10, 512)
    prepared = prepare_model(model, CPU, "fp32")
    torch.testing.assert_close(prepared(move_input_to_device(image, CPU)), model(image))
    assert prepared.state_dict().keys() == model.state_dict().keys()
    assert model.training
    assert [type(layer) for layer in model] == [nn.Conv2d, nn.Linear, nn.Linear]


@for_bundled_models
@torch.inference_mode()
def test_the_bundled_models_are_traced_with_identical_results(name):
    eager = build_network(name, CPU)
    traced = TracedNetwork(eager)
    for copy in create_working_copies(name, 6):
        assert torch.equal(traced(copy), eager(copy))
    assert traced.trace is not None


@pytest.mark.parametrize(
    "network",
    [
        pytest.param(lambda batch: batch * batch.mean().item(), id="a value would be baked in"),
        pytest.param(lambda batch: batch * round(batch.shape[0] / 3, 1), id="the tracer fails"),
    ],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_network_that_cannot_be_traced_runs_eagerly(network):
    traced = TracedNetwork(network)
    for level in range(1, 7):
        batch = torch.full((2, 2), level / 7)
        assert torch.equal(traced(batch), network(batch))
    assert traced.trace is None


def test_threads_get_the_same_pixels_before_during_and_after_the_trace():
    engine, hazy = Engine(load_dehazing_model("ipc-fast"), RuntimeOptions(device="cpu")), create_hazy_scene()
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(engine.dehaze, [hazy] * 24)
    assert not first.is_clear
    assert all(np.array_equal(first.pixels, other.pixels) for other in others)


class HostAccessRecorder(TorchDispatchMode):
    """Records the operations that take an array from the host."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(tensor.is_cpu and tensor.dim() for tensor in tensors):
            self.operations.append(operation)
        return operation(*args, **kwargs or {})


@for_bundled_models
def test_a_warm_model_reads_no_host_tensor_so_a_cuda_graph_can_capture_it(name, monkeypatch):
    """The meta device holds no values, so reading one raises."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which it does not support
    model = prepare_model(load_dehazing_model(name), META, "fp32")
    batch = torch.cat(create_working_copies(name, 2)).to(META)
    model(batch, model.config.decoding)
    with HostAccessRecorder() as recorder:
        model(batch, model.config.decoding)
    assert recorder.operations == []


def test_the_recorder_finds_cached_tensors_and_drops_temporary_ones():
    table = lru_cache(lambda: torch.ones(3))
    with TensorRecorder() as recorder:
        torch.cat([table(), torch.zeros(2) + 1])
    assert [id(tensor) for tensor in recorder.alive.values()] == [id(table())]


@pytest.mark.gpu
@for_bundled_models
@torch.inference_mode()
def test_a_cuda_graph_gives_what_the_network_gives_for_every_batch_size(name):
    eager, photos = build_network(name, CUDA), create_working_copies(name, 8)
    graphed = GraphedNetwork(eager, CUDA)
    for start in range(4):
        for count in (1, 3, 4):
            batch = torch.cat(photos[start : start + count])
            assert (graphed(batch) - eager(batch).cpu()).abs().mean() < 0.01
    assert all(graphed.recordings[size] is not None for size in (1, 4))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 65535), (np.float32, 1)])
@pytest.mark.parametrize("shape", [(1, 1, 3), (301, 203, 1), (2000, 3000, 3)])
def test_the_transfer_on_a_gpu_equals_that_on_the_cpu(dtype, white, shape):
    random = np.random.default_rng(0)
    pixels = (random.random(shape) * white).astype(dtype)
    gain, offset = random.random((2, 16, 16, 3), np.float32)
    maps = CorrectionMaps(1 + gain, -0.5 * offset)
    difference = apply_correction(pixels, maps, white, CUDA).astype(float) - apply_correction(
        pixels, maps, white
    )
    assert np.abs(difference).max() <= (1e-4 if dtype == np.float32 else 1)
