"""Locating the MLflow store, and recording a finished job in it. MLflow is imported only when it is used."""

import itertools
import logging
import os
import re
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from unhaze.errors import get_first_line
from unhaze.platform.cluster import is_in_job_working_directory
from unhaze.platform.environment import disable_telemetry, set_environment_defaults

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment

STORE_FILE = "mlflow.db"
"""MLflow's own default, so its tools find the store in the working directory with no setting."""
PROXIED_ARTIFACT_SCHEME = "mlflow-artifacts:"
"""Artifacts that only `mlflow server` can read or write."""

_log = logging.getLogger(__name__)

_SQLITE_PREFIX = "sqlite:///"
_CLIENT_DEFAULTS = {
    # With MLflow's defaults, one call to an unreachable server takes four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def get_configured_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def find_tracking_uris() -> list[str]:
    """Return the stores to look models up in, in order. Training writes to the first.

    That is `MLFLOW_TRACKING_URI`, or else the SQLite stores in the working and the home directory.
    A Ray job's uploaded working directory is skipped, because Ray deletes it after the job.
    """
    if uri := get_configured_uri():
        return [uri]
    directories = dict.fromkeys([Path.cwd(), Path.home()])
    return [build_store_uri(path) for path in directories if not is_in_job_working_directory(path)]


def build_store_uri(directory: Path) -> str:
    """Return the URI of the SQLite store in `directory`."""
    return f"{_SQLITE_PREFIX}{directory / STORE_FILE}"


def get_store_file(uri: str) -> Path | None:
    """Return the database file of a plain SQLite URI, and `None` for any other URI."""
    is_plain_sqlite = uri.startswith(_SQLITE_PREFIX) and uri.endswith(".db")
    return Path(uri.removeprefix(_SQLITE_PREFIX)).absolute() if is_plain_sqlite else None


def load_mlflow(verbose: bool = False) -> ModuleType:
    """Import MLflow, which takes seconds. It reads its log level on import, so the first call sets that."""
    disable_telemetry()
    set_environment_defaults(_CLIENT_DEFAULTS | {"MLFLOW_LOGGING_LEVEL": "INFO" if verbose else "ERROR"})
    import mlflow

    return mlflow


def create_client(uri: str) -> "MlflowClient":
    mlflow, store_file = load_mlflow(), get_store_file(uri)
    if store_file and not store_file.exists():
        # Creating the tables takes seconds. A kill or a second process in that time would corrupt the store.
        store_file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unhaze-", dir=store_file.parent) as temporary_directory:
            mlflow.MlflowClient(build_store_uri(Path(temporary_directory)))
            if not store_file.exists():
                Path(temporary_directory, STORE_FILE).rename(store_file)
    return mlflow.MlflowClient(uri)


def get_or_create_experiment(client: "MlflowClient", default_name: str, warn: Callable[[str], None]) -> str:
    """Return the ID of the experiment named by `MLFLOW_EXPERIMENT_NAME`, or else by `default_name`.

    If that experiment cannot take runs, the first of `NAME-2`, `NAME-3`, ... that can is used instead.
    """
    # On Databricks, an experiment's name is an absolute path in the workspace.
    prefix = "/Shared/" if client.tracking_uri.startswith("databricks") else ""
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or prefix + default_name
    experiment = _open_experiment(client, name)
    if problem := _find_experiment_problem(experiment, client.tracking_uri):
        candidates = (_open_experiment(client, f"{name}-{number}") for number in itertools.count(2))
        experiment = next(
            candidate
            for candidate in candidates
            if not _find_experiment_problem(candidate, client.tracking_uri)
        )
        warn(f"recording in the MLflow experiment {experiment.name!r}, because {name!r} {problem}")
    return experiment.experiment_id


def log_params(client: "MlflowClient", run_id: str, params: Mapping[str, Any]) -> None:
    from mlflow.entities import Param

    client.log_batch(run_id, params=[Param(_sanitize_key(key), str(value)) for key, value in params.items()])


def log_metrics(
    client: "MlflowClient",
    run_id: str,
    metrics: Mapping[str, float],
    step: int = 0,
    timestamp: float | None = None,
) -> None:
    """`timestamp` is the `time.time()` of the measurement."""
    from mlflow.entities import Metric

    milliseconds = int(1000 * (timestamp or time.time()))
    client.log_batch(
        run_id,
        [Metric(_sanitize_key(key), float(value), milliseconds, step) for key, value in metrics.items()],
    )


def log_run(
    experiment: str,
    name: str,
    params: Mapping[str, Any],
    metrics: Mapping[str, float],
    files: Mapping[str, bytes],
    warn: Callable[[str], None] = _log.warning,
    duration_seconds: float = 0,
) -> str | None:
    """Record a job that has just finished, with `files` (name to content) as artifacts. Return the run's ID.

    Does nothing without `MLFLOW_TRACKING_URI`. An MLflow error goes to `warn`: the job's results are valid.
    """
    uri = get_configured_uri()
    if uri is None:
        return None
    end_time = int(1000 * time.time())
    start_time, run_id = end_time - round(1000 * duration_seconds), None
    try:
        client = create_client(uri)
        experiment_id = get_or_create_experiment(client, experiment, warn)
        run_id = client.create_run(experiment_id, start_time, run_name=name).info.run_id
        log_params(client, run_id, params)
        log_metrics(client, run_id, metrics)
        with tempfile.TemporaryDirectory() as directory:
            for file_name, content in files.items():
                Path(directory, file_name).parent.mkdir(parents=True, exist_ok=True)
                Path(directory, file_name).write_bytes(content)
            client.log_artifacts(run_id, directory)
        client.set_terminated(run_id, end_time=end_time)
    except Exception as error:  # each of MLflow's stores has its own exception classes
        warn(f"the run was not recorded in MLflow: {describe_mlflow_error(error)}")
        if run_id:
            with suppress(Exception):
                client.set_terminated(run_id, "FAILED", end_time)
        return None
    return run_id


def describe_mlflow_error(error: BaseException) -> str:
    """Return the cause in one line. MLflow wraps a refused connection in four exceptions."""
    root_error = error
    while inner_error := root_error.__cause__ or root_error.__context__:
        root_error = inner_error
    return get_first_line(root_error if isinstance(root_error, OSError) else error)


def _open_experiment(client: "MlflowClient", name: str) -> "Experiment":
    from mlflow.exceptions import MlflowException

    if experiment := client.get_experiment_by_name(name):
        return experiment
    # Next to the database. MLflow would use the working directory, which in a Ray job is temporary.
    store_file = get_store_file(client.tracking_uri)
    artifact_location = str(store_file.with_name("mlruns")) if store_file else None
    try:
        return client.get_experiment(client.create_experiment(name, artifact_location))
    except MlflowException:
        if experiment := client.get_experiment_by_name(name):  # a concurrent job created it
            return experiment
        raise


def _find_experiment_problem(experiment: "Experiment", tracking_uri: str) -> str | None:
    """Return why `experiment` cannot take runs, and the remedy."""
    if experiment.lifecycle_stage == "deleted":
        return (
            f"is deleted; `mlflow experiments restore --experiment-id {experiment.experiment_id}` restores it"
        )
    if experiment.artifact_location.startswith(PROXIED_ARTIFACT_SCHEME) and not tracking_uri.startswith(
        "http"
    ):
        return "keeps its artifacts behind `mlflow server`; to use it, set MLFLOW_TRACKING_URI to that server"
    return None


def _sanitize_key(key: str) -> str:
    """MLflow rejects a whole batch for one invalid character, and keys may contain users' file names."""
    parts = re.sub(r"[^\w\-. /]", "_", key).split("/")
    return "/".join(re.sub(r"^\.*$|^\.\.", "_", part) for part in parts)[:250]
