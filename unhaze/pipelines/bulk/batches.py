"""The coordinator's batches as a Ray Data source, so that work starts before the listing ends."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import pyarrow as pa
import ray
from ray.data.block import BlockMetadata
from ray.data.datasource import Datasource, ReadTask


class BatchDatasource(Datasource):
    """Each row is one batch: its `index`, and its `entries` as JSON."""

    def __init__(self, coordinator: Any) -> None:
        super().__init__()
        self._coordinator = coordinator

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ReadTask]:
        metadata = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
        return [ReadTask(partial(_read_batches, self._coordinator), metadata)]


def _read_batches(coordinator: Any) -> Iterator[pa.Table]:
    for index in count():
        if (entries := ray.get(coordinator.get_batch.remote(index))) is None:
            return
        yield pa.table({"index": [index], "entries": [entries]})
