"""Dividing a machine's cores among photos."""

import ctypes
import math
import os
import platform
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import cv2

from unhaze import images

Item = TypeVar("Item")
Result = TypeVar("Result")

_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3  # from glibc's malloc.h
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def count_usable_cores() -> int:
    """Return the number of cores that this process may use, by its affinity and its cgroups' CPU quotas."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([core_count, *map(math.ceil, _read_cpu_quotas())])


def _read_cpu_quotas() -> Iterator[float]:
    """Yield the quota, in cores, of this process's cgroup and of each ancestor that has one."""
    if not _CGROUP_MEMBERSHIP.exists():
        return
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 lists no controllers.
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(name.lstrip("/"))
        for directory in (_CGROUP_ROOT / controllers / path for path in (group, *group.parents)):
            with suppress(OSError):  # a container has its own cgroup mounted as the root
                quota, period = " ".join((directory / file).read_text() for file in files).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)


def limit_library_threads(count: int) -> None:
    """For processes that unhaze owns. One photo per core is faster than several cores per photo."""
    import torch

    torch.set_num_threads(count)
    cv2.setNumThreads(count)
    images.limit_codec_threads(count)


def reuse_freed_memory() -> None:
    """For processes that unhaze owns. Keep freed buffers of up to about 15 MP for the next photo.

    glibc would return each to the kernel, which must then map and zero it again.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_M_MMAP_THRESHOLD, 60 * 2**20):  # refused before glibc 2.35
            mallopt(_M_TOP_PAD, 64 * 2**20)


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Yield the results in order. Only a few items are read ahead, so `items` may be infinite."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_on_all_cores(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """For a caller's process: its OpenMP threads are divided among the items, and no setting changes.

    Every item is processed, and then the first error is raised.
    """
    import torch
    from threadpoolctl import ThreadpoolController

    thread_count, libraries = max(1, min(count_usable_cores(), len(items))), ThreadpoolController()

    def process_item(item: Item) -> Result:
        # Unlike torch's own setting, OpenMP's applies to the calling thread only.
        with libraries.limit(limits=max(1, torch.get_num_threads() // thread_count), user_api="openmp"):
            return function(item)

    pool = ThreadPoolExecutor(thread_count)
    try:
        futures = [pool.submit(process_item, item) for item in items]
        wait(futures)
    finally:
        pool.shutdown(cancel_futures=True)  # only an interrupt leaves any to cancel
    return [future.result() for future in futures]
