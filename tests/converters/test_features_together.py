"""Features in combination keep the check by layers, and still name the first wrong node."""

import hashlib
import json
import shutil

import numpy as np
import pytest

import converters
from converters.diagnostics import ConversionError
from converters.ir import ops
from converters.pipeline.description import DESCRIPTION_NAME, Description
from converters.pipeline.inspection import inspect_model
from converters.pipeline.recheck import recheck
from converters.targets.bundles import open_bundle
from tests.support.checks import ALL_TARGETS, assert_same, assert_verified, codes, onnx_runtime, snr_db
from tests.support.decoders import decoder
from tests.support.faults import with_faulty_pass, with_wrong_zero_point
from tests.support.marks import extended, quick_on
from tests.support.models import Net, floats
from tests.support.servers import lowerdeck

F = np.float32
ROWS = {"x": floats(16, 6, 8)}


def dense_layers(path, selects_rows=False):
    """Three dense layers on [1, n, 8], with a softmax along n. `selects_rows` lets the data decide the length."""
    net = Net()
    x = net.input("x", [1, 6 if selects_rows else "n", 8])
    if selects_rows:
        x = net.Compress(x, net.input("keep", [6], bool), axis=1, name="select")
    x = net.Tanh(net.MatMul(x, floats(8, 8) / 3, name="first"))
    x = net.MatMul(x, floats(8, 8, seed=1) / 3, name="culprit")
    x = net.Add(x, net.Softmax(x, axis=1, name="softmax"))
    net.MatMul(x, floats(8, 4) / 3, name="last", outputs=["y"])
    return net.save(path, "y")


def assert_quantizes_and_finds_a_fault(model, target, samples, other_inputs, monkeypatch, **options):
    out, options = model.with_name("out"), {"quantize": "int8", "inputs": samples, **options}
    assert_verified(report := converters.convert(model, target, out, **options))
    assert report.verification.layers_checked >= 5
    # The integer form of a softmax needs a static length.
    assert [x.node for x in report.quantized_ops if x.route == "float"] == ["softmax"] * ("dynamic" in options)
    for feeds in other_inputs:
        actual, expected = converters.run(out, feeds)["y"], onnx_runtime(model, feeds)["y"]
        assert actual.shape == expected.shape and snr_db(actual, expected) > 25
    with_wrong_zero_point(monkeypatch, "culprit", steps=2)  # So little that the output stays within its rounding noise.
    wrong = converters.convert(model, target, model.with_name("wrong"), **options).first_wrong
    assert (wrong.node, wrong.is_first, wrong.pass_name) == ("culprit", True, "fault")
    return report


@quick_on("tosa")
def test_quantize_with_bounds(target, monkeypatch, tmp_path):
    model, others = dense_layers(tmp_path / "m.onnx"), [{"x": floats(1, n, 8)} for n in (1, 11)]
    report = assert_quantizes_and_finds_a_fault(model, target, ROWS, others, monkeypatch, max_dims={"n": 11})
    assert {x["n"] for x in report.verification.sizes} >= {1, 6, 11}
    assert lowerdeck("verify", model, tmp_path / "out").returncode == 0
    monkeypatch.undo()
    for name in (file.name for file in open_bundle(tmp_path / "wrong").manifest.files):
        shutil.copy(tmp_path / "wrong" / name, tmp_path / "out" / name)
    assert codes(recheck(model, tmp_path / "out", tmp_path / "again")) == ["verification_mismatch"]


@pytest.mark.extended
def test_quantize_with_dynamic(monkeypatch, tmp_path):
    model, others = dense_layers(tmp_path / "m.onnx"), [{"x": floats(1, 19, 8)}]
    assert_quantizes_and_finds_a_fault(model, "stablehlo", ROWS, others, monkeypatch, dynamic=True)


@pytest.mark.extended
@quick_on("tosa")
def test_quantize_with_a_size_that_the_data_decides(target, monkeypatch, tmp_path):
    model, samples = dense_layers(tmp_path / "m.onnx", selects_rows=True), ROWS | {"keep": floats(16, 6) > -0.5}
    samples["keep"][:2] = [[False], [True]]
    others = [{"x": floats(1, 6, 8, seed=1), "keep": np.arange(6) % 2 == 1}]
    assert_quantizes_and_finds_a_fault(model, target, samples, others, monkeypatch)
    assert lowerdeck("verify", model, tmp_path / "out").returncode == 0


