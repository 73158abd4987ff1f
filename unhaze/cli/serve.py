"""`unhaze serve`."""

import time
from contextlib import suppress
from typing import Annotated, Literal

from typer import Option

from unhaze.cli import options
from unhaze.options import RuntimeOptions


@options.expand_option_groups
def serve(
    host: Annotated[str, Option(help="Any but loopback needs UNHAZE_API_TOKEN or --no-auth.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    models: Annotated[
        list[str] | None,
        Option(
            "--model",
            metavar="[NAME=]MODEL",
            help="A bundled model, a directory, a URI or an MLflow models:/ name. Repeatable; "
            "the first is the default. [default: ipc, selfpromer]",
        ),
    ] = None,
    depth_model: Annotated[
        str, Option(metavar="MODEL", help="For /v1/depth. Any model that `unhaze depth --model` takes.")
    ] = "depth",
    no_auth: Annotated[
        bool, Option("--no-auth", help="Answer other machines and proxies without a token.")
    ] = False,
    device: Annotated[
        Literal["auto", "cpu", "cuda"], Option(help="auto takes GPUs if there are any.")
    ] = "auto",
    *,
    runtime: Annotated[RuntimeOptions, "precision"],
    max_upload_mb: Annotated[
        float, Option(min=0.001, envvar="UNHAZE_MAX_UPLOAD_MB", help="Refuse larger uploads.")
    ] = 64,
    max_pixels: Annotated[int, Option(min=1, help="Refuse larger images.")] = 100_000_000,
    max_queued: Annotated[int, Option(min=1, help="Requests that may wait; more get 429.")] = 32,
    threads: Annotated[int, Option(min=0, help="Photos at once in each replica. 0 fits the machine.")] = 0,
    min_replicas: Annotated[int, Option(min=1, help="Replicas kept when idle.")] = 1,
    max_replicas: Annotated[int, Option(min=0, help="0 is as many as the machine holds.")] = 0,
    verbose: options.Verbose = False,
) -> None:
    """Serve an HTTP API, and a page to try it, on this machine."""
    from unhaze.cli.console import print_diagnostic, print_result, suppress_ray_output
    from unhaze.serve.config import ServeConfig
    from unhaze.serve.server import start_server

    model_arguments = tuple(models or ServeConfig.models)
    config = ServeConfig(
        model_arguments,
        device,
        runtime.precision,
        max_pixels,
        max_queued,
        threads,
        min_replicas,
        max_replicas,
        depth_model,
    )
    print_diagnostic("Starting Ray and warming the models...")
    server = start_server(config, host, port, no_auth, max_upload_mb, verbose)
    with suppress(KeyboardInterrupt), server as url:
        try:
            print_result(f"Serving at {url} (Ctrl+C stops it)")
            with suppress_ray_output(verbose):
                while True:
                    time.sleep(3600)
        finally:
            print_diagnostic("Finishing the requests in flight...")
