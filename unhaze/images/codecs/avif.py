"""AVIF. libvips decodes, because Pillow silently reduces 10 bits to 8."""

import re
import struct
from dataclasses import replace
from functools import partial

import numpy as np

from unhaze.images.codecs import av1, heif, pillow, vips
from unhaze.images.codecs.heif_container import Container, iterate_boxes, parse_container, serialise_container
from unhaze.images.codecs.spec import CodecSpec, FormatCapabilities
from unhaze.images.limits import check_single_image, check_size, get_av1_thread_limit
from unhaze.images.photo import FileProperties

_NCLX = struct.Struct(">4sHHHB")  # "nclx", primaries, transfer, matrix, range
_FULL_RANGE = 0x80
_MONOCHROME, _SUBSAMPLED_X, _SUBSAMPLED_Y = 0x10, 0x08, 0x04  # flags in the third byte of av1C
_HDR_TRANSFERS = (16, 18)  # PQ and HLG


def read_avif(content: bytes, max_pixels: int) -> tuple[np.ndarray, FileProperties]:
    check_single_image(_count_frames(content), "an animation", "frames")
    container = parse_container(content)
    image = vips.open_header("heif", content)
    check_size(image.width, image.height, max_pixels)
    bits, profile = image.get("bits-per-sample"), vips.read_block(image, "icc-profile-data")
    block, packet = vips.read_block(image, "exif-data"), vips.read_block(image, "xmp-data")
    properties = heif.read_properties(content, container, block, packet, bits)

    flags = (container.list_coded_items()[0].find_property(b"av1C") or bytes(3))[2]
    is_grey = flags & _MONOCHROME and not image.hasalpha()
    codes = _read_colour_codes(container)
    encoding = {"is_subsampled": bool(flags & _SUBSAMPLED_X and flags & _SUBSAMPLED_Y), "colour_codes": codes}
    has_own_colour_space = codes and (not profile or codes[1] in _HDR_TRANSFERS)
    return heif.fill_low_bits(vips.to_samples(image[0] if is_grey else image), bits), replace(
        properties,
        profile=profile,
        encoding={**properties.encoding, **encoding},
        native={heif.COLOUR_CODES: codes} if has_own_colour_space else {},
    )


def write_avif(samples: np.ndarray, properties: FileProperties, quality: int | None) -> bytes:
    encode = partial(_encode_8_bit if samples.dtype == np.uint8 else _encode_high_bit_depth, properties)
    container = parse_container(encode(samples, quality or heif.choose_quality(samples, properties, encode)))
    heif.add_metadata(container, properties)
    if codes := properties.encoding.get("colour_codes"):
        _set_colour_codes(container, *codes)
    return serialise_container(container)


def _encode_8_bit(properties: FileProperties, samples: np.ndarray, quality: int) -> bytes:
    subsampling = "4:2:0" if _is_subsampled(properties, quality) else "4:4:4"
    return pillow.save_image(
        pillow.to_image(samples),
        "AVIF",
        quality=quality,
        subsampling="4:0:0" if samples.shape[2] < 3 else subsampling,
        speed=8,
        icc_profile=properties.profile,
        max_threads=get_av1_thread_limit(),
    )


def _encode_high_bit_depth(properties: FileProperties, samples: np.ndarray, quality: int) -> bytes:
    image = vips.to_image(samples)
    vips.attach_block(image, "icc-profile-data", properties.profile)
    content = image.heifsave_buffer(
        compression="av1",
        bitdepth=properties.encoding.get("bits", heif.DEFAULT_HIGH_BIT_DEPTH),
        Q=quality,
        lossless=quality == heif.LOSSLESS_QUALITY,
        subsample_mode="on" if _is_subsampled(properties, quality) else "off",
        effort=1,
        keep="icc",
    )
    return bytes(content)


def _is_subsampled(properties: FileProperties, quality: int) -> bool:
    return properties.encoding.get("is_subsampled", False) and quality != heif.LOSSLESS_QUALITY


def _read_colour_codes(container: Container) -> tuple[int, int] | None:
    """Return the primaries and the transfer function, or `None` for sRGB. The container has precedence."""
    if box := container.items[container.primary_id].find_property(b"colr", b"nclx"):
        _, primaries, transfer, _, _ = _NCLX.unpack_from(box)
    else:
        primaries, transfer, _ = av1.read_colour_description(container.list_coded_items()[0].data)
    return None if heif.is_srgb(primaries, transfer) else (primaries, transfer)


def _set_colour_codes(container: Container, primaries: int, transfer: int) -> None:
    """Write the codes to the AV1 stream and to the container, since readers differ in which they use."""
    for item in container.list_coded_items():
        item.data = av1.replace_colour_description(item.data, primaries, transfer)
    primary = container.items[container.primary_id]
    primary.properties.pop((b"colr", primary.find_property(b"colr", b"nclx") or b""), None)
    description = av1.read_colour_description(container.list_coded_items()[0].data)
    primary.properties[b"colr", _NCLX.pack(b"nclx", *description, _FULL_RANGE)] = False


def _count_frames(content: bytes) -> int:
    """Return the sample count of an image sequence's first track, or 0 for a still image."""
    movie = bytes(dict(iterate_boxes(content)).get(b"moov", b""))
    return int.from_bytes(movie.partition(b"stsz")[2][8:12])


CODEC = CodecSpec(
    name="avif",
    extensions=(".avif",),
    signature=re.compile(rb".{4}ftyp(avi[fs]|(mif1|msf1)(.{4}){1,8}?avi[fs])", re.DOTALL),
    read=read_avif,
    write=write_avif,
    capabilities=FormatCapabilities(max_bits=12, max_grey_bits=8),
    is_lossy=True,
    max_side=32_768,
    strip_metadata=heif.strip_heif_metadata,
)
