"""Running `bulk` with one real worker in the test's own process, for tests that run it many times."""

import json
from contextlib import nullcontext
from itertools import islice
from types import SimpleNamespace
from unittest.mock import Mock

from unhaze.pipelines.bulk import run, stream, worker
from unhaze.pipelines.bulk.ledger import Part
from unhaze.platform import resources


def replace_ray_with_inline_worker(monkeypatch):
    def stream_parts(config, pool, entries, _cancel_listing):
        remote_method = SimpleNamespace(remote=lambda *_: True)
        coordinator = SimpleNamespace(register_worker=remote_method, start_batch=remote_method)
        process_batch = worker.Worker(config, pool.workers, coordinator)
        while batch := list(islice(entries, 8)):
            yield Part(**process_batch({"index": 0, "entries": json.dumps(batch)}))

    nodes = resources.ClusterNodes([resources.NodeGroup({"CPU": 1})])
    monkeypatch.setattr(resources, "read_cluster_nodes", lambda: nodes)
    monkeypatch.setattr(run, "open_ray_session", nullcontext)
    monkeypatch.setattr(run, "get_available_resources", lambda: {"CPU": 1})
    monkeypatch.setattr(stream, "stream_parts", stream_parts)
    monkeypatch.setattr(worker, "ray", SimpleNamespace(get=bool))
    monkeypatch.setattr(worker, "faulthandler", Mock())  # its watchdog would end the test process
    for name in ("limit_library_threads", "reuse_freed_memory"):
        monkeypatch.setattr(worker, name, lambda *_: None)