def test_a_dynamic_artifact_keeps_to_its_bounds(monkeypatch, tmp_path):
    model, options = dense_layers(tmp_path / "m.onnx"), {"dynamic": True, "max_dims": {"n": 11}}
    assert_verified(report := converters.convert(model, "stablehlo", out := tmp_path / "out", **options))
    assert (report.padding, max(x["n"] for x in report.verification.sizes)) == (None, 11)
    assert_same(converters.run(out, feeds := {"x": floats(1, 11, 8)}), onnx_runtime(model, feeds))
    with pytest.raises(ConversionError, match="11"):
        converters.run(out, {"x": floats(1, 12, 8)})
    with_faulty_pass(monkeypatch, lambda op, new: new[op.operands[0]] if op.prim is ops.softmax else None)
    wrong = converters.convert(model, "stablehlo", tmp_path / "wrong", **options).first_wrong
    assert (wrong.node, wrong.is_first, wrong.pass_name) == ("softmax", True, "fault")


@pytest.mark.parametrize("options", [{"inputs": {"x": floats(1, 6, 8)}}, {"dynamic": True}])
def test_a_misspelled_bound_is_refused(options, tmp_path):
    report = converters.convert(dense_layers(tmp_path / "m.onnx"), "stablehlo", tmp_path, max_dims={"nn": 9}, **options)
    assert codes(report) == ["invalid_option"] and 'Did you mean "n"' in report.errors[0].hint


@pytest.mark.parametrize(
    "options", [{"dims": {"n": 3}, "max_dims": {"tokens": 9}}, {"max_dims": {"n": 3, "tokens": 9}}]
)
def test_a_bound_for_another_model_of_a_batch_is_only_a_warning(options, tmp_path):
    report = converters.convert(dense_layers(tmp_path / "m.onnx"), "tosa", tmp_path, verify=False, **options)
    assert (report.status, codes(report, "warning")) == ("succeeded", ["invalid_option"])


@pytest.mark.extended
@pytest.mark.parametrize("target", ["stablehlo", extended("hexagon"), extended("adreno")])
@pytest.mark.parametrize("style", ["fused", extended("written_out"), extended("standard")])
def test_a_language_model_is_measured_by_layer_and_diagnosed(target, style, monkeypatch, tmp_path):
    def too_large(op, new):
        return ops.sigmoid(new[op.operands[0]]) * 1.1 if op.prim is ops.sigmoid else None

    model, options = (
        decoder(tmp_path, style=style, layers=1, window=9, softcap=2.0),
        {"llm": True, "prefill_chunk": 4, "per_layer": True},
    )
    with_faulty_pass(monkeypatch, too_large)
    report = converters.convert(model, target, tmp_path / "out", **options)
    assert codes(report) == ["verification_mismatch"] and "not_explained" not in codes(report, "warning")
    wrong, first_off = report.first_wrong, next(n for n, x in enumerate(report.layers) if x.error_ratio > 1)
    assert (wrong.op, wrong.is_first, wrong.stage, wrong.pass_name) == ("Sigmoid", True, "simplify", "fault")
    assert (report.layers[first_off].node, report.layers[-1].node, first_off >= 6) == (wrong.node, "head", True)


def test_a_w4_language_model_is_measured_by_layer_and_verified_again(tmp_path):
    model, out = decoder(tmp_path, style="written_out", bits=None, layers=1), tmp_path / "out"
    options = {"llm": True, "context_length": 24, "prefill_chunk": 4, "quantize": "w4", "per_layer": True}
    assert_verified(report := converters.convert(model, "stablehlo", out, **options))
    assert len(report.layers) > 10 and all(x.error_ratio <= 1 for x in report.layers)
    assert lowerdeck("verify", model, out).returncode == 0
    assert codes(recheck(decoder(tmp_path / "other", layers=1), out, tmp_path / "again")) == ["wrong_model"]


def test_a_slice_that_clamps_its_end_is_quantized_with_bounds(tmp_path):
    net = Net()
    y = net.Conv(net.Slice(net.input("x", [1, 4, "n"]), [1], [999], [2]), floats(4, 4, 3), pads=[1, 1])
    model, options = net.save(tmp_path / "m.onnx", y), {"max_dims": {"n": 11}}
    samples, feeds = {"x": floats(16, 4, 8)}, {"x": floats(1, 4, 6)}
    assert_verified(converters.convert(model, "tosa", tmp_path / "out", quantize="int8", inputs=samples, **options))
    # The export of a conversion at one size takes bounds too.
    converters.convert(model, "tosa", tmp_path / "fixed", quantize="int8", inputs=samples, verify=False)
    assert_verified(converters.convert(tmp_path / "fixed/model.quantized.onnx", "tosa", tmp_path / "again", **options))
    for folder in ("out", "again"):
        assert snr_db(converters.run(tmp_path / folder, feeds)[y], onnx_runtime(model, feeds)[y]) > 25


