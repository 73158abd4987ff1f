"""Conversion between a TIFF's descriptive tags and the metadata blocks of other formats."""

import io

from PIL.ExifTags import Base

from unhaze.images import exif
from unhaze.images.codecs import photoshop
from unhaze.images.codecs.tiff_tags import (
    BYTE,
    UNDEFINED,
    Directory,
    Tags,
    get_tag_bytes,
    read_directories,
    serialise_directories,
)
from unhaze.images.photo import C2PA_MANIFEST, Metadata

LAYOUT_TAGS = frozenset({
    254, 255, 256, 257, 258, 259, 262, 263, 264, 265, 266, 273, 274, 277, 278, 279, 280, 281, 284, 288,
    289, 292, 293, 297, 317, 320, 322, 323, 324, 325, 330, 332, 334, 338, 339, 340, 341, 347,
    *range(512, 522), *range(529, 533), 32997, 32998, 50674,
})  # fmt: skip
"""The tags that describe how pixels are stored. They come from the encoder, never from the source."""
GDAL_METADATA_TAG, NODATA_TAG, PROFILE_TAG, XMP_TAG, C2PA_TAG = 42112, 42113, 34675, 700, 52545
GEOTIFF_TAGS = frozenset(
    {33550, 33920, 33922, 34264, 34735, 34736, 34737, GDAL_METADATA_TAG, NODATA_TAG, 50844}
)

_IPTC_TAG, _PHOTOSHOP_TAG, _LAYERS_TAG = 33723, 34377, 37724
_EXIF_TAGS = {
    *(Base.Make, Base.Model, Base.Software, Base.DateTime, Base.Artist, Base.Copyright, Base.HostComputer),
    *(Base.DocumentName, Base.ImageDescription, Base.Rating, Base.RatingPercent),
    *(Base.XResolution, Base.YResolution, Base.ResolutionUnit),
    *(Base.XPTitle, Base.XPComment, Base.XPAuthor, Base.XPKeywords, Base.XPSubject),
    *(Base.ExifOffset, Base.GPSInfo),
}


def read_metadata(content: bytes, page: Directory) -> Metadata:
    """Return the page's metadata without the tags that `find_stale_tags` lists."""
    tags: Tags = page["tags"]
    native: dict[str, Tags] = {}
    for number in (
        tags.keys() - LAYOUT_TAGS - _EXIF_TAGS - {XMP_TAG, _IPTC_TAG, PROFILE_TAG, *find_stale_tags([page])}
    ):
        name = "GeoTIFF tags" if number in GEOTIFF_TAGS else "private TIFF tags"
        native.setdefault(name, {})[number] = tags[number]
    exif_tags = {number: tag for number, tag in tags.items() if number in _EXIF_TAGS}
    block = serialise_directories([page | {"tags": exif_tags}], bigtiff=False) if exif_tags else b""
    packet, iptc = (get_tag_bytes(content, tags, number) for number in (XMP_TAG, _IPTC_TAG))
    return Metadata(block, packet.rstrip(b"\0"), iptc, native=native)


def find_stale_tags(directories: list[Directory]) -> dict[int, str]:
    """Return the tags that contain or sign the source's pixels, each with its description for a note."""
    tags: Tags = directories[0]["tags"]
    stale = {_LAYERS_TAG: "Photoshop layers"} if _LAYERS_TAG in tags else {}
    if (resources := tags.get(_PHOTOSHOP_TAG)) and resources["datatype"] in (BYTE, UNDEFINED):
        codes = {code for code, _, _ in photoshop.iterate_resources(bytes(resources.get("data", b"")))}
        if codes.intersection(photoshop.THUMBNAILS):
            stale[_PHOTOSHOP_TAG] = "Photoshop resources"
    if any(C2PA_TAG in directory["tags"] for directory in directories):
        stale[C2PA_TAG] = C2PA_MANIFEST
    return stale


def build_metadata_tags(metadata: Metadata) -> Tags:
    excluded = LAYOUT_TAGS | {C2PA_TAG}
    tags = {number: tag for number, tag in _read_main_tags(metadata.exif).items() if number not in excluded}
    if metadata.dpi and metadata.dpi != exif.read_dpi(metadata.exif):
        tags |= _read_main_tags(exif.build_dpi_block(metadata.dpi))
    if metadata.xmp:
        tags[XMP_TAG] = {"datatype": BYTE, "data": metadata.xmp}
    if metadata.iptc:
        tags[_IPTC_TAG] = {"datatype": UNDEFINED, "data": metadata.iptc}
    for group in metadata.native.values():
        tags |= group
    return tags


def _read_main_tags(block: bytes) -> Tags:
    tags: Tags = read_directories(io.BytesIO(block))[0]["tags"] if block else {}
    for tag in tags.values():
        if "ifds" in tag:  # some cameras omit a sub-directory's link, so that other data is read as one
            tag["ifds"] = [chain[:1] for chain in tag["ifds"]]
    return tags
