import os

import pytest
import torch
from hypothesis import settings
from PIL import Image

from tests.browser import browser, page  # noqa: F401  (fixtures)
from tests.s3 import bucket, s3_endpoint  # noqa: F401  (fixtures)
from tests.support import create_scene
from unhaze.platform.environment import disable_telemetry

disable_telemetry()  # before any test module imports Ray or MLflow
# Ray reads this once, on import: bind to loopback and look up no address.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def one_torch_thread():
    """The tensors here are tiny, and spinning threads would starve the servers that tests start."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def clear_photos(tmp_path_factory):
    """A training folder with `clear/` and `depth/`. Do not change it."""
    root = tmp_path_factory.mktemp("photos")
    for part in ("clear", "depth"):
        (root / part).mkdir()
    for seed in range(8):
        Image.fromarray(create_scene(seed=seed)).save(root / "clear" / f"{seed}.png")
        Image.linear_gradient("L").resize((64, 48)).save(root / "depth" / f"{seed}.png")
    return root
