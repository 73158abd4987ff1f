"""A training step under Ray Train and under `--local`, and how much of it goes on waiting for data."""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import torch
from PIL import Image

from benchmarks.measure import Table
from benchmarks.photos import write_photos
from unhaze.pipelines.train import train_locally, train_with_ray
from unhaze.pipelines.train_plan import Plan, build_recipe
from unhaze.platform.tracking import build_store_uri
from unhaze.storage import Location
from unhaze.threads import count_usable_cores
from unhaze.training.reporter import Reporter

_LOG_EVERY = 10


class _StepTimer(Reporter):
    """When each report reached the driver, and the share of the steps before it that waited for data."""

    def __init__(self) -> None:
        self.reports: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def on_stage_start(self, stage: str, step: int, steps: int) -> None:
        self._stage = stage

    def on_progress(self, step: int, metrics: Mapping[str, float]) -> None:
        self.reports[self._stage].append((time.perf_counter(), metrics["data_wait_share"]))

    def get_step_seconds(self, stage: str) -> float:
        reports = self.reports[stage]
        later = pairwise(reports[len(reports) // 2 - 1 :])
        return statistics.median(end[0] - start[0] for start, end in later) / _LOG_EVERY

    def format_wait_shares(self, stage: str) -> list[str]:
        """While photos are read for the first time, and once they are cached."""
        shares = [share for _, share in self.reports[stage]]
        halves = shares[1 : len(shares) // 2], shares[len(shares) // 2 :]
        return [f"{statistics.mean(half):.1%}" for half in halves]


def run_benchmark(quick: bool) -> list[Table]:
    preset, steps = ("tiny", 40) if quick else ("compact", 120)
    stages = build_recipe("ipc", preset, None, []).stages
    changes = {f"{stage}.steps": steps for stage in stages}
    changes |= {"run.log_every": _LOG_EVERY, "data.validation_images": 1, "data.held_out_share": 0}
    recipe = build_recipe("ipc", preset, None, [changes])
    local, on_ray, core_count = _StepTimer(), _StepTimer(), count_usable_cores()

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Location.parse(temporary_directory)
        (maps := Path(temporary_directory, "data", "depth")).mkdir(parents=True)
        photos = write_photos(maps.with_name("clear"), 0.3, steps // 2 * stages["vqgan"].batch)
        for photo in photos:
            Image.linear_gradient("L").save(maps / f"{photo.stem}.png")
        torch.set_num_threads(core_count)
        train_locally(Plan(recipe, directory / "data", directory / "local"), local, None)
        plan = Plan(recipe, directory / "data", directory / "ray")
        train_with_ray(plan, on_ray, build_store_uri(Path(temporary_directory)), cpus_per_worker=core_count)

    table = Table(
        "Training",
        f"The `{preset}` IPC preset, for two epochs of {len(photos)} JPEGs of 0.3 MP a stage. One worker has "
        "all cores. A step is the median of the second epoch, by the driver's clock. Under Ray Train every "
        f"{_LOG_EVERY}th step is logged to MLflow; `--local` runs without MLflow. Waiting for data is "
        "measured under Ray Train; the first epoch is what a corpus too large to cache would see.",
        ["Stage", "`--local`, ms", "Ray Train, ms", "Ratio", "Waiting, first epoch", "Waiting, cached"],
    )
    for stage in stages:
        local_seconds, ray_seconds = local.get_step_seconds(stage), on_ray.get_step_seconds(stage)
        table.add_row(
            stage,
            1000 * local_seconds,
            1000 * ray_seconds,
            ray_seconds / local_seconds,
            *on_ray.format_wait_shares(stage),
        )
    return [table]
