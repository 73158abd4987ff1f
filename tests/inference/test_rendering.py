"""The two ways to full-size pixels: transfer of the correction maps, and the decoder in tiles."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.inference.support import get_engine
from tests.support import create_hazy_scene, create_scene
from unhaze.inference.estimate import CorrectionMaps
from unhaze.inference.pytorch.tensors import convert_to_pixels, convert_to_tensor
from unhaze.inference.pytorch.tiling import run_tiled
from unhaze.inference.pytorch.transfer import apply_correction, fit_correction
from unhaze.models.correction import Correction
from unhaze.options import DehazeOptions


def create_random_maps(random, size):
    gain, offset = random.random((2, size, size, 3), np.float32)
    return CorrectionMaps(1 + gain, -0.5 * offset)


def apply_formula(pixels, maps):
    """A tenth of each sample bypasses the clipping of `gain * sample + offset`."""
    image = convert_to_tensor(pixels)
    corrected = Correction(*(torch.from_numpy(plane).permute(2, 0, 1)[None] for plane in maps)).apply(image)
    return convert_to_pixels((corrected - 0.1 * image).clamp(0, 0.9) + 0.1 * image, pixels)


@given(st.integers(1, 90), st.integers(1, 90), st.sampled_from([np.uint8, np.uint16]))
def test_transfer_in_strips_equals_the_formula(height, width, dtype):
    random, white_level = np.random.default_rng(height * width), np.iinfo(dtype).max
    pixels = random.integers(0, white_level, (height, width, 3), dtype, endpoint=True)
    maps = create_random_maps(random, 8)
    result = apply_correction(pixels, maps, white_level)
    assert np.abs(result.astype(int) - apply_formula(pixels, maps)).max() <= 1


@pytest.mark.parametrize("shape", [(700, 500, 3), (1200, 500, 1), (3, 70_000, 3), (70_000, 3, 3)])
@pytest.mark.parametrize(("dtype", "white_level"), [(np.uint8, 255), (np.float32, 1)])
def test_transfer_equals_the_formula_over_many_strips_and_on_read_only_views(shape, dtype, white_level):
    random = np.random.default_rng(0)
    pixels = (white_level * random.random(shape)).astype(dtype)[::-1]
    pixels.flags.writeable = False
    maps = create_random_maps(random, 64)
    if shape[2] == 1:
        maps = CorrectionMaps(*(plane[..., :1].repeat(3, 2) for plane in maps))
    expected = apply_formula(pixels, maps).astype(float)
    result = apply_correction(pixels, maps, white_level)
    assert result[::-1].flags.c_contiguous
    assert np.abs(result - expected).max() <= white_level / 255
    assert abs((result - expected).mean()) < 0.1 * white_level / 255  # rounded, not truncated


def test_shadows_and_highlights_keep_a_tenth_of_their_contrast():
    ramp = np.arange(0, 251, 50, dtype=np.uint8).reshape(1, -1, 1)
    ones = np.ones((2, 2, 3), np.float32)
    shadows, highlights = (
        apply_correction(ramp, CorrectionMaps(ones, shift * ones), 255) for shift in (-2, 2)
    )
    assert shadows.ravel().tolist() == [0, 5, 10, 15, 20, 25]
    assert np.diff(highlights.ravel()).tolist() == pytest.approx([5] * 5, abs=1)


def test_a_fitted_correction_inverts_uniform_haze():
    target = convert_to_tensor(create_scene(64, 64))
    hazy = 0.5 * target + 0.4
    assert (fit_correction(hazy, target).apply(hazy) - target).abs().mean() < 0.005


@given(st.integers(1, 150), st.integers(1, 150))
def test_tiles_cover_every_pixel_once_and_respect_max_pixels(height, width):
    def invert_tile(tile):
        assert tile.shape[2] % 8 == tile.shape[3] % 8 == 0
        assert tile[0, 0].numel() <= 32 * 32
        return 1 - tile

    pixels = create_scene(height, width)
    assert np.array_equal(run_tiled(invert_tile, pixels, 8, 32 * 32), 255 - pixels)


def test_tiles_that_disagree_leave_no_seam():
    levels = iter(np.random.default_rng(0).uniform(0.45, 0.55, 100))
    result = run_tiled(
        lambda tile: torch.full_like(tile, next(levels)), create_scene(500, 500), 8, 256 * 256
    ).astype(int)
    assert np.ptp(result) > 10
    assert max(np.abs(np.diff(result, axis=axis)).max() for axis in (0, 1)) <= 1


@pytest.mark.parametrize("name", ["ipc", "ipc-fast", "selfpromer"])
def test_the_tile_size_does_not_decide_the_tone(name, monkeypatch):
    engine, hazy = get_engine(name), create_hazy_scene(200, 640)
    hazy[:, :300] = 0.3 * hazy[:, :300] + 160  # the tiles differ in their haze
    results = []
    for side in (256, 320):
        monkeypatch.setattr(type(engine._backend._model), "max_pixels", side**2)
        results.append(engine.dehaze(hazy, options=DehazeOptions(render="decode", steps=1)).pixels)
    assert cv2.PSNR(*results) >= 30
