"""`unhaze bulk`: its speed compared with `unhaze dehaze`, and how it scales with the job's size."""

import json
import math
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from unittest.mock import patch

from benchmarks.measure import UNHAZE, Table, run_command
from benchmarks.photos import create_hazy_pixels, write_photos
from unhaze import images
from unhaze.pipelines.bulk.ledger import Ledger, Row, build_table
from unhaze.storage import Location


def run_benchmark(quick: bool) -> list[Table]:
    return [_measure_throughput(quick), _measure_growth(quick), _measure_long_list(quick)]


def _measure_throughput(quick: bool) -> Table:
    count = 24 if quick else 1000
    table = Table(
        "Bulk throughput",
        f"{count:,} JPEGs of 2 MP. The steady rate is taken from the times at which results were written, "
        "leaving out the first 30% and the last 5%. Ray and the S3 server (SeaweedFS) share the same cores.",
        ["Command", "Photos a second", "Of `dehaze`", "Whole command, s"],
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        files = write_photos(root / "in", 2, count)
        runs = {}
        for name, command in {
            "`dehaze`": ("dehaze", "--force", "-o"),
            "`bulk`, disk": ("bulk", "--force"),
        }.items():
            seconds, _ = _run_unhaze(command[0], root / "in", *command[1:], root / "out")
            runs[name] = (
                _compute_steady_rate(file.stat().st_mtime for file in root.glob("out/*.jpg")),
                seconds,
            )
            shutil.rmtree(root / "out")
        if shutil.which("weed") and not quick:
            runs["`bulk`, S3"] = _measure_in_bucket(files, root)
    for name, (rate, seconds) in runs.items():
        table.add_row(name, rate, f"{rate / runs['`dehaze`'][0]:.0%}", seconds)
    return table


def _measure_growth(quick: bool) -> Table:
    table = Table(
        "Bulk growth",
        "Small JPEGs on disk with `--strength 0`, which leaves out the network's constant cost and so shows "
        "the cost of listing, scheduling and the ledger at its largest.",
        ["Images", "Whole command, s", "Steady images a second", "Driver's peak, MB"],
    )
    for count in (100,) if quick else (10_000, 100_000):
        with tempfile.TemporaryDirectory() as temporary_directory:
            root = Path(temporary_directory)
            _write_small_photos(root / "in", count)
            seconds, megabytes = _run_unhaze("bulk", root / "in", root / "out", "--strength", 0)
            rate = _compute_steady_rate(file.stat().st_mtime for file in root.glob("out/*/*.jpg"))
        table.add_row(count, seconds, rate, megabytes)
    return table


def _measure_long_list(quick: bool) -> Table:
    count = 10_000 if quick else 1_000_000
    table = Table(
        "Bulk on a long list",
        f"A text list of {count:,} keys, timed from launch. "
        "For the second row, the ledger and results are synthesised.",
        ["Until", "Seconds", "Driver's peak, MB"],
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        root, keys = Path(temporary_directory), list(map(_build_key, range(count)))
        _write_small_photos(root / "in", 1000)
        (root / "in/keys.txt").write_text("\n".join(keys))
        command = ("bulk", root / "in/keys.txt", root / "out")
        table.add_row("the first output", *_run_unhaze(*command, until=lambda: any(root.glob("out/*/*.jpg"))))

        shutil.rmtree(root / "out/flight-0000")
        for index, key in enumerate(keys):  # hard links, 1000 to a file, stand for the results
            (root / "out" / key).parent.mkdir(exist_ok=True)
            (root / "out" / key).hardlink_to(root / "in" / keys[index // 1000])
        ledger = Ledger(Location.parse(root / "out"))
        rows = (Row(key, "done", None, key, 64, 48, 0.1, "0" * 16, 0.01) for key in keys)
        ledger.replace_rows(ledger.get_next_run_number(), build_table(rows))
        result = run_command(*UNHAZE, *command, "--json")
        assert json.loads(result.output.splitlines()[-1])["processed"] == 0
        table.add_row("it has found nothing left to do", result.seconds, result.peak_megabytes)
    return table


def _measure_in_bucket(files: list[Path], temporary_directory: Path) -> tuple[float, float]:
    from tests.s3 import build_s3_environment, create_bucket, start_seaweedfs

    (temporary_directory / "s3").mkdir()
    with (
        start_seaweedfs(temporary_directory / "s3") as endpoint,
        patch.dict(os.environ, build_s3_environment(endpoint)),
    ):
        bucket = create_bucket(endpoint)
        for file in files:
            (bucket / f"in/{file.name}").write(file.read_bytes())
        seconds, _ = _run_unhaze("bulk", bucket / "in", bucket / "out", "--force")
        results = [(bucket / f"out/{file.name}").get_info() for file in files]
    return _compute_steady_rate((info.modified_time for info in results), whole_seconds=True), seconds


def _compute_steady_rate(times: Iterable[float], whole_seconds: bool = False) -> float:
    """S3 rounds its times down to `whole_seconds`, so there only seconds that lie wholly inside count."""
    write_times = sorted(times)
    start, end = write_times[int(0.3 * len(write_times))], write_times[int(0.95 * len(write_times))]
    if whole_seconds:
        start, end = math.floor(start) + 1, math.floor(end)
    return sum(start <= timestamp < end for timestamp in write_times) / max(end - start, 1e-3)


def _run_unhaze(*arguments: object, until: Callable[[], bool] = bool) -> tuple[float, int]:
    """Return the seconds until the command ends or `until` is true, and the driver's peak megabytes."""
    start_time, megabytes = time.perf_counter(), 0
    with subprocess.Popen([*UNHAZE, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not until():
            if peak_megabytes := re.search(
                r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()
            ):
                megabytes = int(peak_megabytes[1]) // 1024
            time.sleep(0.1)
        seconds = time.perf_counter() - start_time
        if process.returncode:
            raise RuntimeError(f"unhaze exited with {process.returncode}")
        process.terminate()
    return seconds, megabytes


def _build_key(index: int) -> str:
    return f"flight-{index // 1000:04d}/{index:07d}.jpg"


def _write_small_photos(directory: Path, count: int) -> None:
    content = images.encode_pixels(create_hazy_pixels(64, 48), "jpeg")
    for index in range(count):
        (file := directory / _build_key(index)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
