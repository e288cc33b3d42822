import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.decoders import decoder
from tests.support.models import Net, floats
from tests.support.pages import HOSTILE, button, classifier, expect_heading, field, look, region
from tests.support.servers import LOWERDECK, Server, create_key


def show(page, server, job):
    page.goto(f"{server.url}/#/jobs/{job['id']}")


def selected(page):
    return region(page, "Graph").get_by_role("status")


def test_from_upload_to_download_with_a_key_and_a_keyboard(page, tmp_path):
    key = create_key(tmp_path, "web")
    np.savez(samples := tmp_path / "my images.npz", image=floats(1, 3, 16, 16))
    with Server(tmp_path, targets="tosa") as server:
        page.goto(f"{server.url}/#/jobs")
        expect(field(page, "API key")).to_be_focused()
        page.keyboard.type(f"{key}\n")
        expect(page.locator("main")).to_contain_text("No jobs")
        page.get_by_role("link", name="Convert").press("Enter")
        page.locator(".drop input").set_input_files(classifier(tmp_path / "it's; a.onnx"))
        field(page, "Dimension side").fill("16")
        field(page, "per_layer").press("Space")
        field(page, "Sample inputs").set_input_files(samples)
        expect(button(page, "Remove")).to_be_visible()
        button(page, "Convert").press("Enter")
        expect_heading(page, "Converted and verified")
        expect(region(page, "Error by layer").locator("rect")).to_have_count(11)
        expect(region(page, "Inputs and outputs")).to_contain_text("[1, 3, 16, 16]")
        expect(region(page, "Options").locator("dl").first).to_have_text('dims{"side":16}per_layertrue')

        field(page, "Find a node").fill("block1/conv")
        expect(selected(page)).to_contain_text("tosa.conv2d")
        region(page, "Graph").get_by_role("button", pressed=True).focus()
        page.keyboard.press("ArrowDown")
        expect(selected(page)).to_contain_text('Add "block1/add"')
        page.keyboard.press("ArrowDown")
        region(page, "IR").get_by_role("combobox").select_option("simplify")
        page.get_by_label("Only what it changed").check()
        page.reload()
        expect(selected(page)).to_contain_text('Relu "block1/relu"')
        expect(region(page, "IR").locator(".removed .t-op").first).to_have_text("transpose")
        look(page, "passed")

        with page.expect_download() as download:
            page.get_by_role("link", name="model.tosa", exact=True).press("Enter")
        assert Path(download.value.path()).read_bytes()[4:8] == b"TOSA"
        curl, local = region(page, "Repeat it").locator("pre").all_inner_texts()
        environment = os.environ | {"LOWERDECK_API_KEY": key, "PATH": f"{LOWERDECK.parent}:{os.environ['PATH']}"}
        job = json.loads(subprocess.check_output(["sh", "-c", curl], cwd=tmp_path, env=environment))
        assert (job["status"], job["cached"]) == ("succeeded", True)
        subprocess.run(["sh", "-c", local], cwd=tmp_path, env=environment, check=True)
        assert json.loads((tmp_path / "out/report.json").read_text())["options"] == job["report"]["options"]


@pytest.mark.extended
def test_a_quantized_job_shows_its_loss_first(page, server, tmp_path):
    np.savez(tmp_path / "in.npz", image=floats(4, 1, 3, 32, 32))
    options = {"quantize": "int8", "per_layer": True, "dims": {"batch": 1, "side": 32}}
    # Hexagon's kernels scale with 16 bits, so some layers are a step off and some are not.
    job = server.convert(classifier(tmp_path / "m.onnx"), "hexagon", inputs=tmp_path / "in.npz", **options)
    show(page, server, job)
    (loss,) = job["report"]["quantization_loss"]
    expect(page.locator(".verdict")).to_contain_text(f"logits is off by up to {loss['max_abs_error']:#.3g}")
    expect(page.locator("main section").first).to_have_attribute("aria-label", "Loss against the float model")
    outputs, layers = region(page, "Loss against the float model").locator("tbody").all()
    expect(outputs).to_contain_text(f"{loss['snr_db']:.1f} dB")
    ranked = job["report"]["quantization"]["layers"]
    assert layers.locator("td[data-heading=Layer]").all_inner_texts() == [layer["node"] for layer in ranked]
    assert layers.locator("td[data-heading=Precision]").all_inner_texts() == ["int8"] * len(ranked)
    layers.get_by_role("button").first.click()
    expect(page).to_have_url(re.compile("node="))
    cost, rows = job["report"]["cost"], region(page, "Cost").locator("td[data-heading=Node]")
    expect(region(page, "Cost")).to_contain_text(re.compile(r"[\d.]+ k packets"))
    assert rows.all_inner_texts() == [node["node"] for node in cost["nodes"][:10]]
    rows.first.get_by_role("button").click()
    expect(selected(page)).to_contain_text(re.compile(f'"{cost["nodes"][0]["node"]}".*Cost.*packets'))
    bars = region(page, "Error by layer").locator("rect title").all_text_contents()
    assert {layer["snr_db"] is None for layer in job["report"]["layers"]} == {True, False}
    assert (len(bars), [bar for bar in bars if not re.search(r": ([\d.]+ dB|equal)$", bar)]) == (
        len(job["report"]["layers"]),
        [],
    )
    assert not re.search("null|undefined|NaN", page.locator("main").inner_text())
    look(page, "quantized")


