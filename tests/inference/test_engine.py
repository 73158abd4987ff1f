import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.inference.support import compute_mean_difference, dehaze_pixels, get_engine
from tests.support import create_hazy_scene, create_scene
from unhaze.errors import ConfigError
from unhaze.inference.adjustments import MIN_MEAN_CHANGE, compute_mean_change
from unhaze.inference.engine import Engine
from unhaze.inference.pytorch.batching import Batcher
from unhaze.inference.pytorch.devices import choose_device
from unhaze.model_resolver import resolve_model
from unhaze.models.registry import load_dehazing_model
from unhaze.options import DehazeOptions, RuntimeOptions

HAZY = create_hazy_scene()


@pytest.mark.parametrize("strength", [0.4, 1, 1.7])
@pytest.mark.parametrize("pixels", [HAZY, HAZY[..., :1].repeat(3, 2)], ids=["colour", "grey"])
def test_one_stored_estimate_serves_every_strength(pixels, strength):
    estimate = pickle.loads(pickle.dumps(get_engine().estimate_haze(pixels)))
    result = get_engine().apply_estimate(pixels, estimate, DehazeOptions(strength))
    assert np.array_equal(result.pixels, dehaze_pixels(pixels, strength=strength))
    assert result.haze_removed * 255 == pytest.approx(
        compute_mean_difference(result.pixels, pixels), rel=0.15
    )


def test_only_the_back_end_imports_torch():
    script = "import sys, unhaze.inference.engine, unhaze.inference.depth; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_options_of_one_call_do_not_affect_the_next():
    expected = dehaze_pixels(HAZY)
    options = DehazeOptions(strength=0.5, steps=2, temperature=1)
    fresh_engine = Engine(resolve_model("ipc-fast"), RuntimeOptions("cpu"))
    result = get_engine().dehaze(HAZY, options=options).pixels
    assert np.array_equal(result, fresh_engine.dehaze(HAZY, options=options).pixels)
    assert np.array_equal(dehaze_pixels(HAZY), expected)


def apply_with_probability(probability, **options):
    estimate = replace(get_engine().estimate_haze(HAZY), haze_probability=probability)
    return get_engine().apply_estimate(HAZY, estimate, DehazeOptions(**options))


def test_the_correction_fades_in_linearly_between_the_classifiers_thresholds():
    low, high = (
        get_engine().config.classifier.clear_probability,
        get_engine().config.classifier.hazy_probability,
    )
    for probability in (0, low):
        result = apply_with_probability(probability, strength=2)
        assert result.is_clear
        assert result.pixels is HAZY
    for fraction in (0.001, 0.25, 0.5, 1):
        result = apply_with_probability(low + fraction * (high - low))
        assert not result.is_clear
        assert compute_mean_difference(result.pixels, dehaze_pixels(HAZY, strength=fraction)) < 0.01
    assert np.array_equal(apply_with_probability(1).pixels, dehaze_pixels(HAZY))


@pytest.mark.parametrize("probability", [0, 0.3])
def test_force_applies_the_whole_correction_whatever_the_probability(probability):
    assert np.array_equal(apply_with_probability(probability, force=True).pixels, dehaze_pixels(HAZY))
    assert apply_with_probability(probability, force=True, strength=0).is_clear


def test_the_models_haze_logit_becomes_the_probability(monkeypatch):
    model = load_dehazing_model("ipc-fast")
    forward = type(model).forward
    monkeypatch.setattr(
        type(model),
        "forward",
        lambda *arguments: forward(*arguments)._replace(haze_logit=torch.tensor([-1.0])),
    )
    assert Engine(model).estimate_haze(HAZY).haze_probability == pytest.approx(1 / (1 + np.e))


def test_without_a_classifier_a_small_correction_needs_a_high_strength_or_force():
    engine = get_engine()
    estimate = engine.estimate_haze(HAZY)
    assert estimate.haze_probability is None
    scale = 0.8 * MIN_MEAN_CHANGE / compute_mean_change(estimate.maps, estimate.working_copy)
    faint = replace(estimate, maps=estimate.maps.scale_strength(scale))
    options = [DehazeOptions(), DehazeOptions(strength=1.5), DehazeOptions(force=True)]
    assert [engine.apply_estimate(HAZY, faint, option).is_clear for option in options] == [True, False, False]
    assert not engine.apply_estimate(HAZY, estimate, DehazeOptions(strength=0.01)).is_clear


@pytest.mark.parametrize("render", ["transfer", "decode"])
def test_grey_stored_as_colour_gains_no_tint(render):
    grey = HAZY[..., 1:2]
    result = dehaze_pixels(np.dstack([grey + 2, grey, grey - 3]), render=render)
    assert np.array_equal(result, dehaze_pixels(grey, render=render).repeat(3, 2))
    assert not np.array_equal(result[..., :1], grey)


def test_the_reference_reaches_a_model_that_is_guided_by_it():
    engine = Engine(resolve_model("selfpromer", {"inference": "ground_truth"}), RuntimeOptions("cpu"))
    hazy, options = HAZY.astype(np.uint16) * 257, DehazeOptions(force=True)
    first, second = (engine.dehaze(hazy, None, options, create_scene(seed=seed)).pixels for seed in (0, 1))
    assert not np.array_equal(first, second)
    with pytest.raises(ConfigError, match="transfer"):
        engine.dehaze(HAZY, None, DehazeOptions(render="decode"), create_scene())


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_lower_precision_stays_close(precision):
    assert (
        compute_mean_difference(get_engine(precision=precision).dehaze(HAZY).pixels, dehaze_pixels(HAZY)) < 4
    )


def test_an_unknown_device_is_refused_by_name():
    with pytest.raises(ConfigError, match="device must be"):
        get_engine(device="gpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which CUDA kernels cannot run")
def test_auto_falls_back_to_the_cpu_if_a_visible_gpu_cannot_run_kernels(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.warns(UserWarning, match="using the CPU: cannot use device 'cuda'"):
        assert choose_device("auto").type == "cpu"


def test_queued_calls_share_a_batch_that_is_split_when_memory_runs_out():
    batch_sizes, all_queued = [], threading.Event()

    def negate_numbers(numbers):
        all_queued.wait()
        if len(numbers) > 3:
            raise torch.OutOfMemoryError
        if 5 in numbers:
            raise ValueError("five")
        batch_sizes.append(len(numbers))
        return [-number for number in numbers]

    batcher = Batcher(negate_numbers, 16)
    with ThreadPoolExecutor(12) as pool:
        futures = [pool.submit(batcher, number) for number in range(12)]
        threading.Timer(0.5, all_queued.set).start()
    assert isinstance(futures.pop(5).exception(), ValueError)
    assert [future.result() for future in futures] == [-number for number in range(12) if number != 5]
    assert max(batch_sizes) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ipc", "selfpromer"])
@pytest.mark.parametrize("render", ["transfer", "decode"])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_the_gpu_agrees_with_the_cpu(name, render, precision):
    photos, options = [create_hazy_scene(300, 400, seed) for seed in range(8)], DehazeOptions(render=render)
    expected = [get_engine(name).dehaze(photo, None, options).pixels for photo in photos]
    on_gpu = get_engine(name, "cuda", precision)
    with ThreadPoolExecutor(8) as pool:  # enough calls for graphs to be captured while other threads copy
        results = pool.map(lambda photo: on_gpu.dehaze(photo, None, options), photos * 8)
        for result, pixels in zip(results, expected * 8, strict=True):
            assert compute_mean_difference(result.pixels, pixels) < 4
