"""A training run in MLflow: one parent run for the recipe, and one child run for each stage.

Only the driver talks to MLflow. Workers therefore need no access to it, and a SQLite store serves a cluster.
"""

import time
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

from unhaze.config import to_dict
from unhaze.models.weights import StoredModel
from unhaze.platform import mlflow_registry, tracking
from unhaze.platform.mlflow_queue import MlflowCallQueue
from unhaze.storage import Location
from unhaze.training.recipe import Recipe
from unhaze.training.record import build_recipe_identity
from unhaze.training.reporter import Reporter
from unhaze.training.validation import Validation

EXPERIMENT = "unhaze"

_PARENT = "recipe"


class RunTracker(Reporter):
    """Runs are looked up by `key`, so a restart resumes them. No `Reporter` method blocks or raises."""

    def __init__(
        self,
        uri: str,
        key: str,
        name: str,
        recipe: Recipe,
        tags: Mapping[str, str],
        warn: Callable[[str], None],
    ) -> None:
        self._key, self._name, self._tags, self._warn = key, name, tags, warn
        self._config, self._stages = to_dict(recipe), list(recipe.stages)
        self._params = build_recipe_identity(recipe)
        self._stage: str | None = None
        self._run_ids: dict[str, str] = {}
        self._last_steps: dict[tuple[str, str], int] = {}
        self._queue = MlflowCallQueue(uri, warn)
        self._queue.enqueue_call(self._log_recipe)

    def on_stage_start(self, stage: str, step: int, steps: int) -> None:
        if self._stage not in (None, stage):  # its workers died after their last step
            self.on_stage_end()
        self._stage = stage
        for run in (_PARENT, stage):
            self._queue.enqueue_call(partial(self._set_status, run, "RUNNING"))

    def on_progress(self, step: int, metrics: Mapping[str, float]) -> None:
        self._queue.enqueue_call(partial(self._log_metrics, self._stage, metrics, step, time.time()))

    def on_validation(self, step: int, validation: Validation) -> None:
        scores = {f"validation/{name}": value for name, value in validation.scores.items()}
        summary = {f"{self._stage}/{name}": value for name, value in validation.scores.items()}
        self._queue.enqueue_call(partial(self._log_metrics, self._stage, scores, step, time.time()))
        self._queue.enqueue_call(partial(self._log_metrics, _PARENT, summary, step, time.time()))
        self._queue.enqueue_call(partial(self._log_image, self._stage, validation, step))

    def on_checkpoint(self, step: int, file: Location) -> None:
        if self._stage:
            self._queue.enqueue_call(partial(self._set_tag, self._stage, "unhaze.checkpoint", str(file)))

    def on_stage_end(self) -> None:
        if self._stage:
            self.mark_stage_finished(self._stage)
        self._stage = None

    def mark_stage_finished(self, stage: str) -> None:
        """Idempotent, since a crash or an outage may have lost the stage's final status."""
        self._queue.enqueue_call(partial(self._set_status, stage, "FINISHED"))

    def close(self, status: str) -> None:
        for run in filter(None, [self._stage, _PARENT]):
            self._queue.enqueue_call(partial(self._set_status, run, status))
        if not self._queue.close():
            self._warn("MLflow is still unreachable, so its record of this run is incomplete")

    def register_model(self, name: str, model: StoredModel) -> str:
        """Unlike the `Reporter` methods, this blocks on MLflow and raises its errors."""
        return mlflow_registry.register_model(
            self._queue.client, self._get_or_create_run(_PARENT), name, model
        )

    @cached_property
    def _experiment_id(self) -> str:
        return tracking.get_or_create_experiment(self._queue.client, EXPERIMENT, self._warn)

    def _get_or_create_run(self, stage: str) -> str:
        if stage not in self._run_ids:
            client = self._queue.client
            experiment = self._experiment_id
            tags = {"unhaze.run": self._key, "unhaze.stage": stage}
            query = " and ".join(f"tags.`{name}` = '{value}'" for name, value in tags.items())
            if matches := client.search_runs([experiment], query):
                run = matches[0]
            elif stage == _PARENT:
                run = client.create_run(experiment, tags=tags, run_name=self._name)
            else:
                tags["mlflow.parentRunId"] = self._get_or_create_run(_PARENT)
                run = client.create_run(experiment, tags=tags, run_name=stage)
            other_prefixes = tuple(f"{name}." for name in self._stages if stage not in (_PARENT, name))
            params = {
                name: value for name, value in self._params.items() if not name.startswith(other_prefixes)
            }
            if not run.data.params:
                tracking.log_params(client, run.info.run_id, params)
            self._run_ids[stage] = run.info.run_id
        return self._run_ids[stage]

    def _log_recipe(self) -> None:
        for name, value in self._tags.items():
            self._set_tag(_PARENT, f"unhaze.{name}", value)
        self._queue.client.log_dict(self._get_or_create_run(_PARENT), self._config, "recipe.yaml")

    def _set_tag(self, stage: str, name: str, value: str) -> None:
        self._queue.client.set_tag(self._get_or_create_run(stage), name, value)

    def _set_status(self, stage: str, status: str) -> None:
        client, run_id = self._queue.client, self._get_or_create_run(stage)
        if client.get_run(run_id).info.status != status:
            (client.update_run if status == "RUNNING" else client.set_terminated)(run_id, status)

    def _log_metrics(self, stage: Any, metrics: Mapping[str, float], step: int, timestamp: float) -> None:
        """Skip steps that are replayed after a crash, which would duplicate points of the curve."""
        client, run_id, first_name = self._queue.client, self._get_or_create_run(stage), next(iter(metrics))
        if (stage, first_name) not in self._last_steps:
            history = client.get_metric_history(run_id, first_name)
            self._last_steps[stage, first_name] = max((point.step for point in history), default=0)
        if step > self._last_steps[stage, first_name]:
            tracking.log_metrics(client, run_id, metrics, step, timestamp)
            self._last_steps[stage, first_name] = step

    def _log_image(self, stage: Any, validation: Validation, step: int) -> None:
        self._queue.client.log_image(
            self._get_or_create_run(stage), validation.picture, f"pictures/step-{step:07d}.png"
        )
