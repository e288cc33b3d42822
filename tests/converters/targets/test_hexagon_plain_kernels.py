"""The kernels for ops that are no quantized ones. All must give the source's very bits, on HVX and in plain C."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

import converters
from tests.support.checks import assert_like_runtime, assert_same, assert_verified, convert_and_run, onnx_runtime
from tests.support.hexagon import CHANNELS, sanitized_host_run, windows
from tests.support.marks import extended
from tests.support.models import Net, floats, integers
from tests.support.properties import swept
from tests.support.quantized import grid


def check(net, y, kernels, expected=None):
    with tempfile.TemporaryDirectory() as folder:
        model, out = net.save(Path(folder, "m.onnx"), y), Path(folder, "out")
        report = converters.convert(model, "hexagon", out, verify=False)
        assert set(kernels) <= {step.kernel for step in report.kernels}, report.diagnostics
        (got,) = converters.run(out, net.feeds).values()
        np.testing.assert_array_equal(got, onnx_runtime(model, net.feeds)[y] if expected is None else expected)
        assert sanitized_host_run(out, net.feeds) == got.tobytes()


@swept(
    st.floats(-12, 12),
    st.integers(0, 255),
    st.sampled_from(["int8", "uint8"]),
    st.booleans(),
    examples=6,
    quick=[(0, 128, "uint8", False)],
    further=[
        (-36, 3, "int8", True),  # Beyond what the vector path takes.
        (-28.5, 0, "int8", True),
        (29.3, 255, "uint8", True),
    ],
)
def test_quantize_is_exact_around_every_tie(exponent, zero, dtype, scale_is_input):
    scale, limits, random = np.float32(10.0**exponent), np.iinfo(dtype), np.random.default_rng(0)
    ties = ((np.arange(-260, 260) + 0.5) * scale).astype(np.float32)
    near = (ties.view(np.int32)[:, None] + np.int32([0, 1, -1, 2, -2, 5, -5, 40, -40, 300])).view(np.float32).ravel()
    special = np.float32([0, -0.0, 1e-45, -1e-39, np.inf, -np.inf, 3e38, -3e38, np.nan, -np.nan])
    # One to a vector: a lane in doubt sends all its neighbours through the division.
    x = (random.uniform(-300, 300, (len(near) + len(special), 129)) * scale).astype(np.float32)
    x[:, 0] = [*near, *special]
    net, zero = Net(), np.array(zero + limits.min, dtype)
    y = net.QuantizeLinear(net.feed(x), net.feed(np.array(scale)) if scale_is_input else scale, zero)
    with np.errstate(over="ignore"):
        steps = np.nan_to_num(np.rint(x / scale) + zero, nan=limits.min)
    check(net, y, ["hvx_quantize"], np.clip(steps, limits.min, limits.max).astype(dtype))


@swept(
    st.integers(1, 2), st.integers(2, 8), st.integers(128, 400), st.booleans(), examples=6, quick=[(1, 3, 200, True)]
)
def test_planes_become_pixels(batch, channels, pixels, from_floats):
    net, shape = Net(), (batch, channels, pixels)
    x = net.Transpose(net.feed(floats(*shape) if from_floats else integers("uint8", *shape)), perm=[0, 2, 1])
    is_shuffled = channels in (2, 4, 8) and np.prod(shape) >= 1024
    kernel = "hvx_transpose" if is_shuffled else "hvx_loops"
    check(net, net.QuantizeLinear(x, *grid(0.02, 3)) if from_floats else x, [kernel])


@swept(
    st.sampled_from(["int8", "int16", "float32", "int64"]),
    st.integers(33, 150),
    st.integers(33, 150),
    st.integers(1, 3),
    examples=8,
    quick=[("int16", 70, 45, 2)],
)
def test_transpositions(dtype, rows, columns, between):
    net = Net()
    x = integers("int8", 2, rows, between, columns).astype(dtype) * np.array(1 if dtype == "int8" else 131, dtype)
    check(net, net.Transpose(net.feed(x), perm=[0, 3, 2, 1]), ["hvx_transpose"])


@swept(
    st.integers(1, 19),
    CHANNELS,
    CHANNELS,
    st.booleans(),
    st.sampled_from(["int8", "uint8"]),
    st.booleans(),
    examples=8,
    quick=[(9, 12, 33, False, "uint8", True)],
)
def test_integer_matrix_products(rows, depth, columns, both_are_inputs, dtype, zero_is_input):
    net, a, b = (
        Net(),
        integers(dtype, 2, rows, depth),
        integers("int8", *((2, depth, columns) if both_are_inputs else (depth, columns))),
    )
    zero = np.array(100, dtype)
    operands = net.feed(a), net.feed(b) if both_are_inputs else b, net.feed(zero) if zero_is_input else zero
    y = net.MatMulInteger(*operands, np.int8(-9))
    check(net, y, ["hvx_matmul"], (a.astype(int) - 100) @ (b.astype(int) + 9))


@swept(
    windows(), CHANNELS, CHANNELS, examples=8, further=[(({"kernel_shape": [3, 3], "pads": [1] * 4}, [5, 70]), 3, 40)]
)
def test_integer_convolutions(window, inputs, outputs):
    (attributes, space), net = window, Net()
    x, filters = integers("uint8", 2, inputs, *space), integers("uint8", outputs, inputs, *attributes["kernel_shape"])
    y = net.ConvInteger(net.feed(x), filters, np.uint8(7), np.uint8(140), **attributes)
    check(net, y, [f"hvx_conv_{'x'.join(map(str, attributes['kernel_shape']))}"])


@swept(
    st.integers(4, 11), st.integers(16, 40), st.integers(4, 11), st.booleans(), examples=4, quick=[(5, 17, 6, False)]
)
def test_float_products(rows, depth, columns, both_are_inputs):
    """Of whole numbers, whose sums are the same in any order."""
    net, b = Net(), integers("int8", *((2, depth, columns) if both_are_inputs else (depth, columns))).astype(np.float32)
    a = net.feed(integers("int8", 2, rows, depth).astype(np.float32))
    check(net, net.MatMul(a, net.feed(b) if both_are_inputs else b), ["float_matmul"])


def test_exp_over_its_whole_range():
    net = Net()
    x = np.float32([*np.linspace(-110, 95, 200_001), 88.72283, 88.72284, 0, 1e-30, np.inf, -np.inf, np.nan, -3e38])
    (got,) = convert_and_run(net.model(net.Exp(net.feed(x))), net.feeds, "hexagon", verify=False)[1].values()
    with np.errstate(over="ignore"):
        want = np.exp(x.astype(np.float64)).astype(np.float32)
    assert (np.isnan(got) == np.isnan(want)).all() and (np.isinf(got) == np.isinf(want)).all() and got[-6] == 1
    assert np.abs(got.view(np.int32) - want.view(np.int32))[~np.isnan(want)].max() <= 1


def test_repeated_layers_are_compiled_once(tmp_path):
    net = Net()
    x = net.feed(floats(1, 4, 6, 6))
    for seed in range(40):  # More than one dispatch function takes.
        x = net.Tanh(net.Conv(x, floats(4, 4, 3, 3, seed=seed) / 6, pads=[1] * 4))
    assert_verified(report := converters.convert(model := net.save(tmp_path / "m.onnx", x), "hexagon", tmp_path))
    source = (tmp_path / "model.c").read_text()
    assert len(report.kernels) >= 40 and source.count("float total0") <= 3 and "dispatch1(" in source
    assert_same(converters.run(tmp_path, net.feeds), onnx_runtime(model, net.feeds))


@pytest.mark.parametrize("before", [extended(29), 31])
def test_a_loop_stays_in_one_dispatch_function(before):
    net = Net()
    x = net.feed(floats(3, 3))
    for seed in range(before):
        x = net.MatMul(x, np.linalg.qr(floats(3, 3, seed=seed))[0])
    body, _, goes_on, state = net.body((np.int64, []), (bool, []), (np.float32, [3, 3]))
    graph = body.graph(goes_on, body.Tanh(body.MatMul(state, floats(3, 3))))
    y = net.Loop(net.feed(np.array(3)), np.array(True), x, body=graph)
    assert_like_runtime(net, net.MatMul(y, floats(3, 3)), "hexagon")
