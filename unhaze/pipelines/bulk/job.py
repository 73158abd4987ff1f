"""The parameters of a bulk run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from unhaze.config import require_positive
from unhaze.errors import ConfigError
from unhaze.options import DEFAULT_MODEL, DehazeOptions, FileOptions, RuntimeOptions
from unhaze.storage import Location

_MAX_TIMEOUT_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class BulkJob:
    source: Location
    """A directory, a prefix, or a list of keys."""
    destination: Location
    keys: Location | None = None
    """A list of the keys to take from the directory `source`."""
    model: str = DEFAULT_MODEL
    options: DehazeOptions = DehazeOptions()
    runtime: RuntimeOptions = RuntimeOptions()
    overrides: Mapping[str, Any] = field(default_factory=dict)
    files: FileOptions = FileOptions()
    depth_model: str | None = None
    """If set, this model's nearness map is written beside each result."""
    limit: int | None = None
    overwrite: bool = False
    restart: bool = False
    """Discard the ledger of any earlier job. Unlike `overwrite`, this keeps foreign and modified files."""
    workers: int | None = None
    """The maximum number of workers. `None` follows the cluster."""
    gpus_per_worker: float = 1.0
    timeout: float = 600.0
    """Seconds that a worker may go without progress."""
    verbose: bool = False

    def __post_init__(self) -> None:
        require_positive(self, *(name for name in ("limit", "workers") if getattr(self, name) is not None))
        if not 0 < self.timeout <= _MAX_TIMEOUT_SECONDS:
            raise ConfigError(
                f"timeout must be above 0 and at most {_MAX_TIMEOUT_SECONDS}, not {self.timeout}"
            )
        if not 0.01 <= self.gpus_per_worker <= 1:
            raise ConfigError(f"gpus-per-worker must be from 0.01 to 1, not {self.gpus_per_worker}")
        if self.runtime.device not in ("auto", "cpu", "cuda"):
            raise ConfigError(
                f"device must be auto, cpu or cuda, not {self.runtime.device!r}: "
                "Ray assigns the GPUs, and CUDA_VISIBLE_DEVICES chooses which it may use"
            )
        if (self.runtime.device, self.runtime.precision) == ("cuda", "int8"):
            raise ConfigError("precision int8 runs on the CPU only; use fp16 or bf16 on a GPU")
