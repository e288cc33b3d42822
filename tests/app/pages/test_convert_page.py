import hashlib
import re
import shutil

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

from converters.targets import TARGETS
from tests.support.decoders import decoder
from tests.support.models import Net, floats
from tests.support.pages import (
    HOSTILE,
    button,
    choose,
    classifier,
    expect_heading,
    field,
    look,
    region,
    shown_job,
    tick,
)
from tests.support.servers import Process, Server


def test_the_form_has_every_option_of_each_target(page, server, example):
    page.goto(server.url)
    choose(page, example)
    for name, target in TARGETS.items():
        tick(page, name)
        for option, described in target.options.model_fields.items():
            if option not in ("dims", "max_dims", "input_shapes"):
                expect(field(page, option)).to_have_accessible_description(described.description.replace("`", ""))


@pytest.mark.extended
def test_the_folder_of_an_export_is_sent_without_its_other_weights(page, server, split_model, tmp_path):
    folder = shutil.copytree(split_model.parent, tmp_path / "export")
    (folder / "model.safetensors").write_bytes(bytes(1 << 22))
    page.goto(server.url)
    with page.expect_response("**/v1/models?*") as stored:
        field(page, "Or choose the folder of an export").set_input_files(folder)
    assert stored.value.json()["bytes"] < 1 << 22
    tick(page, "tosa")
    button(page, "Convert").click()
    assert shown_job(page, server)["status"] == "succeeded"


@pytest.mark.extended
def test_with_llm_a_folder_may_hold_several_files(page, server, tmp_path):
    shutil.copy(model := decoder(tmp_path / "export", layers=1), model.with_name("model_fp16.onnx"))
    page.goto(server.url)
    field(page, "Or choose the folder of an export").set_input_files(model.parent)
    tick(page, "stablehlo")
    field(page, "llm").check()
    button(page, "Convert").click()
    assert shown_job(page, server)["status"] == "succeeded"


@pytest.mark.extended
def test_an_option_that_the_pages_never_heard_of_gets_a_field(page, server, example):
    def with_another_option(route):
        known = route.fetch().json()
        known["targets"][0]["options"]["properties"]["tiles"] = {"type": "integer", "default": 4, "description": "New."}
        route.fulfill(json=known)

    page.route("**/v1/targets", with_another_option)
    page.goto(server.url)
    choose(page, example)
    field(page, "tiles").fill("8")
    button(page, "Convert").click()
    expect(page.get_by_role("alert")).to_contain_text('Unknown option "tiles"')


@pytest.mark.extended
def test_the_form_outlasts_back_and_reload_and_a_job_fills_it_again(page, server, tmp_path):
    np.savez(tmp_path / "four images.npz", image=floats(4, 3, 16, 16))
    page.goto(server.url)
    choose(page, classifier(tmp_path / "m.onnx"))
    tick(page, "adreno")
    field(page, "precision").select_option("fp16")
    tick(page, "tosa")
    expect(region(page, "Targets")).to_contain_text("precision=fp16 is not used, since adreno is not ticked")
    field(page, "tolerance").fill("0.01")
    field(page, "cut_outputs").fill("pool_0, logits")
    field(page, "Sample inputs").set_input_files(tmp_path / "four images.npz")
    expect(region(page, "Options")).to_contain_text("four images.npz Remove")
    look(page, "convert")
    button(page, "Convert").click()
    job = shown_job(page, server)
    assert (job["status"], job["options"]) == ("succeeded", {"tolerance": 0.01, "cut_outputs": ["pool_0", "logits"]})
    assert job["report"]["inputs"][0]["shape"] == [4, 3, 16, 16]

    page.go_back()
    page.reload()
    expect(field(page, "cut_outputs")).to_have_value("pool_0, logits")
    expect(region(page, "Targets")).to_contain_text("precision=fp16")

    server.http.delete(f"/v1/models/{job['model_sha256']}")
    page.go_forward()
    button(page, "Change and convert again").click()
    field(page, "per_layer").check()
    button(page, "Convert").click()
    again = shown_job(page, server)
    assert (again["options"], again["inputs_name"]) == (job["options"] | {"per_layer": True}, "four images.npz")


