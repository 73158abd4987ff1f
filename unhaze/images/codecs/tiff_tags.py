"""TIFF directories, through tifftools, the one library that copies every tag unchanged."""

import io
import logging
import os
import re
import struct
from collections.abc import Iterator
from typing import IO, Any

from PIL.ExifTags import Base

from unhaze.errors import ImageError, UnsupportedImageError
from unhaze.images.limits import CAMERA_RAW, check_single_image

Directory = dict[str, Any]
"""A tifftools IFD, with its `tags`."""
Tags = dict[int, dict[str, Any]]
"""Each tag's `datatype` and `data` by its number, and `ifds` if it points to directories."""

BYTE, ASCII, SHORT, LONG, UNDEFINED, _POINTER = 1, 2, 3, 4, 7, 13
SIGNATURE = re.compile(rb"II[*+]\0|MM\0[*+]")
OVERVIEW, MASK = 1, 4  # bits of NewSubfileType
GREY, RGB, PALETTE, CMYK, YCBCR = 1, 2, 3, 5, 6  # values of PhotometricInterpretation
WHITE_LEVELS = [2**bits - 1 for bits in range(9, 16)]
MAX_TAGS = 4096
"""In one directory; libtiff has the same limit."""
MAX_DIRECTORIES = 100

_SENSOR_MODELS = (32803, 34892)
_RAW_TAGS = {Base.DNGVersion, 50648, 50752}  # the last two are in Canon's CR2
_MAX_READS = 100_000
_BLOCK_TAGS = [(273, 279), (324, 325)]  # the offsets and byte counts of strips, and of tiles


# It logs a warning for each link that it cannot follow. The checks in this module report those that matter.
logging.getLogger("tifftools").addHandler(logging.NullHandler())


