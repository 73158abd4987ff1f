"""The one actor that outlives the workers. It holds the batches and counts the attempts at each.

Ray retries a dead worker's batch without telling the caller, and without limit. This module imports nothing
heavy, because two small processes load it.
"""

import asyncio
from typing import Any

from unhaze.platform.attempts import AttemptCounter


class BatchCoordinator:
    def __init__(self, window_size: int = 64) -> None:
        self._window_size = window_size
        self._batches: list[str] = []
        self._is_closed = False
        self._started_batch_count = 0
        self._changed = asyncio.Condition()
        self._attempts = AttemptCounter()
        self._isolated_rows: dict[str, Any] = {}

    async def register_worker(self) -> None:
        """Widen the window: Ray Data queues batches for each worker, and they must not block the others."""
        async with self._changed:
            self._window_size += 2
            self._changed.notify_all()

    async def add_batch(self, batch: str | None) -> None:
        """`None` ends the listing."""
        async with self._changed:
            if batch is None:
                self._is_closed = True
            else:
                self._batches.append(batch)
            self._changed.notify_all()

    async def get_batch(self, index: int) -> str | None:
        """Wait until `index` is within the window of started batches. Returns `None` past the last batch.

        Ray Data applies backpressure by bytes, and would first queue millions of keys in the driver.
        """

        def is_ready() -> bool:
            is_in_window = index < self._started_batch_count + self._window_size
            return is_in_window if index < len(self._batches) else self._is_closed

        async with self._changed:
            await self._changed.wait_for(is_ready)
        return self._batches[index] if index < len(self._batches) else None

    async def start_batch(self, index: int) -> bool:
        """Return whether this is the first attempt at the batch."""
        async with self._changed:
            is_first_attempt = self._attempts.start_attempt(index) == 0
            self._started_batch_count += is_first_attempt
            self._changed.notify_all()
        return is_first_attempt

    async def start_isolated_attempt(self, key: str) -> tuple[int, Any]:
        """Return the number of earlier isolated attempts at `key`, and its row if one of them stored it."""
        return self._attempts.start_attempt(key), self._isolated_rows.get(key)

    async def store_result(self, key: str, row: Any) -> None:
        self._isolated_rows[key] = row
