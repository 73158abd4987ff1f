"""Counting attempts at work items, because Ray retries an item that kills its worker without limit."""

from collections import Counter
from collections.abc import Hashable


class AttemptCounter:
    """Keep it in an actor that outlives the workers. This module imports only the standard library."""

    def __init__(self) -> None:
        self._unfinished_counts: Counter[Hashable] = Counter()

    def start_attempt(self, key: Hashable) -> int:
        """Return how many earlier attempts at `key` started and never finished."""
        self._unfinished_counts[key] += 1
        return self._unfinished_counts[key] - 1

    def finish_attempt(self, key: Hashable) -> None:
        self._unfinished_counts[key] -= 1
