"""Pixels: each format, mode, depth and shape is preserved."""

import io
import sys

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms, JpegImagePlugin

from tests.images.files import (
    FORMATS,
    compute_psnr,
    create_16_bit_scene,
    decode_with_vips,
    encode_file,
    encode_with_vips,
    load_profile,
    open_image,
    render_image,
)
from tests.support import create_hazy_scene
from unhaze import images
from unhaze.errors import ConfigError, MissingExtraError, UnsupportedImageError
from unhaze.media.process import process_bytes
from unhaze.options import DehazeOptions, FileOptions

HAZY = create_hazy_scene(192, 256)
ALPHA = np.random.default_rng(0).integers(1, 256, HAZY.shape[:2], np.uint8)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_preserved_at_high_quality(engine, dehaze, format):
    source = encode_file(HAZY, format)
    result = dehaze(source)
    assert (result.format, result.notes) == (format, ())
    assert open_image(result.content).format == open_image(source).format
    expected = engine.dehaze(images.decode(source).pixels).pixels
    assert compute_psnr(render_image(result.content), expected) > (
        100 if format in ("png", "tiff", "bmp") else 29
    )
    assert compute_psnr(render_image(result.content), render_image(source)) < 29


@pytest.mark.parametrize("target", FORMATS)
def test_the_format_option_converts_the_file(engine, dehaze, target):
    if target == "heic":
        pytest.importorskip("pillow_heif")
    result = dehaze(encode_file(HAZY, "png"), format=target.upper())
    assert result.format == images.decode(result.content).format == target
    assert compute_psnr(render_image(result.content), engine.dehaze(HAZY).pixels) > 27


@pytest.mark.parametrize("format", images.LOSSY_FORMATS)
def test_lower_quality_gives_a_smaller_file(dehaze, format):
    source = encode_file(HAZY, format)
    assert len(dehaze(source, quality=30).content) < 0.7 * len(dehaze(source).content)


@pytest.mark.parametrize("options", [{"format": "gif"}, {"quality": 0}, {"quality": 0.9}, {"max_pixels": 0}])
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        FileOptions(**options)


@pytest.mark.parametrize("quality", [50, 95, 100])
@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_is_never_compressed_more_than_its_source(dehaze, quality, subsampling, progressive):
    source = encode_file(HAZY, "jpeg", quality=quality, subsampling=subsampling, progressive=progressive)
    result = open_image(dehaze(source).content)
    assert result.quantization == open_image(encode_file(HAZY, "jpeg", quality=max(quality, 90))).quantization
    assert JpegImagePlugin.get_sampling(result) == subsampling
    assert ("progressive" in result.info) == progressive


def test_progressive_noise_can_be_written(dehaze):
    noise = np.random.default_rng(0).integers(0, 256, (400, 400, 3), np.uint8)
    options = [cv2.IMWRITE_JPEG_PROGRESSIVE, 1, cv2.IMWRITE_JPEG_QUALITY, 100]
    options += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    assert (
        render_image(dehaze(cv2.imencode(".jpg", noise, options)[1].tobytes()).content).shape == noise.shape
    )


def test_a_heic_keeps_its_full_chroma(dehaze):
    assert open_image(dehaze(encode_file(HAZY, "heic", chroma=444)).content).info["chroma"] == 444


def test_lossless_webp_stays_lossless(engine, dehaze):
    assert np.array_equal(
        render_image(dehaze(encode_file(HAZY, "webp", lossless=True)).content), engine.dehaze(HAZY).pixels
    )


def create_cmyk_image():
    black = (255 - HAZY.max(2, keepdims=True)) // 2
    return Image.fromarray(np.dstack([255 - HAZY - black, black]), "CMYK")


@pytest.mark.parametrize("format", ["jpeg", "tiff"])
def test_cmyk_is_preserved_with_its_k_channel(engine, dehaze, format):
    source = encode_file(create_cmyk_image(), format, icc_profile=load_profile("cmyk"))
    result = dehaze(source).content
    assert (open_image(result).mode, open_image(result).info["icc_profile"]) == ("CMYK", load_profile("cmyk"))
    assert compute_psnr(render_image(result), engine.dehaze(render_image(source)).pixels) > 30
    assert (
        np.asarray(open_image(result))[..., 3].mean() > 0.5 * np.asarray(create_cmyk_image())[..., 3].mean()
    )


def test_cmyk_is_converted_through_its_profile(engine):
    source = encode_file(create_cmyk_image(), "tiff", icc_profile=load_profile("cmyk"))
    result = process_bytes(engine, source, DehazeOptions(strength=0), FileOptions("png"))
    srgb = ImageCms.createProfile("sRGB")
    expected = ImageCms.profileToProfile(
        create_cmyk_image(), io.BytesIO(load_profile("cmyk")), srgb, outputMode="RGB"
    )
    assert np.array_equal(render_image(result.content), expected)
    assert "icc_profile" not in open_image(result.content).info
    assert result.notes == ("not kept in png: CMYK (now RGB)",)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("top", [65535, 250])
