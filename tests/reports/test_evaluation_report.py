"""The report of `unhaze evaluate`, in a browser."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser import VIEWPORTS, assert_fits_viewport
from tests.support import create_hazy_scene, create_scene
from unhaze.evaluation.results import Failure, Results
from unhaze.evaluation.scores import ImageScores
from unhaze.reports.evaluation import render_report

IMAGES = ["<img src=x>.jpg", "b.jpg", "c.jpg"]
PSNR = {"hazy input": [9, 9, 9], "first": [20, 10, 30], "second": [25, 30, 15]}


def open_report(page, directory, has_references=True, max_images=1):
    def build_scores(psnr):
        return {"psnr": psnr, "ssim": 0.5, "brightness": 0.9} if has_references else {"brightness": 1 / psnr}

    def load_images(dataset, image):
        return {"hazy input": create_hazy_scene(), "first": create_scene(), "second": create_scene() // 2}

    rows = [
        ImageScores("roads", image, method, build_scores(values[index]))
        for index, image in enumerate(IMAGES)
        for method, values in PSNR.items()
    ]
    results = Results(
        rows, [Failure("roads", "d" * 100, "the file is empty")], [], {"model first": "0f" * 32}
    )
    (directory / "report.html").write_bytes(
        render_report(results, ["first", "second"], load_images, max_images)
    )
    page.goto((directory / "report.html").as_uri())


def test_every_models_worst_image_is_shown(page, tmp_path):
    open_report(page, tmp_path)
    assert page.locator("h3").all_text_contents() == ["b.jpg", "c.jpg"]
    assert page.locator(".slider span + span").all_text_contents() == ["first", "second"]
    expect(page.get_by_text("2 of 3 images, worst first by psnr")).to_be_visible()


def test_without_a_metric_no_image_is_called_the_worst(page, tmp_path):
    open_report(page, tmp_path, has_references=False, max_images=3)
    assert page.locator("h3").all_text_contents() == IMAGES
    assert "worst" not in page.locator("body").inner_text()
    expect(page.locator("img[src=x]")).to_have_count(0)


@pytest.mark.parametrize("viewport", VIEWPORTS)
def test_the_slider_compares_the_input_with_the_selected_method(page, tmp_path, viewport):
    page.set_viewport_size(VIEWPORTS[viewport])
    open_report(page, tmp_path)
    case = page.locator(".case").first
    thumbnails, (before, after) = case.locator(".methods img"), case.locator(".slider img").all()
    thumbnails.last.click()
    assert before.get_attribute("src") == thumbnails.first.get_attribute("src")
    assert after.get_attribute("src") == thumbnails.last.get_attribute("src")
    case.get_by_role("slider").click()
    page.keyboard.press("ArrowRight")
    expect(after).to_have_css("clip-path", re.compile("51%"))
    assert_fits_viewport(page, f"evaluation-report-{viewport}")
