"""`unhaze evaluate`."""

from collections.abc import Iterator
from typing import Annotated

import typer
from typer import Argument, Option

from unhaze.cli import options
from unhaze.options import DEFAULT_MODEL, DehazeOptions, RuntimeOptions


@options.expand_option_groups
def evaluate(
    datasets: Annotated[
        list[str], Argument(metavar="DATASET", help="Directories with hazy/, clear/ or both.")
    ],
    out: Annotated[
        str | None,
        Option("--out", "-o", metavar="DIR", help="Where to write JSON, Parquet and an HTML report."),
    ] = None,
    model: Annotated[list[str] | None, Option(help="A model to score. Repeatable. [default: ipc]")] = None,
    results: Annotated[
        list[str] | None, Option(metavar="DIR", help="Another tool's outputs, matched by name. Repeatable.")
    ] = None,
    metric: Annotated[
        list[str] | None, Option(metavar="NAME[=FILE]", help="fade, or any of pyiqa's. Repeatable.")
    ] = None,
    *,
    dehaze_options: DehazeOptions,
    runtime: RuntimeOptions,
    overrides: options.ModelOverrides = None,
    copy_clear: Annotated[bool, Option(help="Return clear photos untouched, as dehaze does.")] = True,
    pictures: Annotated[int, Option(min=0, help="Images in the report, for each dataset and model.")] = 20,
    ray: Annotated[
        bool | None, Option(help="Score on Ray Data. [default: on a cluster, or from 500 photos]")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Also replace files in DIR that unhaze did not write.")
    ] = False,
    verbose: options.Verbose = False,
) -> None:
    """Score models beside the hazy input and the dark channel prior."""
    from unhaze.cli.console import ProgressBar, print_diagnostic, print_result, suppress_ray_output
    from unhaze.config import parse_assignments
    from unhaze.model_resolver import resolve_model
    from unhaze.pipelines.evaluate.cases import assign_labels, find_cases
    from unhaze.pipelines.evaluate.run import REPORT_FILE, EvaluationJob, run_evaluation
    from unhaze.pipelines.evaluate.scorer import ScorerConfig
    from unhaze.storage import Location

    cases = find_cases(datasets, results or [])
    config = ScorerConfig(
        models={
            label: resolve_model(name) for label, name in assign_labels(model or [DEFAULT_MODEL]).items()
        },
        options=dehaze_options,
        runtime=runtime,
        overrides=parse_assignments(overrides or []),
        metrics=tuple(metric or ()),
        copy_clear=copy_clear,
    )
    job = EvaluationJob(
        cases, config, Location.parse(out) if out else None, overwrite, pictures, ray, verbose
    )
    with ProgressBar("photos", len(cases)) as bar, suppress_ray_output(verbose):
        scores, run_id = run_evaluation(job, bar.update, print_diagnostic)

    for line in _align_columns(scores.format_table()):
        print_result(line)
    if job.output_directory:
        print_result(f"the report is {job.output_directory / REPORT_FILE}")
    if run_id:
        print_result(f"recorded in MLflow as run {run_id}")
    if scores.failures:
        raise typer.Exit(1)


def _align_columns(table: list[list[str]]) -> Iterator[str]:
    """Align names to the left and numbers to the right. Rich's tables would truncate cells."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        alignments = "<<" + ">" * (len(cells) - 2)
        yield "  ".join(
            f"{cell:{alignment}{width}}"
            for cell, alignment, width in zip(cells, alignments, widths, strict=True)
        )
