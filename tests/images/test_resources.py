"""File size, memory and threads."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.images.files import (
    compute_psnr,
    create_16_bit_scene,
    encode_file,
    encode_with_vips,
    open_image,
    read_tiff_pages,
    render_image,
)
from tests.support import ROOT, create_hazy_scene
from unhaze import images
from unhaze.errors import ImageError
from unhaze.images import limits

PHOTO = np.asarray(Image.open(ROOT / "unhaze/samples/china.jpg").resize((640, 384))) // 2 + 110
LOSSY_FILES = {
    "heic 40": lambda: encode_file(PHOTO, "heic", quality=40),
    "avif 45": lambda: encode_file(PHOTO, "avif", quality=45, speed=8),
    "avif 85": lambda: encode_file(PHOTO, "avif", quality=85, speed=8, subsampling="4:4:4"),
    "avif 10 bits": lambda: encode_with_vips(PHOTO.astype(np.uint16) * 257, ".avif", bitdepth=10, effort=1),
    "tiff RGB": lambda: encode_file(PHOTO, "tiff", compression="jpeg", quality=70),
    "tiff grey": lambda: encode_file(PHOTO[..., 1], "tiff", compression="jpeg", quality=70),
    "tiff CMYK": lambda: encode_file(Image.fromarray(PHOTO).convert("CMYK"), "tiff", compression="jpeg"),
    "tiff YCbCr": lambda: encode_file(
        Image.fromarray(PHOTO).convert("YCbCr"), "tiff", compression="jpeg", quality=96
    ),
    "tiff pyramid": lambda: encode_with_vips(
        PHOTO, ".tif", compression="jpeg", Q=80, tile=True, pyramid=True
    ),
}


@pytest.mark.parametrize("name", LOSSY_FILES)
def test_a_lossy_file_stays_near_its_size_and_quality(engine, dehaze, name):
    source = LOSSY_FILES[name]()
    result = dehaze(source).content
    assert 0.8 < len(result) / len(source) < 1.8
    expected = engine.dehaze(images.to_rgb8(images.decode(source).pixels)).pixels
    assert compute_psnr(render_image(result), expected) > 26
    if name.startswith("tiff"):
        before, after = (read_tiff_pages(content)[0]["tags"] for content in (source, result))
        assert [after[tag]["data"] for tag in (259, 262)] == [before[tag]["data"] for tag in (259, 262)]
        assert len(dehaze(source, quality=20).content) < 0.7 * len(result)


def test_an_avif_does_not_depend_on_the_thread_limit(monkeypatch):
    results = set()
    for thread_limit in (1, 3):
        monkeypatch.setattr(limits, "_codec_thread_limit", thread_limit)
        results.add(
            tuple(images.encode_pixels(pixels, "avif", 60) for pixels in (PHOTO, create_16_bit_scene()))
        )
    assert len(results) == 1


def test_the_thread_limit_reaches_the_codecs(monkeypatch):
    import pyvips
    from PIL import _avif

    thread_counts, encoder = [], _avif.AvifEncoder
    monkeypatch.setattr(_avif, "AvifEncoder", lambda *args: thread_counts.append(args[4]) or encoder(*args))
    monkeypatch.setattr(limits, "_codec_thread_limit", 64)
    images.limit_codec_threads(3)
    assert open_image(images.encode_pixels(create_hazy_scene(), "avif")).size == (128, 96)
    images.encode_pixels(create_hazy_scene(), "tiff")
    assert (thread_counts, pyvips.concurrency_get()) == ([3], 3)


MEMORY_SCRIPT = """
import pathlib, resource, sys
import psutil, pyvips, simplejpeg, tifftools
from unhaze import images
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    content = path.read_bytes()
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 16 * 2**20, -1))
    try:
        images.decode(content)
    except MemoryError:
        print(path.name)
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_a_failed_allocation_is_not_damage(tmp_path):
    black = Image.new("RGB", (3000, 3000))
    files = {
        "jpeg": encode_file(black, "jpeg"),
        "png": encode_file(black, "png", compress_level=1),
        "progressive": encode_file(black.convert("L"), "jpeg", progressive=True),
        "tiff": encode_file(black, "tiff", compression="packbits"),
        "webp": encode_file(black, "webp", method=0),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    output = subprocess.check_output([sys.executable, "-c", MEMORY_SCRIPT, tmp_path], text=True)
    assert output.split() == list(files)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_float_rounding_error_is_clipped_and_larger_values_are_refused(dtype):
    array = np.array([[np.nextafter(dtype(1), dtype(2)), -1e-7, 0.5]], dtype)
    assert images.from_array(array)[0].ravel().tolist() == [1, 0, 0.5]
    with pytest.raises(ImageError, match="floats from 0 to 1"):
        images.from_array(array * 1.01)
