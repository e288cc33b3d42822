"""backend=qnn. Results come from Qualcomm's emulation of the context binary, and expected ones from ONNX Runtime."""

import json
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import converters
from converters.engines.hexagon.qnn import installed_version
from converters.ir import ops
from converters.targets.onnx.operators import EMITTERS
from converters.targets.qnn import convolutions, forms, legality
from tests.converters.importers.tflite.networks import classifier
from tests.support.checks import assert_verified, codes, onnx_runtime
from tests.support.marks import extended
from tests.support.models import Net, floats, integers
from tests.support.quantized import assert_within, every, grid, real


def convert(net, folder, *outputs, **options):
    model = net.save(folder / "m.onnx", *outputs)
    return converters.convert(model, "hexagon", folder / "out", backend="qnn", inputs=net.feeds, **options)


def check(net, folder, *outputs, rtol=0.0, **options):
    """Gives the operators of the delivered graph. Floats are held to `rtol` of their largest."""
    assert_verified(report := convert(net, folder, *outputs, **options))
    assert "compiled_as_written" not in codes(report, "warning") and "HTP emulation" in report.verification.engine
    got = converters.run(folder / "out", net.feeds)
    for name, want in onnx_runtime(folder / "m.onnx", net.feeds).items():
        assert got[name].dtype == want.dtype
        np.testing.assert_allclose(
            got[name], want.astype(float), atol=rtol * np.abs(want.astype(float)).max(), err_msg=name
        )
    return [node.op_type for node in onnx.load(folder / "out/model.qnn.onnx").graph.node]


def cast(net, x, dtype):
    return net.Cast(x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@pytest.mark.parametrize(
    ("options", "soc", "arch"),
    [
        ({}, "SM8550", "v73"),
        ({"arch": "v68"}, "SM8350", "v68"),
        extended({"arch": "v69"}, "SM8450", "v69"),
        ({"soc": "sm8650"}, "SM8650", "v75"),
        extended({"soc_model": 69}, "SM8750", "v79"),
        extended({"arch": "v81"}, "SM8850", "v81"),
    ],
    ids=str,
)
def test_a_context_binary_for_each_chip(tmp_path, example, options, soc, arch):
    samples = {"image": floats(4, 3, 16, 16)}
    report = converters.convert(example, "hexagon", tmp_path, backend="qnn", quantize="int8", inputs=samples, **options)
    assert_verified(report)
    assert {"model_ctx.onnx", "model_ctx_qnn.bin", "model.qnn.onnx", "QNN.md"} <= {x.name for x in report.artifacts}
    assert (report.qnn.soc, report.qnn.arch, report.options["arch"]) == (soc, arch, arch) and soc in report.qnn.chips
    assert not report.qnn.needs_float16 and {op.route for op in report.quantized_ops} == {"kernel"}
    wrapper = onnx.load(tmp_path / "model_ctx.onnx")
    assert [node.op_type for node in wrapper.graph.node] == ["EPContext"] and wrapper.ir_version == 4
    assert any(f":{report.qnn.qnn_version}:" in x.value and f":{arch[1:]}:" in x.value for x in wrapper.metadata_props)


def test_the_notes_python_lines_work(tmp_path, example):
    assert_verified(converters.convert(example, "hexagon", tmp_path, backend="qnn", soc="SM8650"))
    (lines,) = re.findall(r"```python\n(.*?)```", (tmp_path / "QNN.md").read_text(), re.DOTALL)
    np.save(tmp_path / "image.npy", image := floats(1, 3, 16, 16))
    running = 'import numpy\nnumpy.save("got.npy", session.run(None, {"image": numpy.load("image.npy")})[0])'
    subprocess.run([sys.executable, "-c", lines + running], cwd=tmp_path, check=True)
    (want,) = onnx_runtime(example, {"image": image}).values()
    np.testing.assert_allclose(np.load(tmp_path / "got.npy"), want, atol=0.01 * np.abs(want).max())


@pytest.mark.parametrize("soc", ["SM8350", "SM7325"])
def test_a_float_model_on_a_chip_without_float16(tmp_path, example, soc):
    report = converters.convert(example, "hexagon", tmp_path, backend="qnn", soc=soc)
    assert set(codes(report)) == {"no_float16"} and report.errors[0].node and "quantize" in report.errors[0].hint


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "qnn", "arch": "v66"},
        {"soc_model": 43},
        {"backend": "qnn", "quantized_io": True},
        {"backend": "qnn", "arch": "v73", "soc_model": 69},
        {"backend": "qnn", "soc": "SM8650", "soc_model": 43},
        {"soc": "SM8650", "arch": "v68"},
        {"soc": "SM865O"},
    ],
    ids=str,
)
def test_options_that_do_not_go_together(tmp_path, example, options):
    assert codes(converters.convert(example, "hexagon", tmp_path, **options)) == ["invalid_option"]


