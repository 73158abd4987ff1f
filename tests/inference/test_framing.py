"""What is in a frame but not in the scene: black borders, burned-in text, a seam, unused bits."""

import io

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.inference.support import compute_mean_difference, dehaze_pixels, get_engine
from tests.support import create_hazy_scene, create_scene
from unhaze import Dehazer
from unhaze.inference.borders import find_border
from unhaze.inference.overlays import find_overlay_cells
from unhaze.inference.panorama import has_matching_edges

HAZY = create_hazy_scene(360, 480)


def compress_as_jpeg(pixels, quality=85):
    return cv2.imdecode(
        cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_COLOR
    )


def draw_timestamp(pixels, origin, colour, outline=None):
    stamped = pixels.copy()
    for ink, offsets in [(outline, [(-2, 0), (2, 0), (0, -2), (0, 2)]), (colour, [(0, 0)])]:
        for offset in offsets if ink else []:
            position = np.add(origin, offset).tolist()
            cv2.putText(
                stamped, "GATE 4  2031-02-17 18:05:44", position, cv2.FONT_HERSHEY_SIMPLEX, 0.7, ink, 2
            )
    return stamped


@given(
    st.tuples(*[st.sampled_from([0, 5, 22, 47])] * 4).filter(any),
    st.sampled_from([0, 16]),
    st.sampled_from([np.uint8, np.uint16]),
)
def test_black_bars_keep_their_pixels_and_do_not_affect_the_content(bars, black_level, dtype):
    (top, bottom, left, right), scale = bars, np.iinfo(dtype).max // 255
    content = HAZY[::2, ::2].astype(dtype) * scale
    padding = {"pad_width": [(top, bottom), (left, right), (0, 0)], "constant_values": black_level * scale}
    assert np.array_equal(
        dehaze_pixels(np.pad(content, **padding)), np.pad(dehaze_pixels(content), **padding)
    )


def test_bars_are_found_through_compression_text_and_rotation():
    framed = np.pad(HAZY, [(45, 45), (0, 0), (0, 0)], constant_values=16)
    framed = compress_as_jpeg(draw_timestamp(framed, (10, 28), (255, 255, 255)))
    expected = dehaze_pixels(framed[45:-45])
    turned_view = np.rot90(np.rot90(framed).copy(), -1)
    result = dehaze_pixels(turned_view)
    assert compute_mean_difference(result[45:-45], expected) < 1
    assert np.array_equal(result[:44], framed[:44])


def draw_mask(shape):
    mask = np.zeros(HAZY.shape[:2], np.uint8)
    if shape == "rotated":
        return cv2.fillConvexPoly(mask, cv2.boxPoints(((240, 180), (400, 290), 12)).astype(int), 1) > 0
    return cv2.circle(mask, (240, 180), {"circle": 170, "cropped circle": 230}[shape], 1, -1) > 0


@pytest.mark.parametrize("shape", ["circle", "cropped circle", "rotated"])
def test_a_mask_stays_black_and_does_not_hide_the_haze(shape):
    inside = draw_mask(shape)
    masked = compress_as_jpeg(HAZY * inside[..., None], quality=95)
    result, unmasked_result = dehaze_pixels(masked), dehaze_pixels(HAZY)
    change = compute_mean_difference(unmasked_result[inside], HAZY[inside])
    assert compute_mean_difference(result[inside], unmasked_result[inside]) < change / 4
    assert result[~inside].mean() <= masked[~inside].mean() + 0.1


def test_a_night_scene_and_a_small_object_on_black_have_no_border():
    fading = (HAZY * np.linspace(-0.5, 1, len(HAZY)).clip(0)[:, None, None] ** 2).astype(np.uint8)
    moon = cv2.circle(np.zeros_like(HAZY), (240, 180), 60, (200, 200, 190), -1)
    assert [find_border(pixels, 255) for pixels in (fading, moon, np.zeros_like(HAZY))] == [None] * 3


