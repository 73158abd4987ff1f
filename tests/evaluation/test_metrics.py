import sys

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support import ROOT, create_hazy_scene, create_scene, require_shared_file
from unhaze.errors import ConfigError, ImageError, MissingExtraError
from unhaze.evaluation.dark_channel import dehaze_by_dark_channel
from unhaze.evaluation.no_reference import Metric, load_metric
from unhaze.evaluation.scores import score_image

PHOTO = np.asarray(Image.open(ROOT / "unhaze/samples/china.jpg"))


def compute_textbook_ssim(first, second):
    def mean(values):
        return cv2.GaussianBlur(values, (11, 11), 1.5)[5:-5, 5:-5]

    x, y = first.astype(float), second.astype(float)
    a, b, c1, c2 = mean(x), mean(y), (0.01 * 255) ** 2, (0.03 * 255) ** 2
    spread = mean(x * x) - a * a + mean(y * y) - b * b
    return np.mean(
        (2 * a * b + c1) * (2 * (mean(x * y) - a * b) + c2) / ((a * a + b * b + c1) * (spread + c2))
    )


@given(st.integers(11, 80), st.integers(11, 80), st.integers(0, 9))
def test_psnr_and_ssim_agree_with_other_implementations(height, width, seed):
    hazy, reference = create_hazy_scene(height, width, seed), create_scene(height, width, seed)
    scores = score_image(hazy, hazy, reference, [])
    assert scores["psnr"] == pytest.approx(cv2.PSNR(hazy, reference), abs=1e-3)
    assert scores["ssim"] == pytest.approx(compute_textbook_ssim(hazy, reference), abs=1e-3)


def test_a_perfect_copy_is_capped_and_darkening_shows():
    assert score_image(create_scene(), create_scene(), create_scene(), []) == pytest.approx(
        {"psnr": 50, "ssim": 1, "brightness": 1}
    )
    assert score_image(create_hazy_scene() // 2, create_hazy_scene(), None, []) == pytest.approx(
        {"brightness": 0.5}, abs=0.01
    )


def test_the_dark_channel_prior_removes_even_haze():
    reference = create_scene(256, 256)
    reference[:40] = 215  # a sky, which shows the airlight
    hazy = (0.5 * reference + 0.5 * 215).astype(np.uint8)
    assert cv2.PSNR(dehaze_by_dark_channel(hazy), reference) > cv2.PSNR(hazy, reference) + 5


@pytest.mark.parametrize("level", [0, 255])
def test_the_dark_channel_prior_takes_blank_and_tiny_pictures(level):
    blank = np.full((1, 3, 3), level, np.uint8)
    assert np.array_equal(dehaze_by_dark_channel(blank), blank)


def test_a_score_that_is_no_number_is_an_error():
    with pytest.raises(ImageError, match="odd has no value"):
        score_image(create_scene(), create_scene(), None, [Metric("odd", lambda pixels: float("nan"), True)])


@pytest.mark.parametrize(("name", "package"), [("fade", "pyfade"), ("niqe", "pyiqa")])
def test_without_its_library_a_metric_names_the_extra(monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(MissingExtraError, match=f"{name} needs the 'iqa' extra"):
        load_metric(name)


def test_fade_rises_with_fog():
    pytest.importorskip("pyfade")
    fade = load_metric("FADE")
    assert fade.lower_is_better
    assert fade.score(PHOTO // 2 + 110) > 1.5 * fade.score(PHOTO)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("piqe", None), ("niqe", "niqe_modelparameters.mat"), ("brisque", "brisque_svm_weights.pth")],
)
def test_pyiqas_metrics_prefer_the_sharp_photo(name, parameters):
    pytest.importorskip("pyiqa")
    spec = f"{name}={require_shared_file(f'metrics/{parameters}')}" if parameters else name
    metric = load_metric(spec, torch.device("cpu"))
    assert metric.lower_is_better
    assert 0 < metric.score(PHOTO) < metric.score(cv2.GaussianBlur(PHOTO, (0, 0), 3))


def test_a_metric_that_cannot_load_says_why(tmp_path):
    pytest.importorskip("pyiqa")
    (tmp_path / "junk.mat").write_text("not parameters")
    for spec, cause in [
        ("nique", "choose fade or one of .*niqe"),
        (f"niqe={tmp_path}/absent.mat", "no such file"),
        (f"niqe={tmp_path}/junk.mat", "cannot load the metric niqe: .+"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            load_metric(spec)
