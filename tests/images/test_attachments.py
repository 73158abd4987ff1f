"""Data that accompanies the main image: videos, depth maps, gain maps and C2PA manifests."""

import struct

import numpy as np
import pytest
from PIL import Image

from tests.images.files import (
    UNDEFINED,
    build_box,
    build_page,
    build_segment,
    build_tiff,
    encode_file,
    insert_png_chunk,
    open_image,
    read_tags,
    read_tiff_pages,
    render_image,
    run_exiftool,
)
from tests.support import create_hazy_scene

HAZY = create_hazy_scene()
VIDEO = build_box(b"ftyp", b"isom\0\0\0\0isom") + build_box(b"mdat", np.random.default_rng(0).bytes(4000))
DEPTH_MAP = encode_file(HAZY[::2, ::2, 0], "jpeg")
GAIN_MAP = encode_file(HAZY[::4, ::4, 1], "jpeg", xmp=b'<x hdrgm:Version="1.0"/>')
APPLE_GAIN_MAP = encode_file(HAZY[::4, ::4, 1], "jpeg", xmp=b"<HDRGainMap:HDRGainMapVersion/>")
PREVIEW, DISPARITY = 0x010001, 0x020002  # MPF image types
MANIFEST = build_box(b"jumb", build_box(b"jumd", b"c2pa" + bytes(12) + b"\3c2pa\0") + 2 * b"signed hash")


def build_xmp(attributes, elements=""):
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description'
        ' xmlns:GCamera="http://ns.google.com/photos/1.0/camera/"'
        ' xmlns:Container="http://ns.google.com/photos/1.0/container/"'
        ' xmlns:Item="http://ns.google.com/photos/1.0/container/item/"'
        f' xmlns:hdrgm="http://ns.adobe.com/hdr-gain-map/1.0/" {attributes}>{elements}'
        "</rdf:Description></rdf:RDF></x:xmpmeta>"
    ).encode()


def build_directory(**parts):
    items = "".join(
        f'<rdf:li rdf:parseType="Resource"><Container:Item Item:Semantic="{name}" Item:Length="{len(part)}"/>'
        "</rdf:li>"
        for name, part in parts.items()
    )
    return f"<Container:Directory><rdf:Seq>{items}</rdf:Seq></Container:Directory>"


def build_multi_picture_file(pictures, **options):
    """Return a JPEG followed by `pictures`, which are (MPF type, content), with a little-endian index."""
    count, main = 1 + len(pictures), encode_file(HAZY, "jpeg", **options)
    index = struct.pack("<4sLHHHLLHHLLL", b"II*\0", 8, 2, 0xB001, 4, 1, count, 0xB002, 7, 16 * count, 38, 0)
    main_size = len(main) + 8 + len(index) + 16 * count
    index += struct.pack("<LLL4x", 0x030000, main_size, 0)
    offset = main_size - 10
    for picture_type, content in pictures:
        index += struct.pack("<LLL4x", picture_type, len(content), offset)
        offset += len(content)
    return (
        main[:2] + build_segment(0xE2, b"MPF\0" + index) + main[2:] + b"".join(part for _, part in pictures)
    )


def test_a_motion_photo_keeps_its_video_and_depth_map_and_drops_its_gain_map(dehaze):
    directory = build_directory(Primary=b"", GainMap=GAIN_MAP, Depth=DEPTH_MAP, MotionPhoto=VIDEO)
    packet = build_xmp('GCamera:MotionPhoto="1" hdrgm:Version="1.0"', directory)
    result = dehaze(build_multi_picture_file([(0, GAIN_MAP), (0, DEPTH_MAP)], xmp=packet) + VIDEO)
    assert result.notes == ("not kept in jpeg: the gain map",)
    assert result.content.endswith(b"\xff\xd9" + DEPTH_MAP + VIDEO)
    assert GAIN_MAP not in result.content
    expected_directory = build_directory(Primary=b"", Depth=DEPTH_MAP, MotionPhoto=VIDEO)
    assert open_image(result.content).info["xmp"] == build_xmp('GCamera:MotionPhoto="1"', expected_directory)
    assert run_exiftool("-b", "-MPImage2", content=result.content) == DEPTH_MAP
    assert read_tags(result.content)["MPF:NumberOfImages"] == 2


