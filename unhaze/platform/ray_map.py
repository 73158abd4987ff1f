"""`map` over a cluster, on Ray Data. Use it inside a `open_ray_session`."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from unhaze.errors import ClusterError
from unhaze.platform.attempts import AttemptCounter
from unhaze.platform.cluster import get_driver_node_options, translate_ray_errors
from unhaze.platform.resources import WorkerPlan
from unhaze.threads import limit_library_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_CRASHES_PER_ITEM = 3
_ITEMS_PER_BLOCK = 8


def map_on_ray(
    build_function: Callable[[], Callable[[Item], Result]],
    items: Sequence[Item],
    workers: WorkerPlan,
    describe_item: Callable[[Item], object] = str,
) -> Iterator[Result]:
    """Each worker calls `build_function` once and maps its return value. Results are unordered."""
    import ray.data

    worker_count = min(workers.count, len(items))
    # Items are pickled because an Arrow string cannot hold every file name. `from_items` needs no read
    # task, which the workers could starve of CPUs.
    rows = ray.data.from_items(
        [{"index": index, "item": pickle.dumps(item)} for index, item in enumerate(items)],
        override_num_blocks=min(len(items), max(4 * worker_count, len(items) // _ITEMS_PER_BLOCK)),
    )
    rows.context.raise_original_map_exception = True
    attempt_counter = ray.remote(AttemptCounter).options(**get_driver_node_options()).remote()
    results = rows.map(
        _MapWorker,
        fn_constructor_args=(build_function, describe_item, attempt_counter),
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=worker_count),
        num_cpus=workers.cpus,
        num_gpus=workers.gpus,
    )
    with translate_ray_errors():
        for row in results.iter_rows():
            yield pickle.loads(row["result"])


class _MapWorker:
    def __init__(
        self, build_function: Callable[[], Any], describe_item: Callable[[Any], object], attempt_counter: Any
    ) -> None:
        limit_library_threads(1)
        self._function, self._describe_item = build_function(), describe_item
        self._attempt_counter = attempt_counter

    def __call__(self, row: dict[str, Any]) -> dict[str, bytes]:
        import ray

        index, item = int(row["index"]), pickle.loads(row["item"])
        if ray.get(self._attempt_counter.start_attempt.remote(index)) >= _MAX_CRASHES_PER_ITEM:
            raise ClusterError(
                f"{_MAX_CRASHES_PER_ITEM} workers crashed or were killed over {self._describe_item(item)}"
            )
        result = self._function(item)
        ray.get(self._attempt_counter.finish_attempt.remote(index))
        return {"result": pickle.dumps(result)}
