"""JPEGs with missing scan data fail; those with only harmless defects decode to the same pixels."""

import re

import numpy as np
import pytest
from PIL import ImageFile

from tests.images.files import FORMATS, encode_file, render_image
from tests.support import create_hazy_scene
from unhaze import images
from unhaze.errors import ImageError, UnsupportedImageError

NOISY = create_hazy_scene(240, 320) + np.random.default_rng(0).integers(0, 12, (240, 320, 3), np.uint8)
END_MARKER = b"\xff\xd9"
JPEGS = {
    "baseline": encode_file(NOISY, "jpeg"),
    "grey": encode_file(NOISY[..., 1], "jpeg", optimize=True),
    "restarts": encode_file(NOISY, "jpeg", restart_marker_rows=1),
    "progressive": encode_file(NOISY, "jpeg", progressive=True),
}
each_jpeg = pytest.mark.parametrize("content", JPEGS.values(), ids=JPEGS)


@pytest.fixture(autouse=True, params=[False, True], ids=["default", "LOAD_TRUNCATED_IMAGES"])
def set_truncation_flag(request, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", request.param)


def find_offsets(content, pattern):
    return [match.start() for match in re.finditer(pattern, content)]


def insert_stray_bytes(content, offset):
    return content[:offset] + b"\x12\x34\0" * 5 + content[offset:]


@each_jpeg
def test_harmless_defects_do_not_change_the_pixels(content):
    variants = [
        content,
        content[:-2],
        content[:-1],
        content[:-2] + bytes(500),
        content + bytes(500),
        content[:-2] + b"\xff\xff" + END_MARKER,
        content.replace(b"JFIF\0\1", b"JFIF\0\7"),
        *(
            insert_stray_bytes(content, offset)
            for offset in find_offsets(content, rb"\xff[\xdb\xc4\xda\xd3\xd9]")
        ),
    ]
    for variant in variants:
        assert np.array_equal(images.to_rgb8(images.decode(variant).pixels), render_image(content))


@each_jpeg
@pytest.mark.parametrize("fraction", [0.2, 0.55, 0.97])
def test_missing_scan_data_is_damage(content, fraction):
    offset = int(fraction * len(content))
    # The stray bytes cause libjpeg's first warning, which is the only one that it reports.
    for start in (content[:offset], insert_stray_bytes(content[:offset], content.index(b"\xff\xdb"))):
        for remainder in (b"", END_MARKER, bytes(len(content)), content[offset + 700 :]):
            with pytest.raises(ImageError, match="damaged"):
                images.decode(start + remainder)


def test_zeros_in_a_sequential_scan_header_are_accepted_and_hide_no_damage():
    content = JPEGS["baseline"]
    offset = content.index(b"\xff\xda") + 11
    modified = content[:offset] + bytes(3) + content[offset + 3 :]
    assert np.array_equal(images.decode(modified).pixels, render_image(content))
    with pytest.raises(ImageError, match="damaged"):
        images.decode(modified[:9000] + END_MARKER)


def test_stray_bytes_before_a_restart_marker_hide_no_truncation():
    content = insert_stray_bytes(JPEGS["restarts"], JPEGS["restarts"].index(b"\xff\xd0"))
    with pytest.raises(ImageError, match="restart markers"):
        images.decode(content[: len(content) // 2] + END_MARKER)


def test_a_progressive_jpeg_that_ends_between_scans_is_damaged():
    content = JPEGS["progressive"]
    scan_offsets = find_offsets(content, b"\xff\xda")
    for truncated in [*(content[:end] for end in scan_offsets[1:]), content[: scan_offsets[2]] + END_MARKER]:
        with pytest.raises(ImageError, match="before its last scan"):
            images.decode(truncated)


def test_scans_past_the_limit_are_refused_by_name():
    content = JPEGS["progressive"]
    last_scan = content[content.rindex(b"\xff\xda") : -2]
    with pytest.raises(UnsupportedImageError, match="limit of 100 scans"):
        images.decode(content[:-2] + 91 * last_scan + END_MARKER)


@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_file_of_any_format_is_damaged(format):
    content = encode_file(NOISY[:96, :128], format)
    with pytest.raises(ImageError, match="damaged"):
        images.decode(content[: len(content) * 2 // 3])


def test_a_png_with_a_changed_byte_is_damaged():
    content = bytearray(encode_file(NOISY, "png", compress_level=0))
    content[5000] ^= 0x40
    with pytest.raises(ImageError, match=r"damaged.*checksum"):
        images.decode(bytes(content))
