"""The declarations in `unhaze.options`, against every interface that is derived from them."""

import inspect
import re
from dataclasses import replace

import pytest
import typer

from tests.support import ROOT
from unhaze import Dehazer
from unhaze.cli import app
from unhaze.errors import ConfigError
from unhaze.options import (
    OPTION_GROUPS,
    DehazeOptions,
    FileOptions,
    RuntimeOptions,
    build_option_group,
    describe_options,
    list_options,
)

ALL_OPTIONS = list_options(*OPTION_GROUPS)


def get_defaults(options):
    return {option.name: option.default for option in options}


def test_every_interface_offers_the_declared_options():
    from unhaze.platform.pyfunc import _PARAMS
    from unhaze.serve.schema import DehazeQuery

    commands = typer.main.get_command(app).commands
    for name, options in [
        ("dehaze", ALL_OPTIONS),
        ("bulk", ALL_OPTIONS),
        ("evaluate", list_options(DehazeOptions, RuntimeOptions)),
    ]:
        flags = {(parameter.opts[0], parameter.default) for parameter in commands[name].params}
        assert flags >= {(f"--{option.name.replace('_', '-')}", option.default) for option in options}, name

    keywords = {name: parameter.default for name, parameter in inspect.signature(Dehazer).parameters.items()}
    assert keywords == get_defaults(ALL_OPTIONS) | {"model": "ipc", "overrides": None, "overwrite": False}
    assert set(keywords) == set(re.findall(r"^ +(\w+): ", Dehazer.__doc__, re.MULTILINE))

    query = {name: field.default for name, field in DehazeQuery.model_fields.items()}
    assert query == get_defaults(option for option in ALL_OPTIONS if option.spec.http) | {"model": None}
    assert not {"render", "device", "max_pixels"} & set(query)  # a request must not choose its own cost

    parameters = {parameter.name: parameter.default for parameter in _PARAMS}
    assert parameters == get_defaults(option for option in ALL_OPTIONS if option.spec.mlflow)

    identity = describe_options(*(group() for group in OPTION_GROUPS))
    assert set(get_defaults(ALL_OPTIONS)) - set(identity) == {"device", "max_pixels"}


@pytest.mark.parametrize("option", ALL_OPTIONS, ids=lambda option: option.name)
def test_every_option_is_documented(option):
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert f"`--{option.name.replace('_', '-')}" in manual


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("strength", -1),
        ("strength", 2.01),
        ("strength", float("nan")),
        ("strength", None),
        ("steps", 0),
        ("steps", 1.5),
        ("temperature", -1),
        ("render", "paint"),
        ("white_level", 65536),
        ("precision", "fp8"),
        ("quality", "high"),
        ("max_pixels", 0),
    ],
)
def test_an_invalid_value_is_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=rf"^{name} must be .*, not {re.escape(repr(value))}$"):
        for group in OPTION_GROUPS:
            build_option_group(group, {name: value})


def test_a_format_is_described_by_its_canonical_name():
    assert describe_options(FileOptions("JPG")) == describe_options(replace(FileOptions(), format="jpeg"))
