"""Properties of decoding and encoding, with no model between them."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.images.files import load_profile
from unhaze import images
from unhaze.images.cmyk import convert_cmyk_to_rgb, convert_rgb_to_cmyk

# What each format holds: its channel counts and its depths.
CAPABILITIES = {
    "png": ([1, 2, 3, 4], [np.uint8, np.uint16]),
    "tiff": ([1, 2, 3, 4], [np.uint8, np.uint16]),
    "webp": ([3, 4], [np.uint8]),
    "jpeg": ([1, 3], [np.uint8]),
    "avif": ([1, 3, 4], [np.uint8]),
}
PRINTABLE_TEXT = st.text(st.characters(min_codepoint=33, max_codepoint=126), min_size=1, max_size=40)


def draw_noise(draw, channels, dtype):
    shape = (draw(st.integers(1, 40)), draw(st.integers(1, 40)), channels)
    return np.random.default_rng(draw(st.integers(0, 99))).integers(0, np.iinfo(dtype).max, shape, dtype)


@st.composite
def draw_photo(draw):
    format = draw(st.sampled_from(list(CAPABILITIES)))
    channels, dtype = (draw(st.sampled_from(choices)) for choices in CAPABILITIES[format])
    orientation = 1 if format == "avif" else draw(st.integers(1, 8))
    exif = Image.Exif()
    exif.update({0x0112: orientation, 0x013B: draw(PRINTABLE_TEXT), 0x8825: {6: draw(st.integers(0, 9000))}})
    metadata = images.Metadata(
        exif=exif.tobytes()[6:],
        xmp=f"<x>{draw(st.text(st.characters(codec='utf-8'), max_size=200))}</x>".encode(),
        iptc=draw(st.binary(max_size=99)) if format in ("jpeg", "tiff") else b"",
    )
    colours = draw(st.sampled_from([b"", load_profile("p3" if channels > 2 else "sgrey")]))
    properties = images.FileProperties(metadata, colours, orientation)
    return images.Photo.from_samples(draw_noise(draw, channels, dtype), format, properties)


def describe_photo(photo):
    exif, metadata = Image.Exif(), photo.properties.metadata
    exif.load(metadata.exif)
    kept = (exif[0x013B], exif.get_ifd(0x8825), metadata.xmp, metadata.iptc, photo.properties.profile)
    return photo.format, photo.pixels.shape, photo.pixels.dtype, photo.properties.orientation, kept


@settings(max_examples=150)
@given(draw_photo())
def test_a_round_trip_preserves_size_mode_depth_and_metadata(photo):
    decoded = images.decode(images.encode(photo, quality=100))
    assert describe_photo(decoded) == describe_photo(photo)
    assert np.array_equal(decoded.alpha, photo.alpha)
    if photo.format in ("png", "tiff", "webp"):
        assert np.array_equal(decoded.pixels, photo.pixels)


@settings(max_examples=100)
@given(draw_photo(), st.sampled_from([*CAPABILITIES, "bmp"]))
def test_a_conversion_reports_every_loss(photo, format):
    converted = images.convert(photo, format)
    decoded, notes = images.decode(images.encode(converted)), " ".join(converted.properties.dropped_features)
    assert decoded.pixels.shape[:2] == photo.pixels.shape[:2]
    assert decoded.pixels.dtype == photo.pixels.dtype or "bit depth" in notes
    assert (decoded.alpha is None) == (photo.alpha is None) or "transparency" in notes
    assert decoded.properties.profile == photo.properties.profile or "ICC" in notes
    assert decoded.properties.metadata.xmp == photo.properties.metadata.xmp or "XMP" in notes
    assert decoded.properties.metadata.exif or "EXIF" in notes


@given(st.data(), st.sampled_from([np.uint8, np.uint16]))
def test_cmyk_matches_the_rgb_input_and_round_trips_exactly(data, dtype):
    cmyk = draw_noise(data.draw, 4, dtype)
    cmyk[0, 0, 3] = np.iinfo(dtype).max
    assert np.array_equal(convert_rgb_to_cmyk(convert_cmyk_to_rgb(cmyk), cmyk), cmyk)
    expected = cmyk[::-1, ::-1, :3]
    assert np.abs(convert_cmyk_to_rgb(convert_rgb_to_cmyk(expected, cmyk)).astype(int) - expected).max() <= 1
