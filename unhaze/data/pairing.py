"""Matching files across folders by name."""

import posixpath
import re
from collections.abc import Iterable

from unhaze import images
from unhaze.errors import ConfigError
from unhaze.storage import Location

_ROLE_SUFFIX = re.compile(r"_(hazy|gt|clear)$", re.IGNORECASE)  # NTIRE: 01_hazy.png, 01_GT.png
_HAZE_PARAMETERS = re.compile(r"(_\d+(\.\d+)?){1,2}$")  # RESIDE: 0001_0.8_0.2.jpg, 1400_1.png


def list_image_keys(directory: Location) -> list[str]:
    """The images at any depth below `directory`; none if it does not exist."""
    return [key for key in directory.list_keys() if images.is_image_name(key)]


def match_by_name(keys: Iterable[str], partners: Iterable[str]) -> dict[str, str]:
    """Each key's partner, where it has one. An equal name wins over one that differs by a suffix."""
    by_name: dict[str, list[str]] = {}
    for partner in partners:
        by_name.setdefault(_normalise_name(partner), []).append(partner)

    matches = {}
    for key in keys:
        name = _normalise_name(key)
        shorter = [name.rpartition("_")[0], _HAZE_PARAMETERS.sub("", name)]
        candidates = [name, *(shorter if _HAZE_PARAMETERS.search(name) else [])]
        found = next((by_name[candidate] for candidate in candidates if candidate in by_name), [])
        if len(found) > 1 and key not in found:
            raise ConfigError(f"{key} matches both {found[0]} and {found[1]}; rename one of them")
        if found:
            matches[key] = key if key in found else found[0]
    return matches


def _normalise_name(key: str) -> str:
    return _ROLE_SUFFIX.sub("", posixpath.splitext(key)[0])
