"""Training a family's stages in order, with Ray or without. The same call resumes after a crash."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from unhaze.data.corpus import find_examples
from unhaze.errors import TrainingError
from unhaze.model_resolver import resolve_depth_model
from unhaze.models.base import DehazerConfig
from unhaze.models.registry import get_family_name
from unhaze.models.weights import StoredModel
from unhaze.pipelines.prepare import add_missing_depth_maps, select_examples_with_depth
from unhaze.pipelines.train_plan import Plan
from unhaze.platform import tracking
from unhaze.platform.cluster import open_ray_session
from unhaze.platform.resources import ResourceRequest, WorkerPlan, get_available_resources, plan_workers
from unhaze.platform.training_runs import RunTracker
from unhaze.storage import Location
from unhaze.training import ranks
from unhaze.training.job import StageJob, run_stage
from unhaze.training.recipe import SelfPromerRecipe
from unhaze.training.record import RECORD_FILE, create_or_validate_run
from unhaze.training.reporter import Reporter, combine_reporters

_DEPTH_MAPS = "depth-maps"


@dataclass(frozen=True)
class TrainingResult:
    model: Location
    registered: str | None
    """Its `models:/` name."""


def choose_tracking_uri(use_local_store: bool) -> str | None:
    """`MLFLOW_TRACKING_URI`, or else a SQLite store if `use_local_store`."""
    return tracking.find_tracking_uris()[0] if use_local_store else tracking.get_configured_uri()


def train_with_ray(
    plan: Plan,
    reporter: Reporter,
    tracking_uri: str | None,
    workers: int = 1,
    device: str = "auto",
    cpus_per_worker: int | None = None,
    verbose: bool = False,
) -> TrainingResult:
    with _TrainingRun(plan, reporter, tracking_uri, verbose) as run:
        if not plan.list_pending_stages():
            run.begin(device)
            return run.finish()
        with open_ray_session(verbose):
            from unhaze.platform.ray_train import train_on_ray

            place = partial(
                _plan_training_workers, workers, device, cpus_per_worker, plan.recipe.run.reader_threads
            )
            placed = place()
            jobs = run.begin(device, placed)
            reporter.on_warning(f"training on {placed}")
            train_on_ray(jobs, placed, place, [plan.data, plan.out / RECORD_FILE], run.reporter)
        return run.finish()


def _plan_training_workers(count: int, device: str, cpus: int | None, reader_threads: int) -> WorkerPlan:
    """Without `cpus`, divide the available CPUs. A GPU worker needs one, plus `reader_threads`."""
    cpu_share = max(get_available_resources().get("CPU", 0) // count, 1)
    request = ResourceRequest(
        device,
        cpus_per_worker=cpus,
        max_cpus_per_cpu_worker=cpu_share,
        max_cpus_per_gpu_worker=min(cpu_share, reader_threads + 1),
        min_workers=count,
        fill_cluster=False,
    )
    return plan_workers(request)


def train_locally(
    plan: Plan, reporter: Reporter, tracking_uri: str | None, device: str = "auto", verbose: bool = False
) -> TrainingResult | None:
    """In this process, or as one of torchrun's. All ranks but the first return `None`."""
    with ranks.open_local_device(device) as chosen, ExitStack() as stack:
        run = jobs = None
        if ranks.get_rank() == 0:
            run = stack.enter_context(_TrainingRun(plan, reporter, tracking_uri, verbose))
            jobs, reporter = run.begin(str(chosen)), run.reporter
        for job in ranks.broadcast_from_rank_zero(jobs) or []:
            run_stage(job, chosen, reporter)
        return run.finish() if run else None


class _TrainingRun(ExitStack):
    """All that happens once, around the stages: checks, the record, MLflow and the finished model."""

    def __init__(self, plan: Plan, reporter: Reporter, uri: str | None, verbose: bool) -> None:
        super().__init__()
        self._plan, self.reporter, self._uri, self._verbose = plan, reporter, uri, verbose
        self._tracker: RunTracker | None = None
        self._pending = plan.list_pending_stages()
        self._examples = find_examples(plan.data, exclude=plan.out / _DEPTH_MAPS)
        if not isinstance(plan.recipe.model, DehazerConfig):
            self._examples = select_examples_with_depth(self._examples, plan.data, reporter)
        self._key = create_or_validate_run(
            plan.out, plan.recipe, plan.start, plan.data, self._examples, reporter.on_warning
        )

    def begin(self, device: str, workers: WorkerPlan | None = None) -> list[StageJob]:
        """Start tracking, and put all that the pending stages need where every worker can read it."""
        plan = self._plan
        for stage in self._pending:
            ranks.check_batch_divides(
                plan.recipe.stages[stage], workers.count if workers else ranks.get_world_size()
            )
        if self._uri:
            self._tracker = self.enter_context(self._open_tracker(self._uri))
            self.reporter = combine_reporters(self.reporter, self._tracker)
        if not self._pending:
            return []
        if plan.start:
            plan.start.write(plan.start_directory)
        if isinstance(plan.recipe, SelfPromerRecipe) and plan.recipe.depth_model:
            resolve_depth_model(plan.recipe.depth_model).write(copy := plan.out / "depth-model")
            plan = replace(plan, recipe=replace(plan.recipe, depth_model=str(copy)))
        cache = plan.out / _DEPTH_MAPS
        return plan.build_jobs(
            add_missing_depth_maps(self._examples, plan.depth_model, cache, device, workers, self.reporter)
        )

    def finish(self) -> TrainingResult:
        plan, tracker, directory = self._plan, self._tracker, self._plan.out / "model"
        model = StoredModel.read(plan.get_stage_directory(plan.list_finished_stages()[-1]) / "model")
        model.write(directory)
        self.close()
        if not (plan.register and tracker):
            return TrainingResult(directory, None)
        try:
            return TrainingResult(directory, tracker.register_model(plan.register, model))
        except Exception as error:  # each of MLflow's stores has its own exception classes
            raise TrainingError(
                f"the model is in {directory}, but MLflow did not register it "
                f"({tracking.describe_mlflow_error(error)}). The same command will try again"
            ) from error

    @contextmanager
    def _open_tracker(self, uri: str) -> Iterator[RunTracker]:
        plan, warn = self._plan, self.reporter.on_warning
        if uri.startswith("sqlite:") and not tracking.get_configured_uri():
            server = "MLFLOW_DISABLE_TELEMETRY=true mlflow server --backend-store-uri"
            warn(f"for curves and pictures, run: {server} {shlex.quote(uri)}")
        tracking.load_mlflow(self._verbose)  # here, since two threads that import at once can deadlock
        name = f"{get_family_name(plan.recipe.model)}: {plan.out.name}"
        tags = {"data": str(plan.data), "out": str(plan.out)} | (
            {"from": plan.start.digest} if plan.start else {}
        )
        tracker, status = RunTracker(uri, self._key, name, plan.recipe, tags, warn), "FAILED"
        try:
            for stage in plan.list_finished_stages():
                tracker.mark_stage_finished(stage)
            yield tracker
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            tracker.close(status)
