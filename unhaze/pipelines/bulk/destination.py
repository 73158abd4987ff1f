"""Checks that a destination can take a job's results. `OutputWriter` protects each single file."""

from collections.abc import Mapping
from typing import Any

from unhaze.config import list_changed_keys
from unhaze.errors import ConfigError
from unhaze.model_resolver import resolve_model
from unhaze.models.weights import list_bundled_models
from unhaze.options import DehazeOptions, FileOptions, RuntimeOptions, describe_options
from unhaze.outputs import OutputConflictError
from unhaze.pipelines.bulk.job import BulkJob
from unhaze.pipelines.bulk.ledger import METADATA_DIRECTORY, JobRecord, Ledger
from unhaze.storage import Location


def check_no_overlap(source_root: Location, destination: Location) -> None:
    """Raise `ConfigError` if `destination` holds source files."""
    if destination.contains(source_root):
        raise ConfigError(f"{destination} holds the source, whose files would be overwritten")
    if source_root.contains(destination) and not Ledger(destination).job_file.exists():
        keys = (entry.key for entry in destination.walk(excluded_directory=destination / METADATA_DIRECTORY))
        if any(not key.endswith("/") for key in keys):
            raise ConfigError(f"{destination} holds source files, which would be overwritten")


def can_resume(job: BulkJob, identity: Mapping[str, Any], record: JobRecord | None) -> bool:
    """Return whether `record` is that of the same job. Another job's raises, unless it may be replaced."""
    if record is None or job.restart:
        return False
    # An option that was added after the job was recorded had its default value.
    defaults = describe_options(DehazeOptions(), RuntimeOptions(), FileOptions())
    changes = list_changed_keys({**defaults, **record.job}, identity)
    if changes and not job.overwrite:
        model_name = record.job.get("model") != identity["model"] and _find_bundled_name(
            record.job.get("model")
        )
        model_remedy = f"add --model {model_name} to keep its model, " if model_name else ""
        raise ConfigError(
            f"{job.destination} holds the results of a different job: {', '.join(changes)}; "
            f"{model_remedy}choose another destination, or add --overwrite"
        )
    return not changes


def check_links(real_root: Location, real_destination: Location, source: Location, target: Location) -> None:
    """Raise if symbolic links lead `target` into the source's tree, or `source` into the destination."""
    if not (real_root.is_local and real_destination.is_local):
        return
    real_target = target.resolved
    is_target_in_source = real_root.get_relative_key(real_target) and not real_destination.get_relative_key(
        real_target
    )
    if is_target_in_source or real_destination.get_relative_key(source.resolved):
        reason = "a link joins the source and the destination, so a source would be overwritten"
        raise OutputConflictError("write", target.uri, reason)


def _find_bundled_name(digest: object) -> str | None:
    return {resolve_model(name).digest: name for name in list_bundled_models()}.get(str(digest))
