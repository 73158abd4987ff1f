"""What a server offers, and how it scales. These are the `args` of a Serve config."""

from dataclasses import dataclass
from typing import Literal

from unhaze.config import require_positive
from unhaze.errors import ConfigError
from unhaze.options import Precision


@dataclass(frozen=True)
class ServeConfig:
    models: tuple[str, ...] = ("ipc", "selfpromer")
    """Each is `MODEL` or `NAME=MODEL`. The first is the default."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Precision = "auto"
    max_pixels: int = 100_000_000
    max_queued: int = 32
    """Requests that may wait for a replica, in each proxy. More are refused."""
    threads: int = 0
    """Photos that a replica works on at once, each on a core of its own. 0 fits the cluster."""
    min_replicas: int = 1
    max_replicas: int = 0
    """0 is as many as the cluster holds when the server starts."""
    depth_model: str = "depth"
    """The model behind `/v1/depth`."""

    def __post_init__(self) -> None:
        require_positive(self, "max_pixels", "max_queued", "min_replicas")
        if not self.models:
            raise ConfigError("models must name at least one model")
        if self.threads < 0:
            raise ConfigError(f"threads must be 0 or more, not {self.threads}")
        if self.max_replicas and self.max_replicas < self.min_replicas:
            raise ConfigError(f"max_replicas must be at least min_replicas, not {self.max_replicas}")
