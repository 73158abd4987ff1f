"""The HEIF container (ISO/IEC 23008-12) of AVIF and HEIC files, as a list of items that can be edited.

No encoder at hand writes an EXIF block unchanged, and the AVIF encoders write no HDR properties.
"""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from unhaze.errors import ImageError

Box = tuple[bytes, bytes]
"""A box's type and body."""

_FILE_OFFSET, _IDAT_OFFSET = 0, 1  # construction methods
_ESSENTIAL = 0x8000
_REBUILT_BOXES = (b"iinf", b"iloc", b"iprp", b"iref", b"idat")


@dataclass
class Item:
    type: bytes
    data: bytes = b""
    info: bytes = b"\0"
    """The end of the item's `infe` box: its name, and the content type of a `mime` item."""
    is_hidden: bool = False
    is_in_idat: bool = False
    properties: dict[Box, bool] = field(default_factory=dict)
    """In order, each with whether it is essential."""
    references: list[tuple[bytes, list[int]]] = field(default_factory=list)
    """Each reference's type, and the IDs of the items that it points to."""

    def find_property(self, box_type: bytes, prefix: bytes = b"") -> bytes | None:
        return next(
            (body for kind, body in self.properties if kind == box_type and body.startswith(prefix)), None
        )


@dataclass
class Container:
    file_type: bytes
    primary_id: int
    items: dict[int, Item]
    other_meta_boxes: list[Box]

    def list_coded_items(self) -> list[Item]:
        """Return the primary image, or its tiles if it is a grid."""
        primary = self.items[self.primary_id]
        tile_ids = dict(primary.references).get(b"dimg", [])
        return [self.items[item_id] for item_id in tile_ids] or [primary]

    def add_metadata_item(self, item: Item) -> None:
        item.references = [(b"cdsc", [self.primary_id])]
        self.items[max(self.items) + 1] = item


def iterate_boxes(content: bytes | memoryview) -> Iterator[tuple[bytes, memoryview]]:
    offset = 0
    while offset + 8 <= len(content):
        size, box_type = struct.unpack_from(">L4s", content, offset)
        header_size = 16 if size == 1 else 8
        size = (
            int.from_bytes(content[offset + 8 : offset + 16]) if size == 1 else size or len(content) - offset
        )
        if size < header_size:
            return
        yield box_type, memoryview(content)[offset + header_size : offset + size]
        offset += size


def parse_container(content: bytes) -> Container:
    top_level = dict(reversed(list(iterate_boxes(content))))
    meta_boxes = [(kind, bytes(body)) for kind, body in iterate_boxes(top_level.get(b"meta", b"")[4:])]
    meta = dict(meta_boxes)
    if not meta.keys() >= {b"pitm", b"iinf", b"iloc", b"iprp"}:
        raise ImageError("damaged image: the HEIF header is incomplete")
    items = _read_item_infos(meta[b"iinf"])
    _read_item_data(meta[b"iloc"], items, content, meta.get(b"idat", b""))
    _read_item_properties(meta[b"iprp"], items)
    _read_item_references(meta.get(b"iref", bytes(4)), items)
    other_boxes = [box for box in meta_boxes if box[0] not in _REBUILT_BOXES]
    return Container(bytes(top_level[b"ftyp"]), int.from_bytes(meta[b"pitm"][4:]), items, other_boxes)


def serialise_container(container: Container) -> bytes:
    """Return a file with only the boxes `ftyp`, `meta` and `mdat`."""
    file_type = _pack_box(b"ftyp", container.file_type)
    data_offset = len(file_type) + len(_build_meta_box(container, 0)) + 8
    data = b"".join(item.data for item in container.items.values() if not item.is_in_idat)
    return b"".join([file_type, _build_meta_box(container, data_offset), _pack_box(b"mdat", data)])


class _FieldReader(io.BytesIO):
    def read_integer(self, size: int) -> int:
        data = self.read(size)
        if len(data) < size:
            raise ImageError("damaged image: a box in the HEIF header is truncated")
        return int.from_bytes(data)


def _read_item_infos(body: bytes) -> dict[int, Item]:
    items = {}
    for _, entry in iterate_boxes(body[8 if body[0] else 6 :]):
        reader = _FieldReader(entry)
        version, flags = reader.read_integer(1), reader.read_integer(3)
        item_id, _ = reader.read_integer(4 if version > 2 else 2), reader.read_integer(2)
        items[item_id] = Item(reader.read(4), info=reader.read(), is_hidden=bool(flags & 1))
    return items


