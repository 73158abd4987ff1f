"""Tags and profiles, written and read by ExifTool."""

import io

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from tests.images.files import (
    FORMATS,
    WITH_METADATA,
    build_canon_exif,
    build_segment,
    compute_psnr,
    create_16_bit_scene,
    encode_file,
    encode_with_vips,
    load_profile,
    open_image,
    read_tags,
    render_image,
    run_exiftool,
)
from tests.support import create_hazy_scene
from unhaze import images
from unhaze.images.codecs.photoshop import build_resource
from unhaze.media.process import process_bytes
from unhaze.options import DehazeOptions, FileOptions

HAZY = create_hazy_scene()
EXIF = {"EXIF:GPSLatitude": 47.25, "EXIF:GPSLongitude": 8.5, "EXIF:GPSAltitude": 512, "EXIF:FocalLength": 8.8}
DPI = {"EXIF:XResolution": 300, "EXIF:YResolution": 300, "EXIF:ResolutionUnit": 2}
XMP = {"XMP:GimbalPitchDegree": -89.9, "XMP:Title": "Zürich, im Nebel"}
IPTC = {"IPTC:Keywords": "survey", "IPTC:City": "Bern"}
MAKER_NOTE = {"MakerNotes:OwnerName": "The maker note's owner"}
# How each orientation's file stores the upright picture.
STORAGE_TRANSFORMS = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def build_assignments(values):
    return [f"-{name}#={value}" for name, value in values.items()]


def check_tags(content, expected):
    found = read_tags(content)
    return {name: found.get(name) for name in expected} == expected or pytest.fail(f"{expected} in {found}")


@pytest.fixture(scope="module")
def camera_jpeg(tmp_path_factory):
    thumbnail = tmp_path_factory.mktemp("exif") / "thumbnail.jpg"
    thumbnail.write_bytes(encode_file(HAZY, "jpeg"))
    changes = [*build_assignments(EXIF | DPI | XMP | IPTC), f"-ThumbnailImage<={thumbnail}"]
    return run_exiftool(*changes, content=encode_file(HAZY, "jpeg", exif=build_canon_exif(), dpi=(300, 300)))


@pytest.fixture(scope="module")
def add_tags(camera_jpeg, tmp_path_factory):
    """Returns a function that copies the tags of `camera_jpeg` into a file."""
    master = tmp_path_factory.mktemp("exif") / "master.jpg"
    master.write_bytes(camera_jpeg)
    copied = ["-tagsFromFile", master, "-exif:all", "-xmp:all", "-iptc:all", "-MakerNotes", "-ThumbnailImage"]
    return lambda content: run_exiftool(*copied, content=content)


def get_expected_tags(format):
    return EXIF | DPI | XMP | (IPTC if format in ("jpeg", "png", "tiff") else {})


@pytest.mark.parametrize("kind", [*WITH_METADATA, "png 16", "tiff 16", "avif 10"])
def test_tags_are_kept_and_can_be_stripped(dehaze, add_tags, kind):
    format, _, bits = kind.partition(" ")
    plain = (
        encode_with_vips(create_16_bit_scene(), f".{format}", bitdepth=int(bits) * (format != "tiff"))
        if bits
        else encode_file(HAZY, format)
    )
    source = add_tags(plain)
    assert check_tags(source, get_expected_tags(format) | MAKER_NOTE)
    assert check_tags(
        dehaze(source).content, get_expected_tags(format) | (MAKER_NOTE if format != "tiff" else {})
    )
    stripped = dehaze(source, strip_metadata=True).content
    assert not read_tags(stripped).keys() & (get_expected_tags(format) | MAKER_NOTE)
    assert not any(word in stripped for word in (b"Canon", b"Gimbal", b"survey"))


@pytest.mark.parametrize("format", WITH_METADATA[1:])
def test_a_conversion_keeps_tags_or_reports_their_loss(dehaze, camera_jpeg, format):
    if format == "heic":
        pytest.importorskip("pillow_heif")
    result = dehaze(camera_jpeg, format=format)
    moved = any("maker note" in note for note in result.notes)
    assert moved == (format == "tiff")
    assert check_tags(result.content, get_expected_tags(format) | ({} if moved else MAKER_NOTE))
    assert (f"not kept in {format}: IPTC" in result.notes) == (format not in ("png", "tiff"))
    assert check_tags(dehaze(result.content, format="jpeg").content, EXIF | DPI | XMP)


