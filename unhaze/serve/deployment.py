"""The Serve application. A Serve config names `unhaze.serve.deployment:build`."""

import logging
from collections.abc import Mapping
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.config import BackpressureConfig

from unhaze.config import from_dict
from unhaze.errors import ClusterError, get_first_line
from unhaze.options import RuntimeOptions
from unhaze.platform.resources import plan_workers
from unhaze.serve.app import create_app
from unhaze.serve.catalog import Catalog, StoredModels, read_models
from unhaze.serve.config import ServeConfig
from unhaze.serve.sizing import build_resource_request
from unhaze.serve.status import find_deployment_problem
from unhaze.threads import limit_library_threads, reuse_freed_memory

SHUTDOWN_TIMEOUT_SECONDS = 60
"""How long requests in flight are given when a replica or the server stops."""

_REQUESTS_PER_THREAD = 4


@serve.ingress()
class Replica:
    def __init__(
        self,
        models: StoredModels,
        runtime: RuntimeOptions,
        thread_count: int,
        config: ServeConfig,
    ) -> None:
        _bind_grpc_to_node_address()
        limit_library_threads(1)
        reuse_freed_memory()

        def get_capacity() -> int:
            return (
                serve.get_replica_context().world_size * _REQUESTS_PER_THREAD * thread_count
                + config.max_queued
            )

        self._app = create_app(Catalog(models, runtime), thread_count, config.max_pixels, get_capacity)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app


def build(args: Mapping[str, Any]) -> serve.Application:
    """`args` are the fields of `ServeConfig`. Deployed configs refer to this function by name."""
    config = from_dict(ServeConfig, args)
    return _bind_application(config, read_models(config))


def start_application(config: ServeConfig, models: StoredModels, host: str, port: int, verbose: bool) -> None:
    """Start Serve on the Ray of this process, and return once the models are warm."""
    logging.getLogger("ray.serve").disabled = not verbose
    application = _bind_application(config, models)
    try:
        serve.start("HeadOnly", {"host": host, "port": port}, logging_config={"enable_access_log": verbose})
    except (ray.exceptions.RayError, RuntimeError, TimeoutError) as error:
        raise ClusterError(
            f"Serve's HTTP proxy did not start: {get_first_line(getattr(error, 'cause', error))} "
            "(the machine may be overloaded; try again, or add --verbose for the logs)"
        ) from None
    try:
        serve.run(application, name="unhaze")
    except (ray.exceptions.RayError, RuntimeError, TimeoutError) as error:
        cause = find_deployment_problem() or get_first_line(error)
        raise ClusterError(f"the server did not start: {cause} (--verbose shows the logs)") from None


def _bind_application(config: ServeConfig, models: StoredModels) -> serve.Application:
    plan = plan_workers(build_resource_request(config))
    deployment = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": plan.cpus, "num_gpus": plan.gpus},
        # The proxy polls for a free slot, with backoff. A short backoff, and a few requests queued
        # for each thread, keep the threads busy meanwhile.
        max_ongoing_requests=_REQUESTS_PER_THREAD * plan.thread_count,
        request_router_config={"max_backoff_s": 0.05},
        max_queued_requests=config.max_queued,
        backpressure_config=BackpressureConfig(status_code=429),
        autoscaling_config={
            "min_replicas": config.min_replicas,
            "max_replicas": config.max_replicas or plan.count,
            "target_ongoing_requests": plan.thread_count,
            "look_back_period_s": 15,
            "upscale_delay_s": 3,
            "downscale_delay_s": 300,
        },
        health_check_period_s=2,
        health_check_timeout_s=60,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=SHUTDOWN_TIMEOUT_SECONDS,
        logging_config={"enable_access_log": False},  # the proxy's has the same lines
    )
    runtime = RuntimeOptions(device=plan.device, precision=config.precision)
    return deployment.bind(models, runtime, plan.thread_count, config)


def _bind_grpc_to_node_address() -> None:
    """Serve opens a gRPC port on all of a replica's interfaces, and has no setting for it."""
    from ray.serve._private import replica

    add_port, node = replica.add_port_to_grpc_server, ray.util.get_node_ip_address()
    node_host = f"[{node}]" if ":" in node else node
    replica.add_port_to_grpc_server = lambda server, address: add_port(
        server, address.replace("[::]", node_host)
    )
