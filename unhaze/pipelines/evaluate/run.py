"""One evaluation, from the checks to its files and its MLflow run."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

import unhaze
from unhaze.evaluation.results import Failure, Results
from unhaze.outputs import OutputWriter
from unhaze.pipelines.evaluate.cases import Case
from unhaze.pipelines.evaluate.scorer import Scorer, ScorerConfig, score_cases_locally, score_cases_on_ray
from unhaze.platform import tracking
from unhaze.reports.evaluation import render_report
from unhaze.storage import Location

SUMMARY_FILE, SCORES_FILE, REPORT_FILE = "summary.json", "images.parquet", "report.html"

_MIN_CASES_FOR_RAY = 500  # below this, starting Ray costs more time than it saves


@dataclass(frozen=True)
class EvaluationJob:
    cases: Sequence[Case]
    config: ScorerConfig
    output_directory: Location | None = None
    overwrite: bool = False
    max_report_images: int = 20
    """For each dataset and model."""
    use_ray: bool | None = None
    """`None` uses Ray on a cluster, or for many cases."""
    verbose: bool = False


def run_evaluation(
    job: EvaluationJob, on_progress: Callable[[int], None], warn: Callable[[str], None]
) -> tuple[Results, str | None]:
    """Return the results, and their MLflow run's ID if any. `on_progress` gets the number of cases done."""
    start_time = time.monotonic()
    if is_tracked := bool(tracking.get_configured_uri()):
        tracking.load_mlflow(job.verbose)
    writer = _open_writer(job)
    use_ray = job.use_ray
    if use_ray is None:
        use_ray = "RAY_ADDRESS" in os.environ or len(job.cases) >= _MIN_CASES_FOR_RAY
    # Built first, so that a model or metric that cannot load fails before any work. A cluster's driver may
    # have no GPU, and uses this scorer only for the report's images.
    scorer = Scorer(job.config.with_device("cpu") if use_ray else job.config)

    results = _score_cases(job, scorer, use_ray, on_progress, warn)
    files = _build_files(job, scorer, results) if writer or is_tracked else {}
    if writer:
        for name, content in files.items():
            writer.write_bytes(name, content)
    name, duration = ", ".join(job.config.models), time.monotonic() - start_time
    metrics = _collect_metrics(results, len(job.cases))
    run_id = tracking.log_run("unhaze-evaluate", name, results.setup, metrics, files, warn, duration)
    return results, run_id


def _open_writer(job: EvaluationJob) -> OutputWriter | None:
    if job.output_directory is None:
        return None
    sources = [file for case in job.cases for file in case.list_files()]
    writer = OutputWriter(job.output_directory, sources, job.overwrite)
    writer.check_directory()
    for name in (SUMMARY_FILE, SCORES_FILE, REPORT_FILE):
        writer.check_target(name)
    return writer


def _score_cases(
    job: EvaluationJob,
    scorer: Scorer,
    use_ray: bool,
    on_progress: Callable[[int], None],
    warn: Callable[[str], None],
) -> Results:
    unordered = (
        score_cases_on_ray(job.config, job.cases, job.verbose)
        if use_ray
        else score_cases_locally(scorer, job.cases)
    )
    results_by_name = {}
    for result in unordered:
        results_by_name[result.case.dataset, result.case.image] = result
        if result.failure:
            warn(f"failed: {result.case.dataset}/{result.case.image}: {result.failure}")
        on_progress(len(results_by_name))
    ordered = [results_by_name[case.dataset, case.image] for case in job.cases]
    return Results(
        rows=[row for result in ordered for row in result.rows],
        failures=[
            Failure(result.case.dataset, result.case.image, result.failure)
            for result in ordered
            if result.failure
        ],
        lower_is_better=[metric.name for metric in scorer.metrics if metric.lower_is_better],
        setup=_describe_setup(job.config),
    )


def _describe_setup(config: ScorerConfig) -> dict[str, Any]:
    options = asdict(config.options) | asdict(config.runtime)
    return {
        "unhaze": unhaze.__version__,
        **{f"model {label}": model.digest for label, model in config.models.items()},
        **{name: value for name, value in options.items() if value is not None},
        **{f"set {key}": value for key, value in config.overrides.items()},
        "copy_clear": config.copy_clear,
    }


def _build_files(job: EvaluationJob, scorer: Scorer, results: Results) -> dict[str, bytes]:
    cases_by_name = {(case.dataset, case.image): case for case in job.cases}

    def load_images(dataset: str, image: str) -> dict[str, np.ndarray]:
        """Recomputed for the few cases in the report, so that scoring keeps no pixels."""
        outputs, reference = scorer.run_methods(cases_by_name[dataset, image])
        return outputs if reference is None else outputs | {"reference": reference}

    report = render_report(results, list(job.config.models), load_images, job.max_report_images)
    return {SUMMARY_FILE: results.to_json(), SCORES_FILE: results.to_parquet(), REPORT_FILE: report}


def _collect_metrics(results: Results, case_count: int) -> dict[str, float]:
    metrics: dict[str, float] = {
        "scored": case_count - len(results.failures),
        "failed": len(results.failures),
    }
    for mean in results.means:
        metrics |= {f"{mean.dataset}/{mean.method}/{name}": value for name, value in mean.scores.items()}
    return metrics