@pytest.mark.extended
def test_a_language_model_shows_its_tokens_and_its_rounded_weights(page, server, tmp_path):
    model = decoder(tmp_path, style="written_out", bits=None, layers=1)
    show(page, server, server.convert(model, "adreno", llm=True, quantize="w4", prefill_chunk=2))
    expect(page.locator(".verdict")).to_contain_text("with 7 tokens of a prompt and 32 decoded")
    expect(region(page, "Loss against the float model")).to_contain_text("Only weights were rounded")
    expect(page.get_by_role("link", name="generate.c", exact=True)).to_be_visible()
    assert not re.search("null|undefined|NaN|come first", page.locator("main").inner_text())
    look(page, "language")


def test_a_mismatch_names_its_node_and_the_reproducers_options(page, server, tmp_path):
    options = {"dims": {"batch": 1, "side": 16}, "tolerance": 1e-7, "per_layer": True}
    show(page, server, job := server.convert(classifier(tmp_path / "classifier.onnx"), "tosa", **options))
    expect_heading(page, "Wrong results: do not deploy")
    node = job["report"]["first_wrong"]["node"]
    expect(page.locator(".verdict")).to_contain_text(f'"{node}"')
    expect(region(page, "Graph").locator("g.bad")).to_contain_text(node)
    assert json.loads(region(page, "Diagnostics").locator("code").inner_text()) == job["report"]["repro"]["options"]
    expect(region(page, "IR").locator("pre, .faint:not(.loading)")).to_be_visible()
    look(page, "mismatch")


def test_of_nodes_with_one_name_the_right_one_is_marked(page, server, tmp_path):
    net = Net()
    x = net.Relu(net.input("x", [4]), name="same", outputs=["a"])
    model = net.save(tmp_path / "m.onnx", net.Multinomial(x, name="same", outputs=["b"]))
    show(page, server, server.convert(model, "tosa"))
    expect(region(page, "Graph").locator("g.bad")).to_contain_text("Multinomial")


@pytest.mark.extended
def test_long_names_differ_and_a_search_finds_them_all(page, server, tmp_path):
    net = Net()
    x = net.input("x", [4])
    for layer in range(3):
        for part in ("query", "value"):
            x = net.Tanh(x, name=f"/model/encoder/layer.{layer}/attention/self_attention/{part}/projection/Tanh")
    show(page, server, server.convert(net.save(tmp_path / "m.onnx", x), "tosa", verify=False))
    labels = region(page, "Graph").locator("text.name")
    expect(labels).to_have_text([f"…layer.{layer}…{part}…" for layer in range(3) for part in ("query", "value")])
    field(page, "Find a node").fill("query")
    for layer in (0, 1, 2, 0):
        expect(selected(page)).to_contain_text(f"layer.{layer}/attention/self_attention/query")
        expect(region(page, "Graph")).to_contain_text(f"{layer + 1} of 3 found")
        page.keyboard.press("Enter")
    look(page, "long-names")


def test_stages_appear_live_and_a_job_can_be_cancelled_and_deleted(page, server, slow_model):
    page.goto(f"{server.url}/#/jobs/{(job_id := server.submit(slow_model, 'tosa'))}")
    expect(page.locator(".stages .busy")).to_have_text("verify")
    look(page, "running")
    button(page, "Cancel").click()
    expect_heading(page, "Cancelled")
    button(page, "Delete").click()
    expect_heading(page, "Jobs")
    page.go_back()
    expect(page.get_by_role("alert")).to_contain_text("job")
    assert server.http.get(f"/v1/jobs/{job_id}").status_code == 404


@pytest.mark.extended
def test_a_model_of_ten_thousand_nodes(page, server, tmp_path):
    net = Net()
    x = net.input("x", [4])
    for number in range(5000):
        x = net.Add(x, net.Tanh(x), name=f"layer{number}")
    show(page, server, server.convert(net.save(tmp_path / "deep.onnx", x), "tosa", verify=False))
    field(page, "Find a node").fill("layer4321")
    expect(selected(page)).to_contain_text('"layer4321"')
    expect(region(page, "Graph")).to_contain_text("80 of 10,000 nodes")
    field(page, "Lines with").fill('"layer4999"')
    expect(region(page, "IR").locator("pre div")).to_have_count(1)
    assert page.evaluate("document.querySelectorAll('*').length") < 5000
    look(page, "large")


def test_results_from_devices_are_shown_by_device(page, server, example):
    job = server.convert(example, "hexagon")
    files = {x["name"]: x["sha256"] for x in job["report"]["artifacts"]}
    for name, status in (HOSTILE, "failed"), ("Pixel 0 (SM8550)", "passed"):
        kernels = [{"name": "step0_quick", "ms": 0.25}, {"name": "step1_slow", "ms": 1}]
        run = {"name": name, "accelerator": "Hexagon v73", "latency_ms": 1.5, "runs": 10, "kernels": kernels}
        verification = job["report"]["verification"] | {"status": status, "device": run}
        body = {"verification": verification, "files": files}
        server.http.post(f"/v1/jobs/{job['id']}/device-checks", json=body).raise_for_status()
    show(page, server, job)
    expect(region(page, "On your devices")).to_contain_text(f"--job {job['id']}")
    rows = region(page, "On your devices").get_by_role("row")
    expect(rows.filter(has_text="Pixel 0")).to_contain_text(re.compile("Hexagon v73.*passed.*1.500 ms"))
    expect(rows.filter(has_text=HOSTILE)).to_contain_text("failed")
    page.get_by_text("Kernels on Pixel 0").click()
    expect(rows.filter(has_text="step").first).to_contain_text("step1_slow")
    look(page, "devices")