@pytest.mark.parametrize(
    ("picture", "note"),
    [
        ((0, APPLE_GAIN_MAP), "the gain map"),
        ((0x050000, encode_file(HAZY[::3, ::3], "jpeg")), "the gain map"),
        ((DISPARITY, encode_file(HAZY[::-1], "jpeg")), "the pictures after the main one"),
        ((PREVIEW, encode_file(HAZY[::3, ::3], "jpeg")), None),
    ],
    ids=["Apple gain map", "ISO gain map", "stereo", "preview"],
)
def test_pictures_that_depend_on_the_hazy_pixels_are_dropped(dehaze, picture, note):
    alone = dehaze(build_multi_picture_file([picture]))
    assert alone.content == dehaze(encode_file(HAZY, "jpeg")).content
    assert alone.notes == ((f"not kept in jpeg: {note}",) if note else ())
    result = open_image(dehaze(build_multi_picture_file([picture, (0, DEPTH_MAP)])).content)
    result.seek(1)
    assert (result.n_frames, result.tobytes()) == (2, open_image(DEPTH_MAP).tobytes())


@pytest.mark.parametrize(
    "trailer", [VIDEO, DEPTH_MAP, b"\xff\xd8\xff\0 not a JPEG", b"SEFH\1\0SEFT"], ids=len
)
def test_any_trailer_is_kept_or_its_loss_is_noted(dehaze, trailer):
    source = encode_file(HAZY, "jpeg", xmp=build_xmp('GCamera:MicroVideo="1"')) + trailer
    result = dehaze(source)
    assert result.content.endswith(b"\xff\xd9" + trailer)
    assert (b"MicroVideo" in result.content, result.notes) == (True, ())
    for options in [{"format": "webp"}, {"strip_metadata": True}]:
        result = dehaze(source, **options)
        assert trailer not in result.content and b"MicroVideo" not in result.content
        assert ("video" if trailer == VIDEO else "after the JPEG's end") in result.notes[0]


def embed_manifest(format):
    content = encode_file(HAZY, format)
    if format == "jpeg":  # in two segments, beside a JUMBF box of another kind
        parts = [b"JP\0\5\0\0\0\1" + MANIFEST[:-11], b"JP\0\5\0\0\0\2" + MANIFEST[:8] + MANIFEST[-11:]]
        parts.append(b"JP\0\6\0\0\0\1" + build_box(b"jumb", b"unrelated box"))
        return encode_file(HAZY, "jpeg", extra=b"".join(build_segment(0xEB, part) for part in parts))
    if format == "png":
        return insert_png_chunk(content, b"caBX", MANIFEST)
    if format == "webp":
        body = content[8:] + b"C2PA" + struct.pack("<L", len(MANIFEST)) + MANIFEST
        return b"RIFF" + struct.pack("<L", len(body)) + body
    if format == "tiff":
        return build_tiff([build_page(content, {52545: (UNDEFINED, MANIFEST)})])
    return content + build_box(b"uuid", bytes.fromhex("d8fec3d61b0e483c92975828877ec481") + MANIFEST)


@pytest.mark.parametrize("format", ["jpeg", "png", "webp", "tiff", "avif", "heic"])
@pytest.mark.parametrize("target", [None, "png"])
def test_a_c2pa_manifest_is_dropped_with_a_note(dehaze, format, target):
    result = dehaze(embed_manifest(format), format=target)
    assert b"signed hash" not in result.content and b"c2pa" not in result.content
    assert sum("C2PA" in note for note in result.notes) == 1
    assert (b"unrelated box" in result.content) == (format == "jpeg" and not target)


def test_a_c2pa_manifest_in_its_own_tiff_directory_is_not_a_page(dehaze):
    [page] = read_tiff_pages(encode_file(HAZY, "tiff"))
    result = dehaze(build_tiff([page, page | {"tags": {52545: {"datatype": UNDEFINED, "data": MANIFEST}}}]))
    assert "C2PA" in result.notes[0]
    assert np.array_equal(render_image(result.content), render_image(dehaze(build_tiff([page])).content))


def test_the_url_of_a_remote_c2pa_manifest_is_dropped(dehaze):
    packet = build_xmp('dcterms:provenance="https://example.invalid/manifest.c2pa" kept="1"')
    result = dehaze(encode_file(Image.fromarray(HAZY), "jpeg", xmp=packet))
    assert open_image(result.content).info["xmp"] == build_xmp('kept="1"')
    assert "C2PA" in result.notes[0]
