"""The resources that replicas request from the cluster."""

from unhaze.platform.resources import ResourceRequest
from unhaze.serve.config import ServeConfig

# Threads share a replica's weights and start-up time, but more than a few contend for the GIL.
_MAX_CPU_THREADS = 4
# Decoding and encoding take far longer than the network, so one GPU needs many cores to saturate it.
_MAX_GPU_THREADS = 16


def build_resource_request(config: ServeConfig) -> ResourceRequest:
    return ResourceRequest(
        config.device,
        config.precision,
        cpus_per_worker=config.threads or None,
        max_cpus_per_cpu_worker=_MAX_CPU_THREADS,
        max_cpus_per_gpu_worker=_MAX_GPU_THREADS,
        min_workers=config.min_replicas,
        # A config with an explicit max_replicas may rely on nodes that have not joined yet.
        allow_pending=config.max_replicas > 0,
    )
