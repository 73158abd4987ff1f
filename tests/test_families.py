"""The contract that every dehazing family keeps, through every interface."""

import numpy as np
import pytest
from PIL import Image

from tests.inference.support import compute_mean_difference
from tests.support import ROOT, create_hazy_scene, run_cli
from unhaze import Dehazer

pytestmark = pytest.mark.parametrize("family", ["ipc", "selfpromer"])

FOGGY, ORIGINAL = (
    np.asarray(Image.open(ROOT / "unhaze/samples" / name)) for name in ("synthetic-fog.jpg", "china.jpg")
)


def test_haze_is_removed(family):
    below_the_sky = slice(240, None)
    result = Dehazer(family)(FOGGY)[below_the_sky]
    assert compute_mean_difference(result, ORIGINAL[below_the_sky]) < 0.35 * compute_mean_difference(
        FOGGY[below_the_sky], ORIGINAL[below_the_sky]
    )


def test_a_clear_photo_is_unchanged(family):
    foreground = ORIGINAL[200:, 90:330]
    assert compute_mean_difference(Dehazer(family)(foreground), foreground) < 2


@pytest.mark.parametrize("render", ["transfer", "decode"])
def test_any_size_is_preserved_and_results_are_deterministic(family, render):
    dehazer = Dehazer(family, render=render, temperature=1, steps=2)
    for size in [(1, 1), (3, 1), (37, 301)]:
        hazy = create_hazy_scene(*size)
        result = dehazer(hazy)
        assert (result.shape, result.dtype) == (hazy.shape, hazy.dtype)
        assert np.array_equal(result, dehazer(hazy))


def test_the_change_grows_with_the_strength(family):
    hazy = create_hazy_scene()
    changes = [
        compute_mean_difference(Dehazer(family, strength=strength)(hazy), hazy)
        for strength in (0, 0.5, 1, 1.5)
    ]
    assert 0 == changes[0] < changes[1] < changes[2] < changes[3]


def test_python_dehaze_and_bulk_give_the_same_pixels(family, tmp_path):
    (tmp_path / "in").mkdir()
    photos = {f"{seed}.png": create_hazy_scene(90 + 200 * seed, 333, seed) for seed in range(4)}
    for name, pixels in photos.items():
        Image.fromarray(pixels).save(tmp_path / "in" / name)
    assert run_cli("dehaze", tmp_path / "in", "-o", tmp_path / "dehaze", "--model", family) == 0
    assert run_cli("bulk", tmp_path / "in", tmp_path / "bulk", "--model", family) == 0
    dehazer = Dehazer(family)
    for name, pixels in photos.items():
        for directory in ("dehaze", "bulk"):
            assert (
                np.abs(np.asarray(Image.open(tmp_path / directory / name), int) - dehazer(pixels)).max() <= 1
            )
