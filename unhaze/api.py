"""The Python interface."""

import os
import posixpath
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np
from PIL import Image

from unhaze import images
from unhaze.errors import ConfigError, ImageError, InputTypeError, LossWarning
from unhaze.inference.engine import Engine
from unhaze.media.photo import dehaze_photo
from unhaze.media.process import process_bytes, process_file
from unhaze.media.result import FileResult
from unhaze.media.streams import FileTarget, check_targets_are_distinct
from unhaze.model_resolver import resolve_model
from unhaze.models.weights import ModelName
from unhaze.options import (
    DEFAULT_MODEL,
    MAX_PIXELS,
    DehazeOptions,
    FileOptions,
    Precision,
    Render,
    RuntimeOptions,
    build_option_group,
)
from unhaze.outputs import OutputWriter, build_output_key
from unhaze.storage import Location
from unhaze.threads import map_on_all_cores

Input = TypeVar("Input", np.ndarray, Image.Image, bytes, str, Path)
PathName = str | os.PathLike[str]

_INPUT_TYPES = "a path, bytes, a PIL image, a NumPy array, or a list of them"


class Dehazer:
    """Removes haze from photos. An instance is thread-safe, and can be pickled and copied.

    Args:
        model: a bundled model's name, a model's directory or URI, or an MLflow `models:/` name.
        strength: 0 returns the input, 1 is the model's own result, and 1.5 is strong.
        steps: IPC's T, or SelfPromer's rounds.
        temperature: 1 samples codes as in the paper, and 0 takes the likeliest.
        render: `decode` for the decoder's pixels, or `transfer` to correct the original ones.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        precision: `auto`, `fp32`, `bf16`, `fp16` or `int8`.
        overrides: changes to the model's config, such as the papers' ablation switches.
        force: apply the whole correction, even to a photo that is judged clear.
        white_level: the value of white in uint16 samples. `None` finds it from the tags or the samples.
        format: what paths and bytes are converted to. `None` keeps each file's own.
        quality: from 1 to 100, for lossy formats. `None` follows the source.
        strip_metadata: drop EXIF, XMP, IPTC and GeoTIFF tags from paths and bytes.
        max_pixels: larger files and PIL images are refused before they are decoded.
        bands: the red, green and blue bands of a TIFF, such as `"3,2,1"`. `None` follows its tags.
        overwrite: also replace files that unhaze did not write or that were edited, but never a source.

    For `steps`, `temperature` and `render`, `None` means the model's own default.
    """

    def __init__(
        self,
        model: ModelName = DEFAULT_MODEL,
        strength: float = 1.0,
        steps: int | None = None,
        temperature: float | None = None,
        render: Render | None = None,
        device: str = "auto",
        precision: Precision = "auto",
        overrides: Mapping[str, Any] | None = None,
        *,
        force: bool = False,
        white_level: int | None = None,
        format: str | None = None,
        quality: int | None = None,
        strip_metadata: bool = False,
        max_pixels: int = MAX_PIXELS,
        bands: str | None = None,
        overwrite: bool = False,
    ) -> None:
        arguments = dict(locals())
        self._options = build_option_group(DehazeOptions, arguments)
        self._file_options = build_option_group(FileOptions, arguments)
        self._runtime = build_option_group(RuntimeOptions, arguments)
        self._overwrite = overwrite
        self._model = resolve_model(model, overrides)
        self._engine = Engine(self._model, self._runtime)

    def __getstate__(self) -> dict[str, Any]:
        """The weights are included, so that the receiving process needs no access to the model's source."""
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._engine = Engine(self._model, self._runtime)

    @overload
    def __call__(self, hazy: Input, out: PathName | None = None, *, overwrite: bool = False) -> Input: ...
    @overload
    def __call__(
        self, hazy: list[Any], out: PathName | None = None, *, overwrite: bool = False
    ) -> list[Any]: ...
    def __call__(self, hazy: Any, out: PathName | None = None, *, overwrite: bool = False) -> Any:
        """Return the dehazed photo, as the type that was given. The input is not modified.

        - An array, (H, W, 3) for RGB: the same shape and dtype.
        - A PIL image: a new one, with the same `info`.
        - A file's bytes: the result's.
        - A path or URI: that of the result, which is `NAME.dehazed.EXT` beside it, or else goes to `out`:
          a directory, or the name of an image file. `overwrite` applies to this call only.
        - A list of any of these: a list, processed in parallel. If some fail, the others are still
          processed, and then the first error is raised.
        """
        is_batch = isinstance(hazy, list | tuple)
        inputs = list(hazy) if is_batch else [hazy]
        jobs = list(zip(inputs, self._plan_targets(inputs, out, overwrite or self._overwrite), strict=True))
        if not is_batch:
            return self._dehaze_input(*jobs[0])
        results = map_on_all_cores(lambda job: self._dehaze_input(*job), jobs)
        return tuple(results) if isinstance(hazy, tuple) else results

    def _dehaze_input(self, hazy: Any, target: FileTarget | None) -> Any:
        if target:
            self._dehaze_path(target)
            location = target.location
            return location.uri if isinstance(hazy, str) or not location.is_local else Path(location.uri)
        if isinstance(hazy, np.ndarray):
            dehazed = self._engine.dehaze(*images.from_array(hazy), self._options)
            return hazy.copy() if dehazed.is_clear else images.to_array(dehazed.pixels, hazy)
        if isinstance(hazy, Image.Image):
            images.check_size(*hazy.size, self._file_options.max_pixels)
            photo = images.from_pil(hazy)
            dehazed = dehaze_photo(self._engine, photo, self._options)
            return (
                hazy.copy() if dehazed.is_clear else images.to_pil(photo.replace_pixels(dehazed.pixels), hazy)
            )
        if isinstance(hazy, bytes | bytearray | memoryview):
            return _check_result(
                process_bytes(self._engine, bytes(hazy), self._options, self._file_options)
            ).content
        raise InputTypeError(f"expected {_INPUT_TYPES}; got {type(hazy).__name__}")

    def _dehaze_path(self, target: FileTarget) -> None:
        source, file_options = target.source, self._file_options
        if (format := _get_extension_format(target.location)) != _get_extension_format(source):
            file_options = replace(file_options, format=format)
        result = process_file(self._engine, source, target, self._options, file_options)
        if isinstance(result.error, ImageError):
            raise type(result.error)(f"{source}: {result.error}")
        _check_result(result, f"{source.name}: ")

    def _plan_targets(
        self, inputs: Sequence[Any], out: PathName | None, overwrite: bool
    ) -> list[FileTarget | None]:
        """Return the target of each path, and `None` for each other input."""
        sources = {
            index: Location.parse(item)
            for index, item in enumerate(inputs)
            if isinstance(item, str | os.PathLike)
        }
        if out is not None and len(sources) < len(inputs):
            raise ConfigError("`out` is for paths; other types of input are returned, not written")
        locations = {index: self._build_output_location(source, out) for index, source in sources.items()}
        sources_by_directory = defaultdict(list)
        for index, location in locations.items():
            sources_by_directory[location.parent].append(sources[index])
        names_file = out is not None and _get_extension_format(Location.parse(out)) is not None
        writers = {
            directory: OutputWriter(directory, files, overwrite or names_file)
            for directory, files in sources_by_directory.items()
        }
        targets = {
            index: FileTarget(writers[location.parent], location.name, sources[index])
            for index, location in locations.items()
        }
        check_targets_are_distinct(targets.values(), remedy="choose another `out`")
        return [targets.get(index) for index in range(len(inputs))]

    def _build_output_location(self, source: Location, out: PathName | None) -> Location:
        format = self._file_options.format
        if out is None:
            return source.parent / build_output_key(source.name, format, beside_source=True)
        location = Location.parse(out)
        if (extension_format := _get_extension_format(location)) is None:
            return location / build_output_key(source.name, format)
        if format not in (None, extension_format):
            raise ConfigError(f"out={str(out)!r} has a {extension_format} extension, but format={format!r}")
        return location


def _check_result(result: FileResult, prefix: str = "") -> FileResult:
    """Raise the result's error, or issue its notes as warnings."""
    for note in result.raise_for_error().notes:
        warnings.warn(prefix + note, LossWarning, stacklevel=1)
    return result


def _get_extension_format(file: Location) -> str | None:
    return images.EXTENSION_FORMATS.get(posixpath.splitext(file.name)[1].lower())
