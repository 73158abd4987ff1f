# From the repository's root:
#   docker build -f infra/Dockerfile --target cpu  -t unhaze:cpu  .
#   docker build -f infra/Dockerfile --target cuda -t unhaze:cuda .
# One image serves as the command line, a Ray node, the HTTP endpoint and the MLflow server.

FROM python:3.11-slim-bookworm AS base
# KubeRay's probes call wget, and torch.compile (the recipe key `run.compile`) calls a C++ compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*
# Without that file in its HOME, a Ray head asks three clouds' metadata addresses where it runs.
RUN useradd --create-home --uid 1000 unhaze && echo '{}' > /home/unhaze/ray_bootstrap_config.yaml
ENV PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1 \
    HOME=/home/unhaze \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
    RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    HF_HUB_DISABLE_TELEMETRY=1
COPY constraints.txt /opt/constraints.txt
WORKDIR /home/unhaze
CMD ["unhaze", "--help"]

FROM scratch AS source
COPY pyproject.toml README.md LICENSE NOTICE /
COPY unhaze /unhaze

# PyPI's PyTorch carries the CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
FROM base AS cuda
RUN pip install --constraint /opt/constraints.txt torch torchvision
RUN --mount=from=source,target=/source pip install --constraint /opt/constraints.txt "/source[postgres]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM base AS cpu
RUN pip install --constraint /opt/constraints.txt --no-deps \
    --index-url https://download.pytorch.org/whl/cpu torch torchvision
RUN --mount=from=source,target=/source pip install --constraint /opt/constraints.txt "/source[postgres]"
USER 1000
