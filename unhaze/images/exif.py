"""Reading an EXIF block, and editing it in place.

Maker notes hold absolute offsets, which break if the block is serialised again, so no value is ever moved.
A classic TIFF file has the same structure as a block.
"""

import io
import struct
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base

from unhaze.images.orientation import ORIENTATIONS, SIDEWAYS, invert_orientation
from unhaze.images.previews import shrink_to_fit, to_rgb8

PREFIX = b"Exif\0\0"

_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4}
_INTEGER_FORMATS = {1: "B", 3: "H", 4: "L", 8: "h", 9: "l", 13: "L"}
_RATIONAL, _DIRECTORY_OFFSET = 5, 13
_MAX_DIRECTORIES = 200
_ENTRY_SIZE = 12
_MAIN, _THUMBNAIL = 0, 1  # indices in the chain of directories; other directories go by their pointer's tag
_POINTER_TAGS = (IFD.Exif, IFD.GPSInfo, IFD.Interop)
_SUB_IMAGE_TAGS = (Base.SubIFDs, 400)  # pointers that only a TIFF file may have
_UNITS_PER_INCH = {2: 1.0, 3: 2.54}
_THUMBNAIL_SIDE = 160


class _Entry(NamedTuple):
    tag: int
    datatype: int
    value_count: int
    value_offset: int
    offset: int


class _Directory(NamedTuple):
    key: int
    offset: int
    entries: list[_Entry]
    invalid_tags: list[int]
    next_offset: int
    """0 unless the directory is in the main chain and links to an unvisited one."""


