from functools import cache

import numpy as np

from unhaze.inference.engine import Engine
from unhaze.model_resolver import resolve_model
from unhaze.options import DehazeOptions, RuntimeOptions


@cache
def get_engine(name="ipc-fast", device="cpu", precision="auto"):
    return Engine(resolve_model(name), RuntimeOptions(device, precision))


def dehaze_pixels(pixels, **options):
    return get_engine().dehaze(pixels, options=DehazeOptions(**options)).pixels


def compute_mean_difference(first, second):
    return np.abs(first.astype(float) - second).mean()
