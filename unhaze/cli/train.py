"""`unhaze train`."""

import os
from typing import Annotated, Literal

from typer import Argument, Option

from unhaze.cli import options
from unhaze.errors import ConfigError


def train(
    family: Annotated[str, Argument(metavar="ipc|selfpromer|depth")],
    data: Annotated[
        str, Option(help="A folder or URI of clear photos, or one with clear/, hazy/ and depth/.")
    ],
    out: Annotated[
        str, Option("--out", "-o", help="The run's folder or URI. The model ends up in OUT/model.")
    ],
    preset: Annotated[
        str | None,
        Option(
            help="context, tune, compact, paper or tiny. By default context, or the one that fits --from."
        ),
    ] = None,
    recipe: Annotated[
        str | None, Option(metavar="FILE", help="A YAML file of changes to the preset.")
    ] = None,
    changes: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change the recipe. Repeatable.")
    ] = None,
    start: Annotated[
        str | None, Option("--from", metavar="MODEL", help="Fine-tune this model, and keep its codebook.")
    ] = None,
    stages: Annotated[
        list[str] | None, Option("--stage", metavar="NAME", help="Run only this stage. Repeatable.")
    ] = None,
    depth_model: Annotated[
        str, Option(help="Estimates the maps that the data lacks: depth, a folder or a Hugging Face model.")
    ] = "depth",
    register: Annotated[
        str | None, Option(metavar="NAME", help="Add the model to MLflow's registry under this name.")
    ] = None,
    workers: Annotated[int, Option(min=1, help="Ray workers, which share each batch.")] = 1,
    cpus_per_worker: Annotated[int | None, Option(min=1, help="[default: a share of the free ones]")] = None,
    device: Annotated[
        Literal["auto", "cpu", "cuda"], Option(help="auto gives each worker a GPU, if there are any.")
    ] = "auto",
    local: Annotated[
        bool, Option("--local", help="Run in this process, without Ray. torchrun implies it.")
    ] = False,
    verbose: options.Verbose = False,
) -> None:
    """Train a model. After a crash, the same command resumes."""
    # Before torch loads. Beside a busy program, threads that spin as they wait train five times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    from unhaze.cli.console import print_result, suppress_ray_output
    from unhaze.cli.training_progress import ConsoleReporter
    from unhaze.config import parse_assignments, parse_changes
    from unhaze.model_resolver import resolve_model
    from unhaze.pipelines.train import choose_tracking_uri, train_locally, train_with_ray
    from unhaze.pipelines.train_plan import Plan, build_recipe, choose_default_preset
    from unhaze.storage import Location
    from unhaze.training.ranks import is_under_torchrun

    local = local or is_under_torchrun()
    if local and (workers > 1 or cpus_per_worker):
        raise ConfigError("--workers and --cpus-per-worker are for Ray; without it, use torchrun")
    model = resolve_model(start) if start else None
    from_file = parse_changes(Location.parse(recipe).read(), recipe) if recipe else {}
    preset = preset or choose_default_preset(family, model, Location.parse(out))
    full_recipe = build_recipe(family, preset, model, [from_file, parse_assignments(changes or [])])
    plan = Plan(
        full_recipe, Location.parse(data), Location.parse(out), model, stages or (), depth_model, register
    )

    uri = choose_tracking_uri(use_local_store=not local or register is not None)
    with ConsoleReporter() as reporter, suppress_ray_output(verbose):
        if local:
            trained = train_locally(plan, reporter, uri, device, verbose)
        else:
            trained = train_with_ray(plan, reporter, uri, workers, device, cpus_per_worker, verbose)
    if trained:
        print_result(f"The model is in {trained.model}")
    if trained and trained.registered:
        print_result(f"It is registered as {trained.registered}")
