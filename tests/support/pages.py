"""Helpers for the tests of the web pages."""

import os
from pathlib import Path

from playwright.sync_api import expect

from converters.targets import TARGETS
from tests.support.models import Net, floats

HOSTILE = "<img src=x onerror=alert(1)>'\""


def look(page, name):
    """Asserts that the page has no horizontal overflow, wide or narrow, and no image or alert."""
    expect(page.locator(".loading")).to_have_count(0)
    scrolled = page.evaluate("scrollY")
    for width in (380, 1100):
        page.set_viewport_size({"width": width, "height": 800})
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.evaluate("y => scrollTo(0, y)", scrolled)  # Chromium would jump back by itself, in the middle of a click.
    assert page.locator("main img, [role=alert]").count() == 0


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page, name):
    return page.get_by_label(name, exact=True)


def expect_heading(page, text):
    expect(page.get_by_role("heading", level=1)).to_have_text(text)


def choose(page, *files):
    """Gives the form a model, and waits until it has been inspected."""
    with page.expect_response("**/v1/models?*"):
        page.locator(".drop input").set_input_files(files)
    expect(region(page, "Targets")).to_be_visible()


def tick(page, *targets):
    for name in TARGETS:
        page.locator(f"input[value={name}]").set_checked(name in targets)


def shown_job(page, server):
    """Waits for the job that the page shows to end, and returns it from the API."""
    page.wait_for_url("**/jobs/*")
    return server.job(page.url.rpartition("/")[2].partition("?")[0], wait=120)


def classifier(path, seed=0):
    net = Net()
    x = net.input("image", ["batch", 3, "side", "side"])
    for number, (inputs, outputs) in enumerate(((3, 16), (16, 16), (16, 16))):
        filters = floats(outputs, inputs, 3, 3, seed=seed + number) / 6
        y = net.Conv(x, filters, pads=[1] * 4, name=f"block{number}/conv")
        x = net.Relu(net.Add(x, y, name=f"block{number}/add") if number else y, name=f"block{number}/relu")
    pooled = net.Flatten(net.GlobalAveragePool(x, name="pool"), name="flatten")
    return net.save(path, net.Gemm(pooled, floats(16, 10), name="head", outputs=["logits"]))
