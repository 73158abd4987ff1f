"""`recipe.json`: what a run's folder was begun with, so that a rerun never mixes two runs."""

import hashlib
import json
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from unhaze.config import flatten, list_changed_keys, to_dict
from unhaze.data.corpus import Example
from unhaze.errors import TrainingError
from unhaze.models.weights import StoredModel, is_model_directory
from unhaze.storage import Location
from unhaze.training.recipe import Recipe
from unhaze.versioning import JsonObject, Migrations, get_current_version, read_versioned_json

_RECORD_MIGRATIONS: Migrations[JsonObject] = ()
FORMAT_VERSION = get_current_version(_RECORD_MIGRATIONS)
RECORD_FILE = "recipe.json"


def build_recipe_identity(recipe: Recipe) -> dict[str, Any]:
    """The dotted keys that decide the result. The rest may change between a crash and the resume."""
    values = flatten(to_dict(recipe))
    return {key: values[key] for key in values if not key.startswith("run.") and "micro_batch" not in key}


def read_recorded_recipe(output_directory: Location) -> dict[str, Any] | None:
    """Return the dotted keys of the run in `output_directory`, if there is one."""
    file = output_directory / RECORD_FILE
    return _read_record(file)["recipe"] if file.exists() else None


def create_or_validate_run(
    out: Location,
    recipe: Recipe,
    start: StoredModel | None,
    data: Location,
    examples: Sequence[Example],
    warn: Callable[[str], None],
) -> str:
    """Begin a run in `out`, or check that this is the one begun there. Returns the run's lasting key."""
    names = json.dumps([example.name for example in examples])
    record: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "data": str(data),
        "photos": hashlib.sha256(names.encode()).hexdigest()[:16],
        "recipe": {"--from": start.digest if start else None, **build_recipe_identity(recipe)},
    }
    file = out / RECORD_FILE
    # A run that failed before its first checkpoint has nothing to protect.
    has_progress = bool((out / "stages").list_keys()) or is_model_directory(out / "model")
    if file.exists():
        old = _read_record(file)
        # A key that a later release added is no change: its default does what was done before.
        changes = list_changed_keys(old["recipe"], {key: record["recipe"].get(key) for key in old["recipe"]})
        other_photos = old["photos"] != record["photos"]
        if other_photos and old["data"] != record["data"]:
            changes.append(f"--data ({old['data']} -> {data})")
        if not changes:
            if other_photos and has_progress:
                warn(f"photos were added to or taken from {data} since this run began")
            return str(old["key"])
        if has_progress:
            raise TrainingError(
                f"{out} holds a run with another recipe: {', '.join(changes)}. Choose a new --out"
            )
    elif is_model_directory(out / "model"):
        raise TrainingError(f"{out / 'model'} holds a model that this run would replace. Choose a new --out")
    key = uuid.uuid4().hex
    file.write(json.dumps(record | {"key": key}, indent=2).encode() + b"\n")
    return key


def _read_record(file: Location) -> dict[str, Any]:
    try:
        record = read_versioned_json(file, _RECORD_MIGRATIONS, TrainingError)
        return {name: record[name] for name in ("key", "data", "photos", "recipe")}
    except (ValueError, KeyError, TypeError):
        raise TrainingError(f"{file} is not the record of a training run. Choose a new --out") from None
