"""This process's rank among the workers. A single process is rank 0 of 1."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from unhaze.errors import ConfigError
from unhaze.inference.pytorch.devices import choose_device
from unhaze.training.recipe import StageConfig

Value = TypeVar("Value")


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


def average_over_ranks(values: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(values)
    return values / get_world_size()


def check_batch_divides(config: StageConfig, workers: int) -> None:
    if config.batch % workers:
        raise ConfigError(f"a batch of {config.batch} does not divide among {workers} workers")


def split_micro_batches(step: int, config: StageConfig) -> list[range]:
    """This rank's share of a step's sample positions, in pieces that fit the device."""
    share = config.batch // get_world_size()
    first = step * config.batch + get_rank() * share
    size = math.ceil(share / math.ceil(share / (config.micro_batch or share)))
    return [range(start, min(start + size, first + share)) for start in range(first, first + share, size)]


def is_under_torchrun() -> bool:
    return dist.is_torchelastic_launched()


@contextmanager
def open_local_device(name: str = "auto") -> Iterator[torch.device]:
    """The device of a process started by hand or by torchrun, whose process group it joins."""
    device = choose_device(name)
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    if not is_under_torchrun():
        yield device
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()


def broadcast_from_rank_zero(value: Value) -> Value:
    """Rank 0's `value` on every rank. The others wait for it far longer than for any step."""
    if get_world_size() == 1:
        return value
    box = [value]
    long_timeout_group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    dist.broadcast_object_list(box, group=cast(dist.ProcessGroup, long_timeout_group), src=0)
    return box[0]
