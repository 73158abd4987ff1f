"""The colour description in an AV1 sequence header (AV1 specification, section 5.5)."""

from typing import NamedTuple

_SEQUENCE_HEADER = 1
_SRGB_IDENTITY = (1, 13, 0)  # these codes imply full range and 4:4:4, and the header omits those fields


class ColourDescription(NamedTuple):
    """The code points of ITU-T H.273. 2 means unspecified."""

    primaries: int = 2
    transfer: int = 2
    matrix: int = 2


class _SequenceHeader:
    """A header as a string of bits, with the bit range of its colour description."""

    def __init__(self, payload: bytes) -> None:
        self.bits, self.position = "".join(f"{byte:08b}" for byte in payload), 0
        profile = self._skip_to_colour_config()
        is_high_depth = self._read_bits(1)
        self.is_12_bit = bool(profile == 2 and is_high_depth and self._read_bits(1))
        self._read_bits(profile != 1)  # mono_chrome
        self.description_start = self.position
        codes = [self._read_bits(8) for _ in range(3)] if self._read_bits(1) else []
        self.description, self.description_end = ColourDescription(*codes), self.position

    def _skip_to_colour_config(self) -> int:
        """Return the profile."""
        read_bits = self._read_bits
        profile, _, is_reduced = read_bits(3), read_bits(1), read_bits(1)
        if is_reduced:
            read_bits(5)
        else:
            if read_bits(1):
                raise ValueError("a still image has no timing information")
            has_display_delay = read_bits(1)
            for _ in range(read_bits(5) + 1):  # operating points
                read_bits(12)
                read_bits(read_bits(5) > 7)
                read_bits(4 if has_display_delay and read_bits(1) else 0)
        read_bits(read_bits(4) + read_bits(4) + 2)  # the maximum width and height
        read_bits(7 if not is_reduced and read_bits(1) else 0)  # frame IDs
        read_bits(3)  # intra coding tools
        if not is_reduced:
            has_order_hint = read_bits(5) & 1  # after four inter coding tools
            read_bits(2 * has_order_hint)
            if (read_bits(1) or read_bits(1)) and not read_bits(1):  # screen content tools, integer vectors
                read_bits(1)
            read_bits(3 * has_order_hint)
        read_bits(3)  # post-processing filters
        return profile

    def _read_bits(self, count: int) -> int:
        self.position += count
        return int("0" + self.bits[self.position - count : self.position], 2)


def read_colour_description(stream: bytes) -> ColourDescription:
    """Return unspecified codes for a stream whose header cannot be parsed."""
    try:
        start, end = _find_sequence_header(stream)
        return _SequenceHeader(stream[start:end]).description
    except (ValueError, IndexError):
        return ColourDescription()


def replace_colour_description(stream: bytes, primaries: int, transfer: int) -> bytes:
    """Return `stream` with new codes. The matrix stays, because it describes how the samples were coded."""
    start, end = _find_sequence_header(stream)
    header = _SequenceHeader(stream[start:end])
    description = header.description._replace(primaries=primaries, transfer=transfer)
    fields = "1" + "".join(f"{code:08b}" for code in description)
    if header.description == _SRGB_IDENTITY != description:
        fields += "10" if header.is_12_bit else "1"  # color_range = full, subsampling_x = 0
    bits = (
        header.bits[: header.description_start] + fields + header.bits[header.description_end :].rstrip("0")
    )
    size = (len(bits) + 7) // 8
    return (
        stream[: start - 1] + bytes([size]) + int(bits.ljust(8 * size, "0"), 2).to_bytes(size) + stream[end:]
    )


def _find_sequence_header(stream: bytes) -> tuple[int, int]:
    """Return the byte range of its payload. The units before it are shorter than 128 bytes, as it is."""
    offset = 0
    while True:
        start = offset + 2 + (stream[offset] >> 2 & 1)
        end = start + stream[start - 1]
        if stream[offset] >> 3 == _SEQUENCE_HEADER:
            return start, end
        offset = end
