"""The options that decide how a file is processed, each declared once.

The commands, the HTTP query, MLflow's signature and a bulk job's identity are derived from these
classes. The module imports nothing heavy, because `unhaze --help` reads it.
"""

import numbers
import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from unhaze.errors import ConfigError

Value = TypeVar("Value")
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
Render = Literal["decode", "transfer"]

DEFAULT_MODEL = "ipc"
MAX_PIXELS = 300_000_000
"""Equal to `unhaze.images.MAX_PIXELS`, whose package is too slow to import for `--help`."""


@dataclass(frozen=True)
class OptionSpec:
    """What the interfaces need to know about an option, besides its name, type and default.

    The commands and `Dehazer` offer every option.
    """

    help: str
    minimum: float | None = None
    maximum: float | None = None
    affects_output: bool = True
    """Whether results with different values may not be mixed in one output directory."""
    http: bool = False
    """Whether a request may set it."""
    http_maximum: float | None = None
    """A lower maximum for requests, where the value multiplies the work."""
    mlflow: bool = False
    """Whether it is a parameter of a registered model. MLflow requires a default other than `None`."""


class Option(NamedTuple):
    name: str
    type: Any
    default: Any
    spec: OptionSpec


def declare_option(default: Value, help: str, **spec: Any) -> Value:
    return field(default=default, metadata={"spec": OptionSpec(help, **spec)})


@dataclass(frozen=True)
class OptionGroup:
    """Checks each value against its declaration."""

    def __post_init__(self) -> None:
        for option in list_options(type(self)):
            _check_value(option, getattr(self, option.name))


@dataclass(frozen=True)
class DehazeOptions(OptionGroup):
    """What may differ between two calls of one engine."""

    strength: float = declare_option(
        1.0, "0 is the input, 1 the model's result, 1.5 strong.", minimum=0, maximum=2, http=True, mlflow=True
    )
    force: bool = declare_option(
        False, "Apply the whole correction, even to a photo that is judged clear.", http=True, mlflow=True
    )
    steps: int | None = declare_option(
        None,
        "IPC's steps or SelfPromer's rounds. [default: the model's]",
        minimum=1,
        http=True,
        http_maximum=16,
    )
    temperature: float | None = declare_option(
        None, "1 samples codes, 0 takes the likeliest. [default: the model's]", minimum=0
    )
    render: Render | None = declare_option(
        None, "The decoder's pixels, or a correction of the original ones. [default: the model's]"
    )
    white_level: int | None = declare_option(
        None,
        "The value of white in 16-bit samples, such as 4095 for 12 bits. [default: from the tags or samples]",
        minimum=1,
        maximum=65535,
        http=True,
    )


@dataclass(frozen=True)
class RuntimeOptions(OptionGroup):
    """What is fixed when an engine is created."""

    device: str = declare_option(
        "auto", "auto, cpu, cuda or cuda:N. auto takes a GPU if one is usable.", affects_output=False
    )
    precision: Precision = declare_option("auto", "auto is fp32 on a CPU and fp16 on a GPU.")


@dataclass(frozen=True)
class FileOptions(OptionGroup):
    """How files are decoded and encoded."""

    format: str | None = declare_option(
        None, "Convert to jpeg, png, webp, tiff, bmp, avif or heic. [default: the source's]", http=True
    )
    quality: int | None = declare_option(
        None, "From 1 to 100, for lossy formats. [default: the source's]", minimum=1, maximum=100, http=True
    )
    strip_metadata: bool = declare_option(False, "Drop EXIF, GPS, XMP, IPTC and GeoTIFF tags.", http=True)
    max_pixels: int = declare_option(MAX_PIXELS, "Refuse larger images.", minimum=1, affects_output=False)
    bands: str | None = declare_option(
        None,
        "A TIFF's red, green and blue bands, such as 3,2,1, or one grey band. [default: from its tags]",
        http=True,
    )

    @property
    def band_indices(self) -> list[int] | None:
        return None if self.bands is None else [int(number) for number in self.bands.split(",")]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bands is not None:
            object.__setattr__(self, "bands", _normalise_bands(self.bands))
        if self.format is not None:
            from unhaze import images

            object.__setattr__(self, "format", images.parse_format_name(self.format))  # `JPG` becomes `jpeg`
            images.check_writable(self.format)


OPTION_GROUPS = (DehazeOptions, RuntimeOptions, FileOptions)

Group = TypeVar("Group", bound=OptionGroup)


def list_options(*groups: type[OptionGroup]) -> tuple[Option, ...]:
    return tuple(
        Option(declared.name, declared.type, declared.default, declared.metadata["spec"])
        for group in groups
        for declared in fields(group)
    )


def build_option_group(group: type[Group], values: dict[str, Any]) -> Group:
    """Build `group` from those of `values` that are its options. The others keep their defaults."""
    return group(
        **{option.name: values[option.name] for option in list_options(group) if option.name in values}
    )


def describe_options(*groups: OptionGroup) -> dict[str, Any]:
    """Return the values that affect the output, as JSON values by name."""
    return {
        option.name: getattr(group, option.name)
        for group in groups
        for option in list_options(type(group))
        if option.spec.affects_output
    }


def _normalise_bands(bands: Any) -> str:
    """Accept text such as `3, 2, 1`, or a sequence of integers."""
    text = ",".join(map(str, bands)) if isinstance(bands, list | tuple) else str(bands).replace(" ", "")
    parts = text.split(",")
    is_valid = all(re.fullmatch(r"[1-9][0-9]{0,4}", part) for part in parts)
    if not (is_valid and len(parts) in (1, 3) and len(set(parts)) == len(parts)):
        raise ConfigError(
            f"bands must be one band or three different ones, counted from 1, such as 3,2,1; not {bands!r}"
        )
    return text


def _check_value(option: Option, value: Any) -> None:
    name, spec = option.name, option.spec
    is_optional = type(None) in get_args(option.type)
    if value is None and is_optional:
        return
    value_type = get_args(option.type)[0] if is_optional else option.type
    if get_origin(value_type) is Literal and value not in get_args(value_type):
        raise ConfigError(f"{name} must be one of {', '.join(get_args(value_type))}, not {value!r}")
    if spec.minimum is None:
        return
    number_type, noun = (
        (numbers.Integral, "a whole number") if value_type is int else (numbers.Real, "a number")
    )
    maximum = float("inf") if spec.maximum is None else spec.maximum
    if not (isinstance(value, number_type) and spec.minimum <= float(value) <= maximum):
        bounds = (
            f"of at least {spec.minimum}" if spec.maximum is None else f"from {spec.minimum} to {maximum}"
        )
        raise ConfigError(f"{name} must be {noun} {bounds}, not {value!r}")
