"""What cannot be preserved is refused, with its cause."""

import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.images.files import (
    FORMATS,
    LONG,
    SHORT,
    build_page,
    build_tiff,
    create_16_bit_scene,
    encode_file,
    encode_with_vips,
    read_tiff_pages,
)
from tests.support import create_hazy_scene
from unhaze import images
from unhaze.errors import ImageError, ImageTooLargeError, UnsupportedImageError

HAZY = create_hazy_scene()
TIFF = encode_file(HAZY, "tiff")


def build_raw_tiff(model):
    preview = build_page(TIFF, {254: (LONG, [1])})
    sensor = build_page(encode_with_vips(create_16_bit_scene(1), ".tif"), {262: (SHORT, [model])})
    preview["tags"][330] = {"datatype": 13, "ifds": [[sensor]]}
    return build_tiff([preview])


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (build_tiff([build_page(TIFF, {50706: (1, [1, 4, 0, 0])})]), "dng.tif"),
        (build_raw_tiff(32803), "nef.tif"),
        (build_raw_tiff(1), "other.tif"),
        (b"FUJIFILMCCD-RAW " + encode_file(HAZY, "jpeg"), "DSCF0001.RAF"),
        (TIFF, "unmarked.erf"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_camera_raw_is_refused(content, name):
    with pytest.raises(UnsupportedImageError, match="camera RAW"):
        images.decode(content, name=name)


@pytest.mark.parametrize(
    ("format", "cause"),
    [*((format, "animation") for format in ("png", "webp", "avif")), ("tiff", "multi-page")],
)
def test_a_multi_frame_file_is_refused(format, cause):
    content = encode_file(HAZY, format, save_all=True, append_images=[Image.fromarray(255 - HAZY)])
    with pytest.raises(UnsupportedImageError, match=f"{cause}.* its 2 "):
        images.decode(content)


def test_a_heic_burst_is_refused(tmp_path):
    burst = pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(HAZY))
    burst.add_from_pillow(Image.fromarray(255 - HAZY))
    burst.save(tmp_path / "burst.heic")
    with pytest.raises(UnsupportedImageError, match="burst"):
        images.decode((tmp_path / "burst.heic").read_bytes())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>', "not an image"),
        (encode_file(HAZY, "gif"), "GIF is not supported"),
        (encode_file(HAZY, "gif", save_all=True, append_images=[Image.fromarray(255 - HAZY)]), "GIF is not"),
        (encode_file(HAZY, "jpeg2000"), "JPEG 2000 is not supported"),
        (encode_file(HAZY[..., 0].astype(np.int32), "tiff"), "int32 samples"),
        (encode_file(HAZY, "jpeg").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"), "12-bit JPEG"),
        (build_tiff([build_page(TIFF, {262: (SHORT, [8])})]), "colour model"),
        (build_tiff([build_page(TIFF, {259: (SHORT, [34712])})]), "JPEG 2000 compression"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_with_their_cause(content, cause):
    with pytest.raises(UnsupportedImageError, match=cause):
        images.decode(content)


def test_tiff_directories_in_a_loop_are_refused():
    page = read_tiff_pages(TIFF)[0]
    link = page["offset"] + 2 + 12 * page["tagcount"]
    with pytest.raises(ImageError, match="loop"):
        images.decode(TIFF[:link] + struct.pack("<L", page["offset"]) + TIFF[link + 4 :])


def test_a_loop_of_sub_directories_is_refused():
    page = read_tiff_pages(TIFF)[0]
    content = build_tiff([page | {"tags": page["tags"] | {330: {"datatype": 13, "ifds": [[page]]}}}])
    [[sub_page]] = read_tiff_pages(content)[0]["tags"][330]["ifds"]
    link = sub_page["offset"] + 2 + 12 * sub_page["tagcount"]
    with pytest.raises(ImageError, match="loop"):
        images.decode(content[:link] + struct.pack("<L", sub_page["offset"]) + content[link + 4 :])


FILE_BUILDERS = {
    **{format: lambda format=format: encode_file(HAZY, format) for format in FORMATS},
    "progressive": lambda: encode_file(HAZY, "jpeg", progressive=True),
    "png 16": lambda: encode_with_vips(create_16_bit_scene(), ".png"),
    "tiled": lambda: build_tiff(
        read_tiff_pages(encode_with_vips(HAZY, ".tif", tile=True, compression="lzw")), ifdsFirst=True
    ),
}


@pytest.mark.parametrize("kind", FILE_BUILDERS)
@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.97])
def test_a_truncated_file_is_refused(kind, fraction):
    content = FILE_BUILDERS[kind]()
    with pytest.raises(ImageError, match=r"damaged|cut short"):
        images.decode(content[: int(fraction * len(content))])


@pytest.mark.parametrize("kind", FILE_BUILDERS)
def test_a_mutated_file_decodes_or_raises_image_error(kind):
    intact = FILE_BUILDERS[kind]()

    @given(st.dictionaries(st.integers(0, 400), st.integers(0, 255), min_size=1, max_size=4))
    def check_mutation(changes):
        content = bytearray(intact)
        for index, value in changes.items():
            content[index] = value
        try:
            photo = images.decode(bytes(content), max_pixels=1_000_000)
            written = images.encode(images.convert(photo, "tiff"))
        except ImageError as error:
            assert str(error)
        else:
            assert np.array_equal(images.decode(written).pixels, photo.pixels)

    check_mutation()


@pytest.mark.parametrize("format", FORMATS)
def test_the_pixel_limit_is_exact(format):
    assert images.decode(encode_file(HAZY, format), 96 * 128).pixels.shape == HAZY.shape
    with pytest.raises(ImageTooLargeError, match=r"128 x 96 .* limit of 12,287"):
        images.decode(encode_file(HAZY, format), 96 * 128 - 1)


def build_oversized_file(format, side):
    """A small file whose header says that it is `side` pixels square."""
    content = encode_file(HAZY, format)
    if format == "jpeg":
        return content.replace(struct.pack(">BHH", 8, 96, 128), struct.pack(">BHH", 8, side, side), 1)
    if format == "png":
        header = b"IHDR" + struct.pack(">LL", side, side) + content[24:29]
        return content[:12] + header + struct.pack(">L", zlib.crc32(header)) + content[33:]
    if format == "bmp":
        return content[:18] + struct.pack("<LL", side, side) + content[26:]
    return build_tiff([build_page(content, {256: (LONG, [side]), 257: (LONG, [side])})])


def test_huge_files_are_refused_without_being_allocated(tmp_path):
    for format in ("jpeg", "png", "bmp", "tiff"):
        (tmp_path / format).write_bytes(build_oversized_file(format, 30_000))
    script = """
import pathlib, sys
from unhaze import errors, images
for file in pathlib.Path(sys.argv[1]).iterdir():
    try:
        images.decode(file.read_bytes())
    except errors.ImageTooLargeError:
        print("refused")
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
    *results, peak_kilobytes = subprocess.check_output([sys.executable, "-c", script, tmp_path]).split()
    assert results == [b"refused"] * 4
    assert int(peak_kilobytes) < 300_000


def test_pillows_pixel_limit_is_ignored_and_restored(monkeypatch):
    files = [encode_file(HAZY, format) for format in FORMATS[:-1]]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert {images.decode(content).pixels.shape for content in files} == {HAZY.shape}
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.parametrize(
    "name", ["Thumbs.db", ".DS_Store", "a/._x.jpg", "x.jpg.xmp", "x.AAE", "x.tfw", "jpg"]
)
def test_sidecars_are_not_images(name):
    assert not images.is_image_name(name)
