"""Small things that many tests need."""

import os
import shutil
import socket
from pathlib import Path

import cv2
import numpy as np
import pytest

from unhaze.cli import main

ROOT = Path(__file__).parents[1]


def create_scene(height=96, width=128, seed=0):
    """A clear picture: coloured shapes on a dark, uneven ground."""
    random = np.random.default_rng(seed)
    canvas = cv2.resize(random.uniform(0, 130, (6, 6, 3)).astype(np.uint8), (256, 256))
    for _ in range(40):
        x, y, size = random.integers(0, 256, 3).tolist()
        colour = random.permutation([0, *random.integers(0, 256, 2)]).tolist()
        cv2.rectangle(canvas, (x, y), (x + size // 5, y + size // 4), colour, -1)
    return cv2.resize(cv2.GaussianBlur(canvas, (0, 0), 1), (width, height), interpolation=cv2.INTER_AREA)


def create_hazy_scene(height=96, width=128, seed=0):
    """`scene` under haze that thickens towards the top."""
    transmission = np.linspace(0.3, 0.6, height, dtype=np.float32)[:, None, None]
    return (
        (create_scene(height, width, seed) * transmission + 215 * (1 - transmission)).round().astype(np.uint8)
    )


def run_cli(*arguments):
    """The command line in this process. Returns its exit code."""
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def require_program(name):
    """The program's path. Its absence skips the test for a user and fails it in CI."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def require_shared_file(name):
    """Reference material that lies beside the checkout and may not be redistributed."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"the reference material {name} is not beside the checkout")
    return path


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
