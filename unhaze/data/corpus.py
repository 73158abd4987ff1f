"""The layout of a training data directory."""

import zlib
from dataclasses import dataclass
from enum import IntEnum

from unhaze.data.pairing import list_image_keys, match_by_name
from unhaze.errors import TrainingError
from unhaze.storage import Location


class ExampleKind(IntEnum):
    SCENE = 0
    """From `clear/`: the ground truth for synthetic haze, or for its hazy twin."""
    HAZE_FREE = 1
    """A photo that a model must leave unchanged. It has no depth map."""
    UNPAIRED = 2
    """Real haze without a ground truth."""


_UNLABELLED_DIRECTORIES = {ExampleKind.HAZE_FREE: "haze-free", ExampleKind.UNPAIRED: "hazy-unpaired"}


@dataclass(frozen=True)
class Example:
    name: str
    image: Location
    depth: Location | None = None
    hazy: Location | None = None
    """A real hazy photo of the same scene. Without one, haze is synthesised."""
    sky: Location | None = None
    kind: ExampleKind = ExampleKind.SCENE

    @property
    def lacks_depth(self) -> bool:
        return self.kind is ExampleKind.SCENE and not (self.depth or self.hazy)


def find_examples(root: Location, exclude: Location | None = None) -> list[Example]:
    """`root` is a directory of haze-free photos, or contains `clear/` and optional sibling directories.

    Files below `exclude`, where a run caches its depth maps, are ignored.
    """
    if not root.is_directory():
        raise TrainingError(f"the training data {root} is not a directory")
    is_structured = (root / "clear").is_directory()
    for name in ("hazy", *_UNLABELLED_DIRECTORIES.values()):
        if not is_structured and (root / name).is_directory():
            raise TrainingError(f"{root} has {name}/ but no clear/; put the clear photos in {root / 'clear'}")
    directory = root / "clear" if is_structured else root
    keys = [
        key
        for key in list_image_keys(directory)
        if not (exclude and exclude.get_relative_key(directory / key))
    ]
    if not keys:
        raise TrainingError(f"no photos in {directory}")
    if not is_structured:
        return [Example(key, root / key) for key in keys]
    return _match_scenes(root, keys) + [
        Example(f"{name}/{key}", root / name / key, kind=kind)
        for kind, name in _UNLABELLED_DIRECTORIES.items()
        for key in list_image_keys(root / name)
    ]


def _match_scenes(root: Location, keys: list[str]) -> list[Example]:
    """Return the photos `keys` of `clear/`, each with its labels, and once for each hazy twin."""
    hazy_keys = list_image_keys(root / "hazy")
    pairs = match_by_name(hazy_keys, keys)
    if unmatched := [key for key in hazy_keys if key not in pairs]:
        raise TrainingError(
            f"{len(unmatched)} hazy photos have no match in {root / 'clear'}, such as {unmatched[0]}. "
            f"Photos without a clear twin belong in {root / _UNLABELLED_DIRECTORIES[ExampleKind.UNPAIRED]}"
        )
    depths, skies = (
        {key: root / name / match for key, match in match_by_name(keys, list_image_keys(root / name)).items()}
        for name in ("depth", "sky")
    )
    paired_keys = set(pairs.values())
    scenes: list[tuple[str, Location | None]] = [(key, None) for key in keys if key not in paired_keys]
    scenes += [(key, root / "hazy" / hazy_key) for hazy_key, key in pairs.items()]
    return [Example(key, root / "clear" / key, depths.get(key), hazy, skies.get(key)) for key, hazy in scenes]


def split_examples(examples: list[Example], held_out_share: float) -> tuple[list[Example], list[Example]]:
    """Return the training and validation examples. The split depends only on each name's hash.

    If either part would contain no scene, both parts are the whole corpus.
    """
    training: list[Example] = []
    validation: list[Example] = []
    for example in examples:
        name_hash = zlib.crc32(example.name.encode(errors="surrogateescape")) / 2**32
        (validation if name_hash < held_out_share else training).append(example)
    if all(any(example.kind is ExampleKind.SCENE for example in part) for part in (training, validation)):
        return training, validation
    return examples, examples
