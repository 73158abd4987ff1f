"""The structure of a JPEG stream (ITU-T T.81): its segments, its scans, and where it ends."""

import math
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from unhaze.errors import ImageError, UnsupportedImageError

MAX_SCANS = 100
"""Each scan is a pass over the whole image. Encoders write about 10."""
MAX_SEGMENTS = 10_000

SOI, EOI = b"\xff\xd8", b"\xff\xd9"
APP0, APP1, APP2, APP11, APP13, APP14, COM = 0xE0, 0xE1, 0xE2, 0xEB, 0xED, 0xEE, 0xFE
MAX_PAYLOAD_SIZE = 65533

_SOS, _DRI = 0xDA, 0xDD
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAMES = (0xC0, 0xC1, 0xC9), (0xC2, 0xCA)
_SEARCH_BLOCK_SIZE = 2**18


class Segment(NamedTuple):
    marker: int
    payload: bytes
    scan_data: bytes | memoryview = b""
    """The entropy-coded data that follows a start-of-scan segment."""
    offset: int = 0
    """Of the payload, in the source file."""

    @property
    def is_metadata(self) -> bool:
        return self.marker >= APP0


@dataclass(frozen=True)
class JpegStream:
    segments: list[Segment]
    end: int
    """The offset after the image, where appended data starts."""
    has_end_marker: bool

    @property
    def frame(self) -> Segment:
        return next(segment for segment in self.segments if segment.marker in _FRAME_MARKERS)

    @property
    def scans(self) -> list[Segment]:
        return [segment for segment in self.segments if segment.marker == _SOS]


def parse_stream(content: bytes, start: int = 0) -> JpegStream:
    """Split the image that starts at `start` into segments. Stray bytes between segments are skipped."""
    segments: list[Segment] = []
    scan_count = 0
    offset = _find_marker(content, start + 2)
    while offset + 4 <= len(content) and content[offset : offset + 2] not in (SOI, EOI):
        marker, length = struct.unpack_from(">xBH", content, offset)
        payload_end = offset + 2 + max(length, 2)
        if payload_end > len(content):
            break
        next_offset = _find_marker(content, payload_end)
        scan_data = memoryview(content)[payload_end:next_offset] if marker == _SOS else b""
        segments.append(Segment(marker, content[offset + 4 : payload_end], scan_data, offset + 4))
        scan_count += marker == _SOS
        if scan_count > MAX_SCANS:
            raise UnsupportedImageError(f"the JPEG has more than the limit of {MAX_SCANS} scans")
        if len(segments) > MAX_SEGMENTS:
            raise UnsupportedImageError(f"the JPEG has more than the limit of {MAX_SEGMENTS:,} segments")
        offset = next_offset
    if not scan_count or not any(segment.marker in _FRAME_MARKERS for segment in segments):
        raise ImageError("damaged image: the JPEG ends before its pixel data")
    has_end_marker = content.startswith(EOI, offset)
    return JpegStream(segments, offset + 2 * has_end_marker, has_end_marker)


def pack_segments(segments: list[Segment]) -> bytes:
    return b"".join(
        part
        for marker, payload, scan_data, _ in segments
        for part in (struct.pack(">BBH", 0xFF, marker, len(payload) + 2), payload, scan_data)
    )


def build_decodable_stream(stream: JpegStream) -> bytes:
    """Return the image without metadata, and without the harmless defects about which libjpeg warns.

    libjpeg reports only its first warning, so a harmless one would hide damage.
    """
    is_sequential = stream.frame.marker in _SEQUENTIAL_FRAMES
    segments = []
    for segment in stream.segments:
        if segment.marker == APP0 and segment.payload.startswith(b"JFIF\0"):  # which implies YCbCr
            segments.append(build_plain_jfif_segment())
        elif segment.marker == _SOS and is_sequential:  # some phones write zeros for the spectral range
            segments.append(segment._replace(payload=segment.payload[:-3] + b"\0\x3f\0"))
        elif not segment.is_metadata or is_adobe_segment(segment):
            segments.append(segment)
    if not stream.has_end_marker and segments[-1].marker == _SOS:
        # An interrupted write to a preallocated file leaves zeros, which would decode as valid data.
        scan_data = bytes(segments[-1].scan_data)
        segments[-1] = segments[-1]._replace(scan_data=scan_data[: len(scan_data.rstrip(b"\0")) + 8])
    return b"".join([SOI, pack_segments(segments), EOI])


