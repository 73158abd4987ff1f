"""The default model and paper-size IPC on a CUDA device."""

import tempfile
from pathlib import Path

import torch

from benchmarks.dehaze import time_directory
from benchmarks.measure import Table, measure_median_seconds
from benchmarks.paper import build_paper_model, create_paper_photo
from benchmarks.photos import write_photos
from unhaze.inference.engine import Engine
from unhaze.inference.pytorch.tensors import convert_to_tensor
from unhaze.inference.pytorch.tiling import pad_to_multiple
from unhaze.options import RuntimeOptions
from unhaze.threads import count_usable_cores

_TITLE = "On a GPU"


def run_benchmark(quick: bool) -> list[Table]:
    if not torch.cuda.is_available():
        return [Table(_TITLE, "That machine has no CUDA device, so the GPU's speed is unmeasured.", [])]
    table = Table(
        _TITLE,
        f"With one {torch.cuda.get_device_name()}. The directory is timed as on the CPU. "
        "Paper-size IPC has random weights, and is compared with the same model called directly in float32.",
        ["Case", "Measured"],
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        photos = write_photos(
            Path(temporary_directory, "photos"), 2, (5 if quick else 200) * count_usable_cores()
        )
        seconds_per_photo, _ = time_directory(photos, "--device", "cuda")
    table.add_row("`unhaze dehaze`, 2 MP JPEGs a second", 1 / seconds_per_photo)
    table.add_row("Paper-size IPC, times faster than plain float32", _measure_paper_speed_up(quick))
    return [table]


@torch.inference_mode()
def _measure_paper_speed_up(quick: bool) -> float:
    hazy, model = create_paper_photo(quick), build_paper_model()
    engine = Engine(model, RuntimeOptions(device="cuda"))
    image = pad_to_multiple(convert_to_tensor(hazy), model.size_multiple).contiguous().cuda()
    model.cuda()
    eager_seconds = measure_median_seconds(lambda: model(image, model.config.decoding).decoded.cpu())
    return eager_seconds / measure_median_seconds(lambda: engine.dehaze(hazy))
