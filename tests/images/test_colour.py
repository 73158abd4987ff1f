"""Colour spaces that the codecs' libraries do not carry by themselves."""

import struct

import numpy as np
import pytest
from PIL import Image

from tests.images.files import (
    build_box,
    compute_psnr,
    create_16_bit_scene,
    decode_with_vips,
    encode_file,
    encode_with_vips,
    insert_png_chunk,
    load_profile,
    open_image,
    read_tags,
    render_image,
    run_exiftool,
)
from tests.support import create_hazy_scene
from unhaze import images
from unhaze.images.codecs.heif_container import parse_container, serialise_container

HAZY = create_hazy_scene()
SRGB, DISPLAY_P3, HDR10 = (1, 13), (12, 13), (9, 16)
MASTERING, LEVELS = bytes(range(1, 25)), struct.pack(">HH", 1000, 400)


def set_colour_codes(avif, codes):
    before, box, after = avif.partition(b"colrnclx")
    assert box
    return before + box + struct.pack(">HH", *codes) + after[4:]


def read_colour_codes(avif):
    found = read_tags(avif)
    return found["QuickTime:ColorPrimaries"], found["QuickTime:TransferCharacteristics"]


def build_avif(bits):
    if bits == 8:
        return encode_file(HAZY, "avif")
    return encode_with_vips(
        create_16_bit_scene(), ".avif", bitdepth=bits, lossless=True, subsample_mode="off"
    )


@pytest.mark.parametrize("codes", [DISPLAY_P3, HDR10])
@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("options", [{}, {"quality": 100}, {"strip_metadata": True}])
def test_an_avif_keeps_the_colour_space_that_its_codes_name(dehaze, codes, bits, options):
    result, plain = (dehaze(set_colour_codes(build_avif(bits), each), **options) for each in (codes, SRGB))
    assert (read_colour_codes(result.content), result.notes) == (codes, ())
    assert np.array_equal(decode_with_vips(result.content), decode_with_vips(plain.content))
    assert compute_psnr(render_image(result.content), render_image(plain.content)) > 45


def read_stream_codes(avif):
    """Return the primaries and the transfer from the AV1 sequence header of a 128 x 96 still image."""
    header = avif.partition(b"mdat\x12\0\x0a")[2][1:11]
    # Profile 1 (4:4:4) has no mono_chrome bit.
    shift = 80 - 24 - (40 if header[0] >> 5 == 1 else 41)
    return tuple((int.from_bytes(header) >> shift & 0xFFFFFF).to_bytes(3))[:2]


@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("quality", [None, 100])
def test_an_hdr_avif_has_its_codes_in_the_stream_and_keeps_its_light_levels(dehaze, bits, quality):
    container = parse_container(set_colour_codes(build_avif(bits), HDR10))
    container.items[container.primary_id].properties |= {
        (b"mdcv", MASTERING): False,
        (b"clli", LEVELS): False,
    }
    content = dehaze(serialise_container(container), quality=quality).content
    assert read_stream_codes(content) == HDR10
    assert build_box(b"mdcv", MASTERING) + build_box(b"clli", LEVELS) in content
    # Without the container's box, the codes are read from the stream.
    assert read_colour_codes(dehaze(content.replace(b"colrnclx", b"freenclx")).content) == HDR10


def test_an_hdr_heic_keeps_its_light_levels(dehaze):
    levels = {"max_content_light_level": 1000, "max_pic_average_light_level": 400}
    result = dehaze(encode_file(HAZY, "heic", content_light_level=levels))
    assert open_image(result.content).info["content_light_level"] == levels


def test_an_hdr_png_keeps_its_codes_and_light_levels(dehaze):
    source = encode_with_vips(create_16_bit_scene(), ".png")
    chunks = [(b"cICP", bytes([*HDR10, 0, 1])), (b"mDCV", MASTERING), (b"cLLI", 2 * LEVELS)]
    for chunk in chunks:
        source = insert_png_chunk(source, *chunk)
    header = dehaze(source).content.partition(b"IDAT")[0]
    assert all(b"".join(chunk) in header for chunk in chunks)


def test_a_conversion_reports_dropped_colour_codes(dehaze):
    assert dehaze(set_colour_codes(build_avif(8), SRGB), format="png").notes == ()
    assert dehaze(set_colour_codes(build_avif(8), HDR10), format="png").notes == (
        "not kept in png: the wide gamut or HDR",
    )


def test_an_avif_reports_its_dropped_gain_map(dehaze):
    # No encoder at hand writes one, so another item is given its type.
    source = encode_file(HAZY, "avif", xmp=b"<x/>").replace(b"mime", b"tmap", 1)
    assert dehaze(source).notes == ("not kept in avif: the gain map",)


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_bmp_gains_and_keeps_a_profile(dehaze, mode):
    image = Image.fromarray(HAZY[:, :127]).convert(mode)  # an odd width pads the rows
    source = images.encode(
        images.convert(images.decode(encode_file(image, "png", icc_profile=load_profile("p3"))), "bmp")
    )
    assert np.array_equal(render_image(source), HAZY[:, :127])
    for options in [{}, {"format": "png"}]:
        result = dehaze(source, **options)
        assert (run_exiftool("-b", "-ICC_Profile", content=result.content), result.notes) == (
            load_profile("p3"),
            (),
        )
        assert np.array_equal(
            render_image(result.content), render_image(dehaze(encode_file(image, "png")).content)
        )
