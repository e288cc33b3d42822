"""The ways that quantized models are written, and the options that decide how they are lowered."""

import re

import numpy as np
import pytest
from onnx import TensorProto, helper

import converters
from converters.ir import ops
from tests.support.checks import assert_like_runtime, assert_verified, codes, convert_and_run, onnx_runtime
from tests.support.faults import with_faulty_pass, with_wrong_zero_point
from tests.support.marks import extended, quick_on
from tests.support.models import Net, floats, integers
from tests.support.quantized import assert_within, grid, quantized_copy, real

MS = {"domain": "com.microsoft"}
A, B, OUT = grid(0.02, 120, "uint8"), grid(0.03, 140, "uint8"), grid(0.04, 110, "uint8")
WEIGHTS = np.float32([0.002, 0.003, 0.001, 0.004]), np.zeros(4, "int8")

QOPERATORS = {
    "QLinearConv": lambda net, x, y: net.QLinearConv(
        x, *A, integers("int8", 4, 3, 3, 3), *WEIGHTS, *OUT, np.int32([9, -900, 0, 5000]), pads=[1] * 4
    ),
    "QLinearMatMul": lambda net, x, y: net.QLinearMatMul(x, *A, integers("int8", 5, 4) // 2, *WEIGHTS, *OUT),
    "QLinearAdd": lambda net, x, y: net.QLinearAdd(x, *A, y, *B, *OUT, **MS),
    "QLinearMul": lambda net, x, y: net.QLinearMul(x, *A, y, *B, *OUT, **MS),
    "QLinearSigmoid": lambda net, x, y: net.QLinearSigmoid(x, *A, *grid(1 / 256, 0, "uint8"), **MS),
    "QLinearLeakyRelu": lambda net, x, y: net.QLinearLeakyRelu(x, *A, *OUT, alpha=0.2, **MS),
    "QLinearSoftmax": lambda net, x, y: net.QLinearSoftmax(x, *A, *grid(1 / 256, 0, "uint8"), axis=2, opset=11, **MS),
    "QLinearConcat": lambda net, x, y: net.QLinearConcat(*OUT, x, *A, y, *OUT, axis=1, **MS),
    "QLinearAveragePool": lambda net, x, y: net.QLinearAveragePool(
        x, *A, *OUT, kernel_shape=[3, 3], pads=[1] * 4, **MS
    ),
    "QLinearGlobalAveragePool": lambda net, x, y: net.QLinearGlobalAveragePool(x, *A, *A, channels_last=1, **MS),
    "QGemm": lambda net, x, y: net.QGemm(
        net.Flatten(x),
        *A,
        integers("int8", 4, 60),
        *WEIGHTS,
        np.int32([1, 2, -3000, 4]),
        *OUT,
        transB=1,
        alpha=0.5,
        **MS,
    ),
}


def all_qoperators(net):
    x, y = (net.feed(integers("uint8", 2, 3, 4, 5, seed=seed)) for seed in range(2))
    return [(build(net, x, y), "uint8", None) for build in QOPERATORS.values()]


@quick_on("tosa")
def test_qoperators(target):
    assert_within(1, net := Net(), all_qoperators(net), target, "integer kernel")


@quick_on("tosa")
@pytest.mark.parametrize("zeros_are_inputs", [False, True])
def test_integer_products_are_exact(target, zeros_are_inputs):
    net = Net()
    given = net.feed if zeros_are_inputs else lambda array: array
    x, x_zero = net.feed(integers("uint8", 2, 4, 5, 6)), given(np.array(77, "uint8"))
    conv = net.ConvInteger(
        x, integers("uint8", 6, 2, 3, 3), x_zero, given(np.array(130, "uint8")), pads=[1] * 4, group=2
    )
    products = [
        net.MatMulInteger(x, integers("int8", 6, 3) // 2, x_zero, given(zero))
        for zero in (np.int8([3, -9, 0]), np.array(5, "int8"))
    ]
    assert_like_runtime(net, [conv, *products], target)


def test_the_reference_does_not_wrap_around_a_bias_that_fills_int32():
    net, bias = Net(), np.int32([2**31 - 1000, 0])
    weights = np.full((2, 8, 1, 1), 100, "int8"), np.float32([1e-9, 1e-3]), np.zeros(2, "int8")
    x = net.feed(np.full((1, 8, 2, 2), 200, "uint8"))
    y = net.QLinearConv(x, *grid(0.01, 0, "uint8"), *weights, *grid(1e-3, 0, "uint8"), bias)
    report, outputs = convert_and_run(net.model(y), net.feeds, "tosa")
    assert_verified(report)
    assert (outputs[y][0, 0] == 21).all()  # (2^31 + 159,000) × 1e-11 / 1e-3


def test_the_reference_does_not_saturate():
    net, x, weights = Net(), np.full((4, 64), 255, "uint8"), integers("int8", 64, 16)
    report, actual = convert_and_run(
        net.model(net.MatMulInteger(net.feed(x), weights, outputs=["y"])), net.feeds, "tosa"
    )
    assert (report.verification.status, report.diagnostics) == ("passed", [])
    np.testing.assert_array_equal(actual["y"], x.astype(int) @ weights)


@quick_on("tosa")
@pytest.mark.parametrize("data", [floats(4, 9), np.zeros((4, 9), np.float32), -abs(floats(4, 9))])
def test_dynamic_quantization(target, data):
    net = Net()
    assert_like_runtime(net, net.DynamicQuantizeLinear(net.feed(data), outputs=3), target)


@quick_on("tosa")
@pytest.mark.parametrize("rows", [extended(128), 100])
@pytest.mark.parametrize("stored", [TensorProto.INT4, TensorProto.UINT4])
def test_blocked_4_bit_weights(target, stored, rows):
    net, low = Net(), -8 if stored == TensorProto.INT4 else 0
    weights, zeros = (
        helper.make_tensor("w", stored, shape, integers("uint8", *shape).astype(int).ravel() % 16 + low)
        for shape in ((rows, 48), (4, 48))
    )
    weights = net.DequantizeLinear(weights, abs(floats(4, 48)) / 50 + 0.001, zeros, axis=0, block_size=32)
    assert_like_runtime(net, net.MatMul(net.feed(floats(3, rows)), weights), target)


@quick_on("tosa")
def test_activations_by_axis_and_in_4_bits(target):
    net = Net()
    x, by_axis = net.feed(floats(2, 3, 4) * 3), (np.float32([0.1, 0.02, 0.3]), np.uint8([0, 128, 200]))
    four_bits = net.weight(np.float32(0.3)), net.weight(helper.make_tensor("z", TensorProto.INT4, [], [1]))
    assert_like_runtime(
        net, [net.DequantizeLinear(net.QuantizeLinear(x, *params), *params) for params in (by_axis, four_bits)], target
    )


@quick_on("tosa")
def test_shared_values_stay_right(target):
    net = Net()
    stored = net.feed(integers("uint8", 300))
    x, same_bytes = net.DequantizeLinear(stored, *A), net.DequantizeLinear(stored, *B)
    middle = net.Tanh(x)
    outputs = [
        x,
        middle,
        net.QuantizeLinear(net.Exp(middle), *A),
        net.QuantizeLinear(middle, *B),
        net.QuantizeLinear(net.Sub(x, same_bytes), *OUT),
    ]
    model = net.model(*outputs)
    _, actual = convert_and_run(model, net.feeds, target)
    for name, want in onnx_runtime(model, net.feeds).items():
        np.testing.assert_allclose(actual[name].astype(float), want, atol=1e-6 if want.dtype.kind == "f" else 1)


@pytest.mark.parametrize("scale", [0, -0.1, np.inf, np.nan])
def test_invalid_scales_are_refused_by_name(tmp_path, scale):
    net = Net()
    x, stored, bad = net.input("x", [2]), net.input("q", [2], np.uint8), grid(scale, 0, "uint8")
    outputs = [
        net.QuantizeLinear(x, *bad, name="a"),
        net.DequantizeLinear(stored, np.float32([1, scale]), axis=0, name="b"),
        net.QLinearAdd(stored, *A, stored, *bad, *OUT, name="c", **MS),
        net.QLinearMatMul(stored, *bad, stored, *A, *OUT, name="d"),
    ]
    report = converters.convert(net.save(tmp_path / "m.onnx", *outputs), "tosa", tmp_path)
    assert [(found.node, found.code) for found in report.errors] == [(name, "invalid_scale") for name in "abcd"]


def through(net, x, params):
    return net.DequantizeLinear(net.QuantizeLinear(x, *params), *params)


@quick_on("tosa")
def test_quantized_io(target):
    net = Net()
    x = through(net, net.Reshape(net.feed(floats(6, 8)), [48]), A)
    report = assert_like_runtime(net, net.Reshape(through(net, net.Tanh(x), OUT), [2, 24]), target, quantized_io=True)
    edges = [(x.dtype, x.artifact_dtype, x.scale, x.zero_point) for x in (*report.inputs, *report.outputs)]
    assert edges == [("float32", "int8", A[0], 120 - 128), ("float32", "int8", OUT[0], 110 - 128)]


def test_an_edge_that_is_not_quantized_stays_float():
    net = Net()
    report = assert_like_runtime(net, through(net, net.Tanh(net.feed(floats(9))), A), "tosa", quantized_io=True)
    assert (codes(report, "warning"), report.inputs[0].artifact_dtype, report.outputs[0].artifact_dtype) == (
        ["float_interface"],
        "float32",
        "int8",
    )


def test_profile_int_names_each_op_that_needs_float(tmp_path):
    net = Net()
    x = through(net, net.Tanh(through(net, net.input("x", [2, 8]), A), name="fine"), A)
    x = through(net, net.ReduceProd(x, [0], name="product"), A)
    model = net.save(tmp_path / "m.onnx", through(net, net.CumSum(x, 1, name="total"), OUT))
    report = converters.convert(model, "tosa", tmp_path, profile="int")
    assert [(found.node, found.code) for found in report.errors] == [
        ("product", "needs_float"),
        ("total", "needs_float"),
    ]
    assert_verified(report := converters.convert(model, "tosa", tmp_path))
    assert {entry.node: entry.route for entry in report.quantized_ops} == {
        "fine": "integer",
        "product": "float",
        "total": "float",
    }


def test_tosa_uses_the_1_0_forms(tmp_path):
    net = Net()
    y = net.QuantizeLinear(
        net.Sub(real(net, integers("int8", 4), 0.1, 3), real(net, integers("int8", 4), 0.2, 0)), *grid(0.3, 1)
    )
    assert_verified(
        converters.convert(
            net.save(tmp_path / "m.onnx", y, net.Neg(net.input("i", [3], np.int32))), "tosa", tmp_path, profile="int"
        )
    )
    text = (tmp_path / "model.tosa.mlir").read_text()
    assert re.search(r'"tosa.rescale"\((%\w+, ){4}%\w+\) \{scale32 = true, rounding_mode = ', text)
    assert re.search(r'"tosa.negate"\((%\w+, ){2}%\w+\)', text)
    assert '"tosa.const"() {values = ' in text


def test_quantized_types():
    report = assert_within(1, net := Net(), all_qoperators(net), "stablehlo", quantized_types=True)
    whole = {
        "QLinearConv": "convolution",
        "QGemm": "dot_general",
        "QLinearMul": "multiply",
        "QLinearSigmoid": "logistic",
    }
    found = {(entry.op, entry.kernel) for entry in report.quantized_ops}
    assert {(op, f"stablehlo.{kernel}") for op, kernel in whole.items()} <= found


def test_quantized_types_with_weights_that_stay_dequantized():
    net = Net()
    filters = net.DequantizeLinear(integers("int8", 4, 3, 2, 2), *WEIGHTS, axis=0)
    columns = net.DequantizeLinear(integers("int8", 4, 4), *WEIGHTS, axis=1)
    y = net.MatMul(net.Conv(through(net, net.feed(floats(1, 3, 5, 5)), A), filters), columns)
    assert_like_runtime(net, y, "stablehlo", quantized_types=True)


def test_verification_catches_a_zero_point_that_is_off_by_one(monkeypatch, tmp_path):
    with_wrong_zero_point(monkeypatch, "sum", steps=1)
    net = Net()
    a, b = through(net, net.input("a", [500]), A), through(net, net.input("b", [500]), B)
    y = through(net, net.Add(a, b, name="sum"), OUT)
    assert codes(converters.convert(net.save(tmp_path / "m.onnx", y), "tosa", tmp_path)) == ["verification_mismatch"]


@pytest.mark.extended
def test_verification_catches_one_wrong_layer_of_a_quantized_network(monkeypatch, tmp_path, depthwise_network):
    def mirror_a_kernel(op, new):
        is_chosen = op.prim is ops.conv and op.attrs["window"].sizes == (5, 5)
        return (
            op.with_operands(new[op.operands[0]], new[op.operands[1]][:, ::-1], new[op.operands[2]])
            if is_chosen
            else None
        )

    with_faulty_pass(monkeypatch, mirror_a_kernel)
    report = converters.convert(quantized_copy(depthwise_network, (1, 3, 96, 96), "qdq-int8"), "tosa", tmp_path)
    assert codes(report) == ["verification_mismatch"]


@quick_on("tosa")
@pytest.mark.parametrize("shape", [(8, 3, 16, 16), extended((8, 1, 3, 16, 16)), extended((1, 3, 16, 16))])
def test_quantizing_a_float_model(tmp_path, example, target, shape):
    samples = floats(*shape)
    report = converters.convert(example, target, tmp_path, quantize="int8", inputs={"image": samples})
    assert_verified(report)
    assert "float" not in {entry.route for entry in report.quantized_ops} and report.quantized_ops
    pairs = [
        [onnx_runtime(model, {"image": x})["probabilities"] for x in samples.reshape(-1, 1, 3, 16, 16)]
        for model in (example, tmp_path / "model.quantized.onnx")
    ]
    (loss,) = report.quantization_loss
    assert loss.max_abs_error == pytest.approx(np.abs(np.subtract(*pairs)).max()) and 15 < loss.snr_db < 60


def test_converting_an_earlier_artifact_in_place_keeps_it(tmp_path, example):
    converters.convert(example, "tosa", tmp_path, quantize="int8", inputs={"image": floats(2, 3, 16, 16)})
    assert_verified(converters.convert(tmp_path / "model.quantized.onnx", "stablehlo", tmp_path))
    assert not (tmp_path / "model.tosa").exists()


def test_quantizing_needs_samples_and_a_float_model(tmp_path, example):
    assert codes(converters.convert(example, "tosa", tmp_path, quantize="int8")) == ["invalid_inputs"]
    assert codes(
        converters.convert(example, "tosa", tmp_path, quantize="int8", inputs={"image": floats(4, 3, 8, 8)})
    ) == ["invalid_inputs"]
    quantized = quantized_copy(example, (1, 3, 16, 16), "qdq-int8")
    assert codes(
        converters.convert(quantized, "tosa", tmp_path, quantize="int8", inputs={"image": floats(1, 3, 16, 16)})
    ) == ["invalid_option"]
