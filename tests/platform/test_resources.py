import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unhaze.errors import ClusterError
from unhaze.platform.resources import ClusterNodes, NodeGroup, ResourceRequest, WorkerPlan, plan_workers

GPU_NODE = {"CPU": 8, "GPU": 2, "accelerator_type:L4": 1}
APPLE_NODE = {"CPU": 8, "GPU": 1, "accelerator_type:M2-Pro": 1}


def build_cluster(*resources):
    return ClusterNodes([NodeGroup(node) for node in resources])


@pytest.mark.parametrize(
    ("options", "nodes", "expected"),
    [
        ({}, [{"CPU": 0}, {"CPU": 2}, {"CPU": 4}], WorkerPlan(6, 1, 0)),
        ({}, [{"CPU": 64}, GPU_NODE], WorkerPlan(2, 4, 1)),
        ({"gpus_per_worker": 0.25}, [GPU_NODE], WorkerPlan(8, 1, 0.25)),
        ({"gpus_per_worker": 0.1}, [GPU_NODE], WorkerPlan(20, 0, 0.1)),
        ({"precision": "int8"}, [GPU_NODE], WorkerPlan(8, 1, 0)),
        ({"device": "cpu"}, [GPU_NODE], WorkerPlan(8, 1, 0)),
        ({}, [APPLE_NODE], WorkerPlan(8, 1, 0)),
        ({"allow_pending": True}, [{"CPU": 0}], WorkerPlan(1, 1, 0)),
        (
            {"fill_cluster": False, "max_cpus_per_cpu_worker": 18},
            [{"CPU": 2}, {"CPU": 16}],
            WorkerPlan(1, 16, 0),
        ),
        (
            {"fill_cluster": False, "min_workers": 3, "max_cpus_per_cpu_worker": 5},
            [{"CPU": 8}] * 2,
            WorkerPlan(3, 4, 0),
        ),
    ],
)
def test_plan_matches_the_running_nodes(options, nodes, expected):
    plan = plan_workers(ResourceRequest(**options), build_cluster(*nodes))
    assert (plan, plan.device) == (expected, "cuda" if expected.gpus else "cpu")


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_an_autoscaling_cluster_with_no_gpu_node_yet_gets_gpu_workers(device):
    head = NodeGroup({"CPU": 2})
    nodes = ClusterNodes([head], autoscaled=[head, NodeGroup(GPU_NODE, math.inf)])
    assert plan_workers(ResourceRequest(device), nodes) == WorkerPlan(1, 4, 1)


@pytest.mark.parametrize("node", [{"CPU": 8}, APPLE_NODE])
def test_cuda_is_refused_without_a_cuda_gpu(node):
    with pytest.raises(ClusterError, match="no GPU; use --device"):
        plan_workers(ResourceRequest("cuda"), build_cluster(node))


@pytest.mark.parametrize(
    ("plan", "groups", "expected"),
    [
        (WorkerPlan(2, 1, 0), [({"CPU": 1}, 2)], True),
        (WorkerPlan(1, 2, 0), [({"CPU": 1}, 2)], False),
        (WorkerPlan(1, 1, 1), [({"CPU": 8}, math.inf)], False),
        (WorkerPlan(3, 1, 1), [({"CPU": 8}, 1), (GPU_NODE, 1)], False),
        (WorkerPlan(99, 4, 1), [({"CPU": 0}, 1), (GPU_NODE, math.inf)], True),
    ],
)
def test_a_worker_cannot_span_nodes(plan, groups, expected):
    assert plan.fits_on([NodeGroup(*group) for group in groups]) == expected


@given(
    st.lists(st.fixed_dictionaries({"CPU": st.integers(0, 64), "GPU": st.integers(0, 4)}), max_size=4),
    st.builds(
        ResourceRequest,
        device=st.sampled_from(["auto", "cpu", "cuda"]),
        gpus_per_worker=st.sampled_from([1, 0.5, 0.3]),
        cpus_per_worker=st.none() | st.integers(1, 8),
        max_cpus_per_cpu_worker=st.integers(1, 8),
        min_workers=st.integers(1, 6),
        fill_cluster=st.booleans(),
    ),
)
def test_every_plan_fits_its_cluster(resources, resource_request):
    nodes = build_cluster(*resources)
    try:
        plan = plan_workers(resource_request, nodes)
    except ClusterError as error:
        assert "the cluster" in str(error)
    else:
        assert plan.count >= resource_request.min_workers and plan.fits_on(nodes.running)


def test_a_local_gpu_that_torch_does_not_support_is_not_planned_for(monkeypatch):
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": GPU_NODE}])
    monkeypatch.setattr("ray._private.state.state.get_cluster_config", lambda: None)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert plan_workers(ResourceRequest()).device == "cpu"
    monkeypatch.setenv("RAY_ADDRESS", "head:6379")  # the driver's torch says nothing about other machines
    assert plan_workers(ResourceRequest()).device == "cuda"
