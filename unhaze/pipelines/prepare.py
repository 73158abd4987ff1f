"""Depth maps for the clear photos that have none. They are kept in the run's folder, never in the data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from unhaze import images
from unhaze.data.corpus import Example, ExampleKind
from unhaze.data.sampler import is_outage
from unhaze.errors import ImageError, StorageError, TrainingError
from unhaze.inference.depth import open_depth_engine
from unhaze.model_resolver import resolve_depth_model
from unhaze.models.weights import StoredModel
from unhaze.platform.ray_map import map_on_ray
from unhaze.platform.resources import WorkerPlan
from unhaze.storage import Location
from unhaze.threads import count_usable_cores, map_in_threads
from unhaze.training.reporter import Reporter

# Estimators see less than this, and a full-size map would take longer to read than its photo.
_LONGEST_SIDE = 512
_PHOTOS_PER_ROW = 32

Outcome = tuple[Example, str]
"""An example, and why its photo cannot be read: empty if its map was written."""


def add_missing_depth_maps(
    examples: Sequence[Example],
    depth_model: str,
    cache: Location,
    device: str,
    workers: WorkerPlan | None,
    reporter: Reporter,
) -> list[Example]:
    """Haze is synthesised from depth, so each example that is not a pair comes back with a map.

    With `workers`, Ray Data estimates the missing ones. An unreadable photo is reported and left out.
    """
    without_depth = [example for example in examples if example.lacks_depth]
    if not without_depth:
        return list(examples)
    model = resolve_depth_model(depth_model)
    directory = cache / model.digest
    completed = {
        example: replace(example, depth=directory / f"{example.name}.png") for example in without_depth
    }
    cached = set(directory.list_keys())
    missing = [completed[example] for example in without_depth if f"{example.name}.png" not in cached]
    unreadable = _estimate_depth_maps(model, missing, device, workers, reporter) if missing else set()
    if len(unreadable) == len(examples):
        raise TrainingError(f"none of the {len(examples)} training photos can be read")
    return [completed.get(example, example) for example in examples if example.image not in unreadable]


def select_examples_with_depth(
    examples: Sequence[Example], data: Location, reporter: Reporter
) -> list[Example]:
    """What a depth estimator can learn from. Its own estimates would teach it nothing."""
    photos = {
        example.image: replace(example, hazy=None)
        for example in examples
        if example.kind is ExampleKind.SCENE
    }
    labelled = [example for example in photos.values() if example.depth]
    if not labelled:
        raise TrainingError(
            f"a depth model learns from depth maps: put the photos in {data / 'clear'} "
            f"and maps of the same names in {data / 'depth'}"
        )
    if len(labelled) < len(photos):
        reporter.on_warning(
            f"{len(photos) - len(labelled)} of {len(photos)} photos have no depth map and are left out"
        )
    return labelled


def _estimate_depth_maps(
    model: StoredModel,
    examples: Sequence[Example],
    device: str,
    workers: WorkerPlan | None,
    reporter: Reporter,
) -> set[Location]:
    """Write each example's map. Returns the photos that cannot be read."""
    reporter.on_depth_progress(0, len(examples))
    if workers:
        outcomes = _write_maps_on_ray(model, examples, workers)
    else:
        outcomes = _MapWriter(model, device, count_usable_cores()).write(examples)
    unreadable = set()
    for done, (example, error_message) in enumerate(outcomes, 1):
        if error_message:
            unreadable.add(example.image)
            reporter.on_warning(f"skipped {example.image}: {error_message}")
        reporter.on_depth_progress(done, len(examples))
    return unreadable


class _MapWriter:
    def __init__(self, model: StoredModel, device: str, threads: int) -> None:
        self._engine, self._threads = open_depth_engine(model, device), threads

    def write(self, examples: Sequence[Example]) -> Iterator[Outcome]:
        return map_in_threads(self._write_map, examples, self._threads)

    def _write_map(self, example: Example) -> Outcome:
        assert example.depth is not None
        try:
            pixels = images.decode(example.image.read()).pixels
        except (ImageError, StorageError) as error:
            if is_outage(error, example):
                raise
            return example, str(error)
        nearness = self._engine.nearness(images.shrink_to_fit(pixels, _LONGEST_SIDE))
        example.depth.write(images.encode_pixels(nearness, "png"))
        return example, ""


def _write_maps_on_ray(
    model: StoredModel, examples: Sequence[Example], workers: WorkerPlan
) -> Iterator[Outcome]:
    def build() -> Callable[[Sequence[Example]], list[Outcome]]:
        writer = _MapWriter(model, workers.device, workers.thread_count)
        return lambda some: list(writer.write(some))

    rows = [examples[start : start + _PHOTOS_PER_ROW] for start in range(0, len(examples), _PHOTOS_PER_ROW)]
    done = map_on_ray(build, rows, workers, lambda some: f"the photos {some[0].name} to {some[-1].name}")
    return chain.from_iterable(done)
