"""Metadata that is invalid, repeated or large, and its removal without encoding the pixels again."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from tests.images.files import (
    ASCII,
    FORMATS,
    LONG,
    SHORT,
    WITH_METADATA,
    build_canon_exif,
    build_page,
    build_tiff,
    create_16_bit_scene,
    encode_file,
    encode_with_vips,
    insert_png_chunk,
    load_profile,
    open_image,
    read_tags,
    read_tiff_pages,
    render_image,
)
from tests.support import create_hazy_scene
from unhaze import images
from unhaze.errors import UnsupportedImageError
from unhaze.media.process import process_bytes
from unhaze.options import DehazeOptions, FileOptions

HAZY = create_hazy_scene()
MODEL, COPYRIGHT, ORIENTATION = 0x0110, 0x8298, 0x0112
INVALID_ENTRIES = {
    "value past the end": (0x010E, ASCII, 500, 70_000),
    "unknown type": (0x0131, 99, 1, 0),
    "orientation as a fraction": (ORIENTATION, 5, 1, 8),
    "EXIF pointer past the end": (0x8769, LONG, 1, 2**31),
    "GPS pointer to its own directory": (0x8825, LONG, 1, 8),
    "GPS pointer as text": (0x8825, ASCII, 2, 0x31000000),
    "repeated tag": (MODEL, ASCII, 2, 0x31000000),
}


def build_exif(*entries):
    """Return a big-endian block with `entries` between two valid ones."""
    entries = [(MODEL, ASCII, 3, int.from_bytes(b"X1\0\0")), *entries]
    entries.append((COPYRIGHT, ASCII, 4, int.from_bytes(b"CC0\0")))
    table = b"".join(struct.pack(">HHLL", *entry) for entry in entries)
    return b"MM\0*" + struct.pack(">LH", 8, len(entries)) + table + bytes(4)


def embed_exif(format, block):
    if format == "png":
        return insert_png_chunk(encode_file(HAZY, "png"), b"eXIf", block)
    return encode_file(HAZY, format, exif=b"Exif\0\0" + block)


def convert_file(content, format):
    photo = images.convert(images.decode(content), format)
    return images.encode(photo), photo.dropped_features


@pytest.mark.parametrize("entry", INVALID_ENTRIES.values(), ids=INVALID_ENTRIES)
@pytest.mark.parametrize("target", WITH_METADATA)
def test_a_conversion_drops_only_the_invalid_exif_entry(entry, target):
    if target == "heic":
        pytest.importorskip("pillow_heif")
    source = embed_exif("png" if target == "jpeg" else "jpeg", build_exif(entry))
    content, dropped_features = convert_file(source, target)
    assert dropped_features == (f"the invalid EXIF entry 0x{entry[0]:04X}",)
    tags = open_image(content).getexif()
    assert (tags[MODEL], tags[COPYRIGHT]) == ("X1", "CC0")


@pytest.mark.parametrize("format", ["jpeg", "png", "webp"])
def test_an_invalid_entry_stays_in_its_own_format_and_hides_no_orientation(format):
    block = build_exif(INVALID_ENTRIES["value past the end"], (ORIENTATION, SHORT, 1, 6 << 16))
    assert images.decode(embed_exif(format, block)).pixels.shape == (128, 96, 3)
    content, dropped_features = convert_file(embed_exif(format, block), format)
    assert (block in content, dropped_features) == (True, ())


@settings(max_examples=300, phases=[Phase.generate])  # shrinking a failure takes minutes
@given(
    st.lists(
        st.tuples(
            st.sampled_from([0x010E, 0x0112, 0x011A, 0x011B, 0x0128, 0x014A, 0x0190, 0x8769, 0x8825, 0xA005]),
            st.integers(0, 14),
            st.integers(0, 5),
            st.integers(0, 90) | st.integers(0, 2**32 - 1),
        ),
        max_size=4,
    ),
    st.sampled_from(["jpeg", "png", "tiff", "webp"]),
)
def test_no_exif_entry_fails_a_conversion(entries, target):
    content, _ = convert_file(embed_exif("png", build_exif(*entries)), target)
    assert b"CC0" in content and images.decode(content).pixels.size == HAZY.size


def test_a_tiff_tag_outside_the_file_is_dropped_with_a_note():
    content = encode_file(HAZY, "tiff", tiffinfo={270: "a description", MODEL: "X1"})
    offset = read_tiff_pages(content)[0]["tags"][270]["datapos"]
    result, dropped_features = convert_file(content[:offset] + b"\xff" * 4 + content[offset + 4 :], "tiff")
    assert dropped_features == ("the invalid EXIF entry 0x010E",)
    assert open_image(result).getexif()[MODEL] == "X1"
    assert np.array_equal(render_image(result), HAZY)


def test_tiff_tags_past_the_limit_are_refused_by_name():
    def build_tagged_tiff(tag_count):
        tags = dict.fromkeys(range(55_000, 55_000 + tag_count), (SHORT, [1]))
        return build_tiff([build_page(encode_file(HAZY, "tiff"), tags)])

    assert np.array_equal(images.decode(build_tagged_tiff(4000)).pixels, HAZY)
    with pytest.raises(UnsupportedImageError, match=r"5,0\d\d tags, over the limit of 4,096"):
        images.decode(build_tagged_tiff(5000))


@pytest.mark.parametrize(
    "source", [encode_file(HAZY, "png"), encode_with_vips(create_16_bit_scene(), ".png")], ids=["8", "16"]
)
def test_png_texts_are_kept_in_order_whatever_their_keys_and_size(source):
    chunks = [
        (b"tEXt", b"Author\0first"),
        (b"iTXt", b"Author\0\0\0de\0Autor\0zweiter"),
        (b"zTXt", b"Author\0\0" + zlib.compress(bytes(100 * 2**20), 1)),
        (b"tEXt", b"exif\0not a block"),
        (b"tEXt", b"Raw profile type exif\0\nexif\n 2\nnot hex\n"),
        (b"tEXt", b"workflow\0" + b"{}" * 2**20),
    ]
    for chunk in chunks:
        source = insert_png_chunk(source, *chunk)
    content, dropped_features = convert_file(source, "png")
    offsets = [content.index(b"".join(chunk)) for chunk in chunks]
    assert (offsets, dropped_features) == (sorted(offsets), ())


@pytest.mark.parametrize(
    ("chunk_type", "prefix", "key"),
    [(b"iCCP", b"name\0\0", "icc_profile"), (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0", "xmp")],
)
def test_a_large_png_block_is_kept_up_to_the_limit(monkeypatch, chunk_type, prefix, key):
    def build_png(block):
        return insert_png_chunk(encode_file(HAZY, "png"), chunk_type, prefix + zlib.compress(block, 1))

    content, _ = convert_file(build_png(b"block " * 2**19), "png")
    with pytest.raises(UnsupportedImageError, match="limit of 64 MiB"):
        images.decode(build_png(bytes(65 * 2**20)))
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 2**22)
    assert open_image(content).info[key] == b"block " * 2**19


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("format", [*FORMATS, "jpeg tiff"])
def test_stripping_metadata_keeps_the_pixels_and_the_profile(format, orientation):
    exif = Image.Exif()
    exif.update({ORIENTATION: orientation, MODEL: "secret camera"})
    options = {"exif": exif.tobytes(), "xmp": b"<secret/>", "icc_profile": load_profile("p3")}
    if format == "jpeg tiff":
        source = encode_file(HAZY, "tiff", compression="jpeg", **options)
    else:
        source = encode_file(HAZY, format, comment="secret", **options)
    photo = images.decode(source)
    content, dropped_features = images.copy_without_metadata(source, photo)
    assert (b"secret" in content, dropped_features) == (False, ())
    assert np.array_equal(render_image(content), render_image(source))
    assert images.decode(content).properties.profile == photo.properties.profile


def test_stripping_a_jpeg_copies_its_scans_and_notes_its_trailer():
    plain = encode_file(Image.fromarray(HAZY).convert("CMYK"), "jpeg", progressive=True)
    source = encode_file(
        Image.fromarray(HAZY).convert("CMYK"), "jpeg", progressive=True, exif=build_canon_exif()
    )
    content, dropped_features = images.copy_without_metadata(
        source + b"ftyp", images.decode(source + b"ftyp")
    )
    assert (content, dropped_features) == (plain, ("the motion photo's video",))
    assert "EXIF:Make" not in read_tags(content)


@pytest.mark.parametrize(("declared", "expected"), [(4095, 4095), (1023, None), (3900, None), (65535, None)])
def test_a_tiff_declares_its_white_level(declared, expected):
    source = encode_with_vips(create_16_bit_scene(top=4095), ".tif")
    photo = images.decode(build_tiff([build_page(source, {281: (SHORT, [declared] * 3)})]))
    assert photo.white_level == images.decode(images.encode(photo)).white_level == expected


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ('<x GPano:ProjectionType="equirectangular"/>', True),
        ("<GPano:ProjectionType>cylindrical</GPano:ProjectionType>", True),
        (
            "<x GPano:ProjectionType='equirectangular' GPano:FullPanoWidthPixels='900'"
            " GPano:CroppedAreaImageWidthPixels='400'/>",
            False,
        ),
        ("<x/>", False),
    ],
)
def test_only_a_full_circle_is_a_panorama(properties, expected):
    assert images.decode(encode_file(HAZY, "jpeg", xmp=properties.encode())).is_panorama == expected


def test_stripping_a_clear_jpeg_does_not_encode_it_again(engine):
    source = encode_file(HAZY, "jpeg", quality=60, exif=build_canon_exif())
    result = process_bytes(engine, source, DehazeOptions(strength=0), FileOptions(strip_metadata=True))
    assert result.content == encode_file(HAZY, "jpeg", quality=60)
