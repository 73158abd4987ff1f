"""Per-sample random numbers.

A sample's numbers depend only on its seed. A run therefore gives the same result on any number of ranks,
with any gradient accumulation and across a resume, and a checkpoint needs no RNG state.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

_TABLE_SIZE = 2**22
_SCALAR = (1, 1, 1)


@cache
def _build_tables(device: torch.device) -> tuple[Tensor, Tensor]:
    generator = np.random.default_rng(0)
    uniform = generator.random(_TABLE_SIZE, np.float32)
    normal = generator.standard_normal(_TABLE_SIZE, np.float32)
    return torch.from_numpy(uniform).to(device), torch.from_numpy(normal).to(device)


class PerSampleRng:
    """One stream for each sample of a batch. Scalars have shape (B, 1, 1, 1), to broadcast over images.

    A stream reads fixed tables from an offset that its seed determines. That is one gather on the device,
    which `torch.compile` can fuse, where B generators would run one by one on the host.
    """

    def __init__(self, seeds: Sequence[int], device: torch.device | str = "cpu") -> None:
        offsets = [int(np.random.SeedSequence(seed).generate_state(1)[0]) for seed in seeds]
        self._offsets = torch.tensor(offsets, device=device)[:, None]
        self._uniform_table, self._normal_table = _build_tables(self._offsets.device)

    def sample_uniform(self, low: float = 0.0, high: float = 1.0, shape: Sequence[int] = _SCALAR) -> Tensor:
        return low + (high - low) * self._read_table(self._uniform_table, shape)

    def sample_log_uniform(self, low: float, high: float) -> Tensor:
        return self.sample_uniform(math.log(low), math.log(high)).exp()

    def sample_normal(self, shape: Sequence[int] = _SCALAR) -> Tensor:
        return self._read_table(self._normal_table, shape)

    def sample_bernoulli(self, probability: float | Tensor) -> Tensor:
        return self.sample_uniform() < probability

    def _read_table(self, table: Tensor, shape: Sequence[int]) -> Tensor:
        count = math.prod(shape)
        indices = (self._offsets + torch.arange(count, device=table.device)) & (_TABLE_SIZE - 1)
        self._offsets = self._offsets + count
        return table[indices].view(-1, *shape)
