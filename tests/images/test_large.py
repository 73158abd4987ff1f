"""Large photos, through the command."""

import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.images.files import compute_psnr
from tests.support import ROOT, create_hazy_scene
from unhaze import Dehazer

# The kernel's own record of the peak. `ru_maxrss` would count what the parent held when it forked.
MEASURING_SCRIPT = """
import atexit, pathlib
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
from unhaze.cli import main
main()
"""


def measure_peak_gibibytes(*arguments):
    output = subprocess.check_output([sys.executable, "-c", MEASURING_SCRIPT, "dehaze", *map(str, arguments)])
    assert b"1 done" in output
    return int(output.split()[-1]) / 2**20


@pytest.mark.slow
@pytest.mark.parametrize("name", ["upright.jpg", "turned.jpg", "plain.png"])
def test_50_megapixels_take_at_most_one_and_a_half_gibibytes(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6 if name == "turned.jpg" else 1
    hazy = Image.fromarray(cv2.resize(create_hazy_scene(384, 512), (8192, 6144)))
    hazy.save(tmp_path / name, exif=exif, quality=95, compress_level=1)
    assert measure_peak_gibibytes(tmp_path / name, "-o", tmp_path / "out", "--device", "cpu") < 1.5
    assert Image.open(tmp_path / "out" / name).size == (8192, 6144)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["ipc", "selfpromer"])
def test_a_reduced_copy_gets_the_correction_of_the_full_image(model):
    sample = np.asarray(Image.open(ROOT / "unhaze/samples/china.jpg"))
    large = cv2.resize(
        cv2.addWeighted(sample, 0.6, sample, 0, 85), (8000, 5344), interpolation=cv2.INTER_CUBIC
    )

    def shrink_to_preview(pixels):
        return cv2.resize(pixels, (512, 342), interpolation=cv2.INTER_AREA)

    dehaze = Dehazer(model, device="cpu")
    preview = dehaze(shrink_to_preview(large))
    assert not np.array_equal(preview, shrink_to_preview(large))
    assert compute_psnr(preview, shrink_to_preview(dehaze(large))) >= 30
