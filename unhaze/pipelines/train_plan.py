"""What a training command asks for: its recipe, and which stages start from which weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from unhaze.config import flatten, override
from unhaze.data.corpus import Example
from unhaze.errors import ConfigError, TrainingError
from unhaze.models.base import DehazingModel
from unhaze.models.registry import build_model, read_config
from unhaze.models.weights import StoredModel, is_model_directory
from unhaze.platform.cluster import is_in_job_working_directory
from unhaze.platform.mlflow_registry import check_model_name
from unhaze.storage import Location
from unhaze.training import presets
from unhaze.training.job import StageJob
from unhaze.training.recipe import Recipe
from unhaze.training.record import read_recorded_recipe

CODEBOOK_STAGE = "vqgan"


def choose_default_preset(family: str, start: StoredModel | None, output_directory: Location) -> str:
    """Return the preset that fits `start`, or else the run in `output_directory`, or else `context`."""
    if family == "depth":
        return "compact"
    if start:
        if not flatten(start.config).get("guided_head.enabled"):
            return "compact"
        return "tune" if start.family == family else "context"
    recorded = read_recorded_recipe(output_directory)
    return "context" if recorded is None or recorded.get("model.guided_head.enabled") else "compact"


def build_recipe(
    family: str, preset: str, start: StoredModel | None, changes: Sequence[Mapping[str, Any]]
) -> Recipe:
    """The preset, with the network of a starting model of its family, and then each set of changes."""
    recipe = presets.preset(family, preset)
    if start and start.family == family:
        network = read_config(start)
        size = recipe.data.size + -recipe.data.size % _compute_size_multiple(network)
        recipe = replace(recipe, model=network, data=replace(recipe.data, size=size))
    for change in changes:
        recipe = override(recipe, change)
    if recipe.data.size % (multiple := _compute_size_multiple(recipe.model)):
        raise ConfigError(f"data.size must be a multiple of {multiple}, not {recipe.data.size}")
    return recipe


@lru_cache(maxsize=1)
def _compute_size_multiple(network: Any) -> int:
    model = build_model(network)
    return model.size_multiple if isinstance(model, DehazingModel) else 1


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    data: Location
    out: Location
    start: StoredModel | None = None
    """The model to fine-tune."""
    stages: Sequence[str] = ()
    """None given means all, but a starting model keeps its codebook."""
    depth_model: str = "depth"
    register: str | None = None

    def __post_init__(self) -> None:
        if unknown := [name for name in self.stages if name not in self.recipe.stages]:
            raise ConfigError(f"unknown stage {unknown[0]!r}; choose from {', '.join(self.recipe.stages)}")
        if self.register is not None:
            check_model_name(self.register)
        if is_in_job_working_directory(self.out.uri):
            raise ConfigError(
                "--out lies in the job's working folder, which Ray deletes; give an absolute path or a URI"
            )

    @property
    def chosen(self) -> list[str]:
        if self.stages:
            return [name for name in self.recipe.stages if name in self.stages]
        return [name for name in self.recipe.stages if not (self.start and name == CODEBOOK_STAGE)]

    @property
    def start_directory(self) -> Location:
        """Workers may not see the starting model's own folder, so the run keeps a copy."""
        return self.out / "start"

    def get_stage_directory(self, stage: str) -> Location:
        return self.out / "stages" / stage

    def list_finished_stages(self) -> list[str]:
        return [
            name
            for name in self.recipe.stages
            if is_model_directory(self.get_stage_directory(name) / "model")
        ]

    def list_pending_stages(self) -> list[str]:
        """The chosen stages that are not finished. Refuses an order in which weights cannot be handed on."""
        order, finished = list(self.recipe.stages), self.list_finished_stages()
        pending = [name for name in self.chosen if name not in finished]
        for name in pending:
            earlier, later = order[: order.index(name)], order[order.index(name) + 1 :]
            absent = [each for each in earlier if each not in finished + pending]
            if absent and not self.start:
                raise TrainingError(
                    f"the {name} stage needs weights to start from: train {absent[0]} first, or give --from"
                )
            if started := [each for each in later if self.get_stage_directory(each).list_keys()]:
                raise TrainingError(
                    f"{self.out} holds a {started[0]} stage that did not start from {name}. Use a new --out"
                )
        return pending

    def build_jobs(self, examples: list[Example]) -> list[StageJob]:
        """The pending stages, each starting from the one before."""
        pending, finished, jobs = self.list_pending_stages(), self.list_finished_stages(), []
        start = codes_from = self.start_directory if self.start else None
        for name in self.recipe.stages:
            job = StageJob(name, self.recipe, examples, self.get_stage_directory(name), start, codes_from)
            if name in pending:
                jobs.append(job)
            if name in pending + finished:
                start = job.result
                codes_from = job.result if name == CODEBOOK_STAGE else codes_from
        return jobs
