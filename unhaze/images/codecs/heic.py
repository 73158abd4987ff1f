"""HEIC, through the `heic` extra, because the only wheel that encodes it is under the GPL."""

import io
import re
from dataclasses import replace
from functools import partial
from types import ModuleType

import numpy as np

from unhaze.errors import MissingExtraError
from unhaze.images.codecs import heif
from unhaze.images.codecs.heif_container import parse_container, serialise_container
from unhaze.images.codecs.spec import CodecSpec, FormatCapabilities
from unhaze.images.limits import check_memory, check_single_image, check_size, get_codec_thread_limit
from unhaze.images.photo import FileProperties

_LOSSLESS = -1
_TILE_SIDE, _MAX_UNTILED_SIDE = 2048, 8192  # HEVC's highest level holds 35 MP, so larger images are a grid


def import_pillow_heif() -> ModuleType:
    try:
        import pillow_heif
    except ModuleNotFoundError:
        raise MissingExtraError("HEIC", "heic") from None
    pillow_heif.options.DECODE_THREADS = get_codec_thread_limit()
    return pillow_heif


def read_heic(content: bytes, max_pixels: int) -> tuple[np.ndarray, FileProperties]:
    file = import_pillow_heif().open_heif(content, convert_hdr_to_8bit=False)
    check_single_image(len(file), "a HEIC burst or animation", "pictures")
    image = file[0]
    check_size(image.size[0], image.size[1], max_pixels)
    check_memory(image.size[0], image.size[1], 12)
    info = image.info
    properties = heif.read_properties(
        content, parse_container(content), info["exif"] or b"", info.get("xmp", b""), info["bit_depth"]
    )
    encoding = {"chroma": info.get("chroma"), "is_premultiplied": image.premultiplied_alpha}
    auxiliary_images = ("the depth and gain maps",) if info["depth_images"] or info.get("aux") else ()
    return heif.fill_low_bits(np.atleast_3d(np.asarray(image)), info["bit_depth"]), replace(
        properties,
        profile=info.get("icc_profile") or b"",
        encoding={**properties.encoding, **encoding},
        native={heif.COLOUR_CODES: codes} if (codes := _read_colour_codes(info)) else {},
        dropped_features=properties.dropped_features + auxiliary_images,
    )


def write_heic(samples: np.ndarray, properties: FileProperties, quality: int | None) -> bytes:
    encode = partial(_encode_samples, properties)
    container = parse_container(encode(samples, quality or heif.choose_quality(samples, properties, encode)))
    heif.add_metadata(container, properties)
    return serialise_container(container)


def _encode_samples(properties: FileProperties, samples: np.ndarray, quality: int) -> bytes:
    height, width, channel_count = samples.shape
    mode = ("L", "LA", "RGB", "RGBA")[channel_count - 1]
    if properties.encoding.get("is_premultiplied"):
        mode = mode.replace("A", "a")
    is_tiled = max(height, width) > _MAX_UNTILED_SIDE or height * width > _MAX_UNTILED_SIDE**2 // 2
    buffer = io.BytesIO()
    import_pillow_heif().encode(
        mode if samples.dtype == np.uint8 else f"{mode};16",
        (width, height),
        samples.tobytes(),
        buffer,
        quality=_LOSSLESS if quality == heif.LOSSLESS_QUALITY else quality,
        bit_depth=properties.encoding.get("bits", heif.DEFAULT_HIGH_BIT_DEPTH),
        chroma=properties.encoding.get("chroma"),
        tile_size=_TILE_SIDE if is_tiled else 0,
        enc_params={"preset": "fast", "x265:pools": str(get_codec_thread_limit())},
        icc_profile=properties.profile or None,
        **properties.native.get(heif.COLOUR_CODES, {}),
    )
    return buffer.getvalue()


def _read_colour_codes(info: dict) -> dict[str, int]:
    """Return the encoder options that reproduce the colour space; none for sRGB."""
    codes = info.get("nclx_profile")
    if not codes or heif.is_srgb(codes["color_primaries"], codes["transfer_characteristics"]):
        return {}
    names = ("color_primaries", "transfer_characteristics", "matrix_coefficients", "full_range_flag")
    return {name: codes[name] for name in names}


CODEC = CodecSpec(
    name="heic",
    extensions=(".heic", ".heif", ".hif"),
    signature=re.compile(rb".{4}ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL),
    read=read_heic,
    write=write_heic,
    capabilities=FormatCapabilities(max_bits=12),
    is_lossy=True,
    strip_metadata=heif.strip_heif_metadata,
    import_encoder=import_pillow_heif,
)
