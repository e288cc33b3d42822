"""Large, tiny and boundary values on every target, against ONNX Runtime or exact arithmetic."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import converters
from tests.support.checks import convert_and_run, onnx_runtime
from tests.support.iree import run_on_iree
from tests.support.marks import extended, quick_on
from tests.support.models import Net, floats

TINY = [0, 1e-30, 1e-10, 1e-4]
AT_BOUNDARIES = [0.49999997, 0.5, 0.50000006, 0.99999994, 1, 1.0000001, 1.5, 2.5, 3, 6, 255.5, 2049, 2**23 + 1]
LARGE = [9, 20, 87, 89, 104, 1e4, 65519, 65520, 2**24, 1.7e9, 1e20, 3e38]
POSITIVE = np.float32([*TINY, *AT_BOUNDARIES, *LARGE])
VALUES = np.concatenate([POSITIVE, -POSITIVE])

SMOOTH = (
    "Abs Asinh Atan Celu Elu Erf Exp Gelu HardSigmoid HardSwish Log Mish Relu Selu Sigmoid Softplus Softsign Sqrt Tanh"
)
EXACT = "Ceil Floor Neg Round Sign"


def results(net, outputs, target, **options):
    """Verification must agree too, so a false alarm on these values fails the test."""
    model = net.model(*outputs)
    _, actual = convert_and_run(model, net.feeds, target, may_show_little=True, **options)
    return actual, onnx_runtime(model, net.feeds)


def test_activations(target):
    net = Net()
    x = net.feed(VALUES)
    outputs = [getattr(net, op)(x) for op in SMOOTH.split()] + [net.Gelu(x, approximate="tanh")]
    actual, expected = results(net, outputs, target)
    for name in outputs:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4, atol=2e-6, err_msg=name)


def test_roundings_and_casts_are_exact(target):
    net = Net()
    x, small = net.feed(VALUES), net.feed(VALUES[abs(VALUES) < 2**31])
    outputs = [getattr(net, op)(x) for op in EXACT.split()] + [net.Cast(small, to=TensorProto.INT32)]
    outputs += [net.Cast(x, to=TensorProto.BOOL), net.Greater(x, np.float32(0.5)), net.IsInf(net.Mul(x, x))]
    actual, expected = results(net, outputs, target)
    np.testing.assert_equal(actual, expected)


@quick_on("tosa")
@pytest.mark.parametrize("narrow", [TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_a_cast_through_a_narrow_float_rounds(target, narrow):
    net = Net()
    x = np.concatenate([VALUES, np.float32([6.1e-5, 3e-8, 1000.3, 1 + 2**-8, 1 + 3 * 2**-8])])
    y = net.Cast(net.Cast(net.feed(x), to=narrow), to=TensorProto.FLOAT)
    _, actual = convert_and_run(net.model(y), net.feeds, target, verify=False)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(actual[y], x.astype(onnx.helper.tensor_dtype_to_np_dtype(narrow)).astype("f4"))


@pytest.mark.extended
def test_bfloat16_on_a_consumer_of_tosa_that_flushes_subnormals(tmp_path):
    net = Net()
    y = net.Cast(net.Cast(net.feed(VALUES), to=TensorProto.BFLOAT16), to=TensorProto.FLOAT)
    converters.convert(net.save(tmp_path / "m.onnx", y), "tosa", tmp_path, verify=False)
    expected = VALUES.astype(onnx.helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)).astype("f4")
    np.testing.assert_array_equal(run_on_iree(tmp_path / "model.tosa.mlir", "tosa", VALUES), expected)


@quick_on("tosa")
def test_remainders_are_exact(target):
    net = Net()
    divisors = np.float32([1e-10, 0.1, 1, 3, 60, 2 * np.pi, 86400, 1e20, -7])
    y = net.Mod(net.feed(VALUES[:, None]), net.feed(divisors), fmod=1)
    actual, _ = results(net, [y], target)
    np.testing.assert_array_equal(actual[y], np.fmod(VALUES[:, None], divisors))


@quick_on("stablehlo")
def test_whole_quotients_stay_whole(target):
    net, n = Net(), np.arange(1, 2001, dtype=np.float32)
    divisor = net.feed(n)
    outputs = [net.Floor(net.Div(net.feed(n * factor), divisor)) for factor in (1, 7, 1000, -3)]
    outputs += [net.Floor(net.Div(net.feed(n * 49), np.float32(49))), net.Ceil(net.Sqrt(net.feed(n * n)))]
    actual, expected = results(net, outputs, target)
    np.testing.assert_equal(actual, expected)


@quick_on("tosa")
def test_powers_of_integers(target):
    net = Net()
    base, exponent = np.int32([[0], [1], [-3], [7], [13], [31]]), np.float32([0, 1, 2, 3, 5, 6])
    direct = net.Pow(net.feed(base), net.feed(exponent))
    cast = net.Cast(net.Pow(net.feed(base.astype("f4")), net.feed(exponent[:4])), to=TensorProto.INT32)
    actual, _ = results(net, [direct, cast], target)
    np.testing.assert_array_equal(actual[direct], base ** exponent.astype(int))
    np.testing.assert_array_equal(actual[cast], base ** exponent[:4].astype(int))


@quick_on("tosa")
@pytest.mark.parametrize("dtype", [extended(np.int8), extended(np.uint8), np.int32])
def test_integers_at_their_limits(target, dtype):
    net, limits = Net(), np.iinfo(dtype)
    values = np.array([limits.min, limits.min + 1, 0, 1, 2, limits.max - 1, limits.max], dtype)
    a, b, divisor = net.feed(values[:, None]), net.feed(values), net.feed(values[3:])
    outputs = [net.Max(a, b), net.Min(a, b), net.Less(a, b), net.Equal(a, b), net.Div(a, divisor), net.Mod(a, divisor)]
    actual, expected = results(net, [*outputs, net.Cast(a, to=TensorProto.FLOAT)], target)
    np.testing.assert_equal(actual, expected)


@quick_on("tosa")
@pytest.mark.parametrize("scale", [1e-20, extended(1e-3), extended(1e3), 1e15])
def test_normalizations_at_any_scale(target, scale):
    net = Net()
    x = net.feed(floats(3, 16) * np.float32(scale))
    outputs = [net.Softmax(x), net.LogSoftmax(x), net.ReduceLogSumExp(x, [1]), net.LayerNormalization(x, floats(16))]
    actual, expected = results(net, outputs, target)
    for name in outputs:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4, atol=2e-6, err_msg=name)


def written_out_norm(net, x, dtype):
    mean_square = net.ReduceMean(net.Pow(x, dtype(2)), [-1])
    return net.Div(x, net.Sqrt(net.Add(mean_square, dtype(1e-5))))


@quick_on("tosa")
def test_squares_of_halves_do_not_overflow_in_a_norm(target):
    net, x = Net(), np.float16([[300, 1, 2, 3], [6e4, -6e4, 5, 0], [1, 2, 3, 4]])
    y = written_out_norm(net, net.feed(x), np.float16)
    actual, _ = results(net, [y], target)
    exact = x / np.sqrt(np.square(x, dtype=float).mean(-1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(actual[y], exact, rtol=2e-3, atol=1e-6)


@quick_on("tosa")
def test_a_mean_of_halves_does_not_overflow_in_a_one_pass_variance(target):
    net, x = Net(), floats(2, 512, dtype=np.float16) * np.float16(100) + np.float16([[3], [300]])
    given, share = net.feed(x), np.float16(1 / 512)
    mean = net.Mul(net.ReduceSum(given, [-1]), share)
    variance = net.Sub(net.Mul(net.ReduceSum(net.Mul(given, given), [-1]), share), net.Mul(mean, mean))
    y = net.Div(net.Sub(given, mean), net.Sqrt(variance))
    actual, _ = results(net, [y], target)
    exact = (x - x.mean(-1, float, keepdims=True)) / x.std(-1, float, keepdims=True)
    np.testing.assert_allclose(actual[y], exact, atol=0.01)


@pytest.mark.extended
def test_squares_do_not_overflow_where_adreno_stores_halves():
    net = Net()
    hidden = net.MatMul(net.feed(floats(4, 64) * 100), floats(64, 64))
    y = net.MatMul(written_out_norm(net, hidden, np.float32), floats(64, 8))
    actual, expected = results(net, [y], "adreno", precision="fp16")
    np.testing.assert_allclose(actual[y], expected[y], atol=0.03)


@quick_on("stablehlo")
def test_a_half_divided_by_a_constant_has_no_bias(target):
    """A product with 1/6 in float16 is 0.02% too small everywhere, which adds up over a network's hard-swishes."""
    net, x = Net(), np.linspace(1, 6, 2000).astype("float16")
    y = net.Div(net.feed(x), np.float16(6))
    actual = convert_and_run(net.model(y), net.feeds, target)[1][y]
    assert abs(np.mean(actual / (x.astype("float64") / 6)) - 1) < 5e-5
