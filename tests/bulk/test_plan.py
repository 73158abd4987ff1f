"""Which objects a run selects, and how it sizes its pool. No test here starts Ray."""

import asyncio
import os

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unhaze.errors import ClusterError, StorageError
from unhaze.options import RuntimeOptions
from unhaze.outputs import OutputWriter
from unhaze.pipelines.bulk.coordinator import BatchCoordinator
from unhaze.pipelines.bulk.destination import check_links
from unhaze.pipelines.bulk.job import BulkJob
from unhaze.pipelines.bulk.ledger import Row, build_table
from unhaze.pipelines.bulk.plan import BulkPlanner
from unhaze.pipelines.bulk.pool import plan_pool
from unhaze.pipelines.bulk.source import Source
from unhaze.platform.resources import ClusterNodes, NodeGroup
from unhaze.storage import Location

UNUSED_ROOT = Location("/in")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "in").mkdir()
    return Location.parse(tmp_path / "in")


def build_job(root=UNUSED_ROOT, **options):
    return BulkJob(root, root.parent / "out", **options)


def run_planner(job, earlier_rows=(), keys=None):
    """Return the selected keys, the reported status by key, and the keys that the ledger keeps."""
    planner = BulkPlanner(job, Source(job.source, keys and pa.array(keys)), build_table(earlier_rows))
    selected_keys = [entry.key for entry in planner]
    reported_rows, ledger_rows = planner.merge_rows(build_table([]))
    statuses = {row["key"]: row["status"] for row in reported_rows.to_pylist()}
    return selected_keys, statuses, ledger_rows["key"].to_pylist()


def create_finished_image(job, key):
    """Write a source and its result, and return their row."""
    (job.source / key).write(b"source")
    (job.destination / key).write(b"result")
    return Row(key, "done", output=key, source_version=(job.source / key).get_info().version)


def test_keys_that_would_escape_or_collide_are_not_selected(root):
    unsafe_keys = ["../up.jpg", "a/./b.jpg", "a//b.jpg"]
    reserved_keys = ["_unhaze/a.jpg", "out/a.jpg", "a.jpg.depth.png", "directory.jpg/"]
    job = BulkJob(root, root / "out", depth_model="depth")
    selected_keys, statuses, _ = run_planner(job, keys=[*unsafe_keys, *reserved_keys, "a.jpg", "outer/a.jpg"])
    assert selected_keys == ["a.jpg", "outer/a.jpg"]
    assert statuses == dict.fromkeys(unsafe_keys, "failed") | dict.fromkeys(reserved_keys, "skipped")


def test_undecodable_name_fails_unread(root):
    (root / os.fsdecode(b"caf\xe9.jpg")).write(b"")
    planner = BulkPlanner(build_job(root), Source(root), build_table([]))
    assert list(planner) == []
    assert planner.merge_rows(build_table([]))[0]["reason"].to_pylist() == ["its name is not UTF-8"]


def test_key_list_keeps_the_rows_of_objects_that_it_omits(root):
    job = build_job(root)
    rows = [create_finished_image(job, "a.jpg"), Row("b.jpg", "failed")]
    assert run_planner(job, rows, keys=["a.jpg"]) == ([], {"a.jpg": "done"}, ["a.jpg", "b.jpg"])


@pytest.mark.parametrize("store", ["disk", "bucket"])
def test_key_list_selects_changed_sources(root, store, request):
    job = build_job(root if store == "disk" else request.getfixturevalue("bucket") / "in")
    rows = [create_finished_image(job, key) for key in ("changed.jpg", "deleted.jpg", "same.jpg")]
    (job.source / "changed.jpg").write(b"another source")
    (job.source / "deleted.jpg").delete()
    assert run_planner(job, rows, keys=[row.key for row in rows])[0] == ["changed.jpg"]


def test_row_without_a_version_is_current_if_its_source_is_older_than_its_result(root):
    job = build_job(root)
    rows = [create_finished_image(job, key)._replace(source_version="") for key in ("newer.jpg", "older.jpg")]
    os.utime((job.destination / "newer.jpg").uri, (0, 0))
    assert run_planner(job, rows, keys=[row.key for row in rows])[0] == ["newer.jpg"]


def test_missing_or_empty_results_are_selected(root):
    job = build_job(root, depth_model="depth")
    rows = [create_finished_image(job, f"{name}.jpg") for name in ("deleted", "empty", "intact", "no-depth")]
    for row in rows[:3]:
        (job.destination / f"{row.key}.depth.png").write(b"map")
    (job.destination / "deleted.jpg").delete()
    (job.destination / "empty.jpg").write(b"")
    assert run_planner(job, rows)[0] == ["deleted.jpg", "empty.jpg", "no-depth.jpg"]


def test_image_beyond_the_limit_is_not_also_counted_by_its_earlier_status(root):
    job = build_job(root, limit=1)
    rows = [create_finished_image(job, "changed.jpg"), create_finished_image(job, "same.jpg")]
    for key in ("a.jpg", "changed.jpg", "failed.jpg"):
        (root / key).write(b"new source")
    expected_ledger_keys = ["changed.jpg", "failed.jpg", "same.jpg"]
    result = run_planner(job, [*rows, Row("failed.jpg", "failed")])
    assert result == (["a.jpg"], {"same.jpg": "done"}, expected_ledger_keys)


