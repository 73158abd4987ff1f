"""An upright photo is a view of the stored samples, and gives the same result as a copy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.support import create_hazy_scene
from unhaze.images.orientation import ORIENTATIONS, apply_orientation, invert_orientation, make_contiguous
from unhaze.inference.preprocess import build_working_copy


@given(st.integers(1, 5), st.integers(1, 5), st.sampled_from([1, 3]))
def test_orientation_matches_pillow_and_returns_a_view(height, width, channels):
    stored = np.arange(height * width * channels, dtype=np.uint8).reshape(height, width, channels)
    for orientation in ORIENTATIONS:
        image = Image.fromarray(stored if channels == 3 else stored[..., 0])
        image.getexif()[0x0112] = orientation
        upright = apply_orientation(stored, orientation)
        assert np.shares_memory(upright, stored)
        assert np.array_equal(upright, np.atleast_3d(ImageOps.exif_transpose(image)))
        assert np.array_equal(invert_orientation(upright, orientation), stored)
        assert (
            np.array_equal(make_contiguous(upright), upright) and make_contiguous(upright).flags.c_contiguous
        )


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_a_rotated_view_matches_its_copy_and_keeps_its_memory_order(engine, orientation):
    upright = create_hazy_scene(1031, 1203)  # odd sides, and large enough to be halved
    view = apply_orientation(np.ascontiguousarray(invert_orientation(upright, orientation)), orientation)
    assert np.array_equal(build_working_copy(view, 128, 255), build_working_copy(upright, 128, 255))
    result = engine.dehaze(view).pixels
    assert invert_orientation(result, orientation).flags.c_contiguous
    difference = np.abs(result.astype(int) - engine.dehaze(upright).pixels)
    assert difference.max() <= 1 and difference.mean() < 1e-3