def build_plain_jfif_segment() -> Segment:
    """Return a JFIF 1.01 segment without a resolution or a thumbnail."""
    return Segment(APP0, b"JFIF\0\1\1\0\0\1\0\1\0\0")


def is_adobe_segment(segment: Segment) -> bool:
    """Whether `segment` declares the colour transform."""
    return segment.marker == APP14 and segment.payload.startswith(b"Adobe")


def check_scans_complete(stream: JpegStream) -> None:
    """Raise `ImageError` if the stream ends between two scans, about which libjpeg does not warn.

    With an end marker, only refinement scans may be absent, as the standard allows.
    """
    is_progressive = stream.frame.marker in _PROGRESSIVE_FRAMES
    missing = {component: set(range(64)) for component in stream.frame.payload[6::3]}
    for scan in stream.scans:
        first, last, approximation = scan.payload[-3:] if is_progressive else (0, 63, 0)
        if stream.has_end_marker or approximation & 0x0F == 0:
            for component in scan.payload[1:-3:2]:
                missing.get(component, set()).difference_update(range(first, last + 1))
    if any(missing.values()) and (is_progressive or stream.scans[0].payload[0] < len(missing)):
        raise ImageError("damaged image: the JPEG ends before its last scan")


def check_restart_markers(stream: JpegStream) -> None:
    """Raise `ImageError` if a single-scan image has fewer restart markers than its size requires."""
    intervals = [int.from_bytes(segment.payload) for segment in stream.segments if segment.marker == _DRI]
    frame = stream.frame.payload
    if len(stream.scans) > 1 or not intervals or not intervals[-1]:
        return
    height, width = struct.unpack_from(">HH", frame, 1)
    factors = frame[7::3] if frame[5] > 1 else b"\x11"
    column_count = math.ceil(width / (8 * max(factor >> 4 for factor in factors)))
    row_count = math.ceil(height / (8 * max(factor & 0x0F for factor in factors)))
    expected = math.ceil(column_count * row_count / intervals[-1]) - 1
    data = np.frombuffer(stream.scans[0].scan_data, np.uint8)
    actual = np.count_nonzero((data[:-1] == 0xFF) & (data[1:] >> 3 == 0xD0 >> 3))
    if actual < expected:
        raise ImageError(f"damaged image: the JPEG has {actual} of its {expected} restart markers")


def _find_marker(content: bytes, start: int) -> int:
    """Return the offset of the next marker other than a restart marker, or `len(content)`."""
    if start + 1 < len(content) and content[start] == 0xFF and _is_marker_code(content[start + 1]):
        return start
    data = np.frombuffer(content, np.uint8)
    for block_start in range(start, len(content) - 1, _SEARCH_BLOCK_SIZE):
        block = data[block_start : block_start + _SEARCH_BLOCK_SIZE + 1]
        candidates = np.flatnonzero(block[:-1] == 0xFF)
        if len(markers := candidates[_is_marker_code(block[candidates + 1])]):
            return block_start + int(markers[0])
    return len(content)


def _is_marker_code(code: Any) -> Any:
    """Accept an integer or an array. 0x00 is byte stuffing, 0xD0 to 0xD7 are restarts, and 0xFF is fill."""
    return (code >= 0xC0) & (code != 0xFF) & (code >> 3 != 0xD0 >> 3)