def test_unreadable_subdirectory_is_one_failure_and_keeps_its_rows(root, monkeypatch):
    job, scan_directory = build_job(root), os.scandir
    rows = [create_finished_image(job, "private/a.jpg"), Row("deleted.jpg", "done", output="deleted.jpg")]
    (root / "public/b.jpg").write(b"source")

    def scan_unless_private(path):
        if path.endswith("in/private"):
            raise PermissionError(13, "Permission denied")
        return scan_directory(path)

    monkeypatch.setattr(os, "scandir", scan_unless_private)
    assert run_planner(job, rows) == (["public/b.jpg"], {"private/": "failed"}, ["private/", "private/a.jpg"])


def test_earlier_results_below_the_source_are_skipped(root):
    for key in ("day/a.jpg", "bulk/_unhaze/job.json", "bulk/day/a.jpg", "@eaDir/a.jpg"):
        (root / key).write(b"content")
    OutputWriter(root / "soft").write_bytes("day/a.jpg", b"result")
    expected_statuses = dict.fromkeys(
        ["bulk/_unhaze/job.json", "bulk/day/a.jpg", "soft/day/a.jpg"], "skipped"
    )
    assert run_planner(build_job(root))[:2] == (["day/a.jpg"], expected_statuses)


def test_links_cannot_lead_a_result_onto_a_source(root):
    destination = root.parent / "out"
    for file in (root / "deep/a.jpg", destination / "b.jpg"):
        file.write(b"original")
    os.symlink((root / "deep").uri, (destination / "deep").uri)
    os.symlink((destination / "b.jpg").uri, (root / "b.jpg").uri)
    for key in ("deep/a.jpg", "b.jpg"):
        with pytest.raises(StorageError, match="would be overwritten"):
            check_links(root.resolved, destination.resolved, root / key, destination / key)


@given(
    nodes=st.lists(st.fixed_dictionaries({"CPU": st.integers(1, 64), "GPU": st.integers(0, 8)}), min_size=1),
    workers=st.none() | st.integers(1, 10_000),
    gpu_share=st.floats(0.01, 1),
    device=st.sampled_from(["auto", "cpu"]),
    dispatched_count=st.integers(0, 10**7),
)
def test_every_worker_fits_on_a_node(nodes, workers, gpu_share, device, dispatched_count):
    job = build_job(workers=workers, gpus_per_worker=gpu_share, runtime=RuntimeOptions(device=device))
    pool = plan_pool(job, None, ClusterNodes(list(map(NodeGroup, nodes))))
    plan, free_nodes = pool.workers, [dict(node) for node in nodes]
    for _ in range(plan.count):
        node = next(
            node for node in free_nodes if node["CPU"] >= plan.cpus and node["GPU"] + 1e-9 >= plan.gpus
        )
        node["CPU"] -= plan.cpus
        node["GPU"] -= plan.gpus
    assert bool(plan.gpus) == (device == "auto" and any(node["GPU"] for node in nodes))
    assert 1 <= pool.compute_batch_size(dispatched_count) <= 32 * plan.thread_count


def test_pool_size_follows_the_cluster_and_the_image_count():
    nodes = ClusterNodes([NodeGroup({"CPU": 8}), NodeGroup({"CPU": 4}), NodeGroup({})])
    assert [plan_pool(build_job(), image_count, nodes).workers.count for image_count in (None, 3)] == [12, 3]
    with pytest.raises(ClusterError, match="no GPU"):
        plan_pool(build_job(runtime=RuntimeOptions(device="cuda")), None, nodes)


@pytest.mark.parametrize(
    ("runtime", "expected_device"),
    [(RuntimeOptions(), "cuda"), (RuntimeOptions("cuda"), "cuda"), (RuntimeOptions(precision="int8"), "cpu")],
)
def test_pool_plans_for_gpu_nodes_that_the_autoscaler_can_add(runtime, expected_device):
    head = NodeGroup({"CPU": 2})
    nodes = ClusterNodes([head], autoscaled=[head, NodeGroup({"CPU": 8, "GPU": 1}, count=4)])
    pool = plan_pool(build_job(runtime=runtime), None, nodes)
    assert (pool.workers.device, pool.max_size) == (expected_device, None)
    assert (pool.describe_shortage({"CPU": 2}) is None) == (expected_device == "cpu")


def test_coordinator_serves_batches_within_its_window_before_the_listing_ends():
    async def run_scenario():
        coordinator = BatchCoordinator(window_size=1)
        for batch in "ab":
            await coordinator.add_batch(batch)
        assert await coordinator.get_batch(0) == "a"
        second_batch = asyncio.ensure_future(coordinator.get_batch(1))
        await asyncio.sleep(0.01)
        assert not second_batch.done()
        assert [await coordinator.start_batch(0), await coordinator.start_batch(0)] == [True, False]
        assert await second_batch == "b"
        await coordinator.add_batch(None)
        assert await coordinator.get_batch(2) is None

    asyncio.run(run_scenario())
