"""The time from launch to exit for one photo."""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import MODEL_NAMES, UNHAZE, Table, run_command
from benchmarks.photos import write_photos

_HELP, _TORCH = "`unhaze --help`", '`python -c "import torch"`'


def run_benchmark(quick: bool) -> list[Table]:
    table = Table(
        "Start-up",
        "The median time from launch to exit, with the libraries in the page cache. The photo has 2 MP.",
        ["Command", "Seconds", "Seconds more than torch"],
    )
    times: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        (photo,) = write_photos(Path(temporary_directory, "photos"), 2, 1)
        for attempt in range(1 if quick else 5):  # interleaved, so that load affects all alike
            commands = {_HELP: [*UNHAZE, "--help"], _TORCH: [sys.executable, "-c", "import torch"]}
            for model in MODEL_NAMES:
                options = [
                    "-o",
                    f"{temporary_directory}/{model}-{attempt}",
                    "--model",
                    model,
                    "--device",
                    "cpu",
                ]
                commands[f"`unhaze dehaze` on one photo, `{model}`"] = [
                    *UNHAZE,
                    "dehaze",
                    str(photo),
                    *options,
                ]
            for label, command in commands.items():
                times.setdefault(label, []).append(run_command(*command).seconds)

    medians = {label: statistics.median(runs) for label, runs in times.items()}
    help_seconds, torch_seconds = medians.pop(_HELP), medians.pop(_TORCH)
    table.add_row(_HELP, help_seconds, "")
    table.add_row(_TORCH, torch_seconds, "")
    for label, elapsed in medians.items():
        table.add_row(label, elapsed, elapsed - torch_seconds)
    return [table]
