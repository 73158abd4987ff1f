"""Photoshop image resource blocks, in which JPEG and PNG store IPTC."""

import struct
from collections.abc import Iterator

IPTC = 0x0404
THUMBNAILS = (0x0409, 0x040C)

_SIGNATURE = b"8BIM"


def build_resource(code: int, content: bytes) -> bytes:
    """Return one resource with an empty name."""
    return _SIGNATURE + struct.pack(">HHL", code, 0, len(content)) + content + b"\0" * (len(content) % 2)


def iterate_resources(block: bytes) -> Iterator[tuple[int | None, bytes, bytes]]:
    """Yield each resource's code, content and serialised form. An unparsable remainder has code `None`."""
    start = 0
    while block.startswith(_SIGNATURE, start) and start + 12 <= len(block):
        code, name_length = struct.unpack_from(">HB", block, start + 4)
        content_start = start + 6 + (name_length + 2) // 2 * 2 + 4
        length = int.from_bytes(block[content_start - 4 : content_start])
        end = content_start + length + length % 2
        yield code, block[content_start : content_start + length], block[start:end]
        start = end
    if block[start:].strip(b"\0"):
        yield None, b"", block[start:]


def remove_resources(block: bytes, codes: tuple[int, ...]) -> bytes:
    return b"".join(resource for code, _, resource in iterate_resources(block) if code not in codes)