def test_w4_packs_every_form_of_gemm(tmp_path):
    net = Net()
    x, outputs = net.feed(floats(3, 64)), []
    outputs.append(net.Gemm(x, floats(64, 40), alpha=0.5))
    outputs.append(net.Gemm(x, floats(40, 64), floats(3, 40), transB=1, beta=2.0))
    outputs.append(net.Gemm(net.Transpose(x), floats(64, 48), floats(48), transA=1, alpha=-3.0))
    outputs.append(net.Gemm(floats(56, 64), x, transB=1))
    model = net.save(tmp_path / "m.onnx", *outputs)
    assert_verified(report := converters.convert(model, "tosa", tmp_path / "out", quantize="w4"))
    assert [x.precision for x in report.quantization.layers] == ["int4"] * 4
    actual, expected = converters.run(tmp_path / "out", net.feeds), onnx_runtime(model, net.feeds)
    assert all(18 < snr_db(actual[name], expected[name]) < 26 for name in outputs)


def test_an_input_that_is_only_moved_fits_the_integer_profile(tmp_path):
    net = Net()
    y = net.Conv(net.feed(floats(1, 3, 4, 4), "x"), floats(2, 3, 1, 1))
    flipped = net.Slice(net.feed(floats(1, 6), "p"), [-1], [-99], [1], [-1])
    model, samples = net.save(tmp_path / "m.onnx", y, flipped), {"x": floats(16, 3, 4, 4), "p": floats(16, 6)}
    assert_verified(converters.convert(model, "tosa", tmp_path, quantize="int8", profile="int", inputs=samples))
    np.testing.assert_allclose(converters.run(tmp_path, net.feeds)[flipped], net.feeds["p"][:, ::-1], atol=0.02)


def test_a_mask_from_the_longest_row_needs_no_samples(tmp_path):
    net, zero, one = Net(), np.int64(0), np.int64(1)
    x, widths = net.input("x", [2, "n"]), net.input("widths", [2], np.int64)
    places = net.Range(zero, net.ReduceMax(widths, keepdims=0), one, name="places")
    model = net.save(tmp_path / "m.onnx", net.Where(net.Less(places, net.Unsqueeze(widths, [1])), x, F(0)))
    assert_verified(converters.convert(model, "tosa", tmp_path, max_dims={"n": 8, "places": 8}))
    feeds = {"x": floats(2, 5), "widths": np.array([5, 2])}
    assert_same(converters.run(tmp_path, feeds), onnx_runtime(model, feeds))


def test_the_manifest_describes_the_bundle_and_is_all_that_running_it_needs(tmp_path):
    model, out = dense_layers(tmp_path / "m.onnx"), tmp_path / "out"
    converters.convert(model, "tosa", out, max_dims={"n": 11}, verify=False)
    manifest = json.loads((out / "manifest.json").read_text())
    assert (manifest["manifest_version"], manifest["target"], manifest["state"]) == (1, "tosa", [])
    (entry,) = manifest["entries"].values()
    assert (entry["inputs"], entry["outputs"]) == ({"x": [1, 11, 8], "sizes": [1]}, ["y", "output_sizes", "checks"])
    assert manifest["inputs"][0]["padded_shape"] == [1, "n", 8]
    digests = {x["name"]: x["sha256"] for x in manifest["files"]}
    assert digests["model.tosa"] == hashlib.sha256((out / "model.tosa").read_bytes()).hexdigest()
    (out / "report.json").unlink()
    assert_same(converters.run(out, feeds := {"x": floats(1, 4, 8)}), onnx_runtime(model, feeds))


def test_the_manifest_of_a_language_model_lists_its_entry_points_and_its_cache(tmp_path):
    options = {"llm": True, "context_length": 32, "prefill_chunk": 4, "verify": False}
    converters.convert(decoder(tmp_path, layers=1), "stablehlo", tmp_path / "out", **options)
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert [manifest["entries"][name]["inputs"]["tokens"] for name in ("prefill", "decode")] == [[4], [1]]
    assert sum(np.prod(x["shape"]) for x in manifest["state"]) == 32 * 2 * 2 * 16  # Keys and values of two heads.


def convolution_of_open_filters(net):
    return net.Conv(net.input("x", [1, 1, 9]), net.input("filter", [1, 1, "n"]))


def seven_axes(net):
    return net.Transpose(net.Relu(net.input("x", ["n", *[2] * 6])))


@pytest.mark.parametrize(
    ("build", "refusing"), [(convolution_of_open_filters, ALL_TARGETS), (seven_axes, ["tosa"])], ids=["padding", "rank"]
)
def test_inspection_refuses_what_convert_refuses(build, refusing, tmp_path):
    net, options = Net(), {"max_dims": {"n": 3}}
    model = net.save(tmp_path / "m.onnx", build(net))
    inspect_model(model, tmp_path, options)
    outlooks = Description.model_validate_json((tmp_path / DESCRIPTION_NAME).read_text()).targets
    assert [target for target in ALL_TARGETS if not outlooks[target].convertible] == refusing
    for target in refusing:
        report = converters.convert(model, target, tmp_path / target, diagnose_seconds=0, **options)
        assert report.errors == outlooks[target].blockers != []
