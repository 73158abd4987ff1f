"""`unhaze bulk` and `unhaze demo`."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from unhaze.cli import options
from unhaze.options import DEFAULT_MODEL, DehazeOptions, FileOptions, RuntimeOptions

if TYPE_CHECKING:
    from unhaze.pipelines.bulk.run import Observer
    from unhaze.pipelines.bulk.summary import Summary

_MAX_PRINTED_REASONS = 5


def demo(
    out: options.Destination = "demo",
    model: options.Model = DEFAULT_MODEL,
    overwrite: options.Overwrite = False,
    verbose: options.Verbose = False,
) -> None:
    """Dehaze the sample photos and write a before/after picture."""
    from unhaze.cli.console import print_diagnostic, print_result

    print_diagnostic("dehazing the sample photos; Ray takes a few seconds to start")
    from unhaze.pipelines.demo import run_demo
    from unhaze.storage import Location

    with _open_observer(verbose) as observer:
        picture = run_demo(Location.parse(out), model, observer, overwrite, verbose)
    print_result(f"before and after: {picture}")
    print_result("for your own photos: unhaze dehaze PHOTOS -o RESULTS")


@options.expand_option_groups
def bulk(
    source: Annotated[str, Argument(metavar="SOURCE", help="A directory, an S3 prefix, or a list of keys.")],
    destination: Annotated[str, Argument(metavar="DEST", help="The directory or prefix to write to.")],
    keys: Annotated[
        str | None,
        Option(metavar="LIST", help="Take only these keys of SOURCE: a text, CSV or Parquet file."),
    ] = None,
    limit: Annotated[int | None, Option(help="Do only this many images, and estimate the rest.")] = None,
    overwrite: Annotated[
        bool,
        Option(
            "--overwrite", help="Also replace another job's results, and files that unhaze did not write."
        ),
    ] = False,
    depth: Annotated[bool, Option("--depth", help="Also write each image's 16-bit nearness map.")] = False,
    depth_model: Annotated[
        str | None,
        Option(help="As `unhaze depth --model`. It implies --depth. [default: the bundled one]"),
    ] = None,
    model: options.Model = DEFAULT_MODEL,
    *,
    dehaze_options: DehazeOptions,
    runtime: RuntimeOptions,
    overrides: options.ModelOverrides = None,
    file_options: FileOptions,
    workers: Annotated[
        int | None, Option(help="The maximum number. [default: what the cluster holds]")
    ] = None,
    gpus_per_worker: Annotated[float, Option(help="Below 1, workers share a GPU.")] = 1.0,
    timeout: Annotated[float, Option(help="Seconds that an image may go without progress.")] = 600.0,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
    verbose: options.Verbose = False,
) -> None:
    """Dehaze a directory or bucket on Ray Data, with a ledger. Run it again to resume."""
    from unhaze.config import parse_assignments
    from unhaze.pipelines.bulk.job import BulkJob
    from unhaze.pipelines.bulk.run import run_bulk
    from unhaze.storage import Location

    job = BulkJob(
        source=Location.parse(source),
        destination=Location.parse(destination),
        keys=Location.parse(keys) if keys else None,
        model=model,
        options=dehaze_options,
        runtime=runtime,
        overrides=parse_assignments(overrides or []),
        files=file_options,
        depth_model=depth_model or ("depth" if depth else None),
        limit=limit,
        overwrite=overwrite,
        workers=workers,
        gpus_per_worker=gpus_per_worker,
        timeout=timeout,
        verbose=verbose,
    )
    with _open_observer(verbose) as observer:
        summary = run_bulk(job, observer)
    _print_failures(summary)
    if as_json:
        print(json.dumps(asdict(summary)))
    else:
        _print_summary(summary)
    if summary.counts["failed"]:
        raise typer.Exit(1)


@contextmanager
def _open_observer(verbose: bool) -> Iterator["Observer"]:
    from unhaze.cli.console import ProgressBar, print_diagnostic, suppress_ray_output

    class ConsoleObserver:
        def on_progress(self, finished_count: int, failed_count: int, total_count: int | None) -> None:
            bar.update(finished_count, total_count, note=f"{failed_count} failed" if failed_count else "")

        def on_note(self, text: str) -> None:
            print_diagnostic(f"note: {text}")

    with ProgressBar("images", total=None) as bar, suppress_ray_output(verbose):
        yield ConsoleObserver()


def _print_failures(summary: "Summary") -> None:
    from unhaze.cli.console import print_diagnostic

    printed_failures = summary.failures[:_MAX_PRINTED_REASONS]
    for failure in printed_failures:
        others = f" and {failure.count - 1:,} more" if failure.count > 1 else ""
        print_diagnostic(f"failed: {failure.example}{others}: {failure.reason}")
    if other_count := summary.counts["failed"] - sum(failure.count for failure in printed_failures):
        print_diagnostic(f"failed: {other_count:,} more for other reasons, which the ledger has")


def _print_summary(summary: "Summary") -> None:
    from unhaze.cli.console import print_result

    counts = ", ".join(f"{count:,} {status}" for status, count in summary.counts.items() if count)
    duration = timedelta(seconds=round(summary.seconds))
    work = f"this run processed {summary.processed:,} in {duration}" if summary.processed else "nothing to do"
    print_result(f"{counts}; {work}")
    if summary.remaining:
        seconds = summary.estimated_seconds
        estimate = f", which would take about {timedelta(seconds=math.ceil(seconds))}" if seconds else ""
        print_result(f"{summary.remaining:,} remain{estimate}; run again without --limit to do them")
    print_result(f"report: {summary.report}")
