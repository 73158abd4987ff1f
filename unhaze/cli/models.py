"""`unhaze models` and `unhaze convert`."""

from typing import Annotated

from typer import Argument

from unhaze.cli import options


def models() -> None:
    """List the bundled models."""
    from rich.table import Table

    from unhaze.cli.console import print_result, stdout
    from unhaze.model_resolver import resolve_model
    from unhaze.models.weights import BUNDLED_DIRECTORY, list_bundled_models

    table = Table("name", "parameters", "size", "defaults", "hash", box=None, pad_edge=False)
    for name in list_bundled_models():
        stored = resolve_model(name)
        parameters = sum(tensor.numel() for tensor in stored.load_tensors().values())
        defaults = ", ".join(f"{key} {value}" for key, value in stored.config.get("decoding", {}).items())
        table.add_row(
            name, f"{parameters / 1e6:.2f} M", f"{len(stored.weights) / 1e6:.1f} MB", defaults, stored.digest
        )
    stdout.print(table)
    print_result(f"Each has a card: {BUNDLED_DIRECTORY / 'NAME' / 'README.md'}")


def convert(
    predictor: Annotated[str, Argument(metavar="PREDICTOR.pth")],
    critic: Annotated[str, Argument(metavar="CRITIC.pth")],
    out: options.Destination,
    overwrite: options.Overwrite = False,
) -> None:
    """Turn the IPC-Dehaze authors' checkpoints into a model directory."""
    from unhaze.cli.console import print_result
    from unhaze.models.ipc.convert import convert_checkpoints
    from unhaze.models.registry import pack_model
    from unhaze.models.weights import CONFIG_FILE, WEIGHTS_FILE
    from unhaze.outputs import OutputWriter
    from unhaze.storage import Location

    checkpoints = [Location.parse(predictor), Location.parse(critic)]
    writer = OutputWriter(Location.parse(out), checkpoints, overwrite)
    writer.check_directory()
    for name in (WEIGHTS_FILE, CONFIG_FILE):
        writer.check_target(name)
    for name, content in pack_model(convert_checkpoints(*checkpoints)).build_files().items():
        writer.write_bytes(name, content)
    print_result(f"Converted. Use it with --model {writer.output_directory}")
