"""IPC-Dehaze at the paper's size on a CPU. Time does not depend on the weights, so they are random."""

import time

import cv2
import numpy as np
import torch

from benchmarks.measure import Table, measure_median_seconds, run_in_new_process
from benchmarks.photos import create_hazy_pixels
from unhaze.inference.engine import Engine
from unhaze.models.ipc.config import IPCConfig
from unhaze.models.ipc.model import IPCDehaze
from unhaze.options import Precision, RuntimeOptions

# The time of the authors' script for the same photo size and steps, in matrix products.
_AUTHORS_UNITS = 960
_PRECISIONS: tuple[Precision, ...] = ("fp32", "int8")


def build_paper_model() -> IPCDehaze:
    torch.manual_seed(0)
    return IPCDehaze(IPCConfig()).eval()


def create_paper_photo(quick: bool) -> np.ndarray:
    return create_hazy_pixels(32, 32) if quick else create_hazy_pixels(600, 400)


def run_benchmark(quick: bool) -> list[Table]:
    hazy, matrix = create_paper_photo(quick), torch.rand(2048, 2048)
    product_seconds = measure_median_seconds(lambda: matrix @ matrix, 1 if quick else 9)
    table = Table(
        "Paper-size IPC",
        f"One {hazy.shape[1]} x {hazy.shape[0]} photo at 8 steps, with random weights. The unit is one "
        f"float32 product of two 2048 x 2048 matrices in torch, which took {product_seconds:.3f} s. "
        f"The authors' script took {_AUTHORS_UNITS} such units for 600 x 400; "
        "this benchmark does not run it.",
        ["Precision", "Seconds", "Units", "Speed-up on the authors'", "PSNR to `fp32`, dB", "Peak MB"],
    )
    results = {}
    for precision in _PRECISIONS:
        (elapsed, results[precision]), peak_megabytes = run_in_new_process(_time_photo, hazy, precision)
        units = elapsed / product_seconds
        psnr = "" if precision == "fp32" else cv2.PSNR(results[precision], results["fp32"])
        table.add_row(f"`{precision}`", elapsed, units, _AUTHORS_UNITS / units, psnr, peak_megabytes)
    return [table]


def _time_photo(hazy: np.ndarray, precision: Precision) -> tuple[float, np.ndarray]:
    engine = Engine(build_paper_model(), RuntimeOptions(device="cpu", precision=precision))
    start_time = time.perf_counter()
    pixels = engine.dehaze(hazy).pixels
    return time.perf_counter() - start_time, pixels