@pytest.mark.parametrize("origin", [(8, 24), (120, 350)], ids=["top", "bottom"])
@pytest.mark.parametrize(
    ("colour", "outline"),
    [((255, 255, 255), (0, 0, 0)), ((255, 255, 255), None), ((0, 0, 0), None), ((255, 200, 0), None)],
    ids=["outlined", "white", "black", "yellow"],
)
def test_a_timestamp_does_not_shift_the_rest_of_the_result(origin, colour, outline):
    stamped = draw_timestamp(HAZY, origin, colour, outline)
    assert find_overlay_cells(stamped, 255, 64).any()
    assert compute_mean_difference(dehaze_pixels(stamped)[60:-60], dehaze_pixels(HAZY)[60:-60]) < 3


@given(
    st.integers(1, 300),
    st.integers(1, 300),
    st.integers(0, 99),
    st.sampled_from([create_scene, create_hazy_scene]),
)
def test_plain_scenes_of_any_size_have_no_text_and_no_matching_edges(height, width, seed, create_image):
    assert not find_overlay_cells(create_image(height, width, seed), 255, 64).any()
    assert not has_matching_edges(create_image(height, 2 * height, seed))


def create_panorama(height, width):
    """Its first and last columns are equal."""
    half = create_hazy_scene(height, width // 2, seed=3)
    half[:, : width // 8] = 0.4 * half[:, : width // 8] + 135
    panorama = np.roll(np.hstack([half, half[:, ::-1]]), width // 7, axis=1)
    panorama[:, -1] = panorama[:, 0]
    return panorama


def measure_seam(pixels):
    return compute_mean_difference(pixels[:, 0], pixels[:, -1])


def test_an_equirectangular_array_gains_no_seam():
    panorama = create_panorama(200, 400)
    assert measure_seam(get_engine().dehaze(panorama, layout="plain").pixels) > 3
    assert measure_seam(dehaze_pixels(panorama)) < 0.5
    assert compute_mean_difference(dehaze_pixels(panorama), panorama) > 10


def test_a_file_that_is_tagged_as_a_panorama_gains_no_seam():
    xmp = (
        b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        b'<rdf:Description xmlns:GPano="http://ns.google.com/photos/1.0/panorama/" '
        b'GPano:ProjectionType="equirectangular" GPano:FullPanoWidthPixels="600" '
        b'GPano:CroppedAreaImageWidthPixels="600"/></rdf:RDF></x:xmpmeta>'
    )
    Image.fromarray(create_panorama(120, 600)).save(file := io.BytesIO(), "webp", lossless=True, xmp=xmp)
    assert measure_seam(np.asarray(Image.open(io.BytesIO(Dehazer("ipc-fast")(file.getvalue()))))) < 0.5


@pytest.mark.parametrize("render", ["transfer", "decode"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_samples_of_fewer_bits_are_dehazed_within_their_range(bits, render):
    hazy, white_level = create_hazy_scene(), 2**bits - 1
    result = dehaze_pixels((hazy / 255 * white_level).round().astype(np.uint16), render=render)
    assert result.max() <= white_level
    assert compute_mean_difference(result / white_level * 255, dehaze_pixels(hazy, render=render)) < 1


def test_white_level_sets_a_range_that_the_samples_do_not_show():
    hazy = (create_hazy_scene() / 255 * 6000).round().astype(np.uint16)
    result = dehaze_pixels(hazy, white_level=6000)
    assert compute_mean_difference(result / 6000 * 255, dehaze_pixels(create_hazy_scene())) < 2
    assert np.array_equal(
        dehaze_pixels(create_hazy_scene(), white_level=6000), dehaze_pixels(create_hazy_scene())
    )


def test_invalid_pixels_do_not_decide_the_white_level():
    hazy = create_hazy_scene().astype(np.uint16) * 16
    hazy[:10] = 65535
    assert get_engine().estimate_haze(hazy, hazy[..., 0] < 65535).white_level == 4095
