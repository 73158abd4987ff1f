"""The Python interface, where one photo's time goes, and what each precision costs and saves."""

import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from benchmarks.measure import MODEL_NAMES, Table, measure_median_seconds, run_in_new_process
from benchmarks.photos import SIZES, create_hazy_jpeg, create_hazy_pixels
from unhaze import Dehazer, images
from unhaze.inference.backend import Backend, create_backend
from unhaze.inference.preprocess import build_working_copy
from unhaze.inference.pytorch.replay import RUNS_BEFORE_RECORDING
from unhaze.model_resolver import resolve_model
from unhaze.options import DEFAULT_MODEL, Precision, RuntimeOptions
from unhaze.threads import limit_library_threads

_PRECISIONS: tuple[Precision, ...] = ("fp32", "bf16", "int8")


def run_benchmark(quick: bool) -> list[Table]:
    sizes = [0.3] if quick else list(SIZES)
    return [_measure_calls(sizes), *run_in_new_process(_measure_on_one_core, sizes)[0]]


def _get_repeat_count(megapixels: float) -> int:
    return 15 if megapixels < 10 else 5


def _measure_calls(sizes: list[float]) -> Table:
    table = Table(
        "One array in Python",
        "The median time of `Dehazer(model)(array)` on 8-bit RGB, called from one thread. "
        "Memory is the whole process's, with torch and the input.",
        ["MP", *(f"`{model}`, {unit}" for model in MODEL_NAMES for unit in ("ms", "peak MB"))],
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        file = Path(temporary_directory, "hazy.npy")
        for megapixels in sizes:
            np.save(file, create_hazy_pixels(*SIZES[megapixels]))
            measured = [
                run_in_new_process(_time_call, model, file, _get_repeat_count(megapixels))
                for model in MODEL_NAMES
            ]
            table.add_row(f"{megapixels}", *(figure for pair in measured for figure in pair))
    return table


def _time_call(model: str, file: Path, repeats: int) -> float:
    dehaze, hazy = Dehazer(model, device="cpu", force=True), np.load(file)
    for _ in range(RUNS_BEFORE_RECORDING + 1):
        dehaze(hazy[:256, :256])
    return 1000 * measure_median_seconds(lambda: dehaze(hazy), repeats)


def _measure_on_one_core(sizes: list[float]) -> list[Table]:
    limit_library_threads(1)
    stages = Table(
        "Where a photo's time goes",
        "Milliseconds of one core for each stage of the default model, timed separately.",
        ["MP", "Decode", "Working copy", "Network", "Transfer", "Encode"],
    )
    backend = create_backend(resolve_model(DEFAULT_MODEL), RuntimeOptions(device="cpu"))
    for megapixels in sizes:
        stages.add_row(f"{megapixels}", *_time_stages(backend, megapixels))

    precisions = Table(
        "Precisions of the bundled models",
        "A 0.3 MP array on one core. PSNR is against the `fp32` result, for the worst of four photos.",
        ["Model", "Precision", "ms", "PSNR, dB"],
    )
    for model in MODEL_NAMES:
        _add_precision_rows(precisions, model)
    return [stages, precisions]


def _time_stages(backend: Backend, megapixels: float) -> list[float]:
    content, size, decoding = (
        create_hazy_jpeg(megapixels),
        backend.config.working_size,
        backend.config.decoding,
    )
    photo = images.decode(content)
    working_copy = build_working_copy(photo.pixels, size, 255)
    maps = backend.predict_correction(working_copy, decoding).maps
    dehazed = replace(photo, pixels=backend.apply_correction(photo.pixels, maps, 255))
    stages = (
        lambda: images.decode(content),
        lambda: build_working_copy(photo.pixels, size, 255),
        lambda: backend.predict_correction(working_copy, decoding),
        lambda: backend.apply_correction(photo.pixels, maps, 255),
        lambda: images.encode(dehazed),
    )
    return [1000 * measure_median_seconds(stage, _get_repeat_count(megapixels)) for stage in stages]


def _add_precision_rows(table: Table, model: str) -> None:
    photos = [create_hazy_pixels(*SIZES[0.3], seed) for seed in range(4)]
    results = {}
    for precision in _PRECISIONS:
        dehaze = Dehazer(model, device="cpu", precision=precision, force=True)
        results[precision] = [dehaze(photo) for photo in photos]
        elapsed = measure_median_seconds(lambda dehaze=dehaze: dehaze(photos[0]))
        psnr = min(map(cv2.PSNR, results[precision], results["fp32"]))
        table.add_row(f"`{model}`", f"`{precision}`", 1000 * elapsed, "" if precision == "fp32" else psnr)