def test_a_dimension_is_needed_unless_it_stays_open(page, server, tmp_path):
    page.goto(server.url)
    choose(page, classifier(tmp_path / "m.onnx"))
    button(page, "Convert").click()
    expect(field(page, "Dimension side")).to_be_focused()
    tick(page, "stablehlo")
    field(page, "dynamic").check()
    field(page, "fixed_inputs").fill("{oops")
    button(page, "Convert").click()
    expect(field(page, "fixed_inputs")).to_be_focused()
    field(page, "fixed_inputs").clear()
    button(page, "Convert").click()
    assert shown_job(page, server)["report"]["inputs"][0]["symbolic_shape"] == ["batch", 3, "side", "side"]


@pytest.mark.extended
def test_a_bounded_dimension_needs_no_size(page, server, tmp_path):
    page.goto(server.url)
    choose(page, classifier(tmp_path / "m.onnx"))
    tick(page, "stablehlo")
    field(page, "Bound of side").fill("12")
    button(page, "Convert").click()
    assert shown_job(page, server)["report"]["inputs"][0]["padded_shape"] == [1, 3, "side", "side"]


@pytest.mark.extended
def test_a_guess_that_does_not_fit_is_no_refusal(page, server, tmp_path):
    net = Net()
    y = net.Gemm(net.Flatten(net.input("image", [1, 1, "height", "width"])), floats(28 * 28, 10))
    page.goto(server.url)
    choose(page, net.save(tmp_path / "m.onnx", y))
    expect(page.get_by_text("needs input sizes")).to_have_count(len(TARGETS))
    look(page, "needs-sizes")
    for name in ("height", "width"):
        field(page, f"Dimension {name}").press_sequentially("28")
    expect(page.get_by_text("convertible", exact=True)).to_have_count(len(TARGETS))


@pytest.mark.extended
def test_a_job_gets_the_file_as_it_is_now_and_under_its_present_name(page, server, tmp_path):
    page.goto(server.url)
    choose(page, model := classifier(tmp_path / "m.onnx", seed=10))
    assert page.locator(".drop input").input_value() == ""  # Or a browser would not report the same path again.
    field(page, "Dimension side").fill("8")
    server.store(classifier(tmp_path / "older name.onnx", seed=20), describe=False)
    choose(page, classifier(model, seed=20))
    expect(page).to_have_url(re.compile(digest := hashlib.sha256(model.read_bytes()).hexdigest()))
    button(page, "Use the settings of the previous m.onnx").click()
    expect(field(page, "Dimension side")).to_have_value("8")
    button(page, "Convert").click()
    job = shown_job(page, server)
    assert (job["model_name"], job["model_sha256"], job["options"]) == ("m.onnx", digest, {"dims": {"side": 8}})


def test_a_model_can_come_with_its_weights(page, server, example, tmp_path):
    weights = f"{'权重' * 30}.data"  # Too long for a plain tar header.
    onnx.save(
        onnx.load(example), model := tmp_path / "m.onnx", save_as_external_data=True, location=weights, size_threshold=0
    )
    page.goto(server.url)
    page.locator(".drop input").set_input_files(model)
    expect(page.locator("main")).to_contain_text("missing_external_data")
    look(page, "unreadable")
    choose(page, tmp_path / weights)
    button(page, "Convert").click()
    expect_heading(page, "Converted and verified")


