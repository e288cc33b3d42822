"""The web pages, in Chromium. With SCREENSHOTS=FOLDER, each page is also saved as a picture."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.models import Net, floats
from tests.support.servers import Server, lowerdeck

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=alert(1)>'\""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(viewport={"width": 1100, "height": 800}), []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.route(lambda url: "//127.0.0.1:" not in url, lambda route: (faults.append(route.request.url), route.abort()))
    yield page
    page.close()
    assert faults == []


def look(page, name):
    """Nothing sticks out at the side, on a phone either."""
    for width in (380, 1100):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)
    assert page.locator("main img, main [role=alert]").count() == 0


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def classifier(path):
    net = Net()
    x = net.input("image", ["batch", 3, "side", "side"])
    for number, (inputs, outputs) in enumerate(((3, 16), (16, 16), (16, 16))):
        y = net.Conv(x, floats(outputs, inputs, 3, 3, seed=number) / 6, pads=[1] * 4, name=f"block{number}/conv")
        x = net.Relu(net.Add(x, y, name=f"block{number}/add") if number else y, name=f"block{number}/relu")
    pooled = net.Flatten(net.GlobalAveragePool(x, name="pool"), name="flatten")
    return net.save(path, net.Gemm(pooled, floats(16, 10), name="head"))


def test_from_upload_to_download_with_a_key_and_a_keyboard(page, tmp_path):
    key, model = (
        lowerdeck("keys", "create", "web", "--data-dir", tmp_path).stdout.strip(),
        classifier(tmp_path / "it's; a.onnx"),
    )
    with Server(tmp_path, targets="tosa") as server:
        page.goto(f"{server.url}/#/jobs")
        expect(page.get_by_label("Key")).to_be_focused()
        page.keyboard.type(f"{key}\n")
        expect(page.locator("main")).to_contain_text("No jobs")
        page.get_by_role("link", name="Convert").press("Enter")
        page.locator(".drop input").set_input_files(model)
        page.get_by_label("Dimension side").fill("16")
        page.get_by_label("Measure the error").press("Space")
        look(page, "convert")
        page.get_by_role("button", name="Convert").press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text("Converted and verified")
        expect(region(page, "Error by layer").locator("rect")).to_have_count(11)
        expect(region(page, "Inputs and outputs")).to_contain_text("[1, 3, 16, 16]")

        page.get_by_label("Find a node").fill("block1/conv")
        page.keyboard.press("Enter")
        expect(region(page, "Graph").get_by_role("status")).to_contain_text("tosa.conv2d")
        page.keyboard.press("ArrowDown")
        expect(region(page, "Graph").get_by_role("status")).to_contain_text('Add "block1/add"')
        region(page, "IR").get_by_role("combobox").select_option("simplify")
        page.get_by_label("Only what it changed").check()
        expect(region(page, "IR").locator(".removed .t-op").first).to_have_text("transpose")
        look(page, "passed")

        with page.expect_download() as download:
            page.get_by_role("link", name="model.tosa", exact=True).press("Enter")
        assert Path(download.value.path()).read_bytes()[4:8] == b"TOSA"
        command, environment = (
            region(page, "Repeat it").locator("pre").inner_text(),
            os.environ | {"LOWERDECK_API_KEY": key},
        )
        job = json.loads(subprocess.check_output(["sh", "-c", command], cwd=tmp_path, env=environment))
        assert (job["status"], job["cached"]) == ("succeeded", True)


def test_a_dropped_model_that_is_refused_on_several_targets(page, server, tmp_path):
    net = Net()
    x = net.Relu(net.input(HOSTILE, [4]), name="relu")
    model = net.save(tmp_path / "m.onnx", *(net.NonZero(x, name=f"{HOSTILE}{n}") for n in range(7)))
    page.goto(server.url)
    script = """([name, bytes]) => {
        const dragged = new DataTransfer();
        dragged.items.add(new File([new Uint8Array(bytes)], name));
        return dragged;
    }"""
    page.dispatch_event(
        ".drop", "drop", {"dataTransfer": page.evaluate_handle(script, [HOSTILE, list(model.read_bytes())])}
    )
    expect(region(page, "Targets").get_by_text("refuses it")).to_have_count(4)
    for target in ("tosa", "hexagon"):
        page.locator(f"input[value={target}]").check()
    page.get_by_role("button", name="Convert").click()
    expect(page.get_by_role("status")).to_contain_text("2 failed")
    expect(page.locator("tbody tr", has_text="failed")).to_have_count(2)
    look(page, "batch")
    page.locator("tbody a").first.click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Refused")
    expect(region(page, "Diagnostics").locator(".card.bad")).to_have_count(1)
    expect(region(page, "Graph").locator("g.bad")).to_have_count(7)
    region(page, "Diagnostics").get_by_role("button", name=f"{HOSTILE}3").click()
    expect(region(page, "Graph").get_by_role("status")).to_contain_text(f"{HOSTILE}3")
    expect(page.get_by_role("link", name="repro.onnx")).to_be_visible()
    look(page, "refused")
    for name in ("Jobs", "Batches"):
        page.get_by_role("link", name=name).click()
        expect(page.get_by_role("heading", level=1)).to_have_text(name)
        expect(page.locator("tbody tr").first).to_contain_text("onerror")
        look(page, name.lower())


def test_a_mismatch_names_its_node(page, server, tmp_path):
    job = server.convert(
        classifier(tmp_path / "classifier.onnx"), "tosa", dims={"batch": 1, "side": 16}, tolerance=1e-7, per_layer=True
    )
    page.goto(f"{server.url}/#/jobs/{job['id']}")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Wrong results")
    node = job["report"]["first_wrong"]["node"]
    expect(page.locator(".verdict")).to_contain_text(f'"{node}"')
    expect(region(page, "Graph").locator("g.bad")).to_contain_text(node)
    expect(region(page, "IR").locator("pre, .faint")).to_be_visible()
    look(page, "mismatch")


def test_stages_appear_live_and_a_job_can_be_cancelled(page, server, slow_model):
    page.goto(f"{server.url}/#/jobs/{server.submit(slow_model, 'tosa')}")
    expect(page.locator(".stages .busy")).to_have_text("verify")
    look(page, "running")
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Cancelled")


def test_a_model_of_ten_thousand_nodes(page, server, tmp_path):
    net = Net()
    x = net.input("x", [4])
    for number in range(5000):
        x = net.Add(x, net.Tanh(x), name=f"layer{number}")
    job = server.convert(net.save(tmp_path / "deep.onnx", x), "tosa", verify=False)
    page.goto(f"{server.url}/#/jobs/{job['id']}")
    page.get_by_label("Find a node").fill("layer4321")
    page.keyboard.press("Enter")
    expect(region(page, "Graph").get_by_role("status")).to_contain_text('"layer4321"')
    expect(region(page, "Graph")).to_contain_text("80 of 10,000 nodes")
    page.get_by_label("Lines with").fill('"layer4999"')
    expect(region(page, "IR").locator("pre div")).to_have_count(1)
    assert page.evaluate("document.querySelectorAll('*').length") < 5000
    look(page, "large")


def test_the_support_table_is_searchable(page, server):
    page.goto(f"{server.url}/#/operators")
    page.get_by_label("Search").fill("maxp")
    expect(page.locator("tbody td:first-child")).to_have_text(["GlobalMaxPool", "MaxPool"])
    page.get_by_label("Search").fill("re")
    look(page, "operators")
