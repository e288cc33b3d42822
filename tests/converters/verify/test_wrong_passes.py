"""Wrong artifacts that a single comparison of whole outputs on one input would let through."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import converters
from converters.engines.onnx import known_faults
from converters.ir import ops
from converters.pipeline.recheck import recheck
from tests.support.checks import assert_verified, codes, onnx_runtime
from tests.support.faults import with_faulty_pass, with_wrong_zero_point
from tests.support.marks import quick_on
from tests.support.models import Net, floats
from tests.support.quantized import grid, quantized_copy


def checked_against(tmp_path, right, wrong, target="stablehlo", inputs=None, **options):
    """The verdict on a bundle of the wrong model. That on the right model's own bundle must be "passed"."""
    onnx.save(right, tmp_path / "right.onnx")
    onnx.save(wrong, tmp_path / "wrong.onnx")
    assert_verified(converters.convert(tmp_path / "right.onnx", target, tmp_path / "good", inputs=inputs, **options))
    converters.convert(tmp_path / "wrong.onnx", target, tmp_path / "bad", verify=False, **options)
    return recheck(tmp_path / "right.onnx", tmp_path / "bad", tmp_path / "check", inputs)


def detector(form, with_scores):
    """Many boxes and few scores, so that the whole output's quartile is a box's."""
    dtype = np.float16 if "float16" in form else np.float32
    net = Net()
    x = net.input("x", [1, 50, 8], dtype)
    kept = dtype(with_scores)
    if form == "one product in float16":
        scales = np.array([640] * 4 + [kept], dtype)
        return net.model(net.Mul(net.Sigmoid(net.MatMul(x, floats(8, 5, dtype=dtype) / 4)), scales, outputs=["y"]))
    boxes = net.Mul(net.Sigmoid(net.MatMul(x, floats(8, 4, dtype=dtype) / 4)), dtype(640))
    scores = net.Mul(net.Sigmoid(net.MatMul(x, floats(8, 1, dtype=dtype) / 4)), kept)
    if form == "int8":
        pairs = (boxes, grid(2.6, -128)), (scores, grid(1 / 255, -128))
        boxes, scores = (net.DequantizeLinear(net.QuantizeLinear(part, *own), *own) for part, own in pairs)
    joined = net.Concat(boxes, scores, axis=2)
    if form == "int8 by channel":
        own = np.float32([2.6] * 4 + [1 / 255]), np.full(5, -128, np.int8)
        joined = net.DequantizeLinear(net.QuantizeLinear(joined, *own, axis=2), *own, axis=2)
    return net.model(net.Transpose(joined, perm=[0, 2, 1], outputs=["y"]))


@pytest.mark.parametrize("form", ["float16", "one product in float16", "int8", "int8 by channel"])
def test_scores_beside_boxes_have_their_own_tolerance(tmp_path, form):
    report = checked_against(tmp_path, detector(form, True), detector(form, False))
    assert (report.verification.status, codes(report)) == ("failed", ["verification_mismatch"])


def with_setting(factor):
    """A voice detector's shape: one network for each sample rate."""
    net = Net()
    x, rate = net.input("x", [8]), net.input("sr", [], np.int64)
    (wide,), (narrow,) = net.body(), net.body()
    sides = {
        "then_branch": wide.graph(wide.Mul(wide.Tanh(x), np.float32(factor))),
        "else_branch": narrow.graph(narrow.Sin(x)),
    }
    return net.model(
        (net.If(net.Equal(rate, np.int64(16000)), name="by rate", outputs=["y"], **sides), np.float32, [8])
    )


def test_a_constant_that_an_input_is_compared_with_is_tried(tmp_path):
    assert checked_against(tmp_path, with_setting(1), with_setting(2)).verification.status == "failed"


@pytest.mark.parametrize(("low", "high"), [(None, 0), (0, None), (-30, 30)])
def test_a_scalar_gets_both_signs_and_a_large_value(tmp_path, low, high):
    def model(*bounds):
        net = Net()
        limits = ("" if x is None else np.float32(x) for x in bounds)
        return net.model(net.Clip(net.Mul(net.input("x", [1]), np.float32(3)), *limits, outputs=["y"]))

    assert checked_against(tmp_path, model(None, None), model(low, high)).verification.status == "failed"


def test_tiny_inputs_show_a_wrong_epsilon(tmp_path):
    def model(epsilon):
        net = Net()
        return net.model(net.LayerNormalization(net.input("x", [4, 16]), floats(16), epsilon=epsilon, outputs=["y"]))

    assert checked_against(tmp_path, model(1e-12), model(1e-5)).verification.status == "failed"


@pytest.mark.parametrize("shape", [(5, 1, 3), (5, 3)], ids=["stacked", "joined"])
def test_every_sample_is_used(tmp_path, shape):
    def model(high):
        net = Net()
        return net.model(net.Min(net.input("x", [1, 3]), np.float32(high), outputs=["y"]))

    samples = floats(*shape)
    samples[3, ..., 1] = 5000
    report = checked_against(tmp_path, model(9999), model(999), inputs={"x": samples})
    assert (report.verification.outputs[0].sample, "on sample 3" in report.errors[0].message) == (3, True)