class _BoundedReader(io.RawIOBase):
    """Bounds the work of tifftools, which would follow a loop of sub-directories until memory runs out."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.remaining_reads: float = _MAX_READS
        self.remaining_bytes: float = 4 * file.seek(0, os.SEEK_END) + 2**16
        file.seek(0)

    def read(self, size: int = -1, /) -> bytes:
        data = self._file.read(size)
        self.remaining_reads -= 1
        self.remaining_bytes -= len(data)
        if min(self.remaining_reads, self.remaining_bytes) < 0:
            raise UnsupportedImageError(
                f"the TIFF has more than the limit of {_MAX_READS // 2:,} tags in all its directories, "
                "or sub-directories that form a loop"
            )
        return data

    def seekable(self) -> bool:
        """Otherwise tifftools copies the whole file, and reads the copy without bounds."""
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return self._file.seek(offset, whence)


def read_directories(file: IO[bytes]) -> list[Directory]:
    """Return the main chain of directories. A tag whose value lies outside the file has no `data`."""
    import tifftools

    reader = _BoundedReader(file)
    directories: list[Directory] = tifftools.read_tiff(reader)["ifds"]
    if not directories:
        raise ImageError("damaged image: the TIFF is truncated")
    reader.remaining_reads = reader.remaining_bytes = float(
        "inf"
    )  # `write_directories` copies pixels from it
    return directories


def check_directory_chain(file: IO[bytes]) -> None:
    """Reject a loop, and more directories or tags than the limits, before any tag is read."""
    file.seek(0)
    header = file.read(16).ljust(16, b"\0")
    order, is_bigtiff = "<" if header.startswith(b"II") else ">", b"+" in header[2:4]
    count_field, link_field = (struct.Struct(order + code) for code in ("QQ" if is_bigtiff else "HL"))
    file_size, visited = file.seek(0, os.SEEK_END), set()
    (offset,) = link_field.unpack_from(header, link_field.size)
    while 0 < offset <= file_size - count_field.size:
        if offset in visited:
            raise ImageError("damaged image: the TIFF's directories form a loop")
        visited.add(offset)
        if len(visited) > MAX_DIRECTORIES:
            raise UnsupportedImageError(
                f"a multi-page TIFF is not supported: it has over {MAX_DIRECTORIES} pages"
            )
        file.seek(offset)
        (tag_count,) = count_field.unpack(file.read(count_field.size))
        link_offset = offset + count_field.size + tag_count * (20 if is_bigtiff else 12)
        if link_offset + link_field.size > file_size:
            raise ImageError("damaged image: the TIFF is truncated")
        if tag_count > MAX_TAGS:
            raise UnsupportedImageError(f"the TIFF has {tag_count:,} tags, over the limit of {MAX_TAGS:,}")
        file.seek(link_offset)
        (offset,) = link_field.unpack(file.read(link_field.size))


def check_within_file(directories: list[Directory]) -> None:
    """Raise `ImageError` if a value or a block lies outside the file. tifftools would skip it silently."""
    for directory in walk_directories(directories):
        tags: Tags = directory["tags"]
        if all("data" in tag for tag in tags.values()):
            blocks = set(list_blocks(tags))
            if max(max(map(sum, blocks), default=0), sum(size for _, size in blocks)) <= directory["size"]:
                continue
        raise ImageError("damaged image: the TIFF is truncated")


def write_directories(directories: list[Directory], file: IO[bytes], **options: bool) -> None:
    import tifftools

    tifftools.write_tiff(directories, file, **options)
    # tifftools gives the pointers to EXIF and GPS the type IFD, but strict EXIF readers require LONG.
    for directory in walk_directories(tifftools.read_tiff(file)["ifds"]):
        for tag in directory["tags"].values():
            if tag["datatype"] == _POINTER:
                file.seek(tag["datapos"] - 6)
                file.write(struct.pack(">H" if directory["bigEndian"] else "<H", LONG))


def serialise_directories(directories: list[Directory], **options: bool) -> bytes:
    buffer = io.BytesIO()
    write_directories(directories, buffer, **options)
    return buffer.getvalue()


def walk_directories(directories: list[Directory]) -> Iterator[Directory]:
    """Yield the directories and, recursively, those that they point to."""
    for directory in directories:
        yield directory
        for tag in directory["tags"].values():
            for chain in tag.get("ifds", ()):
                yield from walk_directories(chain)


def check_single_picture(directories: list[Directory]) -> None:
    """Reject camera RAW and multi-page files, of which a decoder silently returns a preview or one page."""
    for directory in walk_directories(directories):
        if _RAW_TAGS & directory["tags"].keys() or get_photometric(directory["tags"]) in _SENSOR_MODELS:
            raise UnsupportedImageError(CAMERA_RAW)
    has_other_images = Base.SubIFDs in directories[0]["tags"] or len(directories) > 1
    if get_subfile_type(directories[0]) & OVERVIEW and has_other_images:
        raise UnsupportedImageError(f"its first picture is only a preview; {CAMERA_RAW}")
    page_count = sum(Base.ImageWidth in part["tags"] and not get_subfile_type(part) for part in directories)
    check_single_image(page_count, "a multi-page TIFF", "pages")


def read_white_level(tags: Tags) -> int | None:
    """Return the maximum of 9 to 15 bits, if a 16-bit page declares one.

    Other values are ignored, because some writers store the largest actual sample in these tags.
    """
    values = get_tag_values(tags, Base.MaxSampleValue) or get_tag_values(tags, Base.SMaxSampleValue)
    is_declared = get_tag_value(tags, Base.BitsPerSample, 1) == 16 and values and values[0] in WHITE_LEVELS
    return int(values[0]) if is_declared else None


def get_subfile_type(directory: Directory) -> int:
    """Return 0 for a page of its own."""
    return get_tag_value(directory["tags"], Base.NewSubfileType, 0) & (OVERVIEW | MASK)


def get_photometric(tags: Tags) -> int:
    return get_tag_value(tags, Base.PhotometricInterpretation, GREY)


def list_blocks(tags: Tags) -> list[tuple[int, int]]:
    """Return the offset and byte count of each strip or tile."""
    return [
        block
        for offsets, sizes in _BLOCK_TAGS
        if offsets in tags
        for block in zip(get_tag_values(tags, offsets), get_tag_values(tags, sizes), strict=False)
    ]


def get_tag_values(tags: Tags, number: int) -> list[int]:
    return list(tags.get(number, {}).get("data", ()))


def get_tag_value(tags: Tags, number: int, default: int) -> int:
    """Return the tag's first value, or `default` if it has none."""
    return next(iter(tags.get(number, {}).get("data", ())), default)


def get_tag_bytes(content: bytes, tags: Tags, number: int) -> bytes:
    """Return a tag's value as stored in the file. Writers give blocks such as IPTC various types."""
    import tifftools

    if number not in tags:
        return b""
    tag = tags[number]
    start = tag.get("offset", tag["datapos"])
    return content[start : start + tag["count"] * tifftools.Datatype[tag["datatype"]].size]
