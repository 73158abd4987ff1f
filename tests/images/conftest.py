import pytest

from unhaze.inference.engine import Engine
from unhaze.media.process import process_bytes
from unhaze.models.registry import load_dehazing_model
from unhaze.options import DehazeOptions, FileOptions, RuntimeOptions


@pytest.fixture(scope="package")
def engine():
    return Engine(load_dehazing_model("ipc-fast"), RuntimeOptions(device="cpu"))


@pytest.fixture(scope="package")
def dehaze(engine):
    """It judges no photo clear, so every file is encoded again."""
    return lambda content, name="", **options: process_bytes(
        engine, content, DehazeOptions(force=True), FileOptions(**options), name
    ).raise_for_error()
