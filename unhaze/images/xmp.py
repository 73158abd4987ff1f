"""Reading XMP properties, and removing those that new pixels invalidate. All other bytes are kept."""

import re

_ORIENTATION = re.compile(rb"""(tiff:Orientation(?:=["']|>))[2-8]""")
_DIRECTORY = b"Container:Directory"
_PROVENANCE = b"dcterms:provenance"  # the URL of a C2PA manifest
_STALE_PROPERTIES = (b"xmp:Thumbnails", b"xap:Thumbnails", b"hdrgm:Version", _PROVENANCE)
_ATTACHMENT_PROPERTIES = (
    _DIRECTORY,
    *(prefix + name for prefix in (b"Camera:", b"GCamera:") for name in (b"MotionPhoto", b"MicroVideo")),
)


def read_property(packet: bytes, name: bytes) -> bytes | None:
    """Return the first value of the simple property `name`, written as an attribute or as an element."""
    match = re.search(re.escape(name) + rb"""(?:\s*=\s*["']|>)([^"'<]*)""", packet)
    return match[1].strip() if match else None


def is_full_panorama(packet: bytes) -> bool:
    """Whether the Photo Sphere properties describe a projection that spans 360 degrees horizontally."""
    if read_property(packet, b"GPano:ProjectionType") not in (b"equirectangular", b"cylindrical"):
        return False
    full_width = read_property(packet, b"GPano:FullPanoWidthPixels")
    cropped_width = read_property(packet, b"GPano:CroppedAreaImageWidthPixels")
    return not (full_width and cropped_width) or full_width == cropped_width


def has_provenance(packet: bytes) -> bool:
    return bool(read_property(packet, _PROVENANCE))


def has_video_flag(packet: bytes) -> bool:
    return any(read_property(packet, name) == b"1" for name in (b"Camera:MotionPhoto", b"Camera:MicroVideo"))


def list_container_items(packet: bytes) -> list[bytes]:
    """Return the XML of each item in Google's directory of a file's parts. The first is the main image."""
    directory = packet.partition(b"<" + _DIRECTORY)[2].partition(b"</" + _DIRECTORY)[0]
    return [b"<rdf:li" + item.partition(b"</rdf:Seq>")[0] for item in directory.split(b"<rdf:li")[1:]]


def update_container_items(packet: bytes, dropped_indices: set[int]) -> bytes:
    """Remove the items at `dropped_indices`, and set the main image's length to 0 (unspecified)."""
    for index, item in enumerate(list_container_items(packet)):
        if index == 0:
            packet = packet.replace(item, re.sub(rb"""(Item:Length(?:=["']|>))\d+""", rb"\g<1>0", item), 1)
        elif index in dropped_indices:
            packet = packet.replace(item, b"", 1)
    return packet


def reset_orientation(packet: bytes) -> bytes:
    return _ORIENTATION.sub(rb"\g<1>1", packet)


def remove_stale_properties(packet: bytes, has_attachments: bool) -> bytes:
    """Remove previews and references to a gain map, a C2PA manifest and attachments that are not written."""
    for name in _STALE_PROPERTIES if has_attachments else _STALE_PROPERTIES + _ATTACHMENT_PROPERTIES:
        if name in packet:
            packet = re.sub(rb"""\s%s\s*=\s*("[^"]*"|'[^']*')""" % name, b"", packet)
            start_tag, end_tag = re.search(rb"<%s[\s>]" % name, packet), b"</%s>" % name
            if start_tag and (end := packet.find(end_tag, start_tag.start())) >= 0:
                packet = packet[: start_tag.start()] + packet[end + len(end_tag) :]
    return packet
