"""The training loop under Ray Train. Import this module inside a `open_ray_session`."""

import os
import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import psutil
import ray
import ray.train.torch
import torch
from ray.train import ControllerError, FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.util.queue import Queue

from unhaze.errors import ClusterError, StorageError, TrainingError, UnhazeError, get_first_line
from unhaze.models.weights import is_model_directory
from unhaze.platform.cluster import get_driver_node_options
from unhaze.platform.resources import WorkerPlan, read_cluster_nodes
from unhaze.storage import Location
from unhaze.training.job import StageJob, run_stage
from unhaze.training.reporter import Relay, Reporter, combine_reporters

MAX_CONSECUTIVE_FAILURES = 3
"""A checkpoint resets the count."""
NODE_TIMEOUT_SECONDS = 600
"""How long to wait for a lost node to return or be replaced."""


def train_on_ray(
    jobs: Sequence[StageJob],
    workers: WorkerPlan,
    plan_again: Callable[[], WorkerPlan],
    shared_files: Sequence[Location],
    reporter: Reporter,
) -> None:
    """Run the stages in order, and restart their workers whenever one dies.

    Every worker must see `shared_files`. Restarts are decided here and not by Ray's `FailureConfig`,
    which would also retry a loss that is not finite, and would wait in silence for a node that is gone.
    """
    failures = _FailureCounter()
    while unfinished := [job for job in jobs if not is_model_directory(job.result)]:
        if not workers.fits_on(read_cluster_nodes().attainable):
            reporter.on_warning(
                f"a node is gone; waiting up to {NODE_TIMEOUT_SECONDS // 60} minutes for capacity"
            )
            workers = _wait_for_capacity(plan_again)
        try:
            with _open_event_queue(combine_reporters(reporter, failures)) as event_queue:
                _run_trainer(
                    partial(_run_worker, unfinished, shared_files, workers.thread_count, event_queue), workers
                )
        except (TrainingFailedError, ray.exceptions.RayError) as error:
            cause = _find_root_cause(error)
            if isinstance(cause, WorkerGroupStartupTimeoutError):
                reporter.on_warning(f"the cluster is busy; waiting for {workers}")
                continue
            if isinstance(cause, UnhazeError) and not isinstance(cause, StorageError):
                raise cause from None
            reason = f"{type(cause).__name__}: {get_first_line(cause)}"
            failures.count += 1
            if failures.count == MAX_CONSECUTIVE_FAILURES:
                raise ClusterError(
                    f"the workers failed {failures.count} times in a row ({reason}); "
                    "--verbose shows their logs"
                ) from error
            reporter.on_warning(f"a worker failed ({reason}); restarting from the last checkpoint")


def _wait_for_capacity(plan: Callable[[], WorkerPlan]) -> WorkerPlan:
    deadline = time.monotonic() + NODE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(ClusterError):
            return plan()
        time.sleep(2)
    return plan()


class _FailureCounter(Reporter):
    count = 0

    def on_checkpoint(self, step: int, file: Location) -> None:
        self.count = 0


def _find_root_cause(error: Exception) -> BaseException:
    """When one rank fails, the others raise connection errors. Return the original error."""
    if isinstance(error, ControllerError):
        return error.controller_failure
    causes = list(getattr(error, "worker_failures", {}).values())
    return next((cause for cause in causes if isinstance(cause, UnhazeError)), causes[0] if causes else error)


def _run_trainer(worker_function: Callable[[], None], workers: WorkerPlan) -> None:
    sigint_handler = signal.getsignal(signal.SIGINT)
    # The loop keeps its own checkpoints, the same with and without Ray, so Ray's storage holds nothing.
    with tempfile.TemporaryDirectory(prefix="unhaze-train-") as storage:
        trainer = TorchTrainer(
            lambda: worker_function(),
            torch_config=_Config(),
            scaling_config=ScalingConfig(
                num_workers=workers.count,
                use_gpu=bool(workers.gpus),
                resources_per_worker={"CPU": workers.cpus},
            ),
            run_config=RunConfig(
                name="unhaze",
                storage_path=storage,
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=0),  # type: ignore[call-arg]
            ),
        )
        try:
            trainer.fit()
        except SystemExit:  # Ray answers Ctrl-C by stopping the workers and exiting with "success"
            raise KeyboardInterrupt from None
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, sigint_handler)


def _run_worker(
    jobs: Sequence[StageJob], shared_files: Sequence[Location], thread_count: int, event_queue: Queue
) -> None:
    """One worker. It stays up from stage to stage, since starting takes longer than a small stage."""
    for file in shared_files:
        if not file.exists():
            raise TrainingError(
                f"the node {ray.util.get_node_ip_address()} cannot see {file}; "
                "--data and --out must be on a disk that all nodes share, or in a bucket"
            )
    torch.set_num_threads(thread_count)
    # Pickled, so that the queue's actor does not import torch.
    reporter = Relay(lambda *report: event_queue.put(pickle.dumps(report)))
    for job in jobs:
        run_stage(job, ray.train.torch.get_device(), reporter)


@contextmanager
def _open_event_queue(reporter: Reporter) -> Iterator[Queue]:
    """A queue whose reports reach `reporter` in this process. `ray.train.report` would stall every rank."""
    event_queue = Queue(actor_options=get_driver_node_options())

    def dispatch_events() -> None:
        for message in iter(event_queue.get, None):
            event, *arguments = pickle.loads(message)
            getattr(reporter, event)(*arguments)

    with ThreadPoolExecutor(1) as pool:
        dispatcher = pool.submit(dispatch_events)
        try:
            yield event_queue
        finally:
            event_queue.put(None)
            dispatcher.result()
            event_queue.shutdown(force=True)


class _Backend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        if len(worker_group) > 1:  # a lone worker needs no process group, and so opens no port
            worker_group.execute(_set_gloo_interface)
            super().on_start(worker_group, backend_config)


class _Config(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _Backend


def _set_gloo_interface() -> None:
    """Use Ray's interface. By default Gloo resolves the hostname, which often gives loopback."""
    node = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == node for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
