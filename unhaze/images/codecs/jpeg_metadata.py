"""Conversion between a JPEG's application segments and metadata blocks."""

import hashlib
import struct
from collections.abc import Iterator

from unhaze.images import exif
from unhaze.images.codecs import photoshop
from unhaze.images.codecs.jpeg_stream import APP0, APP1, APP2, APP11, APP13, COM, MAX_PAYLOAD_SIZE, Segment
from unhaze.images.photo import Metadata

ICC_PREFIX = b"ICC_PROFILE\0"
MPF_PREFIX = b"MPF\0"
GAIN_MAP_PREFIX = b"urn:iso:std:iso:ts:21496"

_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_EXTENDED_XMP_PREFIX = b"http://ns.adobe.com/xmp/extension/\0"
_PHOTOSHOP_PREFIX = b"Photoshop 3.0\0"
_REWRITTEN_PREFIXES = (b"JFIF", b"Adobe", ICC_PREFIX, exif.PREFIX, _XMP_PREFIX, _PHOTOSHOP_PREFIX, MPF_PREFIX)
_STALE_PREFIXES = (b"JFXX", b"FPXR\0", GAIN_MAP_PREFIX)  # two kinds of preview, and a gain map's header
_PHOTOSHOP_RESOURCES = "Photoshop resources"
_JFIF_UNITS_PER_INCH = {1: 1.0, 2: 2.54}
_EXTENDED_XMP_REFERENCE = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b'<rdf:Description rdf:about="" xmlns:xmpNote="http://ns.adobe.com/xmp/note/" '
    b'xmpNote:HasExtendedXMP="%s"/></rdf:RDF></x:xmpmeta>'
)


def read_metadata(segments: list[Segment]) -> Metadata:
    """Return the metadata, without previews and C2PA manifests."""
    native: dict[str, list[Segment]] = {}
    manifest_ids = find_c2pa_box_ids(segments)
    for segment in segments:
        if not segment.is_metadata or (segment.marker == APP11 and segment.payload[:4] in manifest_ids):
            continue
        if segment.marker == COM:
            native.setdefault("comments", []).append(segment)
        elif segment.payload.startswith(_EXTENDED_XMP_PREFIX):
            native.setdefault("extended XMP", []).append(segment)
        elif not segment.payload.startswith(_REWRITTEN_PREFIXES + _STALE_PREFIXES):
            native.setdefault("makers' JPEG segments", []).append(segment)

    resources = b"".join(_list_payloads(segments, APP13, _PHOTOSHOP_PREFIX))
    contents = {code: content for code, content, _ in photoshop.iterate_resources(resources)}
    if other_resources := photoshop.remove_resources(resources, (photoshop.IPTC, *photoshop.THUMBNAILS)):
        native[_PHOTOSHOP_RESOURCES] = [Segment(APP13, other_resources)]
    return Metadata(
        exif=b"".join(_list_payloads(segments, APP1, exif.PREFIX)),
        xmp=next(iter(_list_payloads(segments, APP1, _XMP_PREFIX)), b""),
        iptc=contents.get(photoshop.IPTC, b""),
        dpi=_read_jfif_dpi(segments),
        native=native,
    )


def read_profile(segments: list[Segment]) -> bytes:
    """Join the ICC profile's parts, each of which starts with its index and the number of parts."""
    parts = sorted(set(_list_payloads(segments, APP2, ICC_PREFIX)))
    is_complete = parts and parts[0][1:2] == bytes([len(parts) % 256])
    return b"".join(part[2:] for part in parts) if is_complete else b""


def find_c2pa_box_ids(segments: list[Segment]) -> set[bytes]:
    """Return the prefix that the segments of each C2PA JUMBF box share: `JP` and an instance number."""
    return {
        segment.payload[:4]
        for segment in segments
        if segment.marker == APP11
        and segment.payload.startswith(b"JP")
        and b"jumdc2pa" in segment.payload[:40]
    }


def build_metadata_segments(metadata: Metadata) -> Iterator[Segment]:
    yield from split_block(APP1, exif.PREFIX, metadata.exif)
    yield from _build_xmp_segments(metadata.xmp)
    groups = dict(metadata.native)
    resources = b"".join(segment.payload for segment in groups.pop(_PHOTOSHOP_RESOURCES, []))
    if metadata.iptc:
        resources = photoshop.build_resource(photoshop.IPTC, metadata.iptc) + resources
    for group in groups.values():
        yield from group
    yield from split_block(APP13, _PHOTOSHOP_PREFIX, resources)


def split_block(marker: int, prefix: bytes, block: bytes) -> Iterator[Segment]:
    part_size = MAX_PAYLOAD_SIZE - len(prefix)
    for start in range(0, len(block), part_size):
        yield Segment(marker, prefix + block[start : start + part_size])


def _build_xmp_segments(packet: bytes) -> Iterator[Segment]:
    """A packet too long for one segment is referenced by its digest (XMP specification, part 3)."""
    if len(_XMP_PREFIX + packet) <= MAX_PAYLOAD_SIZE:
        yield from split_block(APP1, _XMP_PREFIX, packet)
        return
    digest = hashlib.md5(packet, usedforsecurity=False).hexdigest().upper().encode()
    yield Segment(APP1, _XMP_PREFIX + _EXTENDED_XMP_REFERENCE % digest)
    part_size = MAX_PAYLOAD_SIZE - len(_EXTENDED_XMP_PREFIX + digest) - 8
    for start in range(0, len(packet), part_size):
        header = _EXTENDED_XMP_PREFIX + digest + struct.pack(">LL", len(packet), start)
        yield Segment(APP1, header + packet[start : start + part_size])


def _read_jfif_dpi(segments: list[Segment]) -> tuple[float, float] | None:
    payload = next(iter(_list_payloads(segments, APP0, b"JFIF\0")), b"")
    unit, x_density, y_density = struct.unpack_from(">2xBHH", payload.ljust(7, b"\0"))
    scale = _JFIF_UNITS_PER_INCH.get(unit)
    return (x_density * scale, y_density * scale) if scale and x_density and y_density else None


def _list_payloads(segments: list[Segment], marker: int, prefix: bytes) -> list[bytes]:
    return [
        segment.payload[len(prefix) :]
        for segment in segments
        if segment.marker == marker and segment.payload.startswith(prefix)
    ]
