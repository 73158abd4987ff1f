"""A job loses its driver, an actor and a node, or receives SIGTERM."""

import json
import random
import sys
import threading
from contextlib import suppress

import psutil
import pytest

from tests.bulk.support import build_numbered_keys, read_ledger_rows, read_outputs, write_photos
from tests.cluster import TIMEOUT_SECONDS, kill_tree, start_cluster, start_process, wait_until
from tests.s3 import build_s3_environment
from tests.storage.proxy import run_fault_proxy
from unhaze.pipelines.bulk.ledger import Ledger
from unhaze.storage import Location

pytestmark = pytest.mark.slow

KEYS = build_numbered_keys(150)


class WriteGate:
    """Blocks the writing of results, so that each kill happens during the run at any speed."""

    def __init__(self):
        self._passed, self._allowed, self._changed = set(), 0, threading.Condition()

    def __call__(self, method, path, _):
        if method == "PUT" and "/interrupted/" in path and path.endswith(".jpg"):
            with self._changed:
                self._changed.wait_for(lambda: len(self._passed) < self._allowed)
                self._passed.add(path)

    def allow_writes(self, count):
        with self._changed:
            self._allowed += count
            self._changed.notify_all()

    def wait_for_writes(self, count):
        self.allow_writes(count)
        wait_until(lambda: len(self._passed) == self._allowed, f"{self._allowed} results")


def find_worker_processes(*nodes):
    processes = []
    for process in (child for node in nodes for child in psutil.Process(node.pid).children(recursive=True)):
        with suppress(psutil.Error):
            processes += [process] if "MapWorker" in " ".join(process.cmdline()) else []
    return processes


def read_rows_without_timings(destination):
    return {key: row | {"seconds": None} for key, row in read_ledger_rows(destination).items()}


def test_resumed_run_equals_an_uninterrupted_run(bucket, s3_endpoint, tmp_path):
    source, interrupted, uninterrupted = (
        write_photos(bucket / "in", KEYS),
        bucket / "interrupted",
        bucket / "uninterrupted",
    )
    (source / "bad.jpg").write(b"not a photo")
    generator, gate, log = random.Random(0), WriteGate(), tmp_path / "log"
    command = [sys.executable, "-m", "unhaze", "bulk", source, interrupted, "--json"]

    with (
        run_fault_proxy(s3_endpoint) as proxy,
        start_cluster(cpus=1, **build_s3_environment(proxy.url)) as cluster,
    ):
        proxy.select_fault = gate
        head, node = cluster.nodes[0], cluster.add_node(cpus=1)
        environment = cluster.environment | {"RAY_ADDRESS": cluster.address}

        with start_process(command, log, env=environment):
            gate.wait_for_writes(written := generator.randint(70, 90))
        wait_until(lambda: not find_worker_processes(head, node), "the workers to follow their driver")
        recorded = Ledger(interrupted).read_rows()["status"].to_pylist().count("done")
        assert 0 <= written - recorded <= 32 * 2

        with start_process(command, log, env=environment) as driver:
            gate.wait_for_writes(generator.randint(15, 25))
            wait_until(lambda: find_worker_processes(head), "a worker on the head")[0].kill()
            gate.wait_for_writes(generator.randint(10, 20))
            wait_until(lambda: find_worker_processes(node), "a worker on the second node")
            kill_tree(node)
            gate.allow_writes(len(KEYS))
            assert driver.wait(TIMEOUT_SECONDS) == 1, log.read_text()

        job = cluster.submit("python", "pipelines/dehaze_bucket.py", source, uninterrupted)
        assert "150 done, 1 failed" in job.stdout, job.stdout

    (summary,) = [json.loads(line) for line in log.read_text().splitlines() if line.startswith("{")]
    assert summary["processed"] == len(KEYS) - recorded + 1
    assert read_rows_without_timings(interrupted) == read_rows_without_timings(uninterrupted)
    assert read_outputs(interrupted) == read_outputs(uninterrupted)


def test_sigterm_stops_a_run_without_output_or_orphan_processes(tmp_path):
    source, destination = (
        write_photos(Location.parse(tmp_path / "in"), build_numbered_keys(3000)),
        tmp_path / "out",
    )
    with start_process(
        [sys.executable, "-m", "unhaze", "bulk", source, destination], log := tmp_path / "log"
    ) as driver:
        wait_until(lambda: any(destination.glob("*.jpg")), "a result")
        descendants = psutil.Process(driver.pid).children(recursive=True)
        driver.terminate()
        assert driver.wait(TIMEOUT_SECONDS) == 130
    assert not psutil.wait_procs(descendants, timeout=60)[1]
    assert [line for line in log.read_text().splitlines() if not line.startswith("images: ")] == []
