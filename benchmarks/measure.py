"""Tables, timers, peak memory, and the floor that photo speeds are compared with."""

import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

from PIL import Image

UNHAZE = (sys.executable, "-m", "unhaze")

MODEL_NAMES = ("ipc", "ipc-fast", "selfpromer")

Cell = str | int | float
Result = TypeVar("Result")


@dataclass
class Table:
    title: str
    method: str
    """What was timed and how, in a sentence or three."""
    columns: Sequence[str]
    rows: list[Sequence[Cell]] = field(default_factory=list)

    def add_row(self, *cells: Cell) -> None:
        """Floats are shown with three significant digits."""
        self.rows.append(cells)

    def format_markdown(self, origin: str) -> str:
        """`origin` names the command and the hardware."""
        lines = [f"| {' | '.join(map(_format_cell, row))} |" for row in (self.columns, *self.rows)]
        lines.insert(1, "|---" * len(self.columns) + "|")
        method = textwrap.fill(f"{origin} {self.method}", 110, break_on_hyphens=False)
        return "\n".join([f"### {self.title}", "", method, *(["", *lines] if self.rows else [])])


def _format_cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    return f"{cell:,.0f}" if isinstance(cell, int) or abs(cell) >= 99.95 else f"{cell:#.3g}"


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_median_seconds(function: Callable[[], object], repeats: int = 5) -> float:
    """Excludes one warm-up call."""
    function()
    return statistics.median(measure_seconds(function) for _ in range(repeats))


def measure_codec_seconds(files: Sequence[Path], threads: int) -> float:
    """Return the seconds per photo that Pillow takes to read, decode and encode `files` at quality 95."""

    def transcode_file(file: Path) -> None:
        # To a real file: when Pillow encodes into memory it holds the GIL, and the floor would be too slow.
        with Image.open(file) as image, tempfile.TemporaryFile() as target:
            image.save(target, "jpeg", quality=95)

    with ThreadPoolExecutor(threads) as pool:
        return measure_median_seconds(lambda: list(pool.map(transcode_file, files)), repeats=3) / len(files)


class PeakMemory:
    """Samples the resident memory of a process and its descendants while the `with` block runs."""

    def __init__(self, pid: int, interval: float = 0.1) -> None:
        self.megabytes = 0
        self._pid, self._interval = pid, interval
        self._stop = threading.Event()
        self._sampler = threading.Thread(target=self._sample_memory)

    def __enter__(self) -> Self:
        self._sampler.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._sampler.join()

    def _sample_memory(self) -> None:
        while True:
            private_sizes, files = [], []
            for pid in _list_process_tree(self._pid):
                memory = _read_memory_kilobytes(pid)
                private_sizes.append(memory.get("RssAnon", 0))
                files.append(memory.get("RssFile", 0) + memory.get("RssShmem", 0))
                self.megabytes = max(self.megabytes, memory.get("VmHWM", 0) // 1024)  # the kernel's own peak
            # The processes map the same libraries, which therefore count once.
            self.megabytes = max(self.megabytes, (sum(private_sizes) + max(files)) // 1024)
            if self._stop.wait(self._interval):
                return


def _list_process_tree(pid: int) -> Iterator[int]:
    yield pid
    with suppress(OSError):  # a process may exit meanwhile
        for children_file in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children_file.read_text().split():
                yield from _list_process_tree(int(child))


def _read_memory_kilobytes(pid: int) -> dict[str, int]:
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return {}
    return {name: int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", status)}


@dataclass(frozen=True)
class CommandResult:
    seconds: float
    peak_megabytes: int
    output: str
    """Standard output and standard error."""


def run_command(*command: object, env: Mapping[str, str] | None = None) -> CommandResult:
    """Time a program from launch to exit. It must succeed."""
    arguments = [str(part) for part in command]
    with tempfile.TemporaryFile("w+") as log:
        start_time = time.perf_counter()
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env=env)
        with process, PeakMemory(process.pid) as memory:
            process.wait()
            elapsed = time.perf_counter() - start_time
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise RuntimeError(f"{' '.join(arguments)} exited with {process.returncode}:\n{output}")
    return CommandResult(elapsed, memory.megabytes, output)


def run_in_new_process(function: Callable[..., Result], *arguments: object) -> tuple[Result, int]:
    """Return the result, and the peak megabytes of the new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(function, *arguments).result()
        return result, _read_memory_kilobytes(pool.submit(os.getpid).result())["VmHWM"] // 1024


def compute_steady_seconds(outputs: Sequence[Path], threads: int) -> float:
    """Return the seconds per photo in the steady state, from the modification times of `outputs`.

    The first two photos of each thread, which include start-up, are excluded.
    """
    write_times = sorted(file.stat().st_mtime_ns for file in outputs)[2 * threads - 1 :]
    return (write_times[-1] - write_times[0]) / 1e9 / (len(write_times) - 1)
