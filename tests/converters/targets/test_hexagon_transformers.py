"""Hexagon's kernels and integer forms for norms, attention, 16-bit activation functions, resizes and 3-D layers."""

import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support.hexagon import assert_kernel_runs
from tests.support.marks import extended
from tests.support.models import Net, floats, integers
from tests.support.properties import swept
from tests.support.quantized import every, grid, real

WIDTHS = st.sampled_from(["int8", "int16"])


def spanning(low, high, dtype):
    """The scale and the zero point that cover a range."""
    limits = np.iinfo(dtype)
    scale = (high - low) / (limits.max - limits.min)
    return grid(scale, round(limits.min - low / scale), dtype)


def rounded(net, x, low, high, dtype):
    steps = spanning(low, high, dtype)
    return net.DequantizeLinear(net.QuantizeLinear(x, *steps), *steps)


def fed(net, x, dtype, low=-4, high=5):
    scale, zero = spanning(low, high, dtype)
    return real(
        net, np.clip(np.rint(x / scale) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype), scale, zero
    )


@swept(
    st.integers(1, 70),
    st.sampled_from([2, 7, 24, 32, 48, 96, 100, 384, 1100]),
    WIDTHS,
    WIDTHS,
    st.booleans(),
    examples=16,
    quick=[(37, 96, "int16", "int8", True), (6, 20, "int8", "int16", False)],
)
def test_norms(rows, length, read, written, centers):
    """The rows range from the whole grid to a few steps around a large mean, and one is constant."""
    net, spread = Net(opset=23), np.geomspace(3, 0.02, rows)[:, None]
    x = floats(rows, length) * spread + floats(rows, 1, seed=1)
    x[rows // 2] = x[rows // 2, 0] if rows > 2 else x[rows // 2]
    operands = fed(net, x, read), floats(length, seed=2)
    y = net.LayerNormalization(*operands, floats(length, seed=3)) if centers else net.RMSNormalization(*operands)
    assert_kernel_runs(
        net, net.QuantizeLinear(y, *spanning(-7, 8, written)), "hvx_layer_norm" if centers else "hvx_rms"
    )


@swept(st.integers(1, 3), st.sampled_from([2049, 8192, 40_001]), WIDTHS, examples=4, quick=[(2, 20_001, "int16")])
def test_norms_of_whole_groups_of_channels(groups, length, dtype):
    net = Net()
    x = fed(net, floats(1, groups, length) * np.float32([1, 0.03, 2])[:groups, None] - 1.3, dtype)
    y = net.InstanceNormalization(x, np.ones(groups, "float32"), np.zeros(groups, "float32"))
    assert_kernel_runs(net, net.QuantizeLinear(y, *spanning(-4, 4, dtype)), "hvx_layer_norm")


@swept(
    st.tuples(st.integers(1, 2), st.integers(1, 3)),
    st.sampled_from([1, 4, 7, 32, 49, 70]),
    st.sampled_from([2, 3, 16, 49, 70]),
    st.sampled_from([4, 8, 12, 16, 36, 64, 128]),
    WIDTHS,
    st.sampled_from(["none", "bias", "mask"]),
    examples=16,
    quick=[((2, 3), 49, 49, 16, "int8", "bias"), ((1, 2), 7, 70, 12, "int16", "mask")],
    further=[
        ((2, 3), 4, 3, 12, "int8", "none"),
        ((1, 2), 7, 70, 8, "int8", "none"),
        ((1, 3), 1, 49, 36, "int16", "none"),
    ],
)
def test_attention(batch, queries, keys, depth, dtype, added):
    net, (images, heads) = Net(), batch

    def by_head(count, seed, perm):
        x = fed(net, floats(images, count, heads * depth, seed=seed), dtype)
        return rounded(net, net.Transpose(net.Reshape(x, [images, count, heads, depth]), perm=perm), -4, 5, dtype)

    reach = 4 * depth**0.5
    scores = net.MatMul(by_head(queries, 0, [0, 2, 1, 3]), by_head(keys, 1, [0, 2, 3, 1]))
    scores = rounded(net, net.Mul(rounded(net, scores, -reach, reach, dtype), np.float32(depth**-0.5)), -4, 4, dtype)
    if added == "bias":
        bias = net.DequantizeLinear(integers(dtype, heads, queries, keys), *spanning(-1, 1, dtype))
        scores = rounded(net, net.Add(scores, bias), -5, 5, dtype)
    elif added == "mask":
        scores = net.Where(net.feed(np.arange(keys)[None, None, None] % 3 != 1), scores, np.finfo("float32").min)
    mixed = net.MatMul(rounded(net, net.Softmax(scores), 0, 1, dtype), by_head(keys, 2, [0, 2, 1, 3]))
    result = net.Transpose(net.QuantizeLinear(mixed, *spanning(-4, 5, dtype)), perm=[0, 2, 1, 3])
    # The report checks each layer to one step. A step of a score or of a weight is a few steps of the result.
    report = assert_kernel_runs(net, result, "hvx_heads", steps=4)
    assert sum(step.kernel == "hvx_heads" for step in report.kernels) == 1


@pytest.mark.parametrize(
    ("function", "written"),
    [
        ("Gelu", "int16"),
        ("HardSwish", "int8"),
        *(extended(name, "int16") for name in ("Sigmoid", "Tanh", "HardSwish", "Mish")),
    ],
)
def test_activation_functions_of_sixteen_bits_are_vector_code(function, written):
    net = Net()
    y = getattr(net, function)(real(net, every("int16"), *spanning(-9, 12, "int16")))
    report = assert_kernel_runs(net, net.QuantizeLinear(y, *spanning(-1, 12, written)), "hvx_loops")
    assert sum(step.packets for step in report.kernels) < 2**16  # The scalar unit needs over a packet for each.


@swept(WIDTHS, st.sampled_from([1.5, 2, 4]), st.sampled_from([3, 16, 64]), examples=6, quick=[("int8", 2, 16)])
def test_bilinear_resizes(dtype, factor, channels):
    net = Net()
    x = real(net, integers(dtype, 1, 9, 12, channels), *spanning(-4, 5, dtype))
    y = net.Resize(x, "", np.float32([1, factor, factor, 1]), mode="linear")
    assert_kernel_runs(net, net.QuantizeLinear(y, *spanning(-4, 4, dtype)), "hvx_")


@swept(
    st.sampled_from([(3, 3, 3), (1, 3, 3), (3, 1, 1), (2, 1, 3)]),
    st.integers(1, 2),
    st.booleans(),
    examples=8,
    quick=[((3, 3, 3), 2, False)],
    further=[((3, 3, 3), 1, True), ((3, 1, 1), 1, False)],
)
def test_convolutions_in_three_dimensions(window, stride, is_depthwise):
    net, groups = Net(), 12 if is_depthwise else 1
    filters = net.DequantizeLinear(integers("int8", 12, 12 // groups, *window), *grid(0.002, 0))
    settings = {"group": groups, "strides": [stride] * 3, "pads": [size // 2 for size in window] * 2}
    y = net.Conv(fed(net, floats(2, 12, 5, 6, 7), "int8"), filters, **settings)
    assert_kernel_runs(net, net.QuantizeLinear(y, *grid(0.05, 3)), "hvx_depthwise" if is_depthwise else "hvx_conv")


@pytest.mark.extended
@pytest.mark.parametrize("finer", [30, extended(1), extended(3000)])
def test_a_product_of_sixteen_bits_takes_any_output_scale(finer):
    """Calibration may find the sums far below their bound, as with attention's nearly uniform weights."""
    net = Net()
    a, b = fed(net, floats(2, 9, 300) / finer, "int16"), fed(net, floats(2, 300, 40, seed=1), "int16")
    assert_kernel_runs(
        net, net.QuantizeLinear(net.MatMul(a, b), *spanning(-60 / finer, 60 / finer, "int16")), "hvx_matmul"
    )


def test_a_slow_node_is_named_and_a_fast_one_is_not():
    """Both layers are vector code, but a single filter over a single channel leaves most lanes empty."""
    net = Net()

    def layer(x, name, *shape, **settings):
        filters = net.DequantizeLinear(integers("int8", *shape), *grid(0.01 / np.prod(shape[1:]) ** 0.5, 0))
        return net.Conv(x, filters, name=name, **settings)

    wide = rounded(net, layer(fed(net, floats(1, 64, 19, 19), "int8"), "fast", 64, 64, 3, 3), -4, 4, "int8")
    thin = layer(rounded(net, net.Reshape(wide, [1, 1, 64, 289]), -4, 4, "int8"), "slow", 1, 1, 3, 3, dilations=[1, 4])
    report = assert_kernel_runs(net, net.QuantizeLinear(thin, *spanning(-4, 4, "int8")), "hvx_conv", steps=2)
    assert [(found.code, found.node) for found in report.diagnostics] == [("slow_node", "slow")]
