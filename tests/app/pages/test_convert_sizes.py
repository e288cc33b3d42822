"""The form's fields for open dimensions, and the options that change how a model is read."""

import pytest
from playwright.sync_api import expect

from converters.targets import TARGETS
from tests.support.decoders import decoder
from tests.support.encoder_decoders import encoder_decoder
from tests.support.models import Net, floats
from tests.support.pages import button, choose, expect_heading, field, look, region, shown_job, tick
from tests.support.tflite import Tflite


def tanh(path, shape):
    net = Net()
    return net.save(path, net.Tanh(net.input("x", shape)))


def converted(page, server):
    button(page, "Convert").click()
    job = shown_job(page, server)
    assert job["status"] == "succeeded", job["report"]["diagnostics"]
    return job


def outlook(page, target):
    return page.locator(".target", has=page.locator(f"input[value={target}]"))


def test_each_dimension_takes_a_size_or_a_bound_and_a_leading_seq_is_asked_for(page, server, tmp_path):
    page.goto(server.url)
    choose(page, tanh(tmp_path / "m.onnx", ["seq", None, 8]))
    button(page, "Convert").click()
    expect(field(page, "Dimension seq")).to_be_focused()
    field(page, "Dimension seq").fill("3")
    field(page, "Dimension x_1").fill("5")
    field(page, "Bound of x_1").fill("6")
    expect(field(page, "Dimension x_1")).to_have_value("")
    assert field(page, "Dimension x_1").bounding_box()["y"] == field(page, "Bound of x_1").bounding_box()["y"]
    look(page, "sizes")
    job = converted(page, server)
    assert job["options"] == {"dims": {"seq": 3}, "max_dims": {"x_1": 6}}
    assert job["report"]["inputs"][0]["padded_shape"] == [3, "x_1", 8]
    button(page, "Change and convert again").click()
    expect(field(page, "Bound of x_1")).to_have_value("6")


def test_shapes_are_taken_as_people_type_them(page, server, tmp_path):
    page.goto(server.url)
    choose(page, tanh(tmp_path / "m.onnx", [None, None, 8]))
    expect(field(page, "Dimension x_0")).to_have_accessible_description("Blank: a batch size of 1.")
    shape = field(page, "Shape of x")
    for text in ("1, -6, 8", "1.6.8", "1,,8", "(1, 6, 8", "1x0x8", "n, 6, 8"):
        shape.fill(text)
        expect(page.locator("input:invalid")).to_have_id("input_shapes:x")
    for text in ("(1, 6, 8)", "1x6x8", "1 X 6 × 8", "1 6 8", "(1, 6, 8,)", " [ 1 , 6 , 8 ] "):
        shape.fill(text)
        expect(page.locator("input:invalid")).to_have_count(0)
        read = "async (text) => (await import('./web/convert/options.js')).parseShape(text)"
        assert page.evaluate(read, text) == [1, 6, 8]
    assert converted(page, server)["options"] == {"input_shapes": {"x": [1, 6, 8]}}


def test_a_size_that_depends_on_data_has_a_field_which_the_hint_names(page, server, tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Range(0, net.input("count", [], "int64"), 1, name="steps"))
    page.goto(server.url)
    choose(page, model)
    expect(outlook(page, "tosa")).to_contain_text('Give the most that it may be: "Bound of steps".')
    field(page, "Bound of steps").fill("16")
    expect(page.get_by_text("convertible", exact=True)).to_have_count(len(TARGETS))


@pytest.mark.extended
def test_a_jobs_hints_name_fields(page, server, tmp_path):
    for shape, options, hint in (
        (["seq", "width", None], {}, 'Fill in "Dimension seq", "Dimension width" and "Shape of x".'),
        (["batch", 2], {}, 'For another size, fill in "Dimension batch".'),
        ([None, 2], {}, 'For another size, fill in "Shape of x".'),
        ([2], {"quantize": "int8"}, 'Pass real inputs under "Sample inputs"'),
    ):
        job = server.convert(tanh(tmp_path / "m.onnx", shape), "tosa", **options)
        page.goto(f"{server.url}/#/jobs/{job['id']}")
        expect(region(page, "Diagnostics")).to_contain_text(hint)

    page.goto(f"{server.url}/#/batches/{server.batch([tanh(tmp_path / 'm.onnx', ['seq', 2])]).json()['id']}")
    expect(page.locator(".variants")).to_contain_text('Fill in "Dimension seq".')
    expect(page.locator("main")).not_to_contain_text("A cost is a count")
    for hint, shown in {
        "For a language model, add --option llm=true, which": 'For a language model, tick "llm", which',
        'Add a sample of that size, or lower "max_dims".': 'Add a sample of that size, or lower the "Bound of" fields.',
    }.items():
        assert page.evaluate("async (x) => (await import('./web/convert/hints.js')).withFieldNames(x)", hint) == shown


