"""Generic loops on HVX. Each must give the source's very bits, under the emulator's guard pages and in plain C."""

import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from onnx import helper

import converters
from converters.engines.hexagon.host import HostEngine
from converters.ir import Graph, TensorType, constant, ops, parameter
from converters.ir.interpreter import interpret
from converters.ir.types import I8, I16, I32
from converters.targets.hexagon.vectors.arithmetic import rescale_in_words
from tests.support.checks import assert_verified, onnx_runtime
from tests.support.marks import extended
from tests.support.mlir import Tosa, assert_exact
from tests.support.models import Net, floats, integers
from tests.support.properties import swept
from tests.support.quantized import grid, real

SHAPES = st.tuples(st.integers(2, 5), st.integers(20, 45), st.sampled_from([3, 7, 16, 24, 50, 128, 131]))


def run(net, outputs):
    """The results under the emulator, ONNX Runtime's, and the report. The plain C path must agree with the first."""
    with tempfile.TemporaryDirectory() as folder:
        model, out = net.save(Path(folder, "m.onnx"), *outputs), Path(folder, "out")
        report = converters.convert(model, "hexagon", out, verify=False)
        assert report.status == "succeeded", report.diagnostics
        got = list(converters.run(out, net.feeds).values())
        types = [TensorType(x.dtype, x.shape) for x in got]
        (plain,) = HostEngine(out, "v68", "model", report.kernels, 0).run([list(net.feeds.values())], types).outputs
        np.testing.assert_equal(plain, got)
        return got, list(onnx_runtime(model, net.feeds).values()), report


def check(net, outputs, least_vectorized):
    got, want, report = run(net, outputs)
    for name, actual, expected in zip(outputs, got, want, strict=True):
        np.testing.assert_array_equal(actual, expected, name)
    assert sum(step.kernel == "hvx_loops" for step in report.kernels) >= least_vectorized


