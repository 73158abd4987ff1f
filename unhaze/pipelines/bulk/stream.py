"""The Ray Data pipeline: batches of keys in, parts of the ledger out."""

import json
import logging
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import Any

import ray
import ray.data
from ray.data import ActorPoolStrategy, DataContext

from unhaze.pipelines.bulk.batches import BatchDatasource
from unhaze.pipelines.bulk.coordinator import BatchCoordinator
from unhaze.pipelines.bulk.ledger import Part
from unhaze.pipelines.bulk.pool import Pool
from unhaze.pipelines.bulk.worker import Worker, WorkerConfig
from unhaze.platform.cluster import get_driver_node_options, translate_ray_errors
from unhaze.storage import Entry


def stream_parts(
    config: WorkerConfig, pool: Pool, entries: Iterator[Entry], cancel_listing: Callable[[], None]
) -> Generator[Part, None, None]:
    """Another thread consumes `entries`, which must end soon after `cancel_listing` is called."""
    coordinator: Any = ray.remote(BatchCoordinator).options(**get_driver_node_options()).remote()
    error_translation = translate_ray_errors("; run the same command again to resume")
    with _configure_ray_data(config.job.verbose), error_translation, ThreadPoolExecutor(1) as executor:
        submission = executor.submit(_submit_batches, coordinator, pool, entries)
        try:
            datasource = BatchDatasource(coordinator)
            parts = ray.data.read_datasource(
                datasource, override_num_blocks=1, **get_driver_node_options()
            ).map(
                Worker,
                fn_constructor_args=(config, pool.workers, coordinator),
                compute=ActorPoolStrategy(min_size=pool.workers.count, max_size=pool.max_size),
                num_cpus=pool.workers.cpus,
                num_gpus=pool.workers.gpus,
            )
            for block in parts.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                yield from (Part(**fields) for fields in block.to_pylist())
            submission.result()
        finally:
            cancel_listing()
            ray.kill(coordinator)


def _submit_batches(coordinator: Any, pool: Pool, entries: Iterator[Entry]) -> None:
    dispatched_count = 0
    try:
        while batch := list(islice(entries, pool.compute_batch_size(dispatched_count))):
            ray.get(coordinator.add_batch.remote(json.dumps(batch)))
            dispatched_count += len(batch)
    finally:
        ray.get(coordinator.add_batch.remote(None))


@contextmanager
def _configure_ray_data(verbose: bool) -> Iterator[None]:
    context = DataContext.get_current().copy()
    context.target_max_block_size = 1  # emit each batch at once, instead of buffering megabytes of them
    context.execution_no_progress_timeout_s = -1  # the workers enforce their own timeout
    context.max_consecutive_actor_init_deaths = 3  # a node may be lost while its worker starts
    context.raise_original_map_exception = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logger = logging.getLogger("ray.data")
    level = logger.level
    logger.setLevel(level if verbose else logging.CRITICAL)
    try:
        with DataContext.current(context):
            yield
    finally:
        logger.setLevel(level)