def test_samples_of_unequal_number_are_refused(tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Add(net.input("a", [2]), net.input("b", [2])))
    report = converters.convert(model, "tosa", tmp_path, inputs={"a": floats(3, 2), "b": floats(4, 2)})
    assert (codes(report), '3 of "a", 4 of "b"' in report.errors[0].message) == (["invalid_inputs"], True)


def test_a_branch_that_the_given_samples_miss_gets_a_seeded_one(tmp_path):
    onnx.save(with_setting(1), model := tmp_path / "m.onnx")
    report = converters.convert(model, "tosa", tmp_path, inputs={"x": floats(3, 8), "sr": np.int64(8000)})
    assert_verified(report)
    assert (report.verification.unexercised, report.verification.added_samples) == ([], 1)


def test_a_branch_that_no_sample_reaches_is_not_verified(tmp_path):
    net = Net()
    x, (rare,), (usual,) = net.input("x", [8]), net.body(), net.body()
    sides = {"then_branch": rare.graph(rare.Neg(x)), "else_branch": usual.graph(usual.Sin(x))}
    is_rare = net.Greater(net.ReduceSum(net.Sin(net.Mul(x, x)), keepdims=0), np.float32(7.99))
    model = net.save(tmp_path / "m.onnx", (net.If(is_rare, name="huge", **sides), np.float32, [8]))
    report = converters.convert(model, "stablehlo", tmp_path)
    assert [(x.node, x.op, x.part) for x in report.verification.unexercised] == [("huge", "If", "then")]
    assert [(found.code, found.node) for found in report.errors] == [("not_verified", "huge")]


def test_further_samples_are_sought_for_a_branch_behind_two_settings(tmp_path):
    net = Net()
    x, a, b = net.input("x", [8]), net.input("a", [], np.int64), net.input("b", [64])
    (rare,), (usual,) = net.body(), net.body()
    is_rare = net.And(net.Equal(a, np.int64(77)), net.Greater(net.ReduceMin(b, keepdims=0), np.float32(500)))
    y = net.If(is_rare, then_branch=rare.graph(rare.Cos(x)), else_branch=usual.graph(usual.Sin(x)))
    report = converters.convert(net.save(tmp_path / "m.onnx", (y, np.float32, [8])), "stablehlo", tmp_path)
    assert_verified(report)
    assert report.verification.unexercised == []


@quick_on("tosa")
def test_a_fixed_input_is_a_constant(tmp_path, target):
    onnx.save(with_setting(3), model := tmp_path / "m.onnx")
    feeds = {"x": floats(8), "sr": np.array(16000)}
    report = converters.convert(model, target, tmp_path, inputs=feeds, fixed_inputs={"sr": 16000})
    assert_verified(report)
    assert ([x.name for x in report.inputs], "if" in report.stages[0].op_counts) == (["x"], False)
    actual = converters.run(tmp_path, {"x": feeds["x"]})
    np.testing.assert_allclose(actual["y"], onnx_runtime(model, feeds)["y"], rtol=1e-5)


def test_a_fixed_input_may_decide_a_shape(tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Reshape(net.input("x", [6]), net.input("shape", ["rank"], np.int64)))
    report = converters.convert(model, "tosa", tmp_path, fixed_inputs={"shape": [2, 3]})
    assert_verified(report)
    assert report.outputs[0].shape == [2, 3]


@pytest.mark.parametrize(("source", "file"), [("tosa", "model.tosa"), ("stablehlo", "model.stablehlo.mlir")])
def test_an_input_of_a_module_can_be_fixed(tmp_path, source, file):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Sub(net.input("a", [3]), net.input("b", [3]), outputs=["y"]))
    converters.convert(model, source, tmp_path / "module", verify=False)
    assert_verified(converters.convert(tmp_path / "module" / file, "stablehlo", tmp_path, fixed_inputs={"a": 2}))
    np.testing.assert_array_equal(converters.run(tmp_path, {"b": np.float32([0, 1, 5])})["y"], [2, 1, -3])


@pytest.mark.parametrize(
    ("fixed", "inputs", "words"),
    [
        ({"rs": 1}, None, '"rs" is not an input'),
        ({"sr": 0.5}, None, "does not fit int64"),
        ({"sr": "high"}, None, "fixed_inputs"),
        ({"sr": [1, 2]}, None, "its rank is 0"),
        ({"x": [[1], [1, 2]]}, None, "differ in length"),
        ({"sr": 8000}, {"x": floats(8), "sr": np.int64(16000)}, 'other values for input "sr"'),
    ],
)
def test_a_wrong_fixed_input_is_named(tmp_path, fixed, inputs, words):
    onnx.save(with_setting(1), model := tmp_path / "m.onnx")
    report = converters.convert(model, "tosa", tmp_path, inputs=inputs, fixed_inputs=fixed)
    assert words in report.errors[0].message


