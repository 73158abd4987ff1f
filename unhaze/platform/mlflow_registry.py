"""MLflow's model registry: adding a version, and downloading one by its `models:/` name."""

import atexit
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from unhaze.errors import ConfigError, ModelError
from unhaze.models.weights import StoredModel, is_model_directory
from unhaze.platform import tracking
from unhaze.storage import Location

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

SCHEME = "models:"

_NAME = r"[^/:@\s](?:[^/:@]*[^/:@\s])?"
_REFERENCE = re.compile(rf"{SCHEME}/(?P<name>{_NAME})(?:/(?P<version>\d+|latest)|@(?P<alias>[\w-]+))/?")
_UNITY_CATALOG_NAME = re.compile(r"[^.\s]+\.[^.\s]+\.[^.\s]+")
_DIGEST_TAG = "unhaze.digest"


def check_model_name(name: str) -> None:
    """Raise `ConfigError` for a name that the registry would reject only after training has finished."""
    if not re.fullmatch(_NAME, name) or {"'", '"'} <= set(name):
        raise ConfigError(
            f"cannot register a model as {name!r}: give a name without '/', ':', '@' or both kinds of quote"
        )
    if _is_unity_catalog() and not _UNITY_CATALOG_NAME.fullmatch(name):
        raise ConfigError(f"cannot register a model as {name!r}: Unity Catalog needs CATALOG.SCHEMA.MODEL")


def register_model(client: "MlflowClient", run_id: str, name: str, model: StoredModel) -> str:
    """Add a version, unless `run_id` has already registered these weights. Return its `models:/` name."""
    from mlflow.entities import LoggedModelOutput
    from mlflow.exceptions import MlflowException

    from unhaze.platform import pyfunc

    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    for number in (version.version for version in _list_versions(client, name) if version.run_id == run_id):
        # Unity Catalog's search results have no tags.
        if client.get_model_version(name, number).tags.get(_DIGEST_TAG) == model.digest:
            return f"{SCHEME}/{name}/{number}"

    logged = client.create_logged_model(client.get_run(run_id).info.experiment_id, model.family, run_id)
    with tempfile.TemporaryDirectory() as directory:
        pyfunc.save_pyfunc_model(model, Path(directory, "pyfunc"))
        client.log_model_artifacts(logged.model_id, str(Path(directory, "pyfunc")))
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step=0)])
    source = f"{SCHEME}/{logged.model_id}" if _is_unity_catalog() else logged.artifact_location
    tags = {_DIGEST_TAG: model.digest}
    version = client.create_model_version(name, source, run_id, tags, model_id=logged.model_id)
    return f"{SCHEME}/{name}/{version.version}"


def download_model(reference: str) -> Location:
    """Return a copy of a registered model's directory, which is deleted when this process exits."""
    parts = _REFERENCE.fullmatch(reference)
    if parts is None:
        raise ModelError(f"{reference} is neither {SCHEME}/NAME/VERSION nor {SCHEME}/NAME@ALIAS")
    uris = [uri for uri in tracking.find_tracking_uris() if _is_store_present(uri)]
    if not uris:
        raise ModelError(
            f"no registry to look {reference} up in: set MLFLOW_TRACKING_URI, "
            f"since {' and '.join(tracking.find_tracking_uris())} cannot be found"
        )
    try:
        client = _find_registry(uris, parts["name"])
        directory = _download_version(client, _find_version(client, **parts.groupdict()))
    except Exception as error:  # each of MLflow's stores has its own exception classes
        raise ModelError(
            f"cannot get {reference} from MLflow: {tracking.describe_mlflow_error(error)}"
        ) from error
    if not is_model_directory(directory):
        raise ModelError(f"{reference} is not an unhaze model")
    return directory


def _is_unity_catalog() -> bool:
    """MLflow 3 defaults to Unity Catalog when the tracking URI is `databricks`."""
    if registry_uri := os.environ.get("MLFLOW_REGISTRY_URI"):
        return registry_uri.startswith(("databricks-uc", "uc:"))
    return (tracking.get_configured_uri() or "").startswith("databricks")


def _is_store_present(uri: str) -> bool:
    """Checked first, because opening a missing SQLite store would create it."""
    store_file = tracking.get_store_file(uri)
    return store_file is None or store_file.exists()


def _list_versions(client: "MlflowClient", name: str) -> list["ModelVersion"]:
    """Filter by name, the only filter that Unity Catalog supports. The syntax has no escape character."""
    quote = '"' if "'" in name else "'"
    return client.search_model_versions(f"name = {quote}{name}{quote}")


def _find_registry(uris: list[str], name: str) -> "MlflowClient":
    """Return the first store that has a model called `name`, or else the last store."""
    for uri in uris[:-1]:
        if _list_versions(client := tracking.create_client(uri), name):
            return client
    return tracking.create_client(uris[-1])


def _find_version(
    client: "MlflowClient", name: str, version: str | None, alias: str | None
) -> "ModelVersion":
    if alias:
        return client.get_model_version_by_alias(name, alias)
    if version == "latest":  # Unity Catalog has no `latest_versions`
        version = str(max((int(entry.version) for entry in _list_versions(client, name)), default=1))
    return client.get_model_version(name, str(version))


def _download_version(client: "MlflowClient", version: "ModelVersion") -> Location:
    from mlflow.artifacts import download_artifacts

    directory = tempfile.mkdtemp(prefix="unhaze-model-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    path = download_artifacts(
        _get_download_uri(client, version), dst_path=directory, tracking_uri=client.tracking_uri
    )
    return Location.parse(path) / "data" / "model"


def _get_download_uri(client: "MlflowClient", version: "ModelVersion") -> str:
    if _is_unity_catalog():  # only this form obtains the storage credentials
        return f"{SCHEME}/{version.name}/{version.version}"
    uri = client.get_model_version_download_uri(version.name, version.version)
    store_file = tracking.get_store_file(client.tracking_uri)
    if not (store_file and uri.startswith(tracking.PROXIED_ARTIFACT_SCHEME)):
        return uri
    # Registered through `mlflow server`, whose default artifact directory is next to its default store.
    path = store_file.with_name("mlartifacts") / uri.removeprefix(tracking.PROXIED_ARTIFACT_SCHEME).lstrip(
        "/"
    )
    if not path.exists():
        raise ModelError("its files are behind `mlflow server`; set MLFLOW_TRACKING_URI to that server")
    return str(path)
