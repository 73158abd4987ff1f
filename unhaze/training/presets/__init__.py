"""A preset is a function that returns a whole recipe."""

from collections.abc import Callable

from unhaze.errors import ConfigError
from unhaze.training.presets import depth, ipc, selfpromer
from unhaze.training.recipe import Recipe

PRESETS: dict[str, dict[str, Callable[[], Recipe]]] = {
    "ipc": {
        "paper": ipc.build_paper_preset,
        "context": ipc.build_context_preset,
        "tune": ipc.build_tune_preset,
        "compact": ipc.build_compact_preset,
        "tiny": ipc.build_tiny_preset,
    },
    "selfpromer": {
        "paper": selfpromer.build_paper_preset,
        "context": selfpromer.build_context_preset,
        "tune": selfpromer.build_tune_preset,
        "compact": selfpromer.build_compact_preset,
        "tiny": selfpromer.build_tiny_preset,
    },
    "depth": {"compact": depth.build_compact_preset, "tiny": depth.build_tiny_preset},
}


def preset(family: str, name: str) -> Recipe:
    if family not in PRESETS:
        raise ConfigError(f"unknown family {family!r}; choose from {', '.join(PRESETS)}")
    if name not in PRESETS[family]:
        raise ConfigError(f"unknown preset {name!r}; choose from {', '.join(PRESETS[family])}")
    return PRESETS[family][name]()