def cast(net, x, dtype):
    return net.Cast(x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@swept(
    SHAPES,
    st.sampled_from(["int8", "uint8", "int16", "int32", "float32", "bool"]),
    st.integers(0, 2),
    examples=8,
    quick=[((2, 21, 50), "uint8", 1)],
)
def test_moves(shape, dtype, axis):
    net = Net()
    a, b = (
        net.feed((integers("int32", *shape, seed=seed) >> 8 * (dtype != "bool") + 30 * (dtype == "bool")).astype(dtype))
        for seed in (0, 1)
    )
    length, random = shape[axis], np.random.default_rng(0)
    outputs = [
        net.Concat(a, net.Slice(b, [1], [length], [axis]), a, axis=axis),
        net.Slice(a, [length], [-length - 1], [axis], [-1]),
        net.Slice(a, [1], [length], [axis], [2]),
        net.Tile(a, [2 if other == axis else 1 for other in range(3)]),
        net.Expand(net.Unsqueeze(a, [axis + 1]), np.insert(shape, axis + 1, 3)),
        net.Transpose(net.Concat(a, b, axis=2), perm=[1, 0, 2]),
        net.Transpose(a, perm=[0, 2, 1]),
        net.Gather(a, random.permutation(length), axis=axis),
        net.Gather(a, net.feed(random.integers(-length, length, 40).astype("int32")), axis=axis),
    ]
    if dtype not in ("int16", "bool"):
        outputs.append(net.Pad(a, [0, 1, 2, 1, 3, 1], np.array(5, dtype)))
    check(net, outputs, 2)


@swept(
    SHAPES,
    st.sampled_from(["int8", "uint8", "int16", "uint16", "int32", "uint32"]),
    st.integers(0, 3),
    examples=8,
    quick=[((2, 21, 24), "int16", 1)],
)
def test_integer_arithmetic_wraps_as_the_source_does(shape, dtype, repeated_axis):
    net, other = Net(opset=21), [1 if axis == repeated_axis else size for axis, size in enumerate(shape)]
    a, b = net.feed(integers(dtype, *shape)), net.feed(integers(dtype, *other, seed=1))
    wrapped = net.Sub(net.Mul(net.Add(a, b), a), b)
    outputs = [
        wrapped,
        net.Greater(wrapped, a),
        net.Or(net.Not(net.Less(wrapped, b)), net.Equal(a, b)),
        net.BitwiseXor(net.BitwiseAnd(net.BitwiseNot(a), b), wrapped),
        net.Abs(wrapped),
        net.Div(wrapped, np.maximum(integers(dtype, *other, seed=2) >> 3, 1)),
        *(cast(net, wrapped, result) for result in ("int8", "uint16", "int32", "bool")),
    ]
    if dtype in ("uint8", "uint32"):
        amounts = integers(dtype, *other, seed=3) % 8
        outputs += [net.BitShift(wrapped, amounts, direction=way) for way in ("LEFT", "RIGHT")]
    if dtype in ("int8", "uint8", "int32", "uint32"):
        outputs += [net.Max(wrapped, b), net.Min(a, b)]
    check(net, outputs, 6)


@swept(SHAPES, st.sampled_from([[2], [1], [1, 2], [0, 2], [0, 1, 2]]), examples=6, quick=[((3, 21, 50), [2])])
def test_reductions(shape, axes):
    net = Net(opset=18)
    small, words = net.feed(integers("int8", *shape)), net.feed(integers("int32", *shape) >> 16)
    outputs = [
        net.ReduceMax(small, axes),
        net.ReduceMin(net.feed(integers("uint8", *shape, seed=1) | 64), axes),
        net.ReduceMin(net.Mul(small, small), axes),
        net.ReduceSum(words, axes),
        net.ReduceSum(net.Mul(cast(net, small, "int32"), np.arange(shape[2], dtype="int32")), axes),
    ]
    check(net, outputs, 1)


@swept(st.sampled_from([2, 33, 128, 256, 257, 512, 513, 5000]), st.integers(300, 700), examples=5, quick=[(257, 300)])
def test_look_ups(entries, count):
    net, random = Net(), np.random.default_rng(1)
    indices = net.feed(np.int32([0, entries - 1, *random.integers(0, entries, count)]))
    check(
        net,
        [net.Gather(integers(dtype, entries), indices) for dtype in ("int8", "int16", "int32")],
        3 * (entries <= 512),
    )


def test_runs_are_sliced_and_joined_without_a_copy():
    net = Net()
    x = net.Neg(net.feed(integers("int32", 1, 6, 64)))
    first, second = (net.Slice(x, [start], [start + 3], [1]) for start in (0, 3))
    joined = net.Concat(net.Mul(first, first), net.Add(second, net.Abs(second)), axis=1)
    got, want, report = run(net, [net.MatMul(joined, integers("int32", 64, 2))])
    np.testing.assert_equal(got, want)
    assert len(report.kernels) == 4  # Neg, the two parts, and the product.


@swept(st.integers(0, 999), st.booleans(), examples=6, quick=[(0, True)])
def test_rescales_are_bit_exact(seed, rounds_twice):
    """As loops and inside a layer, with shifts on both sides of 32, against TOSA's reference model."""
    m, random, channels = Tosa(), np.random.default_rng(seed), 48
    flags = {"scale32": True, "per_channel": True, "input_unsigned": False, "output_unsigned": False}
    flags["rounding_mode"] = "DOUBLE_ROUND" if rounds_twice else "SINGLE_ROUND"
    small, zero = m.feed(integers("int8", 1, 9, 7, channels)), np.int8(random.integers(-128, 128))
    window = {"pad": [0] * 4, "stride": [1, 1], "dilation": [1, 1], "acc_type": "i32", "dtype": np.int32}
    filters, bias = integers("int8", channels, 1, 1, channels) >> 4, integers("int32", channels) >> 20
    sums = m.conv2d(small, filters, bias, zero, np.int8(0), shape=(1, 9, 7, channels), **window)
    words = m.feed(integers("int32", 63, channels) >> random.integers(8, 31, (63, channels), "int32"))
    outputs = []
    for x, x_zero, result, shifts in [
        (small, zero, np.int32, (10, 36)),
        (small, zero, np.int8, (28, 34)),
        (words, np.int32(0), np.int32, (25, 40)),
        (words, np.int32(0), np.int16, (25, 44)),
        (sums, np.int32(0), np.int8, (30, 40)),
    ]:
        factors = random.integers(2**30, 2**31, channels, "int32"), random.integers(*shifts, channels, "int8")
        outputs.append(m.rescale(x, *factors, x_zero, zero if result is np.int8 else result(0), dtype=result, **flags))
    report, _ = assert_exact(m.text(*outputs), "hexagon", m.arrays)
    *loops, layer = (step.kernel for step in report.kernels)
    assert (set(loops), layer) == ({"hvx_loops"}, "hvx_conv_1x1")


@given(st.integers(0, 2**31 - 1), st.integers(2, 62), st.sampled_from([I8, I16, I32]), st.booleans())
def test_a_rescale_in_words_saturates_like_one_in_any_precision(multiplier, shift, dtype, twice):
    numbers = np.concatenate([integers("int32", 64) >> bits for bits in range(32)] + [np.int32([-(2**31), 2**31 - 1])])
    x, zero = parameter(TensorType(I32, numbers.shape)), 0 if dtype == I32 else -7
    op = ops.rescale(x, constant(multiplier, I32), constant(shift, I8), dtype=dtype, zeros=(0, zero), twice=twice)
    assume((rewritten := rescale_in_words(op)) is not None)
    exact = numbers.astype(object) * multiplier + 2 ** (shift - 1)
    exact += np.where(numbers < 0, -(2**30), 2**30) if twice and shift > 31 else 0
    want = np.clip((exact >> shift) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
    np.testing.assert_array_equal(interpret(Graph({"x": x}, {"y": rewritten}), {"x": numbers})["y"], want)


def with_a_layer(net):
    """Floats go to HVX only in a quantized model."""
    return net.MatMulInteger(net.feed(integers("int8", 2, 8)), integers("int8", 8, 4))


def awkward_floats(seed):
    """Every pair of edge cases, any bits at all, and near neighbours that cancel or tie."""
    edges = np.float32(
        [0, 1e-45, 3e-45, 1.1754942e-38, 1.17549435e-38, 0.5, 1, 1.5, 2.5, 3, 2**23, 2**31, 3.4028235e38]
    )
    edges = np.float32([*edges, *-edges, np.inf, -np.inf, np.nan])
    pairs = np.repeat(edges, len(edges)) if seed else np.tile(edges, len(edges))
    shared, own = integers("int32", 20_000), integers("int32", 20_000, seed=seed + 1)
    near = [shared ^ (own & mask) for mask in (-1, 0x7, -0x7FFFFF00, 0x0FC00000, -0x70000001)]
    short = [own & ~0x7FF, own & -0x7E000001, floats(20_000, seed=seed).view("int32")]
    return np.concatenate([pairs, np.concatenate([*near, *short]).view("float32")])


def test_float_arithmetic_in_integer_lanes_is_exact():
    net = Net()
    x, y, whole = awkward_floats(0), awkward_floats(1), integers("int32", 5000) >> np.arange(5000, dtype="int32") % 32
    a, b = net.feed(x), net.feed(y)
    with np.errstate(all="ignore"):
        expected = {
            net.Add(a, b): x + y,
            net.Sub(a, b): x - y,
            net.Mul(a, b): x * y,
            net.Div(a, b): x / y,
            net.Max(a, b): np.maximum(x, y),
            net.Min(a, b): np.minimum(x, y),
            net.Greater(a, b): x > y,
            net.GreaterOrEqual(a, b): x >= y,
            net.Equal(a, b): x == y,
            net.Round(a): np.rint(x),
            cast(net, a, "int32"): np.clip(np.nan_to_num(x.astype(float)), -(2**31), 2**31 - 1).astype("int32"),
            cast(net, net.feed(whole), "float32"): whole.astype("float32"),
        }
    got, _, _ = run_vectorized(net, list(expected))
    for (name, want), actual in zip(expected.items(), got, strict=False):
        np.testing.assert_array_equal(actual, want, name)
    for actual, want in zip(got[:4], expected.values(), strict=False):
        np.testing.assert_array_equal(np.signbit(actual[want == 0]), np.signbit(want[want == 0]))


def run_vectorized(net, outputs):
    got, want, report = run(net, [*outputs, with_a_layer(net)])
    assert sum(step.kernel == "hvx_loops" for step in report.kernels) >= len(outputs), report.kernels
    return got, want, report


@pytest.mark.extended
def test_float_functions_in_integer_lanes():
    net = Net()
    x = net.feed(np.float32([*np.linspace(-110, 95, 9000), *floats(9000), 0, 1e-30, np.inf, -np.inf, np.nan]))
    got, want, _ = run_vectorized(net, [net.Exp(x), net.Sigmoid(x), net.Tanh(x), net.Erf(x)])
    for actual, expected in zip(got, want, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=3e-7)


def test_gelu_and_log_in_fixed_point():
    net, edges = Net(), [0, -0.0, 1, 1e-30, 1e-42, 3e38, -3e38, np.inf, np.nan]
    points = np.float32([*np.linspace(-8, 8, 3000), *np.logspace(-44, 38, 1000), *(1 + floats(200) / 1e4), *edges])
    x, half = net.feed(points), np.float32(0.5)
    written_out = net.Mul(net.Mul(x, half), net.Add(net.Erf(net.Mul(x, np.sqrt(half))), np.float32(1)))
    (*gelus, log, _), _, _ = run_vectorized(net, [written_out, net.Gelu(x, approximate="tanh"), net.Log(x)])
    wide = points.astype(float)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(log, np.log(wide), rtol=3e-7)
        curves = np.vectorize(math.erf)(wide / 2**0.5), np.tanh(np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3))
        for actual, curve in zip(gelus, curves, strict=True):
            expected = wide * (1 + curve) / 2
            np.testing.assert_array_equal(actual[-2:], expected[-2:])
            assert (np.abs(actual - expected)[:-2] <= 3e-7 * np.abs(wide[:-2]) + 2e-45).all()


def test_attention_in_a_dynamic_model_is_as_exact_as_float():
    net = Net()
    a = floats(2, 20, 100) * np.float32(10.0) ** np.arange(-10, 10, dtype="float32")[:, None]
    a[0, 3], a[1, 5, 7], b = 0, np.nan, floats(2, 100, 40, seed=1)
    (got, _), _, report = run_vectorized(net, [net.MatMul(net.feed(a), net.feed(b))])
    want, reach = a.astype(float) @ b, np.abs(a) @ np.abs(b)
    assert (np.isnan(got) == np.isnan(want)).all() and not (np.abs(got - want) > 1e-6 * reach).any()
    assert "float_matmul" not in [step.kernel for step in report.kernels]


@pytest.mark.parametrize(("dtype", "length"), [("int8", 150), extended("int16", 128)])
def test_softmax_and_layer_norm_run_on_the_vector_unit(tmp_path, dtype, length):
    net, steps = Net(opset=21), np.iinfo(dtype).max + 1
    x = real(net, integers(dtype, 200, length), 6 / steps, 0)
    normalized = net.LayerNormalization(x, floats(length), floats(length, seed=1))
    outputs = [
        net.QuantizeLinear(y, *grid(size / steps, 0, dtype)) for y, size in ((net.Softmax(x), 1), (normalized, 8))
    ]
    assert_verified(report := converters.convert(net.save(tmp_path / "m.onnx", *outputs), "hexagon", tmp_path))
    assert {found.code for found in report.diagnostics} <= {"slow_node"}
    assert sum(step.packets for step in report.kernels) < 5 * 200 * length
