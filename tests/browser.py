"""Fixtures for headless Chromium. Set UNHAZE_SCREENSHOTS to a directory to keep screenshots."""

import os

import pytest

from tests.support import require_program

VIEWPORTS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 360, "height": 740}}

_TIMEOUT_MS = 120_000
_OFFLINE_FLAGS = [
    *("--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    """Not wider than a module: Playwright keeps an event loop running, which breaks `asyncio.run`."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=_TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_program("chromium"), args=_OFFLINE_FLAGS)


@pytest.fixture
def page(browser):
    """A new tab. An uncaught exception or a dialog in it fails the test."""
    with browser.new_page(viewport=VIEWPORTS["desktop"]) as tab:
        errors = []
        tab.set_default_timeout(_TIMEOUT_MS)
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        yield tab
    assert not errors


def assert_fits_viewport(page, screenshot_name):
    """Neither the page nor a table in it scrolls horizontally."""
    if directory := os.environ.get("UNHAZE_SCREENSHOTS"):
        page.screenshot(path=f"{directory}/{screenshot_name}.jpg", quality=88, full_page=True)
    script = "elements => elements.filter((element) => element.scrollWidth > element.clientWidth).length"
    assert page.eval_on_selector_all("html, .table", script) == 0
