"""The integer forms that transformers need, and those of 16 bits, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import strategies as st
from onnx import TensorProto

from tests.support.marks import extended, quick_on, quick_on_and_npus
from tests.support.models import Net, floats, integers
from tests.support.properties import swept
from tests.support.quantized import assert_within, grid, real
from tests.support.vela import U55, U85

TYPES = st.sampled_from(["int8", "uint8", "int16", "uint16"])
SEEDS = st.integers(0, 1000)
INTEGER = "integer kernel"


def spanning(dtype, width, seed):
    """A grid that covers `width`. Signed 16 bits are symmetric; other zero points lie anywhere in the middle half."""
    limits = np.iinfo(dtype)
    steps = limits.max - limits.min
    zero = 0 if dtype == "int16" else limits.min + int(steps * np.random.default_rng(seed).uniform(0.25, 0.75))
    return width / steps, zero


def tensor(net, dtype, width, seed, *shape):
    return real(net, integers(dtype, *shape, seed=seed), *spanning(dtype, width, seed))


def assert_one_step(net, y, dtype, width, seed, target):
    assert_within(1, net, net.QuantizeLinear(y, *grid(*spanning(dtype, width, seed + 1), dtype)), target, INTEGER)


def written_out_layer_norm(net, x, factors, offsets):
    deviation = net.Sub(x, net.ReduceMean(x, [-1]))
    variance = net.ReduceMean(net.Pow(deviation, np.float32(2)), [-1])
    return net.Add(net.Mul(net.Div(deviation, net.Sqrt(net.Add(variance, np.float32(1e-5)))), factors), offsets)


def written_out_rms_norm(net, x, factors, _):
    inverse = net.Reciprocal(net.Sqrt(net.Add(net.ReduceMean(net.Mul(x, x), [-1]), np.float32(1e-6))))
    return net.Mul(factors, net.Mul(x, inverse))


NORMS = {
    "layer": lambda net, x, factors, offsets: net.LayerNormalization(x, factors, offsets, epsilon=1e-12),
    "rms": lambda net, x, factors, _: net.RMSNormalization(x, factors),
    "layer, written out": written_out_layer_norm,
    "rms, written out": written_out_rms_norm,
}


@quick_on_and_npus("tosa")
@pytest.mark.parametrize("form", NORMS)
@swept(
    TYPES,
    TYPES,
    st.sampled_from([3, 64, 768]),
    st.sampled_from([1e-3, 1, 500]),
    SEEDS,
    examples=4,
    quick=[("uint8", "int16", 64, 1, 0)],
)
def test_norms(target, form, dtype, out_dtype, length, width, seed):
    net, (scale, zero) = Net(opset=23), spanning(dtype, width, seed)
    rows = integers(dtype, 4, length, seed=seed)
    rows[1] = zero + rows[1] % 3  # Nearly flat, so that epsilon counts.
    rows[2], rows[2, 0] = zero, np.iinfo(dtype).max
    y = NORMS[form](net, real(net, rows, scale, zero), floats(length, seed=seed), floats(length))
    assert_one_step(net, y, out_dtype, 16, seed, target)


@quick_on_and_npus("tosa")
def test_instance_norm_of_a_large_image(target):
    net = Net()
    y = net.InstanceNormalization(tensor(net, "int8", 8, 0, 1, 2, 300, 300), floats(2), floats(2, seed=1))
    assert_one_step(net, y, "int8", 8, 0, target)


@quick_on_and_npus("tosa")
@swept(
    TYPES,
    TYPES,
    st.sampled_from([2, 77, 1500]),
    st.sampled_from([0.1, 12, 200]),
    SEEDS,
    st.booleans(),
    examples=12,
    quick=[("int16", "uint8", 77, 12, 0, True)],
)
def test_masked_softmax(target, dtype, out_dtype, length, width, seed, is_masked):
    net, allowed = Net(), floats(3, length, seed=seed) > 0
    allowed[0], allowed[1] = False, np.arange(length) == 1
    scores = tensor(net, dtype, width, seed, 2, 3, length)
    mask = net.Cast(net.feed(allowed.astype("int8")), to=TensorProto.BOOL)  # A U55 takes no boolean input.
    y = net.Softmax(net.Where(mask, scores, np.finfo(np.float32).min) if is_masked else scores)
    limits = np.iinfo(out_dtype)
    out = (
        grid(1 / limits.max, 0, out_dtype)
        if out_dtype == "int16"
        else grid(1 / (limits.max - limits.min), limits.min, out_dtype)
    )
    assert_within(1, net, net.QuantizeLinear(y, *out), target, INTEGER)


@pytest.mark.parametrize("target", [U85, extended(U55)])
@pytest.mark.parametrize("length", [49, 196, 2000])
def test_softmax_with_a_narrow_range_of_probabilities_on_an_npu(target, length):
    net, outputs = Net(), []
    for width, top in ((1, 2 / length), (8, 12 / length), (30, 1)):
        scores = integers("int8", 6, length)
        scores[0], scores[0, 0] = -100, 127  # The many small terms are as badly rounded as they can be.
        outputs.append(net.QuantizeLinear(net.Softmax(real(net, scores, width / 255, 0)), *grid(top / 255, -128)))
    assert_within(1, net, outputs, target, INTEGER)


ACTIVATIONS = {
    "gelu": lambda net, x: net.Gelu(x),
    "gelu by tanh": lambda net, x: net.Gelu(x, approximate="tanh"),
    "silu": lambda net, x: net.Mul(x, net.Sigmoid(x)),
    "a change of scale": lambda net, x: x,
}


@quick_on_and_npus("tosa")
@swept(
    st.sampled_from(list(ACTIVATIONS)),
    TYPES,
    TYPES,
    st.sampled_from([4, 20, 300]),
    SEEDS,
    examples=12,
    quick=[("gelu", "int16", "int16", 20, 0)],
)
def test_activations(target, name, dtype, out_dtype, width, seed):
    net = Net()
    assert_one_step(net, ACTIVATIONS[name](net, tensor(net, dtype, width, seed, 3000)), out_dtype, width, seed, target)


@quick_on("tosa")
@pytest.mark.parametrize("out_dtype", ["int8", "int16"])
def test_embeddings_with_a_scale_for_each_row_stay_bytes(target, out_dtype):
    net, scales = Net(), np.geomspace(1e-5, 0.02, 50, dtype=np.float32)
    table = net.DequantizeLinear(integers("int8", 50, 24), scales, np.zeros(50, "int8"), axis=0)
    assert_one_step(net, net.Gather(table, net.feed(np.int64([[0, 49, -1, 17, 33]]))), out_dtype, 5, 0, target)


@quick_on("tosa")
@swept(
    TYPES,
    TYPES,
    TYPES,
    SEEDS,
    examples=12,
    quick=[("uint16", "uint16", "uint16", 2)],
    further=[("uint16", "int8", "int16", 1)],
)
def test_products_of_two_activations(target, first, second, out_dtype, seed):
    net = Net()
    y = net.MatMul(tensor(net, first, 4, seed, 2, 3, 5, 32), tensor(net, second, 2, seed + 2, 2, 3, 32, 7))
    assert_one_step(net, y, out_dtype, 30, seed, target)


LAYERS = {
    "plain": ((8, 4, 3, 3), 0, {"pads": [1, 2, 1, 0], "strides": [2, 1]}),
    "grouped": ((8, 2, 3, 3), 0, {"pads": [1] * 4, "group": 2}),
    "depthwise": ((8, 1, 3, 3), 0, {"pads": [1] * 4, "group": 4}),
    "transposed": ((4, 8, 3, 3), 1, {"pads": [1, 0, 0, 1], "strides": [2, 2]}),
    "1-D": ((8, 4, 3), 0, {"pads": [2, 1]}),
    "dense": ((6, 8), 1, {}),
}


@quick_on_and_npus("tosa")
@pytest.mark.parametrize("form", LAYERS)
@swept(st.sampled_from(["int16", "uint16"]), TYPES, TYPES, SEEDS, examples=4, quick=[("int16", "int8", "int16", 0)])
def test_layers_with_16_bit_activations(target, form, dtype, weight_dtype, out_dtype, seed):
    net, (shape, axis, attributes) = Net(), LAYERS[form]
    x = tensor(net, dtype, 5, seed, 2, 4, 7, *([] if form == "1-D" else [6]))
    scale, zero = spanning(weight_dtype, 1, seed)
    scales, zeros = (
        np.float32(scale * np.linspace(0.2, 1, 8)),
        np.full(8, zero if seed % 2 or weight_dtype[0] == "u" else 0, weight_dtype),
    )
    weights = net.DequantizeLinear(integers(weight_dtype, *shape, seed=seed), scales, zeros, axis=axis)
    if form == "dense":
        y = net.Add(net.MatMul(x, weights), floats(8))
    else:
        y = (net.ConvTranspose if form == "transposed" else net.Conv)(x, weights, floats(8), **attributes)
    assert_one_step(net, net.Relu(y), out_dtype, 20, seed, target)


@quick_on("tosa")
@pytest.mark.parametrize("scale", [extended(1e-7), 1e-10, extended(1e-20)])
def test_a_nearly_dead_channel_with_16_bit_activations(target, scale):
    net = Net()
    weights = net.DequantizeLinear(integers("int8", 2, 8, 3, 3), np.float32([scale, 1e-3]), np.int8([0, 0]), axis=0)
    y = net.Conv(tensor(net, "int16", 4, 0, 1, 8, 5, 5), weights, np.float32([0.429, -0.1]))
    assert_one_step(net, y, "int16", 8, 0, target)


OTHERS = {
    "sum": (lambda net, x: net.ReduceSum(x, [2]), 30),
    "batch norm": (
        lambda net, x: net.BatchNormalization(x, *(floats(5, seed=n) for n in range(3)), 1 + abs(floats(5))),
        20,
    ),
    "a constant minus it": (lambda net, x: net.Sub(floats(7), x), 10),
    "less a mean, over a deviation": (lambda net, x: net.Div(net.Sub(x, floats(7)), 1 + abs(floats(7))), 10),
    "linear": (lambda net, x: net.Resize(x, "", np.float32([1, 1, 2, 1.5]), mode="linear"), 5),
    "cubic": (lambda net, x: net.Resize(x, "", np.float32([1, 1, 2, 2]), mode="cubic"), 6),
    "where": (lambda net, x: net.Where(net.Greater(x, np.float32(0.3)), net.Tanh(x), tensor(net, "int8", 3, 0, 7)), 4),
}


@quick_on_and_npus("tosa")
@swept(
    st.sampled_from(list(OTHERS)),
    TYPES,
    TYPES,
    SEEDS,
    examples=12,
    quick=[("batch norm", "int16", "uint8", 0), ("where", "int8", "int16", 0)],
)
def test_other_ops_in_any_width(target, name, dtype, out_dtype, seed):
    net, (build, width) = Net(), OTHERS[name]
    assert_one_step(net, build(net, tensor(net, dtype, 4, seed, 1, 5, 6, 7)), out_dtype, width, seed, target)


@quick_on_and_npus("tosa", U85)
@swept(
    TYPES,
    TYPES,
    TYPES,
    st.sampled_from([1e-4, 1, 50, 1e6]),
    SEEDS,
    examples=12,
    quick=[("int8", "uint16", "int16", 50, 0)],
    further=[("int8", "int8", "int8", width, 1) for width in (1e-4, 1, 50, 1e6)] + [("int16", "int16", "int8", 50, 2)],
)
def test_division(target, first, second, out_dtype, width, seed):
    net, (scale, zero) = Net(), spanning(second, 2, seed)
    divisors = integers(second, 40, 1, seed=seed)
    divisors[:3, 0] = zero, zero + 1, zero - 1
    y = net.Div(tensor(net, first, 4, seed + 2, 40, 50), real(net, divisors, scale, zero))
    assert_one_step(net, y, out_dtype, width, seed, target)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64"])
def test_integers_that_are_cast_and_quantized_need_no_float(dtype):
    net = Net()
    x = net.Cast(net.feed(np.int64([0, 1, 2, -1, 255, 200, 30000, -30000]).astype(dtype)), to=TensorProto.FLOAT)
    grids = grid(1 / 128, -128), grid(1, -128), grid(0.5, 0, "int16")
    assert_within(0, net, [net.QuantizeLinear(x, *out) for out in grids], "tosa", profile="int")


@pytest.mark.parametrize("dtype", ["int8", "uint16"])
@pytest.mark.parametrize("decision", ["ArgMax", "Less"])
def test_orders_and_comparisons_need_no_float(dtype, decision):
    net = Net()
    x = tensor(net, dtype, 4, 0, 9, 30)
    y = net.ArgMax(x, axis=1) if decision == "ArgMax" else net.Less(net.Tanh(x), np.float32(0.3))
    assert_within(0, net, y, "tosa", profile="int")