def test_iptc_is_converted_from_tiff_to_jpeg(dehaze, add_tags):
    assert check_tags(dehaze(add_tags(encode_file(HAZY, "tiff")), format="jpeg").content, IPTC)


def test_bmp_reports_each_dropped_block(dehaze, camera_jpeg):
    lost = [note.removeprefix("not kept in bmp: ") for note in dehaze(camera_jpeg, format="bmp").notes]
    assert lost[:3] == ["EXIF", "XMP", "IPTC"]


def test_a_jpegs_exif_changes_in_its_thumbnail_alone(dehaze, camera_jpeg):
    result = dehaze(camera_jpeg).content
    old = run_exiftool("-b", "-ThumbnailImage", content=camera_jpeg)
    new = run_exiftool("-b", "-ThumbnailImage", content=result)
    assert open_image(result).info["exif"] == open_image(camera_jpeg).info["exif"].replace(old, new)
    assert compute_psnr(render_image(new), render_image(result)) > compute_psnr(render_image(new), HAZY) + 5
    assert not [name for name in read_tags(result) if "Warning" in name]


@pytest.mark.parametrize("format", ["png", "webp", "tiff", "avif"])
def test_a_conversion_replaces_the_thumbnail(dehaze, camera_jpeg, format):
    assert encode_file(HAZY, "jpeg")[-500:] in camera_jpeg
    assert encode_file(HAZY, "jpeg")[-500:] not in dehaze(camera_jpeg, format=format).content


def test_jpeg_previews_are_dropped_and_other_segments_are_kept(dehaze):
    path = build_resource(0x07D0, b"a clipping path")
    extra = [
        build_segment(0xED, b"Photoshop 3.0\0" + build_resource(0x040C, b"stale one") + path),
        build_segment(0xE0, b"JFXX\0\x10stale two"),
        build_segment(0xE4, b"a drone's thermal calibration"),
    ]
    packet = b"<x><xmp:Thumbnails>stale three</xmp:Thumbnails><kept/></x>"
    result = dehaze(encode_file(HAZY, "jpeg", extra=b"".join(extra), xmp=packet, comment="a comment")).content
    assert b"stale" not in result
    assert all(part in result for part in (path, extra[2], b"<x><kept/></x>", b"a comment"))


@pytest.mark.parametrize(
    ("format", "target"), [("jpeg", None), ("png", None), ("png", "jpeg"), ("webp", "tiff")]
)
def test_xmp_beyond_64_kb_is_kept(dehaze, format, target):
    long = {"XMP:Description": "haze " * 20_000 + "end"}
    source = run_exiftool(*build_assignments(long | XMP), content=encode_file(HAZY, format))
    assert check_tags(dehaze(source, format=target).content, long | XMP)


@pytest.mark.parametrize("format", ["jpeg", "png", "tiff", "bmp"])
@pytest.mark.parametrize("target", [None, "jpeg", "png", "tiff", "bmp"])
def test_dpi_is_kept(dehaze, format, target):
    result = dehaze(encode_file(HAZY, format, dpi=(300, 600)), format=target)
    assert [float(dpi) for dpi in open_image(result.content).info["dpi"]] == pytest.approx(
        [300, 600], abs=0.1
    )


def test_dpi_moves_into_exif_where_it_has_no_field(dehaze):
    assert check_tags(dehaze(encode_file(HAZY, "jpeg", dpi=(300, 300)), format="webp").content, DPI)


@pytest.mark.parametrize("is_16_bit", [False, True])
def test_a_pngs_text_and_colour_chunks_are_kept(dehaze, is_16_bit):
    plain = encode_with_vips(create_16_bit_scene(), ".png") if is_16_bit else encode_file(HAZY, "png")
    source = run_exiftool("-PNG:Comment=snow ☃", "-PNG:Gamma=1.8", content=plain)
    assert check_tags(
        dehaze(source).content, {name: read_tags(source)[name] for name in ("PNG:Comment", "PNG:Gamma")}
    )
    notes = dehaze(source, format="tiff").notes
    assert notes == ("not kept in tiff: PNG text", "not kept in tiff: PNG colour space")