def test_a_stored_bundle_whose_arch_was_overruled_still_runs(tmp_path, example):
    assert_verified(converters.convert(example, "hexagon", tmp_path, backend="qnn", soc_model=69))
    stored = json.loads((tmp_path / "report.json").read_text())
    stored["options"]["arch"] = "v73"
    (tmp_path / "report.json").write_text(json.dumps(stored))
    (got,), (want,) = (
        run(path, {"image": floats(1, 3, 16, 16)}).values()
        for run, path in ((converters.run, tmp_path), (onnx_runtime, example))
    )
    np.testing.assert_allclose(got, want, atol=0.01 * np.abs(want).max())


def test_without_the_extra_the_graph_is_delivered_but_not_verified(monkeypatch, tmp_path, example):
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)
    report = converters.convert(example, "hexagon", tmp_path, backend="qnn")
    assert codes(report) == ["not_verified"] and "pip install" in report.errors[0].hint
    assert not (tmp_path / "model_ctx.onnx").exists()
    onnx.checker.check_model(tmp_path / "model.qnn.onnx", full_check=True)


def test_the_sweep_is_of_the_installed_release():
    assert forms.support()["qnn_version"] == installed_version()


def test_refused_nodes_are_all_named(tmp_path):
    net = Net()
    x = net.feed(integers("uint8", 1, 2, 4, 4))
    sums = (net.ConvInteger(x, integers("uint8", 2, 2, size, size), name=f"conv{size}") for size in (2, 3))
    report = convert(net, tmp_path, *sums)
    assert sorted(found.node for found in report.errors) == ["conv2", "conv3"]
    assert not (tmp_path / "out/model_ctx.onnx").exists()


def test_what_can_not_be_rewritten_is_compiled_as_it_is_written(monkeypatch, tmp_path):
    monkeypatch.setattr(legality, "highest_rank", lambda op: -1)
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Tanh(net.input("x", ["rows", 4]), name="curve"))
    assert_verified(report := converters.convert(model, "hexagon", tmp_path / "out", backend="qnn", dims={"rows": 3}))
    assert (tmp_path / "out/model.qnn.onnx").read_bytes() == model.read_bytes()
    assert codes(report, "warning") == ["compiled_as_written"] and '"curve"' in report.diagnostics[0].message


def test_a_fallback_keeps_the_compilers_own_refusal(monkeypatch, tmp_path):
    """The provider takes this Relu, and refuses the Erf that is written for it here."""
    monkeypatch.setitem(EMITTERS, ops.clamp, lambda out, op, x: out.add("Erf", x))
    net = Net()
    assert_verified(report := convert(net, tmp_path, net.Relu(net.feed(floats(8)), name="gate")))
    (fallback,) = report.diagnostics
    assert fallback.code == "compiled_as_written" and 'Relu "gate": Qualcomm' in fallback.message


