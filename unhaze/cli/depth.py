"""`unhaze depth`."""

from functools import partial
from typing import Annotated

from typer import Option

from unhaze.cli import options
from unhaze.cli.dehaze import run_with_progress
from unhaze.options import FileOptions, RuntimeOptions


@options.expand_option_groups
def depth(
    sources: options.Sources,
    out: options.Destination,
    model: Annotated[
        str, Option(help="depth, a model's directory, URI or models:/ name, or a Hugging Face model.")
    ] = "depth",
    *,
    runtime: Annotated[RuntimeOptions, "device"],
    file_options: Annotated[FileOptions, "max_pixels"],
    overwrite: options.Overwrite = False,
) -> None:
    """Write 16-bit PNG nearness maps, in which near is bright."""
    from unhaze.inference.depth import open_depth_engine
    from unhaze.media.process import process_file
    from unhaze.model_resolver import resolve_depth_model
    from unhaze.pipelines.dehaze import plan_outputs
    from unhaze.storage import Location

    stored_model = resolve_depth_model(model)
    locations = [Location.parse(source) for source in sources]
    plan = plan_outputs(
        locations, Location.parse(out), "png", overwrite, {"depth_model": stored_model.digest}
    )
    process = partial(
        process_file, open_depth_engine(stored_model, runtime.device), file_options=file_options
    )
    run_with_progress(plan, process, out)
