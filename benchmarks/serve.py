"""`unhaze serve`: latency, throughput, overload and memory. The clients share the server's cores."""

import http.client
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.measure import (
    UNHAZE,
    PeakMemory,
    Table,
    compute_steady_seconds,
    measure_median_seconds,
    run_command,
)
from benchmarks.photos import create_hazy_jpeg, write_photos
from unhaze.inference.engine import Engine
from unhaze.media.process import process_bytes
from unhaze.model_resolver import resolve_model
from unhaze.options import DEFAULT_MODEL, DehazeOptions
from unhaze.threads import count_usable_cores, limit_library_threads

_OVERLOAD_FACTOR = 5
_MIXTURE = {0.3: 84, 2: 15, 12: 1}
"""Megapixels, and their share in each hundred requests."""


class Response(NamedTuple):
    status: int
    content: bytes
    seconds: float


@dataclass(frozen=True)
class Endpoint:
    pid: int
    port: int

    def send_requests(self, photos: Sequence[bytes]) -> Iterator[Response]:
        """Send `photos` one after another, on one connection."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            for photo in photos:
                start_time = time.perf_counter()
                connection.request("POST", "/v1/dehaze?force=true", photo)
                reply = connection.getresponse()
                yield Response(reply.status, reply.read(), time.perf_counter() - start_time)

    def measure_median_ms(self, photo: bytes, count: int) -> float:
        return 1000 * statistics.median(response.seconds for response in self.send_requests([photo] * count))

    def measure_rate(self, photos: Sequence[bytes], clients: int) -> float:
        """Return photos per second, with each client sending its next as soon as it has a response."""

        def run_client(portion: Sequence[bytes]) -> None:
            if refused := [
                response.status for response in self.send_requests(portion) if response.status != 200
            ]:
                raise RuntimeError(f"the server answered {refused}")

        start_time = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(run_client, [photos[first::clients] for first in range(clients)]))
        return len(photos) / (time.perf_counter() - start_time)


@contextmanager
def start_server(*command: str) -> Iterator[Endpoint]:
    environment = os.environ | {"UNHAZE_API_TOKEN": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stdout
            if not (address := re.search(r":(\d+)", process.stdout.readline())):
                raise RuntimeError(f"{' '.join(command)} did not start")
            yield Endpoint(process.pid, int(address[1]))
        finally:
            process.terminate()


def run_benchmark(quick: bool) -> list[Table]:
    count, clients = (20, 4) if quick else (200, 4 * count_usable_cores())
    photos = [create_hazy_jpeg(2, index % 4) for index in range(count)]
    command_rate = _measure_command_rate(count)
    with start_server(sys.executable, "-m", "benchmarks.serve_echo") as echo:
        echo_ms = echo.measure_median_ms(photos[0], count // 2)
    with start_server(*UNHAZE, "serve", "--port=0") as server:
        server.measure_rate(photos[:20], clients)
        engine_ms, server_ms = (
            _measure_engine_ms(photos[0], count // 4),
            server.measure_median_ms(photos[0], count // 2),
        )
        server_rate = server.measure_rate(photos * 2, clients)
        memory = _measure_memory(server, clients, rounds=2 if quick else 20)
        overload = _measure_overload(
            server, photos[0], _OVERLOAD_FACTOR * server_rate, seconds=1 if quick else 5
        )

    speed = Table(
        "Serving 2 MP JPEGs",
        f"Latency is the median for one client, over {count // 2} requests. The engine's is "
        "`process_file` on one thread, as in a replica; the echo is an endpoint that returns its upload. "
        f"Throughput is with {clients} clients, which share the server's cores, against `unhaze dehaze` "
        "once under way.",
        ["Measure", "Result"],
    )
    speed.add_row("Engine alone, ms", engine_ms)
    speed.add_row("Echo alone, ms", echo_ms)
    speed.add_row("`unhaze serve`, ms", server_ms)
    speed.add_row("Above engine and echo together, ms", server_ms - engine_ms - echo_ms)
    speed.add_row("`unhaze dehaze`, photos/s", command_rate)
    speed.add_row("`unhaze serve`, photos/s", server_rate)
    speed.add_row("Share of `unhaze dehaze`", f"{server_rate / command_rate:.0%}")
    return [speed, overload, memory]


def _measure_engine_ms(photo: bytes, repeats: int) -> float:
    engine = Engine(resolve_model(DEFAULT_MODEL))
    limit_library_threads(1)
    milliseconds = 1000 * measure_median_seconds(
        lambda: process_bytes(engine, photo, DehazeOptions(force=True)).raise_for_error(), repeats
    )
    limit_library_threads(count_usable_cores())
    return milliseconds


def _measure_command_rate(count: int) -> float:
    with tempfile.TemporaryDirectory() as temporary_directory:
        source, output_directory = Path(temporary_directory, "hazy"), Path(temporary_directory, "clear")
        write_photos(source, 2, max(count, 4 * count_usable_cores()))
        run_command(*UNHAZE, "dehaze", source, "-o", output_directory, "--force")
        return 1 / compute_steady_seconds(list(output_directory.glob("*.jpg")), count_usable_cores())


def _measure_overload(server: Endpoint, photo: bytes, rate: float, seconds: float) -> Table:
    [expected] = server.send_requests([photo])

    def classify_response() -> tuple[str, float]:
        [response] = server.send_requests([photo])
        if response.status in (429, 503):
            return "Refused", response.seconds
        return "Right" if response.content == expected.content else "Wrong", response.seconds

    start_time, pending = time.perf_counter(), []
    with ThreadPoolExecutor(512) as pool:
        for index in range(int(rate * seconds)):
            time.sleep(max(start_time + index / rate - time.perf_counter(), 0))
            pending.append(pool.submit(classify_response))
        offered = len(pending) / (time.perf_counter() - start_time)
    table = Table(
        "Serving under overload",
        f"{offered:.0f} requests a second ({_OVERLOAD_FACTOR} times the throughput) for {seconds} s, "
        "each on a new connection, sent whether or not earlier ones were answered. "
        "Right is byte for byte the idle answer.",
        ["Answer", "Requests", "Median, ms", "Slowest, ms"],
    )
    for kind in ("Right", "Refused", "Wrong"):
        times = [
            1000 * duration
            for category, duration in (future.result() for future in pending)
            if category == kind
        ]
        table.add_row(kind, len(times), *([statistics.median(times), max(times)] if times else ["", ""]))
    return table


def _measure_memory(server: Endpoint, clients: int, rounds: int) -> Table:
    mixture_photos = [
        create_hazy_jpeg(megapixels) for megapixels, portion in _MIXTURE.items() for _ in range(portion)
    ]
    shares = ", ".join(f"{portion}% of {megapixels} MP" for megapixels, portion in _MIXTURE.items())
    table = Table(
        "Serving memory",
        f"The peak of all the server's processes together, over shuffled JPEGs: {shares}.",
        ["Requests", "Peak, MB"],
    )
    generator = random.Random(0)
    for part in np.array_split(np.arange(rounds), min(rounds, 5)):
        with PeakMemory(server.pid, interval=0.25) as memory:
            for _ in part:
                server.measure_rate(generator.sample(mixture_photos, 100), clients)
        table.add_row(f"{100 * part[0] + 1:,} to {100 * part[-1] + 100:,}", memory.megabytes)
    return table