def test_a_chip_is_known_by_its_other_names_and_no_near_name_is_suggested(tmp_path, example):
    samples = {"image": floats(4, 3, 16, 16)}
    options = {"backend": "qnn", "quantize": "int8", "inputs": samples, "verify": False}
    needs = converters.convert(example, "hexagon", tmp_path, soc="QCS6490", **options).qnn
    assert (needs.soc, needs.soc_model, needs.arch) == ("QCS6490", 35, "v68")
    assert "ADSP_LIBRARY_PATH" in (guide := (tmp_path / "QNN.md").read_text()) and "libQnnHtpV68Skel.so" in guide
    chips = converters.convert(example, "hexagon", tmp_path, soc="SM8550", **options).qnn.chips
    assert "SA8775" in chips and "SSG2115P" not in chips  # That one has 2 MB of VTCM.
    (unknown,) = converters.convert(example, "hexagon", tmp_path, soc="QCS6491", **options).errors
    assert "Did you mean" not in unknown.message + (unknown.hint or "") and "soc_model" in unknown.message


def test_the_node_that_the_compiler_fails_on_is_named(monkeypatch, tmp_path):
    """The compiler fails on a depthwise convolution with a stride and a dilation. Here the rewrite for that is off."""
    monkeypatch.setattr(convolutions, "needs_plain_kernel", lambda op: False)
    net, window = Net(), {"strides": [2, 2], "dilations": [2, 2]}
    y = net.Conv(net.Tanh(net.feed(floats(1, 8, 9, 9))), floats(8, 1, 3, 3), group=8, name="depthwise", **window)
    (failure,) = convert(net, tmp_path, net.Abs(net.Sin(y))).errors
    assert (failure.code, failure.node) == ("not_legalizable", "depthwise") and "fails on it" in failure.message


def test_the_first_wrong_node_is_named(monkeypatch, tmp_path):
    """The HTP rounds this quotient down. Here the rewrite for that is off."""
    monkeypatch.setattr(legality, "highest_rank", lambda op: -1 if op.prim is ops.negate else 4)
    net = Net()
    y = net.Div(net.Neg(net.feed(integers("int32", 40) >> 4)), np.int32(256), name="quotient")
    (mismatch,) = convert(net, tmp_path, net.Add(y, np.int32(1))).errors
    assert (mismatch.code, mismatch.node) == ("verification_mismatch", "quotient")


@settings(max_examples=5)
@given(st.sampled_from(["int8", "uint8", "int16", "int32", "int64"]), st.integers(0, 99))
def test_integers_are_exact(tmp_path_factory, dtype, seed):
    net, spare = Net(opset=21), max(8 * np.dtype(dtype).itemsize - 15, 0)
    a, b = (net.feed(integers(dtype, 3, 7, seed=seed + n) >> spare) for n in (0, 1))
    divisor = np.maximum(integers(dtype, 7, seed=seed) >> spare + 3, 2)
    outputs = [
        net.Sub(net.Mul(a, b), a),
        net.Mod(a, divisor),
        net.Div(a, np.array(8, dtype)),
        net.BitwiseXor(net.BitwiseOr(a, np.array(5, dtype)), net.BitwiseNot(b)),
        net.Slice(a, [1], [7], [1], [2]),
        net.Gather(a, net.feed(np.int64([-1, 2])), axis=1),
        net.ReduceSum(net.Mul(cast(net, a, "int32"), np.int32(4099)), [1]),
        cast(net, a, "bool"),
    ]
    check(net, tmp_path_factory.mktemp("integers"), *outputs)


def test_what_the_emulation_gets_wrong_is_rewritten(tmp_path):
    net = Net(opset=21)
    image, ties = net.feed(floats(1, 1, 5, 5) + 9), net.feed(np.float32([[1, 2, 2, 2, 0, 5, 5]]))
    channels_last = net.Transpose(net.feed(floats(1, 21, 12, 1)), perm=[0, 3, 1, 2])
    places = net.feed(np.float32(np.arange(-6, 6).reshape(1, 2, 3, 2) / 8 + 1 / 32))
    outputs = [
        net.TopK(ties, [5], outputs=2)[1],
        *(net.AveragePool(image, kernel_shape=[5, 5], pads=[2] * 4, count_include_pad=counts) for counts in (0, 1)),
        net.Conv(image, floats(2, 1, 2, 2), pads=[3] * 4),
        net.Conv(channels_last, floats(16, 1, 10, 4), strides=[2, 2]),
        net.GridSample(image, places, mode="nearest"),
        net.Tan(net.feed(np.linspace(-1.25, 1.25, 11, dtype="float32"))),
        net.Pow(net.feed(np.float32([0, -2, 3])), net.feed(np.float32([0, 3, 2]))),
    ]
    check(net, tmp_path, *outputs, rtol=0.005)