def _read_item_data(body: bytes, items: dict[int, Item], content: bytes, inline_data: bytes) -> None:
    reader, version = _FieldReader(body[6:]), body[0]
    offset_size, length_size, base_size, index_size = body[4] >> 4, body[4] & 15, body[5] >> 4, body[5] & 15
    id_size, remaining_bytes = 4 if version > 1 else 2, 4 * len(content)  # bounds items that share data
    for _ in range(reader.read_integer(id_size)):
        item_id = reader.read_integer(id_size)
        method = reader.read_integer(2) & 15 if version else _FILE_OFFSET
        _, base = reader.read_integer(2), reader.read_integer(base_size)
        source, extents = inline_data if method == _IDAT_OFFSET else content, []
        for _ in range(reader.read_integer(2)):
            reader.read_integer(index_size if version else 0)
            start = base + reader.read_integer(offset_size)
            length = reader.read_integer(length_size) or len(source) - start
            remaining_bytes -= max(length, 1)
            if start + length > len(source) or remaining_bytes < 0:
                raise ImageError(f"damaged image: HEIF item {item_id} extends past the end of the file")
            extents.append(source[start : start + length])
        if item := items.get(item_id):
            item.data, item.is_in_idat = b"".join(extents), method == _IDAT_OFFSET


def _read_item_properties(body: bytes, items: dict[int, Item]) -> None:
    boxes = list(iterate_boxes(body))
    properties = [(kind, bytes(value)) for kind, value in iterate_boxes(dict(boxes)[b"ipco"])]
    for associations in (value for kind, value in boxes if kind == b"ipma"):
        reader = _FieldReader(associations)
        version, index_size = reader.read_integer(1), 2 if reader.read_integer(3) & 1 else 1
        for _ in range(reader.read_integer(4)):
            item = items.get(reader.read_integer(4 if version else 2))
            for _ in range(reader.read_integer(1)):
                is_essential, index = divmod(reader.read_integer(index_size), 2 ** (8 * index_size - 1))
                if item and index:
                    item.properties[properties[index - 1]] = bool(is_essential)


def _read_item_references(body: bytes, items: dict[int, Item]) -> None:
    id_size = 4 if body[0] else 2
    for kind, entry in iterate_boxes(body[4:]):
        reader = _FieldReader(entry)
        item = items.get(reader.read_integer(id_size))
        target_ids = [reader.read_integer(id_size) for _ in range(reader.read_integer(2))]
        if item:
            item.references.append((kind, target_ids))


def _build_meta_box(container: Container, data_offset: int) -> bytes:
    """`data_offset` is the file offset of the body of `mdat`."""
    items = container.items
    infos = locations = associations = references = inline_data = b""
    indices: dict[Box, int] = {}
    for item_id, item in items.items():
        infos += _pack_box(
            b"infe", struct.pack(">BxxBH2x4s", 2, item.is_hidden, item_id, item.type) + item.info
        )
        method, offset = (_IDAT_OFFSET, len(inline_data)) if item.is_in_idat else (_FILE_OFFSET, data_offset)
        locations += struct.pack(">HH2xHLL", item_id, method, 1, offset, len(item.data))
        if item.is_in_idat:
            inline_data += item.data
        else:
            data_offset += len(item.data)
        for kind, target_ids in item.references:
            references += _pack_box(
                kind, struct.pack(f">HH{len(target_ids)}H", item_id, len(target_ids), *target_ids)
            )
    described_items = {item_id: item for item_id, item in sorted(items.items()) if item.properties}
    for item_id, item in described_items.items():
        associations += struct.pack(">HB", item_id, len(item.properties))
        for box, is_essential in item.properties.items():
            associations += struct.pack(
                ">H", indices.setdefault(box, len(indices) + 1) | is_essential * _ESSENTIAL
            )
    property_boxes = _pack_box(b"ipco", b"".join(_pack_box(*box) for box in indices))
    property_boxes += _pack_box(b"ipma", struct.pack(">LL", 1, len(described_items)) + associations)
    boxes = [
        *container.other_meta_boxes,
        (b"iloc", struct.pack(">B3xBxH", 1, 0x44, len(items)) + locations),
        (b"iinf", struct.pack(">4xH", len(items)) + infos),
        (b"iref", references and bytes(4) + references),
        (b"iprp", property_boxes),
        (b"idat", inline_data),
    ]
    return _pack_box(b"meta", bytes(4) + b"".join(_pack_box(kind, body) for kind, body in boxes if body))


def _pack_box(box_type: bytes, body: bytes) -> bytes:
    return struct.pack(">L4s", len(body) + 8, box_type) + body