def test_16_bit_samples_keep_their_precision(engine, dehaze, suffix, channels, top):
    samples = create_16_bit_scene(channels, top)
    colour, alpha = (samples[..., :-1], samples[..., -1]) if channels in (2, 4) else (samples, None)
    result = dehaze(encode_with_vips(samples, suffix)).content
    expected = engine.dehaze(colour.copy(), alpha).pixels
    assert np.array_equal(
        decode_with_vips(result), expected if alpha is None else np.dstack([expected, alpha])
    )
    assert np.count_nonzero(expected % 257) > expected.size / 2
    if channels in (1, 3):
        second_reading = cv2.imdecode(np.frombuffer(result, np.uint8), cv2.IMREAD_UNCHANGED)
        assert np.array_equal(np.atleast_3d(second_reading)[..., ::-1], expected)


@pytest.mark.parametrize("format", ["avif", "heic"])
def test_10_bit_samples_keep_their_depth(engine, dehaze, format):
    if format == "avif":
        source = encode_with_vips(create_16_bit_scene(), ".avif", bitdepth=10, Q=95)
    else:
        buffer = io.BytesIO()
        pytest.importorskip("pillow_heif").encode(
            "RGB;16", (128, 96), create_16_bit_scene().tobytes(), buffer, quality=95
        )
        source = buffer.getvalue()
    result = dehaze(source)
    pixels = images.decode(result.content).pixels
    assert result.notes == ()
    assert 256 < len(np.unique(pixels)) <= 1024
    assert compute_psnr(pixels, engine.dehaze(images.decode(source).pixels).pixels) > 30


@pytest.mark.parametrize("format", ["jpeg", "png", "tiff", "bmp", "avif", "heic"])
def test_grey_stays_grey(dehaze, format):
    assert open_image(dehaze(encode_file(HAZY[..., 1], format)).content).mode == "L"


@pytest.mark.parametrize("format", ["jpeg", "png", "webp"])
def test_grey_stored_as_colour_stays_grey(dehaze, format):
    assert np.ptp(render_image(dehaze(encode_file(HAZY[..., [1, 1, 1]], format)).content), axis=2).max() <= 1


@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize("channels", [1, 3])
def test_alpha_is_unchanged(dehaze, format, channels):
    image = Image.fromarray(np.dstack([HAZY[..., :channels], ALPHA]))
    source = encode_file(image.convert("RGBA") if format == "bmp" else image, format)
    before, after = open_image(source), open_image(dehaze(source).content)
    assert after.mode == before.mode
    assert np.array_equal(after.getchannel("A"), before.getchannel("A"))


def test_transparent_pixels_do_not_affect_the_estimate(dehaze):
    def dehaze_visible_part(hidden):
        samples = np.dstack([HAZY, ALPHA])
        samples[:, :100] = (*hidden, 0)
        return render_image(dehaze(encode_file(samples, "png")).content)[:, 100:]

    assert np.array_equal(dehaze_visible_part((0, 0, 0)), dehaze_visible_part((255, 0, 255)))


@pytest.mark.parametrize("format", ["png", "tiff", "bmp"])
def test_a_palette_is_expanded_to_rgb(engine, dehaze, format):
    indexed = Image.fromarray(HAZY).quantize(200)
    result = dehaze(encode_file(indexed, format)).content
    assert np.array_equal(
        decode_with_vips(result) if format == "tiff" else render_image(result),
        engine.dehaze(render_image(encode_file(indexed, "png"))).pixels,
    )


@pytest.mark.parametrize("mode", ["P", "L", "RGB"])
def test_a_pngs_colour_key_becomes_alpha(dehaze, mode):
    image = Image.fromarray(HAZY).convert(mode)
    source = encode_file(image, "png", transparency=image.getpixel((5, 5)))
    alpha = open_image(dehaze(source).content).getchannel("A")
    assert alpha.getpixel((5, 5)) == 0
    assert np.array_equal(alpha, open_image(source).convert("RGBA").getchannel("A"))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("width", "height", "level"), [(1, 1, 200), (3, 1, 99), (64, 48, 0), (64, 48, 255)])
def test_tiny_and_uniform_images_keep_their_size(dehaze, format, width, height, level):
    result = render_image(dehaze(encode_file(np.full((height, width, 3), level, np.uint8), format)).content)
    assert result.shape == (height, width, 3)


@pytest.mark.parametrize("format", ["jpeg", "tiff"])
def test_a_wide_image_is_processed_and_webp_reports_its_size_limit(dehaze, format):
    source = encode_file(create_hazy_scene(300, 20_000), format)
    assert open_image(dehaze(source).content).size == (20_000, 300)
    with pytest.raises(UnsupportedImageError, match="webp holds at most 16,383 pixels a side"):
        dehaze(source, format="webp")


def test_a_conversion_reports_dropped_features(dehaze):
    samples = create_16_bit_scene(4)
    samples[:48, :, 3] = 0
    result = dehaze(encode_with_vips(samples, ".png"), format="jpeg")
    assert result.notes == (
        "not kept in jpeg: bit depth (now 8 bits)",
        "not kept in jpeg: transparency (now on white)",
    )
    assert render_image(result.content)[:40].min() == 255


def test_heic_reports_the_missing_extra(dehaze, monkeypatch):
    source = encode_file(HAZY, "heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnsupportedImageError, match="'heic' extra"):
        dehaze(source)
    with pytest.raises(MissingExtraError, match="'heic' extra"):
        FileOptions("heic")