def test_high_ranks_branches_and_short_loops(tmp_path):
    net = Net(opset=21)
    x = net.feed(floats(2, 3, 4, 4))
    inner = net.Tanh(net.Transpose(net.Reshape(x, [2, 3, 2, 2, 2, 2]), perm=[5, 0, 3, 1, 4, 2]))
    body, _, goes_on, state = net.body((np.int64, []), (bool, []), (np.float32, [2, 3, 4, 4]))
    looped = net.Loop(np.array(3), np.array(True), x, body=body.graph(goes_on, body.Sigmoid(state)))
    (then,), (otherwise,) = net.body(), net.body()
    branches = {"then_branch": then.graph(then.Neg(x)), "else_branch": otherwise.graph(otherwise.Exp(x))}
    outputs = net.Reshape(inner, [12, 8]), looped, net.If(net.feed(np.array(False)), **branches), net.Shape(x)
    check(net, tmp_path, *outputs, rtol=0.005)


def test_float16_hazards_are_rewritten(tmp_path):
    net = Net(opset=21)
    large, hidden = net.feed(floats(3, 400) * 300), net.feed(np.float32([0, 0, 1, 1, 0, 1]))
    mask = net.Mul(hidden, np.finfo("float32").min)
    root = net.Sqrt(net.Add(net.ReduceMean(net.Mul(large, large), [1]), np.float32(1e-6)))
    outputs = [
        net.Softmax(net.Add(net.Add(net.feed(floats(4, 6)), mask), mask)),
        net.ReduceL2(large, [1]),
        net.Div(large, root),
        net.Div(net.ReduceSum(net.Abs(large)), np.float32(1200)),
        net.Sigmoid(net.feed(np.float32([-9, -8, -7]))),
    ]
    check(net, tmp_path, *outputs, rtol=0.005)
    stored = onnx.load(tmp_path / "out/model.qnn.onnx").graph.initializer
    assert max(np.abs(onnx.numpy_helper.to_array(x)).max() for x in stored) <= 65504


def test_a_factor_beyond_float16_is_applied_in_steps(tmp_path):
    net = Net()
    check(net, tmp_path, net.Mul(net.feed(floats(8) / 1000), np.float32(1e7)), rtol=0.005)


def test_a_result_beyond_float16_is_named(tmp_path):
    """The last op writes float32 to the output, so it is the first of the two steps that overflows here."""
    net = Net()
    report = convert(net, tmp_path, net.Mul(net.feed(floats(8) * 1000), np.float32(1e7), name="gain"))
    assert report.status == "failed"
    assert ("unrepresentable_value", "gain") in {(x.code, x.node) for x in report.diagnostics}


