"""TIFF tags, overviews and layouts, in files that tifftools, libvips and Pillow wrote."""

import io

import numpy as np
import pytest
import rasterio
from PIL import Image

from tests.images.files import (
    ASCII,
    DOUBLE,
    LONG,
    SHORT,
    UNDEFINED,
    build_page,
    build_tiff,
    compute_psnr,
    create_16_bit_scene,
    decode_with_vips,
    encode_file,
    encode_with_vips,
    open_image,
    read_tags,
    read_tiff_pages,
    render_image,
)
from tests.support import create_hazy_scene
from unhaze import images

HAZY = create_hazy_scene()
GEOTIFF = {
    33550: (DOUBLE, [0.05, 0.05, 0.0]),
    33922: (DOUBLE, [0.0, 0.0, 0.0, 465000.25, 5247000.75, 0.0]),
    34735: (SHORT, [1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32632]),
    34737: (ASCII, "WGS 84 / UTM zone 32N|"),
}


@pytest.mark.parametrize("samples", [HAZY, create_16_bit_scene()], ids=["8", "16"])
@pytest.mark.parametrize("bigtiff", [False, True])
def test_geotiff_and_private_tags_are_kept(dehaze, samples, bigtiff):
    given = GEOTIFF | {65000: (ASCII, "a sensor's own")}
    source = build_tiff([build_page(encode_with_vips(samples, ".tif"), given)], bigtiff=bigtiff)
    result = dehaze(source)
    page = read_tiff_pages(result.content)[0]
    assert {
        number: (page["tags"][number]["datatype"], page["tags"][number]["data"]) for number in given
    } == given
    assert (page["bigtiff"], result.notes) == (bigtiff, ())
    if not bigtiff:  # in which ExifTool does not decode them
        assert read_tags(result.content)["GeoTiff:ProjectedCSType"] == 32632
    assert not given.keys() & read_tiff_pages(dehaze(source, strip_metadata=True).content)[0]["tags"].keys()
    assert "not kept in png: GeoTIFF tags" in dehaze(source, format="png").notes


@pytest.mark.parametrize("subifd", [False, True])
def test_overviews_are_not_pages_and_are_rebuilt(dehaze, subifd):
    source = encode_with_vips(create_hazy_scene(400, 600), ".tif", tile=True, pyramid=True, subifd=subifd)
    result = open_image(dehaze(source).content)
    main = np.asarray(result.reduce(2))
    result.seek(1)
    assert result.tag_v2[254] == 1
    assert compute_psnr(np.asarray(result), main) > 40


@pytest.mark.parametrize("nodata", [0, 255])
def test_nodata_pixels_neither_affect_the_estimate_nor_change(engine, dehaze, nodata):
    pixels, inside = HAZY.copy(), np.ones(HAZY.shape[:2], np.uint8)
    pixels[:, :50], inside[:, :50] = nodata, 0
    result = render_image(
        dehaze(build_tiff([build_page(encode_file(pixels, "tiff"), {42113: (ASCII, str(nodata))})])).content
    )
    assert np.array_equal(result == nodata, pixels == nodata)
    assert np.abs(result.astype(int) - engine.dehaze(HAZY, inside).pixels)[:, 50:].max() <= 1


def test_a_fourth_band_that_is_not_alpha_is_unchanged(engine, dehaze):
    infrared = np.zeros(HAZY.shape[:2], np.uint8)
    infrared[:10] = 77
    source = build_tiff([build_page(encode_file(np.dstack([HAZY, infrared]), "tiff"), {338: (SHORT, [0])})])
    result = dehaze(source).content
    assert np.array_equal(decode_with_vips(result), np.dstack([engine.dehaze(HAZY).pixels, infrared]))
    assert read_tiff_pages(result)[0]["tags"][338]["data"] == [0]
    assert "bands that are not colour" in dehaze(source, format="png").notes[0]


def test_three_bands_without_colour_roles_are_rgb(engine, dehaze):
    source = build_tiff(
        [
            build_page(
                encode_with_vips(create_16_bit_scene(), ".tif"), {262: (SHORT, [1]), 338: (SHORT, [0, 0])}
            )
        ]
    )
    assert np.array_equal(
        decode_with_vips(dehaze(source).content), engine.dehaze(create_16_bit_scene()).pixels
    )


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_an_internal_mask_is_kept(dehaze):
    mask = Image.fromarray(HAZY[..., 0] > 150)
    pages = [
        *read_tiff_pages(encode_file(HAZY, "tiff")),
        build_page(encode_file(mask, "tiff"), {254: (LONG, [4])}),
    ]
    with rasterio.open(io.BytesIO(dehaze(build_tiff(pages)).content)) as result:
        assert np.array_equal(result.read_masks(1) > 0, mask)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg"])
def test_the_compression_is_kept(engine, dehaze, compression):
    source = encode_file(HAZY, "tiff", compression=compression)
    result = dehaze(source).content
    assert open_image(result).info["compression"] == compression
    assert compute_psnr(render_image(result), engine.dehaze(render_image(source)).pixels) > 30


def test_big_endian_samples_and_tags_are_read(engine, dehaze):
    grey = create_16_bit_scene(1)
    image = Image.frombytes("I;16B", (128, 96), grey.astype(">u2").tobytes())
    source = encode_file(image, "tiff", tiffinfo={271: "A maker"})
    assert source.startswith(b"MM")
    result = dehaze(source).content
    assert np.array_equal(decode_with_vips(result), engine.dehaze(grey).pixels)
    assert open_image(result).tag_v2[271] == "A maker"


def test_separate_planes_are_read():
    page = build_page(encode_file(HAZY.transpose(2, 0, 1).reshape(-1, 128), "tiff"), {})
    start, size = page["tags"][273]["data"][0], 96 * 128
    planar = {257: [96], 258: [8, 8, 8], 262: [2], 277: [3], 278: [96], 284: [2], 279: [size] * 3}
    page["tags"] |= {number: {"datatype": SHORT, "data": data} for number, data in planar.items()}
    page["tags"][273]["data"] = [start, start + size, start + 2 * size]
    assert np.array_equal(images.decode(build_tiff([page])).pixels, HAZY)


def test_photoshops_hazy_layers_are_dropped_with_a_note(dehaze):
    result = dehaze(build_tiff([build_page(encode_file(HAZY, "tiff"), {37724: (UNDEFINED, b"hazy layers")})]))
    assert b"hazy layers" not in result.content
    assert result.notes == ("not kept in tiff: Photoshop layers",)


def test_an_unterminated_ascii_tag_is_accepted():
    source = encode_file(HAZY, "tiff", tiffinfo={305: "no terminator"}).replace(
        b"terminator\0", b"terminator!"
    )
    assert np.array_equal(images.decode(source).pixels, HAZY)
