"""The web pages are tested in Chromium. With SCREENSHOTS=FOLDER, each page is also saved as a picture."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium-headless-shell"))


@pytest.fixture
def page(browser):
    """A page that accepts confirmations. Any other dialog, a script error or an outside request fails the test."""
    page, faults = browser.new_page(viewport={"width": 1100, "height": 800}), []

    def on_dialog(dialog):
        if dialog.type != "confirm":
            faults.append(dialog.message)
        dialog.accept()

    def on_outside_request(route):
        faults.append(route.request.url)
        route.abort()

    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", on_dialog)
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.route(lambda url: "//127.0.0.1:" not in url, on_outside_request)
    yield page
    page.close()
    assert faults == []
