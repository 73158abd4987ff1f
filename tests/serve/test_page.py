"""The page, in headless Chromium, against the real middleware and app in this process, without Ray."""

import importlib.util
import io
import re
from contextlib import contextmanager
from threading import Thread

import httpx
import pytest
import uvicorn
from PIL import Image
from playwright.sync_api import expect

from tests.browser import VIEWPORTS, assert_fits_viewport
from tests.cluster import wait_until
from tests.serve.support import create_photo, create_test_app, decode_pixels
from tests.support import ROOT, create_hazy_scene, find_free_port
from unhaze import images
from unhaze.options import OPTION_GROUPS, list_options
from unhaze.serve.access import AccessPolicy
from unhaze.serve.gate import AdmissionMiddleware
from unhaze.serve.uploads import UploadBuffers

_DISPATCH_FILE_EVENT = """([type, name, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name));
  const event = type === "drop"
    ? new DragEvent(type, { dataTransfer: data, bubbles: true })
    : new ClipboardEvent(type, { clipboardData: data, bubbles: true });
  document.body.dispatchEvent(event);
}"""


@contextmanager
def serve_app(app, port=None, token=""):
    port = port or find_free_port()
    middleware = AdmissionMiddleware(app, AccessPolicy(token), UploadBuffers(10))
    server = uvicorn.Server(uvicorn.Config(middleware, port=port, lifespan="off", log_config=None))
    (thread := Thread(target=server.run)).start()
    try:
        wait_until(lambda: server.started, "the server")
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def app():
    return create_test_app("ipc=ipc-fast", "selfpromer")


@pytest.fixture(scope="module")
def url(app):
    with serve_app(app) as url:
        yield url


@pytest.fixture
def tab(page, url):
    """The page, loaded. A request to another origin fails the test."""
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url.removeprefix("blob:")))
    page.goto(url)
    expect(page.get_by_label("Model")).to_have_value("ipc")
    expect(page.get_by_role("slider", name="Strength")).to_be_visible()
    yield page
    assert all(requested_url.startswith(url) for requested_url in requested_urls)


def post_photo(url, content, **query):
    return httpx.post(f"{url}/v1/dehaze", content=content, params=query, timeout=120, trust_env=False).content


