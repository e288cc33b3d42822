"""What the form does with the files that it is given, and what it checks before it sends a job."""

import re

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

from tests.support.models import floats
from tests.support.pages import button, choose, classifier, field, look, region, shown_job, tick


def samples(path, count=2):
    np.savez(path, image=floats(count, 3, 8, 8))
    return path


def drop(page, *paths):
    """Drags files or folders onto the page, as from a file manager."""
    page.evaluate("scrollTo(0, 0)")
    box, session = page.locator(".drop").bounding_box(), page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for type in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": type, "x": box["x"] + 9, "y": box["y"] + 9, "data": data})


def test_samples_and_weights_join_the_model_and_another_model_inherits_nothing(page, server, tmp_path):
    model = classifier(tmp_path / "m.onnx")
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="m.onnx.data")
    page.goto(server.url)
    drop(page, model, samples(tmp_path / "first.npz"))
    expect(page.locator("main")).to_contain_text("missing_external_data")
    drop(page, tmp_path / "m.onnx.data")
    expect(region(page, "Options")).to_contain_text("first.npz Remove")
    field(page, "tolerance").fill("0.01")
    drop(page, samples(tmp_path / "later.npz", 3))
    expect(region(page, "Options")).to_contain_text("later.npz Remove")
    button(page, "Convert").click()
    job = shown_job(page, server)
    assert (job["status"], job["options"]) == ("succeeded", {"tolerance": 0.01})
    assert job["report"]["inputs"][0]["shape"] == [3, 3, 8, 8]

    page.go_back()
    expect(field(page, "tolerance")).to_have_value("0.01")
    drop(page, tmp_path / "m.onnx.data")
    expect(page.get_by_role("alert")).to_contain_text("Drop it together with the model")
    expect(field(page, "tolerance")).to_have_value("0.01")

    choose(page, classifier(model, seed=5))
    field(page, "tolerance").fill("0.02")
    choose(page, classifier(model, seed=6))
    expect(button(page, "Use the settings of the previous m.onnx")).to_be_visible()
    expect(field(page, "tolerance")).to_have_value("")
    expect(button(page, "Remove")).to_have_count(0)


@pytest.mark.extended
def test_folders_can_be_dropped(page, server, tmp_path):
    for name in ("export", "calibration"):
        (tmp_path / name).mkdir()
    classifier(tmp_path / "export" / "m.onnx")
    samples(tmp_path / "export" / "example.npz")
    for number in range(120):  # A browser lists a folder 100 files at a time.
        np.save(tmp_path / "calibration" / f"{number}.npy", floats(3, 8, 8, seed=number))
    page.goto(server.url)
    drop(page, tmp_path / "export")
    expect(region(page, "Targets")).to_be_visible()
    look(page, "unused-samples")
    button(page, "Use as sample inputs").click()
    expect(region(page, "Options")).to_contain_text("export.tar Remove")
    drop(page, tmp_path / "calibration")
    expect(region(page, "Options")).to_contain_text("calibration.tar Remove")
    field(page, "quantize").select_option("int8")
    button(page, "Convert").click()
    done = shown_job(page, server)["report"]["quantization"]
    assert done["calibration_samples"] + done["held_out_samples"] == 120
    look(page, "job-quantized")


def test_quantize_asks_for_samples_and_chips_are_lists(page, server, example):
    page.goto(server.url)
    choose(page, example)
    field(page, "quantize").select_option("int8")
    button(page, "Convert").click()
    expect(field(page, "quantize")).to_be_focused()
    expect(region(page, "Options")).to_contain_text('Add some under "Sample inputs"')
    field(page, "quantize").select_option("w4")
    expect(page.locator("form:invalid")).to_have_count(0)

    tick(page, "tosa", "hexagon")
    field(page, "accelerator").select_option("ethos-u55-128")
    arch = field(page, "arch").locator("option:checked")
    expect(arch).to_have_text("default: v68")
    field(page, "soc").select_option("SM8650")
    expect(arch).to_have_text("default: v75")
    expect(field(page, "soc 2")).to_have_count(0)
    field(page, "backend").select_option("qnn")
    field(page, "soc 2").select_option("SM8550")
    field(page, "soc 3").select_option("SM8750")
    field(page, "soc").select_option(label="remove")
    expect(arch).to_have_text("default: v73")
    field(page, "backend").select_option("c")
    expect(page.locator("select:invalid")).to_have_accessible_description(re.compile("Several need backend=qnn"))
    look(page, "chips")
    field(page, "backend").select_option("qnn")
    page.route("**/v1/batches", lambda route: route.abort())
    with page.expect_request("**/v1/batches") as sent:
        button(page, "Convert").click()
    own = {"tosa": {"accelerator": "ethos-u55-128"}, "hexagon": {"backend": "qnn", "soc": "SM8550,SM8750"}}
    assert sent.value.post_data_json["models"][0]["options"] == {"quantize": "w4", **own}


@pytest.mark.parametrize("targets", [["tosa"], pytest.param(["tosa", "stablehlo"], marks=pytest.mark.extended)])
def test_convert_after_a_lost_answer_starts_nothing_twice(page, server, example, tmp_path, targets):
    (model := tmp_path / f"retried for {len(targets)}.onnx").write_bytes(example.read_bytes())

    def lose_the_answer(route):
        assert route.fetch().ok
        route.abort()

    page.goto(server.url)
    choose(page, model)
    tick(page, *targets)
    path = "**/v1/jobs" if len(targets) == 1 else "**/v1/batches"
    page.route(path, lose_the_answer, times=2)
    for tolerance in ("0.01", "0.02"):
        field(page, "tolerance").fill(tolerance)
        with page.expect_event("requestfailed", lambda request: request.method == "POST"):
            button(page, "Convert").click()
        expect(button(page, "Convert")).not_to_have_attribute("aria-busy", "true")
    button(page, "Convert").click()
    page.wait_for_url(lambda url: "#/jobs/" in url or "#/batches/" in url)
    tolerances = [job["options"]["tolerance"] for job in server.get("/v1/jobs", name=model.name)["jobs"]]
    assert sorted(tolerances) == sorted([0.01, 0.02] * len(targets))
