"""Finding the files to score."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unhaze.data.pairing import list_image_keys, match_by_name
from unhaze.errors import StorageError
from unhaze.model_resolver import get_model_label
from unhaze.storage import Location


@dataclass(frozen=True)
class Case:
    dataset: str
    image: str
    hazy: Location
    reference: Location | None
    external_results: dict[str, Location]
    """Other tools' outputs, by the tool's label."""

    def list_files(self) -> list[Location]:
        return [self.hazy, *filter(None, [self.reference]), *self.external_results.values()]


def assign_labels(names: Sequence[str]) -> dict[str, str]:
    """Map a label to each name: its short form where that is unique, and otherwise the name itself."""
    names = list(dict.fromkeys(names))
    labels = [
        name if name.startswith("models:/") else get_model_label(Location.parse(name)) for name in names
    ]
    return {
        label if labels.count(label) == 1 else name: name for label, name in zip(labels, names, strict=True)
    }


def find_cases(datasets: Sequence[str], result_directories: Sequence[str]) -> list[Case]:
    return [
        case
        for label, name in assign_labels(datasets).items()
        for case in _find_dataset_cases(label, Location.parse(name), assign_labels(result_directories))
    ]


def _find_dataset_cases(dataset: str, root: Location, result_names: dict[str, str]) -> Iterator[Case]:
    """In a dataset with only `clear/`, each reference is also the input, and should come back unchanged."""
    result_directories = {label: _find_result_directory(name, root) for label, name in result_names.items()}
    input_directory = root / "hazy"
    if not input_directory.is_directory():
        _check_no_misnamed_inputs(root, list(result_directories.values()))
        input_directory = root / "clear"
    if not (keys := list_image_keys(input_directory)):
        raise StorageError(f"no images in {root / 'hazy'} or {root / 'clear'}")
    references = _match_files(keys, root / "clear") if (root / "clear").is_directory() else {}
    results = {label: _match_files(keys, directory) for label, directory in result_directories.items()}
    for key in keys:
        external_results = {label: files[key] for label, files in results.items()}
        yield Case(dataset, key, input_directory / key, references.get(key), external_results)


def _check_no_misnamed_inputs(root: Location, result_directories: Sequence[Location]) -> None:
    """With inputs in `haze/`, the references would otherwise be scored against themselves."""
    subdirectories = {key.partition("/")[0] for key in list_image_keys(root) if "/" in key} - {
        "clear",
        "depth",
    }
    unknown_names = [
        f"{name}/"
        for name in sorted(subdirectories)
        if not any(
            (root / name).contains(directory) or root / name == directory for directory in result_directories
        )
    ]
    if unknown_names:
        raise StorageError(
            f"{root} has no hazy/, but has images in {', '.join(unknown_names[:5])}: "
            "name the inputs hazy/ and the references clear/, or move the other images out"
        )


def _find_result_directory(name: str, dataset: Location) -> Location:
    """Try `NAME/DATASET`, `NAME` and `DATASET/NAME`, in that order."""
    directory = Location.parse(name)
    for candidate in (directory / dataset.name, directory, dataset / name.rstrip("/")):
        if candidate.is_directory():
            return candidate
    raise StorageError(f"no such directory of results: {name}, neither here nor in {dataset}")


def _match_files(keys: list[str], directory: Location) -> dict[str, Location]:
    """Every key needs a match, because means over different photos could not be compared."""
    matches = match_by_name(keys, list_image_keys(directory))
    if missing := [key for key in keys if key not in matches]:
        raise StorageError(
            f"{len(missing)} of {len(keys)} photos have no match in {directory}, such as {missing[0]}"
        )
    return {key: directory / match for key, match in matches.items()}