@pytest.mark.extended
def test_the_member_of_an_archive_can_be_named(page, server, tmp_path):
    (tmp_path / "two").mkdir()
    for seed, name in enumerate(("first.onnx", "second.onnx")):
        classifier(tmp_path / "two" / name, seed)
    page.goto(server.url)
    choose(page, shutil.make_archive(tmp_path / "both", "zip", tmp_path / "two"))
    expect(page.locator("main")).to_contain_text("ambiguous_archive")
    field(page, "archive_member").press_sequentially("second.onnx")
    expect(page.get_by_text("convertible", exact=True)).to_have_count(len(TARGETS))
    expect(field(page, "archive_member")).to_be_focused()


@pytest.mark.extended
def test_a_failed_inspection_can_be_made_again(page, tmp_path, example):
    with Server(tmp_path, "--workers", 0) as api:
        page.goto(api.url)
        with Process("worker", data_dir=tmp_path, targets="tosa", job_seconds=0.001):
            page.locator(".drop input").set_input_files(example)
            expect(page.locator("main")).to_contain_text("time_limit")
        with Process("worker", data_dir=tmp_path, targets="tosa"):
            button(page, "Inspect again").click()
            expect(page.get_by_text("convertible", exact=True)).to_have_count(len(TARGETS))


@pytest.mark.extended
def test_uploads_show_progress_and_a_double_click_makes_one_job(page, server, example, tmp_path):
    held = []
    page.route("**/v1/inputs", lambda route: held.append(route))
    page.goto(server.url)
    choose(page, shutil.copy(example, tmp_path / "clicked twice.onnx"))
    np.savez(tmp_path / "in.npz", image=floats(1, 3, 16, 16))
    field(page, "Sample inputs").set_input_files(tmp_path / "in.npz")
    expect(page.get_by_role("progressbar", name="Upload of in.npz")).to_be_visible()
    button(page, "Convert").click()
    expect(page.get_by_role("alert")).to_contain_text("still being uploaded")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    held[0].continue_()
    expect(button(page, "Remove")).to_be_visible()
    button(page, "Convert").dblclick()
    expect_heading(page, "Converted and verified")
    expect(page.get_by_role("alert")).to_have_count(0)
    assert len(server.get("/v1/jobs", name="clicked twice")["jobs"]) == 1


def test_a_dropped_model_that_is_refused_on_several_targets(page, server, tmp_path):
    net = Net()
    x = net.Relu(net.input(HOSTILE, [4]), name="relu")
    model = net.save(tmp_path / "m.onnx", *(net.Multinomial(x, name=f"{HOSTILE}{n}") for n in range(7)))
    page.goto(server.url)
    script = """([name, bytes]) => {
        const dragged = new DataTransfer();
        dragged.items.add(new File([new Uint8Array(bytes)], name));
        return dragged;
    }"""
    dragged = page.evaluate_handle(script, [HOSTILE, list(model.read_bytes())])
    page.dispatch_event(".drop", "drop", {"dataTransfer": dragged})
    expect(region(page, "Targets").get_by_text("not convertible")).to_have_count(len(TARGETS))
    tick(page, "tosa", "hexagon")
    button(page, "Convert").click()
    expect(page.get_by_role("status")).to_contain_text("2 failed")
    expect(page.locator("tbody tr", has_text="failed")).to_have_count(2)
    look(page, "batch")
    page.locator("tbody a").first.click()
    expect_heading(page, "Refused")
    expect(region(page, "Diagnostics").locator(".card.bad")).to_have_count(1)
    expect(region(page, "Graph").locator("g.bad")).to_have_count(7)
    region(page, "Diagnostics").get_by_role("button", name=f"{HOSTILE}3").click()
    expect(region(page, "Graph").get_by_role("status")).to_contain_text(f"{HOSTILE}3")
    expect(page.get_by_role("link", name="repro.onnx")).to_be_visible()
    look(page, "refused")
    for name in ("Jobs", "Batches", "Models"):
        page.get_by_role("link", name=name).click()
        expect_heading(page, name)
        expect(page.locator("tbody tr").first).to_contain_text("onerror")
        look(page, name.lower())