def test_exif_in_a_png_raw_profile_is_parsed(dehaze):
    exif, chunks = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 6
    chunks.add_text("Raw profile type exif", f"\nexif\n{len(exif.tobytes()):8}\n{exif.tobytes().hex()}\n")
    assert render_image(dehaze(encode_file(HAZY, "png", pnginfo=chunks), format="jpeg").content).shape == (
        128,
        96,
        3,
    )


@pytest.mark.parametrize("target", [None, "png", "tiff", "webp"])
def test_a_damaged_exif_block_does_not_fail_the_photo(dehaze, target):
    source = encode_file(HAZY, "jpeg", exif=b"Exif\0\0not a directory at all")
    assert open_image(dehaze(source, format=target).content).size == (128, 96)


def encode_with_orientation(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode_file(
        np.ascontiguousarray(STORAGE_TRANSFORMS[orientation](HAZY)), format, exif=exif.tobytes()
    )


@pytest.mark.parametrize("format", WITH_METADATA)
@pytest.mark.parametrize("orientation", STORAGE_TRANSFORMS)
def test_each_orientation_is_decoded_and_displayed_upright(engine, dehaze, format, orientation):
    source = encode_with_orientation(format, orientation)
    seen = images.decode(source).pixels
    assert compute_psnr(seen, HAZY) > 30
    for options in [{}, {"strip_metadata": True}, {"format": "bmp"}, {"format": "tiff"}, {"format": "jpeg"}]:
        assert (
            compute_psnr(render_image(dehaze(source, **options).content), engine.dehaze(seen).pixels) > 25
        ), options


def test_the_stored_orientation_changes_only_on_conversion(dehaze):
    sizes = ["-ExifImageWidth=96", "-ExifImageHeight=128", "-XMP-tiff:Orientation#=6"]
    source = run_exiftool(*sizes, content=encode_with_orientation("jpeg", 6))
    names = ["EXIF:Orientation", "XMP:Orientation", "EXIF:ExifImageWidth", "Composite:ImageSize"]
    assert check_tags(dehaze(source).content, dict(zip(names, [6, 6, 96, "96 128"], strict=True)))
    assert check_tags(
        dehaze(source, format="webp").content, dict(zip(names, [1, 1, 128, "128 96"], strict=True))
    )


@pytest.mark.parametrize("format", WITH_METADATA)
@pytest.mark.parametrize("options", [{}, {"strip_metadata": True}, {"format": "png"}])
def test_a_wide_gamut_profile_is_kept_and_its_colours_are_not_clipped(engine, dehaze, format, options):
    source = encode_file(HAZY, format, icc_profile=load_profile("p3"))
    result = dehaze(source, **options).content
    assert run_exiftool("-b", "-ICC_Profile", content=result) == load_profile("p3")
    assert np.array_equal(
        render_image(result), render_image(dehaze(encode_file(HAZY, format), **options).content)
    )


@pytest.mark.parametrize(("name", "format"), [("sgrey", "bmp"), ("sgrey", "webp")])
def test_colours_become_srgb_if_the_format_cannot_store_their_profile(engine, name, format):
    image = Image.fromarray(HAZY).convert("L" if name == "sgrey" else "RGB")
    options = FileOptions(format, quality=100)
    result = process_bytes(
        engine, encode_file(image, "png", icc_profile=load_profile(name)), DehazeOptions(strength=0), options
    )
    srgb = ImageCms.createProfile("sRGB")
    expected = ImageCms.profileToProfile(image, io.BytesIO(load_profile(name)), srgb, outputMode="RGB")
    assert np.array_equal(render_image(result.content), expected)
    assert result.notes == (f"not kept in {format}: the ICC profile (now sRGB)",)


def test_a_heics_hdr_colour_space_is_kept(dehaze):
    codes = {"color_primaries": 9, "transfer_characteristics": 18, "matrix_coefficients": 9}
    source = encode_file(HAZY, "heic", full_range_flag=1, **codes)
    assert open_image(dehaze(source).content).info["nclx_profile"].items() >= codes.items()
    assert dehaze(source, format="jpeg").notes == ("not kept in jpeg: the wide gamut or HDR",)


@pytest.mark.parametrize("format", FORMATS)
def test_encoding_adds_no_metadata(format):
    if format == "heic":
        pytest.importorskip("pillow_heif")
    properties = images.decode(images.encode_pixels(create_16_bit_scene(), format)).properties
    assert (properties.metadata, properties.profile) == (images.Metadata(), b"")