@pytest.fixture(scope="module")
def deep_quantized(models):
    net = Net(opset=17)
    x = net.input("image", [1, 8, 12, 12])
    for layer in range(12):
        x = net.Relu(
            net.Conv(
                x, floats(8, 8, 3, 3, seed=layer) / 6, floats(8, seed=layer) / 4, pads=[1] * 4, name=f"layer{layer}"
            )
        )
    path = net.save(models / "deep.onnx", (net.Flatten(x), np.float32, [1, 8 * 144]))
    return quantized_copy(path, (1, 8, 12, 12), "qdq-int8")


@quick_on("tosa")
def test_a_fault_in_one_quantized_layer_does_not_hide_in_the_noise(monkeypatch, tmp_path, deep_quantized, target):
    right = converters.convert(deep_quantized, target, tmp_path)
    assert_verified(right)
    assert right.verification.layers_checked >= 12

    with_wrong_zero_point(monkeypatch, "layer2", steps=1)
    report = converters.convert(deep_quantized, target, tmp_path)
    assert (report.verification.status, report.first_wrong.node) == ("failed", "layer2")
    assert report.first_wrong.pass_name == "fault"


@pytest.mark.parametrize(("target", "options", "gain"), [("stablehlo", {}, 1.1), ("hexagon", {"backend": "qnn"}, 1.5)])
def test_a_fault_in_a_float16_layer_is_found_though_outputs_hide_it(target, options, gain, monkeypatch, tmp_path):
    net = Net()
    x = net.input("x", [4, 16], np.float16)
    for layer in range(5):
        x = net.Tanh(net.MatMul(x, floats(16, 16, seed=layer, dtype=np.float16) / 4), name=f"layer{layer}")
    model = net.save(tmp_path / "m.onnx", net.Add(x, np.float16(1000)))
    right = converters.convert(model, target, tmp_path, **options)
    assert (right.verification.status, right.verification.layers_checked) == ("passed", 4)

    def too_large(op, new):
        return ops.tanh(new[op.operands[0]]) * gain if op.prim is ops.tanh and op.origins[0].node == "layer1" else None

    with_faulty_pass(monkeypatch, too_large)
    report = converters.convert(model, target, tmp_path, **options)
    assert all(output.passed for output in report.verification.outputs)
    assert (report.verification.status, report.first_wrong.node) == ("failed", "layer1")


@pytest.mark.extended
def test_noise_does_not_excuse_a_bundle_of_another_quantized_model(tmp_path, deep_quantized):
    right, wrong = onnx.load(deep_quantized), onnx.load(deep_quantized)
    tensor = next(x for x in wrong.graph.initializer if list(x.dims) == [8, 8, 3, 3])
    weights = onnx.numpy_helper.to_array(tensor).copy()
    weights[3, 0, 0] //= 2
    tensor.CopyFrom(onnx.numpy_helper.from_array(weights, tensor.name))
    assert checked_against(tmp_path, right, wrong).verification.status == "failed"
    assert_verified(recheck(tmp_path / "right.onnx", tmp_path / "good", tmp_path / "check"))


def test_the_second_reference_overrules_only_for_a_listed_fault(monkeypatch, tmp_path):
    net = Net()
    y = net.MaxPool(net.input("x", [1, 1, 6, 6]), kernel_shape=[2, 2], dilations=[2, 2], auto_pad="SAME_UPPER")
    model = net.save(tmp_path / "m.onnx", y)
    listed = converters.convert(model, "stablehlo", tmp_path)
    assert (listed.verification.status, codes(listed, "warning")) == ("passed", ["references_disagree"])

    monkeypatch.setattr(known_faults, "_is_dilated_pool_with_same_padding", lambda _: False)
    assert converters.convert(model, "stablehlo", tmp_path, diagnose_seconds=0).verification.status == "failed"


@pytest.mark.parametrize("fault", ["rounds", "one too high"])
def test_an_integer_may_differ_only_at_a_boundary(tmp_path, fault):
    def model(fault=None):
        net = Net()
        pixels = net.Mul(net.Add(net.Tanh(net.input("x", [4000])), np.float32(1)), np.float32(100))
        if fault:
            pixels = net.Round(pixels) if fault == "rounds" else net.Add(pixels, np.eye(1, 4000, 7, dtype="f4")[0])
        return net.model(net.Cast(pixels, to=TensorProto.UINT8, outputs=["y"]))

    assert checked_against(tmp_path, model(), model(fault)).verification.status == "failed"


def test_a_tie_between_inputs_is_no_boundary(tmp_path):
    def model(last):
        net = Net()
        return net.model(net.ArgMax(net.input("x", [3]), select_last_index=last, outputs=["y"]))

    report = checked_against(tmp_path, model(0), model(1), inputs={"x": np.float32([2, 1, 2])})
    assert report.verification.status == "failed"
