"""The environment variables through which Ray and MLflow are configured."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

QUIET_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # A head started by `ray start` sends one report even with usage statistics disabled.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    # Under `uv run`, Ray would upload the working directory and start workers through uv.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def disable_telemetry() -> None:
    """Call before importing Ray or MLflow, which read some of these variables once, on import."""
    set_environment_defaults(QUIET_ENVIRONMENT)


def set_environment_defaults(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous_values)


def disable_cloud_detection(home_directory: Path) -> None:
    """Without this file in its HOME, a Ray head queries the metadata addresses of three clouds."""
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}\n")
