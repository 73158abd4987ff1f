"""Creation and inspection of test files, independently of the code under test."""

import io
import json
import struct
import subprocess
import zlib

import numpy as np
import pytest
import pyvips
import tifftools
from PIL import Image, ImageOps

from tests.support import create_hazy_scene, require_program

FORMATS = ["jpeg", "png", "webp", "tiff", "bmp", "avif", "heic"]
WITH_METADATA = [format for format in FORMATS if format != "bmp"]

SHORT, LONG, ASCII, DOUBLE, UNDEFINED = 3, 4, 2, 12, 7


def encode_file(picture, format, **options):
    image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    buffer = io.BytesIO()
    if format == "heic":
        pytest.importorskip("pillow_heif").from_pillow(image).save(buffer, **{"quality": 95} | options)
    else:
        lossy = {"quality": 95} if format in ("jpeg", "webp", "avif") else {}
        image.save(buffer, format, **lossy | options)
    return buffer.getvalue()


def open_image(content):
    if content[8:12] in (b"heic", b"heix"):
        return pytest.importorskip("pillow_heif").open_heif(content).to_pillow()
    return Image.open(io.BytesIO(content))


def render_image(content):
    """Return the RGB pixels in display orientation."""
    return np.asarray(ImageOps.exif_transpose(open_image(content)).convert("RGB"))


def compute_psnr(a, b):
    return 10 * np.log10(np.iinfo(a.dtype).max ** 2 / max(np.mean((a.astype(float) - b) ** 2), 1e-9))


def create_16_bit_scene(channels=3, top=65535):
    """(H, W, C) uint16 that uses its low bits. The second or fourth channel is alpha."""
    random = np.random.default_rng(0)
    colour = create_hazy_scene()[..., : 1 if channels < 3 else 3]
    samples = ((colour + random.random(colour.shape)) * (top / 256)).astype(np.uint16)
    if channels in (1, 3):
        return samples
    return np.dstack([samples, random.integers(1, 65535, colour.shape[:2], np.uint16)])


def encode_with_vips(samples, suffix, interpretation=None, **options):
    names = ("grey16", "rgb16") if samples.dtype == np.uint16 else ("b-w", "srgb")
    image = pyvips.Image.new_from_array(samples, interpretation=interpretation or names[samples.shape[2] > 2])
    return image.write_to_buffer(suffix, **options)


def decode_with_vips(content):
    return np.atleast_3d(pyvips.Image.new_from_buffer(content, "").numpy())


def load_profile(name):
    """`p3`, `cmyk` or `sgrey`."""
    return bytes(pyvips.Image.profile_load(name))


def read_tiff_pages(content):
    return tifftools.read_tiff(io.BytesIO(content))["ifds"]


def build_tiff(pages, **options):
    buffer = io.BytesIO()
    tifftools.write_tiff(pages, buffer, **options)
    return buffer.getvalue()


def build_page(content, tags):
    """A TIFF's first page, with `{number: (datatype, data)}` set."""
    page = read_tiff_pages(content)[0]
    page["tags"] |= {number: {"datatype": kind, "data": data} for number, (kind, data) in tags.items()}
    return page


def build_segment(marker, payload):
    return struct.pack(">HH", 0xFF00 + marker, len(payload) + 2) + payload


def run_exiftool(*arguments, content=b""):
    command = [require_program("exiftool"), *map(str, arguments), "-"]
    return subprocess.run(command, input=content, capture_output=True, check=True).stdout


def read_tags(content):
    """By `Group:Name`, with numbers as numbers."""
    return json.loads(run_exiftool("-json", "-n", "-G", "-a", "-m", content=content))[0]


def build_canon_exif():
    """With a maker note whose offsets, as in Canon's, count from the start of the whole block."""
    owner, placeholder = b"The maker note's owner\0", b"\xaa" * 64
    exif = Image.Exif()
    exif.endian = "<"
    exif.update({0x010F: "Canon", 0x0110: "Canon EOS 5D", 0x8769: {0x927C: placeholder}})
    block = exif.tobytes()
    start = block.index(placeholder) - len(b"Exif\0\0")
    note = struct.pack("<HHHLLL", 1, 0x0009, ASCII, len(owner), start + 18, 0) + owner
    return block.replace(placeholder, note.ljust(len(placeholder), b"\0"))


def build_box(box_type, body):
    return struct.pack(">L4s", len(body) + 8, box_type) + body


def insert_png_chunk(content, chunk_type, body):
    """Insert the chunk before IEND, or after IHDR if the standard requires it before the pixels."""
    chunk = struct.pack(">L4s", len(body), chunk_type) + body + zlib.crc32(chunk_type + body).to_bytes(4)
    offset = -12 if chunk_type in (b"tEXt", b"zTXt", b"iTXt") else 33
    return content[:offset] + chunk + content[offset:]
