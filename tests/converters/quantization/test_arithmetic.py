"""Single quantized ops, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import reject
from hypothesis import strategies as st

from tests.support.marks import extended, quick_on, quick_on_and_npus
from tests.support.models import Net, floats, integers
from tests.support.properties import given_on_target, swept
from tests.support.quantized import assert_within, every, grid, real

BYTES = st.sampled_from(["int8", "uint8"])
SCALES = st.one_of(st.floats(-7, 0), st.floats(-40, 30)).map(lambda exponent: float(np.float32(2**exponent)))
MODERATE_SCALES = st.floats(-7, -3).map(lambda exponent: float(np.float32(2**exponent)))
# As an offset from the type's lowest value, so that both ends of the range come up.
ZEROS = st.sampled_from([0, 1, 128, 255]) | st.integers(0, 255)
NOT_FLOAT = "integer kernel"

UNARY = {
    "sqrt then reciprocal": lambda net, x: net.Reciprocal(net.Sqrt(x)),
    "sqrt then div": lambda net, x: net.Div(np.float32(1), net.Sqrt(x)),
    "pow": lambda net, x: net.Pow(x, np.float32(-0.5)),
    "tanh": lambda net, x: net.Tanh(x),
    "swish": lambda net, x: net.Mul(x, net.Sigmoid(x)),
    "requantize": lambda net, x: x,
}


def on(dtype, scale, zero):
    return scale, zero + np.iinfo(dtype).min


@quick_on("tosa", "hexagon")
@pytest.mark.parametrize("canonicalize", [True, False])
@pytest.mark.parametrize("dtype", [extended("int8"), "uint8"])
def test_unary_ops_equal_the_reference_on_all_256_inputs(target, dtype, canonicalize):
    net = Net()  # The inputs hold zero, where rsqrt is infinite, and negative numbers, where it is NaN.
    results = [build(net, real(net, every(dtype), *on(dtype, 0.0371, 40))) for build in UNARY.values()]
    outputs = [net.QuantizeLinear(y, *grid(*on(dtype, 0.0173, 70), dtype)) for y in results]
    route = "integer" if canonicalize else "float kernel"
    report = assert_within(0, net, outputs, target, route, canonicalize_qnn=canonicalize)
    says_so = "quantized_through_float" in [found.code for found in report.diagnostics]
    assert says_so == any(op.route == "float" for op in report.quantized_ops)


@pytest.mark.extended
@given_on_target(st.sampled_from(["sqrt then div", "tanh"]), BYTES, SCALES, ZEROS, MODERATE_SCALES, ZEROS)
def test_unary_ops_over_scales(target, name, dtype, scale, zero, out_scale, out_zero):
    net = Net()
    y = UNARY[name](net, real(net, every(dtype), *on(dtype, scale, zero)))
    assert_within(1, net, net.QuantizeLinear(y, *grid(*on(dtype, out_scale, out_zero), dtype)), target, NOT_FLOAT)


@quick_on("tosa")
@pytest.mark.parametrize("op", ["Add", "Sub", "Mul"])
@swept(
    BYTES,
    st.tuples(SCALES, SCALES, SCALES),
    st.tuples(ZEROS, ZEROS, ZEROS),
    st.booleans(),
    quick=[
        ("int8", (81.3, 77.7, 0.01), (100, 130, 128), True),  # Only near cancellation stays in range.
        ("int8", (2.0**-40, 2.0**-40, 2.0**30), (0, 255, 128), True),  # The shift would pass 62.
    ],
    further=[
        ("int8", (81.3, 0.03, 0.01), (100, 130, 128), False),
        ("uint8", (0.02, 0.03, 0.04), (120, 3, 128), False),
        ("int8", (2.0**30, 0.01, 0.01), (128, 128, 128), True),  # The shift would fall below 2.
    ],
)
def test_binary_ops_on_all_65536_pairs(target, op, dtype, scales, zeros, canonicalize):
    net = Net()
    grids = [on(dtype, scale, zero) for scale, zero in zip(scales, zeros, strict=True)]
    a, b = np.meshgrid(every(dtype), every(dtype))
    y = getattr(net, op)(real(net, a, *grids[0]), real(net, b, *grids[1]))
    # Beyond this, half a unit in the last place of a float32 operand is a quarter of an output step, and where the two
    # cancel, the reference no longer says what is right.
    if op != "Mul" and min(scales[:2]) > 2**14 * scales[2]:
        reject()
    # With the coarser input counted at its cap, int32 holds a sum's fraction up to here.
    fits = op == "Mul" or min(scales[:2]) <= 2**9 * scales[2]
    y = net.QuantizeLinear(y, *grid(*grids[2], dtype))
    assert_within(1, net, y, target, NOT_FLOAT if canonicalize and fits else None, canonicalize_qnn=canonicalize)


@quick_on_and_npus("tosa", "hexagon")
@pytest.mark.parametrize("shapes", [extended(((2, 5, 7), (7,))), ((3, 1, 4), (1, 6, 1)), extended(((), (130,)))])
def test_binary_ops_broadcast(target, shapes):
    net = Net()
    a, b = (real(net, integers("int8", *shape, seed=i), 0.02 + i / 100, 9 - 20 * i) for i, shape in enumerate(shapes))
    results = [net.Relu(op(a, b)) for op in (net.Add, net.Sub, net.Mul, net.Min, net.Max)]
    assert_within(1, net, [net.QuantizeLinear(y, *grid(0.03, -20)) for y in results], target, NOT_FLOAT)


@quick_on("tosa", "stablehlo")
def test_quantizing_rounds_ties_as_the_reference_does(target):
    net, scale = Net(), np.float32(5 / 255)
    near_ties = np.arange(-300, 300, dtype=np.float32) / 2 * scale
    x = np.concatenate(
        [near_ties, np.nextafter(near_ties, 9), np.nextafter(near_ties, -9), np.float32([np.inf, -np.inf])]
    )
    assert_within(0, net, net.QuantizeLinear(net.feed(x), *grid(scale, 3)), target)


def dequantized_weights(net, shape, axis, dtype, symmetric):
    """The first channel is all zeros, with an absurd scale."""
    weights, channels = integers(dtype, *shape), shape[axis]
    zeros = np.full(channels, 0 if dtype == "int8" else 128, dtype) if symmetric else integers(dtype, channels)
    np.moveaxis(weights, axis, 0)[0] = zeros[0]
    scales = np.float32([1e-25, *np.linspace(0.002, 0.01, channels - 1)])
    return net.DequantizeLinear(weights, scales, zeros, axis=axis)


LAYER_FORMS = ["plain", "strided", "grouped", "depthwise", "transposed", "1-D", "dense"]


def quantized_layer(net, form, dtype, weight_dtype, symmetric, zero, out_zero, out_scale):
    x = real(net, integers(dtype, 2, 4, 7, *([] if form == "1-D" else [6])), *on(dtype, 0.02, zero))
    shape, axis, attributes = {
        "plain": ((8, 4, 3, 3), 0, {"pads": [1, 2, 1, 0]}),
        "strided": ((8, 4, 3, 2), 0, {"pads": [1] * 4, "strides": [2, 3], "dilations": [2, 1]}),
        "grouped": ((8, 2, 3, 3), 0, {"pads": [1] * 4, "group": 2}),
        "depthwise": ((8, 1, 3, 3), 0, {"pads": [1] * 4, "group": 4}),
        "transposed": ((4, 8, 3, 3), 1, {"pads": [1, 0, 0, 1], "strides": [2, 2]}),
        "1-D": ((8, 4, 3), 0, {"pads": [2, 1]}),
        "dense": ((6, 8), 1, {}),
    }[form]
    weights, bias = dequantized_weights(net, shape, axis, weight_dtype, symmetric), floats(8)
    if form == "dense":
        y = net.Add(net.MatMul(x, weights), bias)
    else:
        y = (net.ConvTranspose if form == "transposed" else net.Conv)(x, weights, bias, **attributes)
    return net.QuantizeLinear(net.Clip(y, np.float32(-1), np.float32(6)), *grid(*on(dtype, out_scale, out_zero), dtype))


def test_every_form_of_layer(target):
    net = Net()
    outputs = [
        quantized_layer(net, form, "uint8", "int8", number % 2 == 0, 100, 30, 0.1)
        for number, form in enumerate(LAYER_FORMS)
    ]
    assert_within(1, net, outputs, target, NOT_FLOAT)


@pytest.mark.extended
@given_on_target(
    st.tuples(
        st.sampled_from(LAYER_FORMS), BYTES, BYTES, st.booleans(), ZEROS, ZEROS, st.sampled_from([0.02, 0.1, 1e6])
    )
)
def test_layers(target, layer):
    assert_within(1, net := Net(), quantized_layer(net, *layer), target, NOT_FLOAT)


@quick_on("tosa")
@pytest.mark.parametrize("scale", [1e-8, 3e-9, 1e-20])
def test_a_nearly_dead_channel_whose_bias_fills_int32(target, scale):
    net = Net()
    weights = net.DequantizeLinear(integers("int8", 2, 64, 3, 3), np.float32([scale, 1e-4]), np.int8([0, 0]), axis=0)
    y = net.Conv(real(net, integers("int8", 1, 64, 5, 5), 0.02, -128), weights, np.float32([0.429, -0.1]))
    assert_within(1, net, net.QuantizeLinear(y, *grid(0.004, -20)), target, NOT_FLOAT)


@quick_on("tosa")
@pytest.mark.parametrize("out_scale", [1e-12, 1e-4, 1e20])
def test_layers_with_extreme_ratios(target, out_scale):
    net = Net()  # Powers of two keep the reference exact, even where a sum cancels.
    weights = net.DequantizeLinear(integers("int8", 5, 3, 1, 1) // 64, *grid(2**-3, 0))
    y = net.Conv(real(net, integers("int8", 1, 3, 9, 9) // 64, 2**-2, 0), weights)
    assert_within(1, net, net.QuantizeLinear(y, *grid(out_scale, 3)), target, NOT_FLOAT)


WHOLE_TENSOR = {
    "max pool": lambda net, x: net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
    "average pool": lambda net, x: net.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4),
    "average pool over padding": lambda net, x: net.AveragePool(
        x, kernel_shape=[3, 2], pads=[1] * 4, strides=[2, 2], count_include_pad=1, ceil_mode=1
    ),
    "global average": lambda net, x: net.GlobalAveragePool(x),
    "mean": lambda net, x: net.ReduceMean(x, [1, 3], keepdims=0),
    "concat": lambda net, x: net.Concat(x, real(net, integers("uint8", 1, 2, 6, 7), 0.05, 7), axis=1),
    "pad": lambda net, x: net.Pad(x, [0, 0, 1, 2] * 2),
    "pad with a value": lambda net, x: net.Pad(x, [0, 0, 1, 2] * 2, np.float32(0.777)),
    "nearest": lambda net, x: net.Resize(x, "", np.float32([1, 1, 2, 1.5])),
    "linear": lambda net, x: net.Resize(x, "", np.float32([1, 1, 2, 1.5]), mode="linear"),
    "cubic": lambda net, x: net.Resize(x, "", np.float32([1, 1, 2, 2]), mode="cubic"),
    "softmax": lambda net, x: net.Softmax(x, axis=1),
    "movement": lambda net, x: net.Slice(net.Flatten(net.Transpose(x, perm=[0, 3, 1, 2])), [99], [3], [1], [-3]),
    "batch norm": lambda net, x: net.BatchNormalization(
        x, floats(5), floats(5, seed=1), floats(5, seed=2), 1 + abs(floats(5))
    ),
    "product of two inputs": lambda net, x: net.MatMul(x, real(net, integers("uint8", 5, 7, 3), 0.002, 100)),
}


@quick_on_and_npus("tosa")
@pytest.mark.parametrize(("dtype", "zero", "out_zero"), [("uint8", 131, 100), extended("int8", 127, 127)])
def test_other_ops(target, dtype, zero, out_zero):
    net, outputs = Net(), []
    for name, build in WHOLE_TENSOR.items():
        out = grid(1 / 256, np.iinfo(dtype).min, dtype) if name == "softmax" else grid(0.017, out_zero, dtype)
        y = build(net, real(net, integers(dtype, 1, 5, 6, 7), 0.02, zero))
        outputs.append(net.QuantizeLinear(y, *out, name=name))
    assert_within(1, net, outputs, target, NOT_FLOAT)


@quick_on_and_npus("tosa")
def test_softmax_over_many_classes(target):
    net = Net()
    y = net.Softmax(real(net, integers("int8", 3, 5000), 0.03, 0))
    assert_within(1, net, net.QuantizeLinear(y, *grid(1e-5, -128)), target, NOT_FLOAT)


@quick_on_and_npus("tosa")
@pytest.mark.parametrize("dtype", ["int16", "uint16"])
def test_16_bits(target, dtype):
    net, middle = Net(), 0 if dtype == "int16" else 32768
    x, other = (real(net, integers(dtype, 1, 3, 20, 20, seed=i), 1e-4 * (i + 1), middle - 99 * i) for i in range(2))
    filters = net.DequantizeLinear(integers("int8", 2, 3, 1, 1), *grid(0.01, 0))
    results = [net.Add(x, other), net.Mul(x, other), net.Tanh(x), net.GlobalAveragePool(x), net.Conv(x, filters)]
    assert_within(1, net, [net.QuantizeLinear(y, *grid(4e-4, middle + 5, dtype)) for y in results], target, NOT_FLOAT)
