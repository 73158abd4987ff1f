"""Combining concurrent calls into batches, without a timer or a background thread."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """The thread that acquires the lock runs all queued items, so a single call never waits."""

    def __init__(self, run: Callable[[list[Item]], Sequence[Result]], max_size: int) -> None:
        self._run, self._max_size = run, max_size
        self._queue: deque[tuple[Item, Future[Result]]] = deque()
        self._device_lock = threading.Lock()

    def __call__(self, item: Item) -> Result:
        if self._max_size == 1:  # calls can run concurrently
            return self._run([item])[0]
        future: Future[Result] = Future()
        self._queue.append((item, future))
        while not future.done():
            with self._device_lock:
                if not future.done():
                    self._run_batch(
                        [self._queue.popleft() for _ in range(min(len(self._queue), self._max_size))]
                    )
        return future.result()

    def _run_batch(self, batch: list[tuple[Item, Future[Result]]]) -> None:
        """A batch that fails, as when GPU memory runs out, is bisected until the failing item is isolated."""
        try:
            results = self._run([item for item, _ in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0][1].set_exception(error)
                return
            if isinstance(error, torch.OutOfMemoryError):
                self._max_size = max(2, len(batch) // 2)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)
            return
        # Outside the handler, whose traceback would retain the failed batch's memory.
        self._run_batch(batch[: len(batch) // 2])
        self._run_batch(batch[len(batch) // 2 :])