def encode_image(pixels, format, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def choose_files(page, files):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add photos").press("Enter")
    chooser.value.set_files(files)


def upload_file(page, name, content):
    choose_files(page, {"name": name, "mimeType": "application/octet-stream", "buffer": content})


def wait_for_result(page):
    expect(page.get_by_role("link", name="Download")).to_be_visible()


def download_result(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").press("Enter")
    return download.value.suggested_filename, download.value.path().read_bytes()


def hold_next_request(page, pattern, trigger):
    """Call `trigger`, and return the route of the request that it causes, unanswered."""
    routes = []
    page.route(pattern, lambda route: routes.append(route), times=1)
    trigger()
    wait_until(lambda: page.wait_for_timeout(20) or routes, f"a request for {pattern}")
    return routes[0]


def assert_pictures_are_shown(page, width):
    wait_for_result(page)
    for image in ("#before", "#after"):
        expect(page.locator(image)).to_be_visible()
        expect(page.locator(image)).to_have_js_property("naturalWidth", width)
    expect(page.locator("#welcome")).to_be_hidden()


def test_upload_compare_and_download(tab, url):
    upload_file(tab, "harbour.v2.jpg", create_photo())
    assert download_result(tab) == ("harbour.v2-unhazed.jpg", post_photo(url, create_photo()))

    frame, slider = tab.locator("#comparison"), tab.get_by_label("Divider")
    box, initial_screenshot = frame.bounding_box(), frame.screenshot()
    tab.mouse.move(box["x"] + box["width"] / 2, box["y"] + 200)
    tab.mouse.down()
    tab.mouse.move(box["x"] + box["width"] / 5, box["y"] + 200)
    tab.mouse.up()
    expect(slider).to_have_value("20")
    assert frame.screenshot() != initial_screenshot
    tab.keyboard.press("ArrowRight")  # the click has focused the slider
    expect(tab.locator("#before")).to_have_css("clip-path", re.compile("79%"))

    tab.get_by_label("Model").select_option("selfpromer")
    tab.get_by_role("slider", name="Strength").press("ArrowLeft")
    assert download_result(tab)[1] == post_photo(url, create_photo(), model="selfpromer", strength=0.95)

    tab.get_by_label("Dehazed").press("ArrowRight")
    name, content = download_result(tab)
    assert (name, decode_pixels(content).shape) == ("harbour.v2-depth.png", (96, 128))


def test_every_declared_http_option_has_a_control_that_is_sent(tab, url):
    names = tab.eval_on_selector_all("#settings :is(input, select)", "all => all.map((item) => item.name)")
    assert set(names) == {"model"} | {
        option.name for option in list_options(*OPTION_GROUPS) if option.spec.http
    }
    upload_file(tab, "a.png", create_photo("png"))
    tab.get_by_text("More options").click()
    tab.get_by_label("Format").select_option("webp")
    tab.get_by_label("Quality").fill("40")
    assert download_result(tab) == (
        "a-unhazed.webp",
        post_photo(url, create_photo("png"), format="webp", quality=40),
    )


def test_download_names_keep_their_dots_and_end_in_the_right_extension(tab):
    for name, format, expected in [
        ("scan.2026.05.17", "png", "scan.2026.05.17-unhazed.png"),
        ("a.b.c.JPEG", "jpeg", "a.b.c-unhazed.JPEG"),
        ("not.a.jpeg.jpg", "png", "not.a.jpeg-unhazed.png"),
    ]:
        upload_file(tab, name, create_photo(format))
        assert download_result(tab)[0] == expected


def test_the_last_choice_is_shown_whatever_it_interrupts(tab, url):
    tab.get_by_role("button", name="china.jpg").dblclick()
    assert_pictures_are_shown(tab, 640)
    # The setting changes while the server is still converting the original for display.
    route = hold_next_request(
        tab, "**/v1/dehaze?strength=0&*", lambda: upload_file(tab, "a.tif", create_photo("tiff"))
    )
    with tab.expect_response("**/v1/models*"):
        tab.get_by_role("slider", name="Strength").fill("0.5")
    route.continue_()
    assert_pictures_are_shown(tab, 128)
    assert download_result(tab)[1] == post_photo(url, create_photo("tiff"), strength=0.5)


def test_a_photo_judged_clear_can_be_dehazed_anyway(tab, url):
    tab.get_by_role("button", name="china.jpg").click()
    content = (ROOT / "unhaze/samples/china.jpg").read_bytes()
    assert download_result(tab)[1] == content
    expect(tab.get_by_role("status").first).to_contain_text("no haze")
    tab.get_by_role("button", name="Dehaze anyway").click()
    assert download_result(tab)[1] == post_photo(url, content, force=True) != content
    expect(tab.get_by_role("button", name="Dehaze anyway")).to_be_hidden()


def test_dropped_and_pasted_photos_keep_their_format_and_their_names_stay_text(tab, url):
    name = "<img src=x onerror=alert(1)>.tif"
    tab.evaluate(_DISPATCH_FILE_EVENT, ["drop", name, list(create_photo("tiff"))])
    assert download_result(tab)[1] == post_photo(url, create_photo("tiff"))
    expect(tab.locator("#name")).to_have_text(name)
    expect(tab.locator("img[src=x]")).to_have_count(0)
    assert_pictures_are_shown(tab, 128)  # although Chromium cannot decode TIFF

    tab.evaluate(_DISPATCH_FILE_EVENT, ["paste", "image.png", list(create_photo("png"))])
    assert download_result(tab) == ("image-unhazed.png", post_photo(url, create_photo("png")))


def test_photos_that_the_browser_cannot_decode_get_thumbnails_even_if_not_selected(tab):
    formats = ["png", "tiff"]
    if importlib.util.find_spec("pillow_heif"):
        formats.append("heic")
    contents = {f"a.{format}": images.encode_pixels(create_hazy_scene(), format) for format in formats}
    choose_files(
        tab, [{"name": name, "mimeType": "", "buffer": content} for name, content in contents.items()]
    )
    for name in contents:
        expect(tab.get_by_role("button", name=name).locator("img")).to_have_js_property("naturalWidth", 128)


@pytest.mark.parametrize("format", ["webp", "jpeg", "png"])
def test_a_photo_with_an_exif_rotation_is_upright(tab, format):
    exif = Image.Exif()
    exif[0x0112] = 6
    upload_file(tab, f"rotated.{format}", encode_image(create_hazy_scene(), format, exif=exif))
    assert_pictures_are_shown(tab, 96)


def test_progress_and_errors_are_shown(tab):
    route = hold_next_request(tab, "**/v1/dehaze*", lambda: upload_file(tab, "notes.jpg", b"not a photo"))
    expect(tab.get_by_role("progressbar")).to_be_visible()
    route.continue_()
    expect(tab.get_by_role("alert")).to_contain_text("not an image")
    expect(tab.get_by_role("progressbar")).to_be_hidden()
    expect(tab.locator("#download")).to_have_attribute("aria-disabled", "true")


def test_on_a_phone_the_error_for_an_empty_file_is_in_view(tab):
    tab.set_viewport_size({"width": 360, "height": 600})
    upload_file(tab, "portrait.jpg", create_photo(height=256, width=128))
    wait_for_result(tab)
    upload_file(tab, "empty.jpg", b"")
    expect(tab.get_by_role("alert")).to_contain_text("This file is empty")
    expect(tab.get_by_role("alert")).to_be_in_viewport(ratio=1)
    assert_fits_viewport(tab, "page-error-phone")


def test_a_moved_file_must_be_chosen_again(tab, tmp_path):
    (tmp_path / "a.jpg").write_bytes(create_photo())
    choose_files(tab, tmp_path / "a.jpg")
    wait_for_result(tab)
    (tmp_path / "a.jpg").rename(tmp_path / "b.jpg")
    tab.get_by_role("slider", name="Strength").press("ArrowLeft")
    expect(tab.get_by_role("alert")).to_contain_text("Choose the file again")


def test_a_request_that_hangs_times_out_and_can_be_retried(tab):
    tab.clock.install()
    hold_next_request(tab, "**/v1/dehaze*", lambda: upload_file(tab, "a.jpg", create_photo()))
    tab.clock.fast_forward("02:00")
    expect(tab.get_by_role("alert")).to_contain_text("did not answer")
    tab.get_by_role("button", name="Try again").click()
    assert_pictures_are_shown(tab, 128)


def test_a_wrong_token_in_any_script_can_be_corrected(page, app):
    with serve_app(app, token="secret") as url:
        page.goto(url)
        upload_file(page, "a.jpg", create_photo())
        for token in ("пароль", "wrong", "secret"):
            page.get_by_label("API token").fill(token)
            page.keyboard.press("Enter")
            if token != "secret":
                expect(page.get_by_role("alert")).to_contain_text("Wrong token")
                assert_fits_viewport(page, "page-token-desktop")
        assert_pictures_are_shown(page, 128)


def test_the_model_list_follows_a_restarted_server(page, app):
    with serve_app(app, port := find_free_port()) as url:
        page.goto(url)
        upload_file(page, "a.jpg", create_photo())
        wait_for_result(page)
    with serve_app(create_test_app("night=ipc-fast"), port):
        page.get_by_role("slider", name="Strength").press("ArrowLeft")
        wait_for_result(page)
        assert page.get_by_label("Model").locator("option").all_text_contents() == ["night"]


@pytest.mark.parametrize("viewport", VIEWPORTS)
def test_every_screen_fits_and_the_links_lead_to_readable_pages(tab, viewport):
    tab.set_viewport_size(VIEWPORTS[viewport])
    assert_fits_viewport(tab, f"page-welcome-{viewport}")
    tab.get_by_role("button", name="synthetic-fog.jpg").click()
    wait_for_result(tab)
    expect(tab.locator("#comparison")).to_be_in_viewport(ratio=0.99)
    assert_fits_viewport(tab, f"page-{viewport}")
    tab.get_by_text("More options").click()
    assert_fits_viewport(tab, f"page-options-{viewport}")
    for link, cell in {"Sample credits": "CC BY 2.0", "API": "strength"}.items():
        tab.get_by_role("link", name=link).click()
        expect(tab.get_by_role("cell", name=cell).first).to_be_visible()
        assert_fits_viewport(tab, f"page-{link.split()[-1].lower()}-{viewport}")
        tab.go_back()
