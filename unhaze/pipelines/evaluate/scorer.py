"""Running every method on a case and scoring the results, in this process or on Ray Data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from unhaze import images
from unhaze.errors import ImageError, StorageError
from unhaze.evaluation.dark_channel import dehaze_by_dark_channel
from unhaze.evaluation.no_reference import load_metric
from unhaze.evaluation.scores import ImageScores, score_image
from unhaze.inference.engine import Engine
from unhaze.inference.pytorch.devices import choose_device
from unhaze.models.registry import load_dehazing_model
from unhaze.models.weights import StoredModel
from unhaze.options import DehazeOptions, RuntimeOptions
from unhaze.pipelines.evaluate.cases import Case
from unhaze.platform.cluster import open_ray_session
from unhaze.platform.ray_map import map_on_ray
from unhaze.platform.resources import ResourceRequest, plan_workers
from unhaze.storage import Location
from unhaze.threads import count_usable_cores, limit_library_threads, map_in_threads

HAZY_INPUT, DARK_CHANNEL = "hazy input", "dark channel"


@dataclass(frozen=True)
class ScorerConfig:
    """Plain data, which is sent to Ray's workers."""

    models: dict[str, StoredModel]
    options: DehazeOptions = DehazeOptions()
    runtime: RuntimeOptions = RuntimeOptions()
    overrides: Mapping[str, Any] = field(default_factory=dict)
    metrics: tuple[str, ...] = ()
    copy_clear: bool = True

    def with_device(self, device: str) -> "ScorerConfig":
        return replace(self, runtime=replace(self.runtime, device=device))


@dataclass(frozen=True)
class CaseResult:
    """A case is scored for all methods or for none, so that every mean is over the same photos."""

    case: Case
    rows: list[ImageScores]
    failure: str | None = None


class Scorer:
    def __init__(self, config: ScorerConfig) -> None:
        self.metrics = [load_metric(spec, choose_device(config.runtime.device)) for spec in config.metrics]
        self._options = config.options if config.copy_clear else replace(config.options, force=True)
        self._engines = {
            label: Engine(load_dehazing_model(model, config.overrides), config.runtime)
            for label, model in config.models.items()
        }

    def run_methods(self, case: Case) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
        """Return each method's pixels, with the hazy input first, and the reference."""
        hazy, reference = _read_image(case.hazy), _read_image(case.reference) if case.reference else None
        outputs = {HAZY_INPUT: hazy, DARK_CHANNEL: dehaze_by_dark_channel(hazy)}
        outputs |= {f"{label} (files)": _read_image(file) for label, file in case.external_results.items()}
        for label, engine in self._engines.items():
            # One of SelfPromer's ablations reads the reference. No other model may.
            is_guided = getattr(engine.config, "inference", None) == "ground_truth"
            outputs[label] = engine.dehaze(hazy, None, self._options, reference if is_guided else None).pixels
        return outputs, reference

    def score_case(self, case: Case) -> CaseResult:
        try:
            return CaseResult(case, list(self._score_methods(case)))
        except (ImageError, StorageError) as error:
            return CaseResult(case, [], str(error))
        except MemoryError:
            return CaseResult(case, [], "out of memory")

    def _score_methods(self, case: Case) -> Iterator[ImageScores]:
        outputs, reference = self.run_methods(case)
        for method, pixels in outputs.items():
            try:
                scores = score_image(pixels, outputs[HAZY_INPUT], reference, self.metrics)
            except ImageError as error:
                raise ImageError(f"{method}: {error}") from None
            yield ImageScores(case.dataset, case.image, method, scores)


def score_cases_locally(scorer: Scorer, cases: Sequence[Case]) -> Iterator[CaseResult]:
    limit_library_threads(1)
    return map_in_threads(scorer.score_case, cases, count_usable_cores())


def score_cases_on_ray(config: ScorerConfig, cases: Sequence[Case], verbose: bool) -> Iterator[CaseResult]:
    """Use one worker for each GPU, or else for each CPU. Results are unordered, and carry no pixels."""
    with open_ray_session(verbose):
        request = ResourceRequest(config.runtime.device, config.runtime.precision, max_cpus_per_gpu_worker=1)
        workers = plan_workers(request)
        worker_config = config.with_device(workers.device)
        yield from map_on_ray(
            lambda: Scorer(worker_config).score_case, cases, workers, lambda case: case.hazy
        )


def _read_image(file: Location) -> np.ndarray:
    try:
        return images.to_rgb8(images.decode(file.read(), name=file.name).pixels)
    except ImageError as error:
        raise ImageError(f"{file}: {error}") from None