@pytest.mark.extended
def test_signatures_are_listed_and_the_chosen_ones_are_read(page, server, tmp_path):
    net = Tflite()
    second = net.subgraph()
    x, tokens = net.input("x", [4]), second.input("tokens", [1, 1], shapeSignature=[1, -1])
    second.returns(negated := second.op("NEG", tokens))
    net.signature("first", net, {"x": x}, {"y": (y := net.op("ABS", x))})
    net.signature("second", second, {"tokens": tokens}, {"negated": negated})
    page.goto(server.url)
    choose(page, net.save(tmp_path / "m.tflite", y, runs=False))
    field(page, "signature").select_option("second")
    expect(field(page, "Bound of tokens_1")).to_be_visible()
    field(page, "signature 2").select_option("first")
    field(page, "Dimension second/tokens_1").fill("5")
    expect(field(page, "Bound of second/tokens_1")).to_have_count(0)
    expect(outlook(page, "tosa")).to_contain_text("not convertible")
    look(page, "signatures")
    assert converted(page, server)["options"] == {"dims": {"second/tokens_1": 5}, "signature": "second,first"}


@pytest.mark.extended
def test_state_is_checked_and_rules_out_a_target(page, server, tmp_path):
    net = Net()
    total = net.Add(net.input("x", [1, 4]), net.input("h", [1, 4]), outputs=["new_h"])
    page.goto(server.url)
    choose(page, net.save(tmp_path / "m.onnx", net.MatMul(total, floats(4, 4)), total))
    field(page, "state").fill('{"h": "new_h"}')
    expect(page.locator("main")).to_contain_text("The output comes first")
    field(page, "state").fill('{"new_h": "h"}')
    expect(outlook(page, "tosa")).to_contain_text("one function without state")
    assert converted(page, server)["target"] == "stablehlo"


@pytest.mark.extended
def test_an_encoder_decoders_folder_needs_no_sizes_with_llm(page, server, tmp_path):
    page.goto(server.url)
    field(page, "Or choose the folder of an export").set_input_files(encoder_decoder(tmp_path / "export"))
    expect(page.locator("main")).to_contain_text("With llm ticked")
    look(page, "folder")
    field(page, "llm").check()
    field(page, "source_length").fill("100000")
    button(page, "Convert").click()
    expect(field(page, "source_length")).to_be_focused()
    field(page, "source_length").fill("12")
    expect(page.locator(".pair")).to_have_count(0)
    expect(page.get_by_text("convertible", exact=True)).to_have_count(len(TARGETS) - 1)
    look(page, "folder-llm")
    assert converted(page, server)["options"] == {"llm": True, "source_length": 12}


@pytest.mark.extended
def test_a_language_model_for_qnn_shows_its_kl_divergence(page, server, tmp_path):
    page.goto(server.url)
    choose(page, decoder(tmp_path / "export", layers=1))
    field(page, "llm").check()
    tick(page, "hexagon")
    field(page, "backend").select_option("qnn")
    field(page, "soc").select_option("SM8650")
    for name, text in {"context_length": "24", "prefill_chunk": "4", "emulation_seconds": "0.04"}.items():
        field(page, name).fill(text)
    expect(outlook(page, "tosa")).to_contain_text("not convertible")
    look(page, "convert-llm")
    kl = converted(page, server)["report"]["verification"]["kl"]
    expect_heading(page, "Converted and verified")
    shown = page.get_by_role("status").locator("p", has_text="KL divergence").inner_text()
    assert float(shown.partition(": ")[2].partition(",")[0]) == pytest.approx(kl["artifact"], rel=0.01)
    expect(region(page, "Cost").locator("strong")).to_contain_text("kB")
    button(page, "head").first.click()
    expect(region(page, "Graph").get_by_role("status")).to_contain_text("on the HTP")
    look(page, "job-llm")


@pytest.mark.extended
def test_a_language_models_job_plots_its_layers(page, server, tmp_path):
    job = server.convert(decoder(tmp_path / "export", layers=1), "stablehlo", llm=True, per_layer=True)
    page.goto(f"{server.url}/#/jobs/{job['id']}")
    expect(region(page, "Error by layer").locator("rect")).to_have_count(len(job["report"]["layers"]))
    assert job["report"]["layers"]
    look(page, "job-llm-layers")
