"""The command line. Commands import what they need when they run, so that `--help` is instant."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from unhaze import __version__
from unhaze.cli import bulk, dehaze, depth, evaluate, models, serve, train
from unhaze.errors import UnhazeError
from unhaze.platform.environment import disable_telemetry

app = typer.Typer(
    help="Removes haze from photos.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(bulk.demo)
app.command()(dehaze.dehaze)
app.command()(bulk.bulk)
app.command()(depth.depth)
app.command()(serve.serve)
app.command()(train.train)
app.command()(evaluate.evaluate)
app.command()(models.convert)
app.command()(models.models)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"unhaze {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0; 1 if some images failed; 2 if the job could not start or continue; 130 on an interrupt."""
    disable_telemetry()
    try:
        app(arguments, prog_name="unhaze")
    except UnhazeError as error:
        from unhaze.cli.console import print_diagnostic

        print_diagnostic(f"error: {error}")
        sys.exit(2)
