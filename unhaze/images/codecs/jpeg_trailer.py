"""The data after a JPEG's end marker: a motion photo's video, a depth map, a gain map or a preview.

Images are indexed by a Multi-Picture Format (MPF, CIPA DC-007) segment, whose offsets are rewritten. Google's
XMP directory and Samsung's footer locate their parts from the end of the file, so they stay valid.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from unhaze.errors import ImageError
from unhaze.images import xmp
from unhaze.images.codecs.jpeg_metadata import GAIN_MAP_PREFIX, MPF_PREFIX
from unhaze.images.codecs.jpeg_stream import APP2, SOI, JpegStream, Segment, pack_segments, parse_stream
from unhaze.images.photo import GAIN_MAP, MOTION_VIDEO

_MAX_IMAGES = 64
_MP_VERSION_TAG, _MP_COUNT_TAG, _MP_ENTRY_TAG = 0xB000, 0xB001, 0xB002
_PREVIEW_CLASS, _MULTI_FRAME_CLASS, _GAIN_MAP_CLASS = 1, 2, 5  # bits 16 to 19 of an entry's attributes
_PRIMARY_ATTRIBUTES = 0x20030000  # the representative image, of type "baseline primary"
_GAIN_MAP_MARKERS = (b"hdrgm:", b"hdrgainmap", GAIN_MAP_PREFIX)  # Adobe and Google, Apple, ISO


class _Image(NamedTuple):
    start: int
    size: int
    attributes: int | None
    """From the image's MPF entry, if it has one."""


@dataclass(frozen=True)
class Trailer:
    content: bytes
    indexed_images: list[_Image]
    """With `start` relative to `content`."""

    def describe_content(self) -> str:
        return MOTION_VIDEO if b"ftyp" in self.content else "the depth map or other data after the JPEG's end"


def read_trailer(
    content: bytes, stream: JpegStream, packet: bytes
) -> tuple[Trailer | None, bytes, list[str]]:
    """Return the appended data that stays valid, the updated XMP `packet`, and the dropped features."""
    kept, kept_images = bytearray(), []
    dropped_features, dropped_indices = [], set()
    position = stream.end
    for index, image in enumerate(_list_images(content, stream), 1):
        kept += content[position : image.start]
        position = image.start + image.size
        image_class = (image.attributes or 0) >> 16 & 0x0F
        if image_class == _PREVIEW_CLASS:
            continue
        if image_class == _GAIN_MAP_CLASS or _is_gain_map(content[image.start : position], index, packet):
            dropped_features.append(GAIN_MAP)
            dropped_indices.add(index)
        elif image_class == _MULTI_FRAME_CLASS:  # a second view of the scene, which would stay hazy
            dropped_features.append("the pictures after the main one")
        else:
            if image.attributes is not None:
                kept_images.append(image._replace(start=len(kept)))
            kept += content[image.start : position]
    kept += content[position:]
    if not kept.strip(b"\0\xff\r\n"):  # only padding
        return None, packet, dropped_features
    return (
        Trailer(bytes(kept), kept_images),
        xmp.update_container_items(packet, dropped_indices),
        dropped_features,
    )


def append_trailer(jpeg: bytes, trailer: Trailer) -> bytes:
    """Return `jpeg` followed by the trailer, with an MPF segment if the source indexed any of its images."""
    if not trailer.indexed_images:
        return jpeg + trailer.content
    segment = next(segment for segment in parse_stream(jpeg).segments if not segment.is_metadata)
    position = segment.offset - 4
    image_count = 1 + len(trailer.indexed_images)
    directory = struct.pack(
        ">4sLH HHL4s HHLL HHLL L",
        *(b"MM\0*", 8, 3),
        *(_MP_VERSION_TAG, 7, 4, b"0100"),
        *(_MP_COUNT_TAG, 4, 1, image_count),
        *(_MP_ENTRY_TAG, 7, 16 * image_count, 50),
        0,
    )
    primary_size = len(jpeg) + 8 + len(directory) + 16 * image_count
    origin = position + 8  # offsets count from the byte order mark
    entries = [(_PRIMARY_ATTRIBUTES, primary_size, 0)]
    entries += [
        (attributes or 0, size, primary_size + start - origin)
        for start, size, attributes in trailer.indexed_images
    ]
    payload = MPF_PREFIX + directory + b"".join(struct.pack(">LLL4x", *entry) for entry in entries)
    return b"".join(
        [jpeg[:position], pack_segments([Segment(APP2, payload)]), jpeg[position:], trailer.content]
    )


def _list_images(content: bytes, stream: JpegStream) -> list[_Image]:
    """Return the JPEG images that the MPF segment indexes or that directly follow another image."""
    entries = {start: attributes for start, attributes in _read_mpf_entries(stream) if start >= stream.end}
    images: list[_Image] = []
    position = stream.end
    while len(images) < _MAX_IMAGES:
        candidates = [position, *sorted(start for start in entries if start > position)]
        start = next((start for start in candidates if content.startswith(SOI + b"\xff", start)), None)
        if start is None:
            break
        try:
            position = parse_stream(content, start).end
        except ImageError:  # the remaining bytes are kept as they are
            break
        images.append(_Image(start, position - start, entries.get(start)))
    return images


def _read_mpf_entries(stream: JpegStream) -> list[tuple[int, int]]:
    """Return the file offset and attributes of each secondary image; nothing for an invalid segment."""
    segment = next((item for item in stream.segments if item.payload.startswith(MPF_PREFIX)), None)
    if segment is None:
        return []
    block = segment.payload[len(MPF_PREFIX) :]
    order = "<" if block.startswith(b"II") else ">"
    try:
        size, offset = struct.unpack_from(
            order + "LL", block, block.index(struct.pack(order + "HH", _MP_ENTRY_TAG, 7)) + 4
        )
        entries = list(struct.iter_unpack(order + "L4xL4x", block[offset : offset + size]))
    except (ValueError, struct.error):
        return []
    return [(segment.offset + len(MPF_PREFIX) + start, attributes) for attributes, start in entries[1:]]


def _is_gain_map(image: bytes, index: int, packet: bytes) -> bool:
    """Whether the `index`-th appended image is a gain map, by its own header or the main image's `packet`."""
    items = xmp.list_container_items(packet)
    if index < len(items) and xmp.read_property(items[index], b"Item:Semantic") == b"GainMap":
        return True
    if not items and index == 1 and b"hdrgm:Version" in packet:
        return True
    header = b"".join(segment.payload for segment in parse_stream(image).segments if segment.is_metadata)
    return any(marker in header.lower() for marker in _GAIN_MAP_MARKERS)
