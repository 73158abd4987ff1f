"""Running a small network on a CPU without Python between its operations.

Each of its hundreds of operations releases and reacquires the GIL, so threads contend for it.
A trace runs the same kernels in one call, and drops those whose results are unused.
"""

import itertools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

Network = Callable[[Tensor], Tensor]

RUNS_BEFORE_RECORDING = 2
"""Recording costs about ten passes, which a single photo should not pay."""


class TracedNetwork:
    """Every input must have one shape. Results are the same, bit for bit, before and after the trace."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._run_counter = itertools.count()
        self.trace: Network | None = None

    def __call__(self, batch: Tensor) -> Tensor:
        if self.trace:
            return self.trace(batch)
        result = self._network(batch)
        if next(self._run_counter) == RUNS_BEFORE_RECORDING:  # true in one thread only; others run eagerly
            self.trace = _record_trace(self._network, batch, result)
        return result


def _record_trace(network: Network, batch: Tensor, expected: Tensor) -> Network | None:
    """Return `None` unless a trace made on another input gives the `expected` result for `batch`."""
    # The tracer is deprecated, but `torch.export` takes seconds, and its programs hold the GIL.
    # These filters stay, because `catch_warnings` is not thread-safe.
    warnings.filterwarnings("ignore", "`torch.jit.trace` is deprecated")
    warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module="unhaze|einops|timm|torch")

    def replay_trace(inputs: Tensor) -> Tensor:
        with torch.jit.optimized_execution(False):  # the optimiser may change results, and is slow to start
            return traced(inputs)

    try:
        traced = torch.jit.trace(network, 1 - batch, check_trace=False)
        return replay_trace if torch.equal(replay_trace(batch), expected) else None
    except Exception:  # the network has just run, so any error comes from the tracer
        return None
