"""Sizing work to a cluster, for training, `bulk`, `serve` and `evaluate`. Call it in `open_ray_session`."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from unhaze.errors import ClusterError

# Ray reports Apple and Intel accelerators as the resource "GPU", but torch cannot use them as "cuda".
_NON_CUDA_ACCELERATOR = re.compile(r"accelerator_type:(M\d|Intel)")


@dataclass(frozen=True)
class NodeGroup:
    """`count` nodes with the same Ray resources. `count` is infinite for an unbounded autoscaling group."""

    resources: Mapping[str, float]
    count: float = 1

    @property
    def cpus(self) -> float:
        return self.resources.get("CPU", 0)

    @property
    def gpus(self) -> float:
        return 0 if any(map(_NON_CUDA_ACCELERATOR.match, self.resources)) else self.resources.get("GPU", 0)

    def count_slots(self, cpus: int, gpus: float) -> int:
        """Return how many workers with these resources fit on one node."""
        gpu_slots = int(self.gpus) * int(1 / gpus) if gpus else math.inf
        return int(min(self.cpus // cpus if cpus else math.inf, gpu_slots))


@dataclass(frozen=True)
class ClusterNodes:
    running: Sequence[NodeGroup]
    autoscaled: Sequence[NodeGroup] = ()
    """The autoscaler's node types at their maximum counts, running nodes included."""

    @property
    def attainable(self) -> Sequence[NodeGroup]:
        return self.autoscaled or self.running


@dataclass(frozen=True)
class ResourceRequest:
    device: str = "auto"
    precision: str = "auto"
    gpus_per_worker: float = 1
    """At most 1. Ignored if the workers run on CPUs."""
    cpus_per_worker: int | None = None
    """`None` divides each node's CPUs among its workers, within the next two limits."""
    max_cpus_per_cpu_worker: float = 1
    max_cpus_per_gpu_worker: float = math.inf
    min_workers: int = 1
    fill_cluster: bool = True
    """Plan as many workers as the running nodes hold, instead of exactly `min_workers`."""
    allow_pending: bool = False
    """Do not raise if `min_workers` do not fit: nodes that Ray does not know of yet may join."""


@dataclass(frozen=True)
class WorkerPlan:
    """`count` workers, each of which reserves `cpus` and `gpus`."""

    count: int
    cpus: int
    """0 on a node with more GPU workers than CPUs, where the workers share the CPUs."""
    gpus: float

    @property
    def device(self) -> str:
        """Pass this to the workers, never "auto": Ray does not hide GPUs from a worker that reserves none."""
        return "cuda" if self.gpus else "cpu"

    @property
    def thread_count(self) -> int:
        return max(self.cpus, 1)

    def __str__(self) -> str:
        gpu_text = "" if not self.gpus else " and a GPU" if self.gpus == 1 else f" and {self.gpus:g} of a GPU"
        resources = f"{_format_count(self.cpus, 'CPU')}{gpu_text}{' each' if self.count > 1 else ''}"
        return f"{_format_count(self.count, 'worker')} with {resources}"

    def fits_on(self, groups: Sequence[NodeGroup]) -> bool:
        return _count_capacity(groups, self.cpus, self.gpus) >= self.count


def plan_workers(request: ResourceRequest, nodes: ClusterNodes | None = None) -> WorkerPlan:
    """Choose the device, size and number of workers. `nodes` defaults to the connected cluster.

    Raises `ClusterError` if the cluster can never hold `request.min_workers`.
    """
    nodes = nodes or read_cluster_nodes()
    prefers_gpu = request.device == "auto" and request.precision != "int8"
    has_gpu = any(group.gpus for group in nodes.attainable)
    gpus = request.gpus_per_worker if request.device.startswith("cuda") or (prefers_gpu and has_gpu) else 0
    cpus = request.cpus_per_worker or _choose_cpu_count(request, nodes.attainable, gpus)
    smallest_plan = WorkerPlan(request.min_workers, cpus, gpus)
    if not (smallest_plan.fits_on(nodes.attainable) or request.allow_pending):
        raise _build_capacity_error(smallest_plan, nodes.attainable)
    capacity = int(_count_capacity(nodes.running, cpus, gpus)) if request.fill_cluster else 0
    return WorkerPlan(max(capacity, request.min_workers), cpus, gpus)


def read_cluster_nodes() -> ClusterNodes:
    import ray
    from ray._private.state import state  # Ray Train and Ray Data read the same; there is no public API

    running = [NodeGroup(node["Resources"]) for node in ray.nodes() if node["Alive"]]
    config = state.get_cluster_config()
    autoscaled = [
        NodeGroup(dict(group.resources), math.inf if group.max_count < 0 else group.max_count)
        for group in (config.node_group_configs if config else ())
        if group.max_count
    ]
    if len(running) == 1 and running[0].gpus and not (autoscaled or os.environ.get("RAY_ADDRESS")):
        from unhaze.inference.pytorch.devices import choose_device  # imports torch

        # On a local cluster, torch can tell whether this build supports the GPU that Ray counted.
        if choose_device("auto").type != "cuda":
            running = [NodeGroup({**running[0].resources, "GPU": 0})]
    return ClusterNodes(running, autoscaled)


def get_available_resources() -> dict[str, float]:
    """Return the resources that no task or actor has reserved, summed over all nodes."""
    import ray

    return ray.available_resources()


def _choose_cpu_count(request: ResourceRequest, groups: Sequence[NodeGroup], gpus: float) -> int:
    """Return the most CPUs per worker with which `min_workers` fit. `fill_cluster` also uses every node."""
    hosts = [group for group in groups if (group.gpus if gpus else group.cpus) >= 1]
    if not hosts:
        return 1
    limit = request.max_cpus_per_gpu_worker if gpus else max(request.max_cpus_per_cpu_worker, 1)
    limit = min(limit, max(host.cpus for host in hosts))
    if request.fill_cluster:
        slot_counts = [host.count_slots(0, gpus) if gpus else math.ceil(host.cpus / limit) for host in hosts]
        limit = min(limit, *(host.cpus // slots for host, slots in zip(hosts, slot_counts, strict=True)))
    candidates = range(int(limit), -1 if gpus else 0, -1)
    return next((cpus for cpus in candidates if _count_capacity(hosts, cpus, gpus) >= request.min_workers), 1)


def _count_capacity(groups: Sequence[NodeGroup], cpus: int, gpus: float) -> float:
    return sum(slots * group.count for group in groups if (slots := group.count_slots(cpus, gpus)))


def _build_capacity_error(plan: WorkerPlan, groups: Sequence[NodeGroup]) -> ClusterError:
    total_cpus = sum(group.cpus * group.count for group in groups if group.cpus)
    total_gpus = sum(group.gpus * group.count for group in groups if group.gpus)
    if plan.gpus and not total_gpus:
        return ClusterError("the cluster has no GPU; use --device auto or cpu")
    return ClusterError(
        f"the cluster cannot give {plan}: it has at most {total_cpus:g} CPUs and {total_gpus:g} GPUs, "
        "and a worker cannot span nodes"
    )


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
