"""`unhaze dehaze`."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from unhaze.cli import options
from unhaze.options import DEFAULT_MODEL, DehazeOptions, FileOptions, RuntimeOptions, describe_options

if TYPE_CHECKING:
    from unhaze.media.result import FileResult
    from unhaze.media.streams import FileTarget
    from unhaze.pipelines.dehaze import LocalPlan
    from unhaze.storage import Location

_STATUS_LABELS = {"clear": "clear (no haze to remove)", "skipped": "up to date"}


@options.expand_option_groups
def dehaze(
    sources: options.Sources,
    out: options.Destination,
    model: options.Model = DEFAULT_MODEL,
    *,
    dehaze_options: DehazeOptions,
    runtime: RuntimeOptions,
    overrides: options.ModelOverrides = None,
    file_options: FileOptions,
    overwrite: options.Overwrite = False,
    compare: Annotated[bool, typer.Option("--compare", help="Also write a before/after picture.")] = False,
    save_steps: Annotated[
        bool, typer.Option("--save-steps", help="Also write IPC's picture and mask at each step.")
    ] = False,
) -> None:
    """Dehaze files and directories in this process."""
    from unhaze.config import parse_assignments
    from unhaze.inference.engine import Engine
    from unhaze.media.companions import COMPARISON_SUFFIX, Companion, write_comparison, write_step_images
    from unhaze.media.process import process_file
    from unhaze.model_resolver import resolve_model
    from unhaze.pipelines.dehaze import plan_outputs
    from unhaze.storage import Location

    stored_model = resolve_model(model, parse_assignments(overrides or []))
    settings = {"model": stored_model.digest, **describe_options(dehaze_options, runtime, file_options)}
    plan = plan_outputs(
        [Location.parse(source) for source in sources],
        Location.parse(out),
        file_options.format,
        overwrite,
        settings=None if compare or save_steps else settings,  # companions are always written again
        companion_suffixes=[COMPARISON_SUFFIX] if compare else [],
    )
    engine = Engine(stored_model, runtime)
    companions: list[Companion] = [write_comparison] if compare else []
    if save_steps:
        engine.check_stepwise()
        companions.append(partial(write_step_images, engine))
    process = partial(
        process_file, engine, options=dehaze_options, file_options=file_options, companions=companions
    )
    can_force = dehaze_options.strength > 0 and not dehaze_options.force
    run_with_progress(plan, process, out, can_force)


def run_with_progress(
    plan: "LocalPlan", process: Callable[..., "FileResult"], out: str, can_force: bool = False
) -> None:
    """Run `plan`, name each file that failed, has notes or was judged clear, and exit with 1 if any failed.

    `process` is `process_file` with its engine and options bound.
    """
    from unhaze.cli.console import ProgressBar, escape_control_characters, print_diagnostic, print_result
    from unhaze.pipelines.dehaze import run_plan

    def process_source(source: "Location", target: "FileTarget") -> "FileResult":
        def show_fraction(fraction: float) -> None:
            bar.update(finished_count, note=f"{escape_control_characters(source.name)} {fraction:.0%}")

        return process(source, target, on_progress=show_fraction)

    counts: Counter[str] = Counter()
    finished_count = 0
    with ProgressBar("photos", plan.item_count) as bar:
        for finished_count, (source, result) in enumerate(run_plan(plan, process_source), start=1):
            counts[result.status] += 1
            if result.error_kind == "output_conflict":
                print_diagnostic(
                    f"failed: {source}: {result.error}"
                )  # the message names the file that was kept
            elif result.error:
                print_diagnostic(f"failed: {source}: {result.reason}")
            elif result.status == "clear" and can_force:
                print_diagnostic(f"clear: {source}")
            for note in result.notes:
                print_diagnostic(f"note: {source}: {note}")
            bar.update(finished_count)
    summary = ", ".join(f"{count} {_STATUS_LABELS.get(status, status)}" for status, count in counts.items())
    print_result(summary if counts["failed"] == plan.item_count else f"{summary}; results are in {out}")
    if counts["clear"] and can_force:
        print_result("clear photos keep their pixels; add --force to correct them too")
    if counts["failed"]:
        raise typer.Exit(1)