class _Block:
    """The valid entries of a block. Invalid ones are skipped, so that they hide no others."""

    def __init__(self, content: bytes, is_tiff_file: bool = False) -> None:
        self.content, self._is_tiff_file = content, is_tiff_file
        self.byte_order = _BYTE_ORDERS.get(content[:4], "")
        self.directories: list[_Directory] = []
        self._table_ranges: list[tuple[int, int]] = []
        if self.byte_order and len(content) > 8:
            self._read_directory(_MAIN, self._unpack("L", 4)[0])
        self.entries = {(part.key, entry.tag): entry for part in self.directories for entry in part.entries}

    def read_integer(self, directory: int, tag: int) -> int | None:
        entry = self.entries.get((directory, tag))
        return self._unpack_integer(entry) if entry else None

    def read_rational(self, directory: int, tag: int) -> float:
        """Return 0 if the entry is absent or has no numeric value."""
        entry = self.entries.get((directory, tag))
        if entry and (entry.datatype, entry.value_count) == (_RATIONAL, 1):
            numerator, denominator = self._unpack("LL", entry.value_offset)
            return numerator / denominator if denominator else 0
        return self.read_integer(directory, tag) or 0

    def replace_integers(self, values: dict[tuple[int, int], int]) -> bytes:
        """Return the block with new values for existing integer entries, where their type can hold them."""
        result = bytearray(self.content)
        for key, value in values.items():
            entry = self.entries[key]
            if 0 <= value < 256 ** _TYPE_SIZES[entry.datatype]:
                size, order = _TYPE_SIZES[entry.datatype], self.byte_order
                encoded = value.to_bytes(size, "little" if order == "<" else "big")
                result[entry.value_offset : entry.value_offset + size] = encoded
        return bytes(result)

    def _read_directory(self, key: int, offset: int) -> bool:
        """Add the directory at `offset` and those that it links to. Return false if none starts there."""
        if not 8 <= offset <= len(self.content) - 6 or len(self._table_ranges) >= _MAX_DIRECTORIES:
            return False
        entry_count = min(self._unpack("H", offset)[0], (len(self.content) - offset - 2) // _ENTRY_SIZE)
        end = offset + 2 + entry_count * _ENTRY_SIZE
        if any(offset < other_end and other_start < end for other_start, other_end in self._table_ranges):
            return False
        self._table_ranges.append((offset, end))
        entries, invalid_tags = self._read_entries(offset + 2, end)
        if key != _MAIN and len(invalid_tags) > len(entries):  # the offset points to other data
            return False
        for entry in [entry for entry in entries if entry.tag in _POINTER_TAGS]:
            if not self._read_directory(entry.tag, self._unpack_integer(entry) or 0):
                entries.remove(entry)
                invalid_tags.append(entry.tag)
        is_chained = key not in _POINTER_TAGS and end + 4 <= len(self.content)
        next_offset = self._unpack("L", end)[0] if is_chained else 0
        next_offset = next_offset if self._read_directory(key + 1, next_offset) else 0
        self.directories.append(_Directory(key, offset, entries, invalid_tags, next_offset))
        return True

    def _read_entries(self, start: int, end: int) -> tuple[list[_Entry], list[int]]:
        """Return the valid entries in this range, and the tags of the invalid ones."""
        entries: dict[int, _Entry] = {}
        invalid_tags = []
        for position in range(start, end, _ENTRY_SIZE):
            tag, datatype, value_count, pointer = self._unpack("HHLL", position)
            size = value_count * _TYPE_SIZES.get(datatype, 0)
            entry = _Entry(tag, datatype, value_count, pointer if size > 4 else position + 8, position)
            is_valid = datatype in _TYPE_SIZES and 8 <= entry.value_offset <= len(self.content) - size
            if tag == Base.Orientation:
                is_valid = is_valid and self._unpack_integer(entry) is not None
            elif (tag in _SUB_IMAGE_TAGS or datatype == _DIRECTORY_OFFSET) and tag not in _POINTER_TAGS:
                is_valid = is_valid and self._is_tiff_file
            if is_valid and tag not in entries:
                entries[tag] = entry
            else:
                invalid_tags.append(tag)
        return list(entries.values()), invalid_tags

    def _unpack_integer(self, entry: _Entry) -> int | None:
        if entry.datatype not in _INTEGER_FORMATS or entry.value_count != 1:
            return None
        return self._unpack(_INTEGER_FORMATS[entry.datatype], entry.value_offset)[0]

    def _unpack(self, format: str, offset: int) -> tuple[int, ...]:
        return struct.unpack_from(self.byte_order + format, self.content, offset)


def read_orientation(exif: bytes) -> int:
    orientation = _Block(exif).read_integer(_MAIN, Base.Orientation)
    return orientation if orientation and orientation in ORIENTATIONS else 1


def read_dpi(exif: bytes) -> tuple[float, float] | None:
    block = _Block(exif)
    scale = _UNITS_PER_INCH.get(block.read_integer(_MAIN, Base.ResolutionUnit) or 2, 0)
    x_dpi, y_dpi = (block.read_rational(_MAIN, tag) * scale for tag in (Base.XResolution, Base.YResolution))
    return (x_dpi, y_dpi) if x_dpi > 0 and y_dpi > 0 else None


def has_maker_note(exif: bytes) -> bool:
    return (IFD.Exif, Base.MakerNote) in _Block(exif).entries


def build_dpi_block(dpi: tuple[float, float]) -> bytes:
    return _build_block({Base.XResolution: dpi[0], Base.YResolution: dpi[1], Base.ResolutionUnit: 2})


def build_orientation_block(orientation: int) -> bytes:
    """Return a block with only the orientation, or no bytes for an upright image."""
    return _build_block({Base.Orientation: orientation}) if orientation != 1 else b""


def drop_invalid_entries(exif: bytes, is_tiff_file: bool = False) -> tuple[bytes, list[int]]:
    """Return the block without invalid entries and links, and the tags of the dropped entries.

    A block with no readable directory becomes empty.
    """
    block = _Block(exif, is_tiff_file)
    if not block.directories:
        return b"", []
    data_offsets = {entry.value_offset for entry in block.entries.values()}
    data_offsets |= {part.offset for part in block.directories}
    data_offsets.add(block.read_integer(_THUMBNAIL, Base.JpegIFOffset) or 0)
    patches = {}
    for directory in block.directories:
        table = struct.pack(block.byte_order + "H", len(directory.entries))
        table += b"".join(exif[entry.offset : entry.offset + _ENTRY_SIZE] for entry in directory.entries)
        table += struct.pack(block.byte_order + "L", directory.next_offset)
        end = directory.offset + len(table)
        has_no_link = not directory.invalid_tags and end - 4 in data_offsets  # some writers omit it
        if exif[directory.offset : end] != table and not has_no_link:
            patches[directory.offset] = table
    if not patches:
        return exif, []
    result = bytearray(exif)
    for offset, table in patches.items():
        result[offset : offset + len(table)] = table
    return bytes(result), sorted({tag for directory in block.directories for tag in directory.invalid_tags})


def describe_invalid_entries(tags: list[int]) -> list[str]:
    """Return the dropped feature for the `tags` that `drop_invalid_entries` reports, if there are any."""
    numbers = ", ".join(f"0x{tag:04X}" for tag in tags[:8]) + (", ..." if len(tags) > 8 else "")
    return [f"the invalid EXIF {'entries' if len(tags) > 1 else 'entry'} {numbers}"] if tags else []


def reset_orientation(exif: bytes) -> bytes:
    """Update the block for pixels that have been rotated upright, so that no viewer rotates them again."""
    block = _Block(exif)
    orientation = block.read_integer(_MAIN, Base.Orientation)
    if orientation not in ORIENTATIONS:
        return exif
    values: dict[tuple[int, int], int] = {(_MAIN, Base.Orientation): 1}
    width_key, height_key = (IFD.Exif, Base.ExifImageWidth), (IFD.Exif, Base.ExifImageHeight)
    width, height = block.read_integer(*width_key), block.read_integer(*height_key)
    if orientation in SIDEWAYS and width and height:
        values |= {width_key: height, height_key: width}
    return block.replace_integers(values)


def replace_thumbnail(exif: bytes, pixels: np.ndarray, orientation: int) -> bytes:
    """Overwrite the block's thumbnail, if it has one, with a thumbnail of the upright `pixels`."""
    block = _Block(exif)
    is_jpeg = (_THUMBNAIL, Base.JpegIFOffset) in block.entries
    start = block.read_integer(_THUMBNAIL, Base.JpegIFOffset if is_jpeg else Base.StripOffsets)
    length = block.read_integer(_THUMBNAIL, Base.JpegIFByteCount if is_jpeg else Base.StripByteCounts)
    if not (start and length and 0 < start < len(exif) and length > 0):
        return exif
    length = min(length, len(exif) - start)
    thumbnail = _encode_thumbnail(pixels, orientation, length) if is_jpeg else b""
    return exif[:start] + thumbnail.ljust(length, b"\0") + exif[start + length :]


def _build_block(values: dict[int, float]) -> bytes:
    tags = Image.Exif()
    tags.update(values)
    return tags.tobytes().removeprefix(PREFIX)


def _encode_thumbnail(pixels: np.ndarray, orientation: int, max_size: int) -> bytes:
    step = max(1, max(pixels.shape) // (4 * _THUMBNAIL_SIDE))  # averaging every pixel would be slow
    thumbnail = to_rgb8(shrink_to_fit(np.ascontiguousarray(pixels[::step, ::step]), _THUMBNAIL_SIDE))
    image = Image.fromarray(invert_orientation(thumbnail, orientation))
    for reduction, quality in [(1, 85), (1, 60), (1, 35), (2, 50), (4, 50), (10, 50)]:
        buffer = io.BytesIO()
        image.reduce(reduction).save(buffer, "JPEG", quality=quality, optimize=True)
        if buffer.tell() <= max_size:
            return buffer.getvalue()
    return b""
