"""Frozen dataclasses to and from plain data. Unknown keys and wrong types are refused by name."""

import dataclasses
import difflib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import yaml

from unhaze.errors import ConfigError

Config = TypeVar("Config")

_TYPE_DESCRIPTIONS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def to_dict(config: Any) -> dict[str, Any]:
    """Return nested dicts and lists, for JSON or YAML."""
    return dataclasses.asdict(
        config,
        dict_factory=lambda items: {k: list(v) if isinstance(v, tuple) else v for k, v in items},
    )


def from_dict(cls: type[Config], values: Any, prefix: str = "") -> Config:
    """Build the dataclass `cls`. Absent keys take their defaults."""
    if not isinstance(values, Mapping):
        raise ConfigError(f"{prefix.rstrip('.') or 'the config'} must be a mapping, not {values!r}")
    hints = get_type_hints(cls)
    known = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    for key in values:
        if key not in known:
            raise _build_unknown_key_error(f"{prefix}{key}", [prefix + name for name in known])
    fields = {key: _convert_value(hints[key], value, prefix + key) for key, value in values.items()}
    try:
        return cls(**fields)
    except ConfigError as error:
        raise ConfigError(f"{prefix}{error}") from None


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a": {"b": 1}}` becomes `{"a.b": 1}`."""
    return dict(_iterate_leaves(values))


def _iterate_leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _iterate_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def unflatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a.b": 1}` becomes `{"a": {"b": 1}}`."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *parents, leaf = key.split(".")
        section = nested
        for parent in parents:
            section = section.setdefault(parent, {})
        section[leaf] = value
    return nested


def override(config: Config, changes: Mapping[str, Any]) -> Config:
    """Return a copy of `config` with `changes`, whose keys are nested or dotted."""
    values, changes = flatten(to_dict(config)), flatten(changes)
    for key in changes:
        if key not in values:
            raise _build_unknown_key_error(key, values)
    return from_dict(type(config), unflatten({**values, **changes}))


def list_changed_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Return each difference as `key (old -> new)`."""
    before, after = flatten(old), flatten(new)
    return [
        f"{key} ({before.get(key)} -> {after.get(key)})"
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key)
    ]


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`["a.b=1"]` becomes `{"a.b": 1}`. Values are YAML."""
    changes = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise ConfigError(f"expected key=value, not {assignment!r}")
        changes[key.strip()] = parse_yaml(text, key)
    return changes


def parse_changes(content: bytes, origin: str) -> dict[str, Any]:
    """Parse a YAML file of changes, with nested or dotted keys. YAML handles BOMs, UTF-16 and CRLF."""
    changes = parse_yaml(content, origin)
    if not isinstance(changes, dict | None):
        raise ConfigError(f"{origin} must hold lines of `key: value`")
    for key, count in Counter(key for key, _ in _iterate_leaves(changes or {})).items():
        if count > 1:
            raise ConfigError(f"{origin} sets {key} more than once")
    return changes or {}


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML would keep only the last of two equal keys."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        line_numbers: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in line_numbers:
                raise yaml.YAMLError(
                    f"the key {key.value} is repeated, on lines {line_numbers[key.value]} "
                    f"and {key.start_mark.line + 1}; give it once"
                )
            line_numbers[key.value] = key.start_mark.line + 1
        return node


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _UniqueKeyLoader)
    except yaml.YAMLError as error:
        raise ConfigError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from None


def require_positive(config: Any, *names: str) -> None:
    for name in names:
        if not getattr(config, name) > 0:
            raise ConfigError(f"{name} must be above 0, not {getattr(config, name)}")


def _convert_value(expected_type: Any, value: Any, key: str) -> Any:
    if isinstance(expected_type, type) and dataclasses.is_dataclass(expected_type):
        return from_dict(expected_type, value, f"{key}.")
    if get_origin(expected_type) is Literal:
        if value not in get_args(expected_type):
            raise ConfigError(f"{key} must be one of {', '.join(get_args(expected_type))}, not {value!r}")
        return value
    if get_origin(expected_type) is tuple:
        if not isinstance(value, list | tuple):
            raise ConfigError(f"{key} must be a list, not {value!r}")
        return tuple(_convert_value(get_args(expected_type)[0], item, key) for item in value)
    if type(value) is expected_type:
        return value
    if expected_type in (int, float) and not isinstance(value, bool):
        # YAML reads 1e-4 and 4e5 as text.
        with suppress(TypeError, ValueError):
            if expected_type is float or float(value).is_integer():
                return expected_type(float(value))
    raise ConfigError(f"{key} must be {_TYPE_DESCRIPTIONS[expected_type]}, not {value!r}")


def _build_unknown_key_error(key: str, known: Iterable[str]) -> ConfigError:
    known = list(known)
    suggestions = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(
        key, known, n=3
    )
    return ConfigError(
        f"unknown key {key}" + (f"; did you mean {' or '.join(suggestions[:3])}?" if suggestions else "")
    )