def test_written_out_activations_and_norms_become_one_op(tmp_path):
    net, number = Net(opset=17), np.float32
    x = net.LayerNormalization(net.feed(floats(4, 16)), floats(16), floats(16, seed=1))
    gelu = net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, number(2**0.5))), number(1))), number(0.5))
    swish = net.Div(net.Mul(gelu, net.Clip(net.Add(gelu, number(3)), number(0), number(6))), number(6))
    leaky = net.Max(swish, net.Mul(swish, number(0.2)))
    assert check(net, tmp_path, leaky, rtol=0.005) == ["LayerNormalization", "Gelu", "HardSwish", "LeakyRelu"]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_quantized_layers_stay_groups(tmp_path, dtype):
    net, limits = Net(opset=21), np.iinfo(dtype)
    step, middle = 5 / (int(limits.max) - int(limits.min)), (int(limits.max) + int(limits.min)) // 2

    def stored(y):
        return net.QuantizeLinear(y, *grid(step, middle, dtype))

    scales = np.linspace(0.01, 0.02, 8, dtype="float32")
    filters = net.DequantizeLinear(integers("int8", 8, 3, 3, 3) >> 4, scales, np.zeros(8, "int8"), axis=0)
    y = net.Conv(real(net, integers(dtype, 1, 3, 9, 9), step, middle), filters, strides=[2, 2])
    moved = net.Transpose(stored(net.Clip(y, np.float32(0), np.float32(6))), perm=[0, 2, 3, 1])
    assert_verified(report := convert(net, tmp_path, moved))
    assert {op.route for op in report.quantized_ops} == {"kernel"} and not report.qnn.needs_float16
    stored_types = {x.data_type for x in onnx.load(tmp_path / "out/model.qnn.onnx").graph.initializer}
    assert onnx.TensorProto.INT4 in stored_types


@pytest.mark.parametrize("bounds", [(0, 6), (-1, 6), (-9, 1), (-1, 2)], ids=str)
def test_a_clip_that_is_narrower_than_its_grid_is_kept(bounds):
    net = Net()
    filters = net.DequantizeLinear(integers("int8", 32, 3, 3, 3), *grid(0.002, 0))
    y = net.Clip(net.Conv(real(net, integers("uint8", 1, 3, 9, 9), 0.02, 114), filters), *np.float32(bounds))
    report = assert_within(1, net, net.QuantizeLinear(y, *grid(0.02, 115, "uint8")), "hexagon", backend="qnn")
    assert {op.route for op in report.quantized_ops} == {"kernel"}


def test_a_float_constant_gets_a_grid_if_that_costs_under_a_step():
    net = Net()
    y = net.Add(real(net, integers("uint8", 5, 16), 0.03, 127), floats(16), name="shifted")
    report = assert_within(1, net, net.QuantizeLinear(y, *grid(0.05, 128, "uint8")), "hexagon", backend="qnn")
    assert [(op.node, op.route) for op in report.quantized_ops] == [("shifted", "kernel")]


def test_float_weights_between_two_grids_are_not_quantized():
    net = Net()
    filters = floats(8, 4, 3, 3) * np.logspace(-3, 0, 8, dtype="float32").reshape(8, 1, 1, 1)
    y = net.Conv(real(net, integers("uint8", 1, 4, 6, 6), 0.03, 127), filters, floats(8))
    assert_within(1, net, net.QuantizeLinear(y, *grid(0.02, 128, "uint8")), "hexagon", backend="qnn")


def test_one_tensor_read_with_two_scales(monkeypatch, tmp_path):
    net = Net()
    x = net.feed(every("uint8")[None])
    readings = (net.DequantizeLinear(x, *grid(scale, zero, "uint8")) for scale, zero in ((0.02, 120), (0.03, 140)))
    assert_within(
        1, net, y := net.QuantizeLinear(net.Sub(*readings), *grid(0.04, 110, "uint8")), "hexagon", backend="qnn"
    )

    monkeypatch.setattr(legality, "highest_rank", lambda op: -1)  # The file as it is written would be wrong.
    assert set(codes(convert(net, tmp_path, y))) == {"not_legalizable"}


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_tflite_model_gets_its_scales_to_the_compiler(tmp_path, dtype):
    _, model = classifier(tmp_path / "m.tflite", dtype)
    assert_verified(report := converters.convert(model, "hexagon", tmp_path / "out", backend="qnn"))
    assert {op.node for op in report.quantized_ops if op.route == "kernel"} >= {"stem", "spatial", "joined", "logits"}
    assert not report.qnn.needs_float16 and report.inputs[0].artifact_dtype == dtype
    assert report.verification.layers_checked > 3
