"""The number of workers of a run, and the size of their batches."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from unhaze.pipelines.bulk.job import BulkJob
from unhaze.platform.resources import ClusterNodes, ResourceRequest, WorkerPlan, plan_workers

_MAX_IMAGES_PER_THREAD = 32
"""In one batch. It bounds the work that a killed worker loses."""


@dataclass(frozen=True)
class Pool:
    workers: WorkerPlan
    """Its `count` is the number of workers that fit on the running nodes."""
    max_size: int | None
    """The limit to which the pool grows with the cluster."""

    def compute_batch_size(self, dispatched_count: int) -> int:
        """Batches start small, so that a short job spreads evenly over all workers."""
        thread_count = self.workers.thread_count
        batch_size = max(dispatched_count // (4 * self.workers.count), thread_count)
        return min(batch_size, _MAX_IMAGES_PER_THREAD * thread_count)

    def describe_shortage(self, available: Mapping[str, float]) -> str | None:
        """Return what the run waits for, or `None` if the `available` resources hold one worker."""
        cpus, gpus = available.get("CPU", 0), available.get("GPU", 0)
        if cpus >= self.workers.cpus and gpus >= self.workers.gpus:
            return None
        return (
            f"waiting for {replace(self.workers, count=1)}: the cluster has {cpus:g} CPUs and {gpus:g} GPUs "
            "free. The run starts when a node joins, or when another job or a Serve deployment releases them"
        )


def plan_pool(job: BulkJob, image_count: int | None, nodes: ClusterNodes | None = None) -> Pool:
    """`image_count` is `None` if unknown. `nodes` defaults to the connected cluster."""
    request = ResourceRequest(
        job.runtime.device,
        job.runtime.precision,
        job.gpus_per_worker,
        allow_pending=job.runtime.device != "cuda",
    )
    workers = plan_workers(request, nodes)
    max_size = min(filter(None, (job.workers, image_count)), default=None)
    return Pool(replace(workers, count=min(workers.count, max_size or workers.count)), max_size)
