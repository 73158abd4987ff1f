"""Model directories (`config.json` and `model.safetensors`), and the bundled ones. It imports no torch."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unhaze.errors import ModelError
from unhaze.storage import Location
from unhaze.versioning import JsonObject, Migrations, get_current_version, read_versioned_json

if TYPE_CHECKING:
    from torch import Tensor

ModelName = str | os.PathLike[str] | Location

BUNDLED_DIRECTORY = Path(__file__).parents[1] / "weights"
_CONFIG_MIGRATIONS: Migrations[JsonObject] = ()
FORMAT_VERSION = get_current_version(_CONFIG_MIGRATIONS)
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


@dataclass(frozen=True)
class StoredModel:
    family: str
    config: dict[str, Any]
    weights: bytes
    name: str = field(default="the model", compare=False)
    """The name that error messages show."""

    def __str__(self) -> str:
        return self.name

    @property
    def digest(self) -> str:
        """A short hash of everything that decides the model's results."""
        description = json.dumps([self.family, self.config], sort_keys=True).encode()
        return hashlib.sha256(description + self.weights).hexdigest()[:16]

    def load_tensors(self) -> dict[str, "Tensor"]:
        import safetensors.torch

        try:
            return safetensors.torch.load(self.weights)
        except safetensors.SafetensorError as error:
            raise ModelError(f"{WEIGHTS_FILE} is damaged: {error}") from None

    def build_files(self) -> dict[str, bytes]:
        """Return the files in the order in which to write them: a directory with a config is complete."""
        header = {"format_version": FORMAT_VERSION, "family": self.family, "config": self.config}
        return {WEIGHTS_FILE: self.weights, CONFIG_FILE: json.dumps(header, indent=2).encode() + b"\n"}

    def write(self, directory: Location) -> None:
        for name, content in self.build_files().items():
            (directory / name).write(content)

    @classmethod
    def read(cls, directory: Location) -> "StoredModel":
        try:
            header = read_versioned_json(directory / CONFIG_FILE, _CONFIG_MIGRATIONS, ModelError)
            family, config = header["family"], header["config"]
        except (ValueError, KeyError, TypeError) as error:
            raise ModelError(f"{directory / CONFIG_FILE} is not the config of an unhaze model") from error
        return cls(family, config, (directory / WEIGHTS_FILE).read(), str(directory))


def is_model_directory(directory: Location) -> bool:
    return (directory / CONFIG_FILE).exists()


def list_bundled_models() -> list[str]:
    return sorted(config.parent.name for config in BUNDLED_DIRECTORY.glob(f"*/{CONFIG_FILE}"))


def find_model_directory(name: ModelName) -> Location:
    """Return the directory of a bundled model, or the directory or URI given."""
    bundled_names = list_bundled_models()
    directory = Location.parse(BUNDLED_DIRECTORY / str(name) if name in bundled_names else name)
    if is_model_directory(directory):
        return directory
    if is_model_directory(directory / "model"):
        raise ModelError(f"no model at {name}; did you mean {directory / 'model'}?")
    raise ModelError(
        f"no model at {name}; give {', '.join(bundled_names)}, "
        f"or a directory with {CONFIG_FILE} and {WEIGHTS_FILE}"
    )


def check_tensors(found: Mapping[str, "Tensor"], expected: Mapping[str, "Tensor"], origin: str) -> None:
    """Refuse missing, extra and misshapen tensors by name."""
    problems = [f"{name} is missing" for name in expected if name not in found]
    problems += [f"{name} is not expected" for name in found if name not in expected]
    problems += [
        f"{name} has shape {tuple(found[name].shape)}, not {tuple(tensor.shape)}"
        for name, tensor in expected.items()
        if name in found and found[name].shape != tensor.shape
    ]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ModelError(f"{origin} does not fit the network: {'; '.join(problems[:5])}{more}")
