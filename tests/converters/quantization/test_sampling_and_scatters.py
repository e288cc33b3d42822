"""Grid samples, deformable convolutions and scatters with constant indices, in integers."""

import itertools

import numpy as np
import onnx
import pytest

import converters
from tests.support.checks import assert_like_runtime, assert_verified, onnx_runtime, snr_db
from tests.support.marks import extended, quick_on
from tests.support.models import Net, floats, integers
from tests.support.quantized import assert_within, grid

GRIDS = {"int8": grid(0.02, 9, "int8"), "uint8": grid(0.02, 120, "uint8"), "int16": grid(1e-4, 0, "int16")}
POINTS = {"int8": grid(1 / 64, 3, "int8"), "uint8": grid(0.011, 130, "uint8"), "int16": grid(2**-14, 0, "int16")}


def sampled(net, cases, dtype, points_dtype, space=(6, 10)):
    image = net.DequantizeLinear(net.feed(integers(dtype, 2, 3, *space)), *GRIDS[dtype])
    stored = integers(points_dtype or "int8", 2, *[9] * len(space), len(space))
    stored[0, 0] = POINTS[points_dtype or "int8"][1]  # The middle of an even size is a tie.
    points = net.DequantizeLinear(net.feed(stored), *POINTS[points_dtype]) if points_dtype else stored / np.float32(99)
    results = (net.GridSample(image, points, mode=a, padding_mode=b, align_corners=c) for a, b, c in cases)
    return [net.QuantizeLinear(y, *GRIDS[dtype]) for y in results]


@quick_on("tosa")
@pytest.mark.parametrize(
    ("dtype", "points_dtype"), [("int8", "int16"), ("int16", "int8"), ("uint8", None), extended("uint8", "uint8")]
)
def test_a_grid_sample_is_within_one_step(target, dtype, points_dtype):
    cases = [("linear", "zeros", 0), ("nearest", "zeros", 0), ("nearest", "reflection", 1), ("cubic", "border", 1)]
    assert_within(1, net := Net(), sampled(net, cases, dtype, points_dtype), target, "integer")


@pytest.mark.extended
@pytest.mark.parametrize(("dtype", "space"), [("int8", (5, 300)), ("int16", (33, 8)), ("int8", (3, 4, 6))])
def test_every_kind_of_grid_sample(dtype, space):
    modes = ["linear", "nearest", "cubic"][: 5 - len(space)]
    cases = itertools.product(modes, ["zeros", "border", "reflection"], [0, 1])
    assert_within(1, net := Net(), sampled(net, cases, dtype, "int16", space), "tosa", "integer")


def assigned(net, x, shape, where, updates, **attributes):
    """Writes x[where] = updates as PyTorch exports it."""
    indices = np.stack([index[where] for index in np.indices(shape)], -1)
    return net.ScatterND(x, indices, updates(indices.shape[:-1]), **attributes)


def test_regular_scatters_are_slices_and_concats():
    net, shape = Net(), (3, 20, 37)
    x, places = net.feed(floats(*shape)), [np.s_[1], np.s_[..., :1], np.s_[1:, 2:15, 3:9], np.s_[:, 4:9, 1:]]
    outputs = [assigned(net, x, shape, where, lambda own: net.feed(floats(*own, seed=1))) for where in places]
    outputs += [assigned(net, x, shape, np.s_[..., ::2], lambda own: net.feed(floats(*own, seed=2)))]
    outputs += [assigned(net, x, shape, np.s_[:, 5:7], lambda own: net.feed(floats(*own, seed=3)), reduction="add")]
    report = assert_like_runtime(net, outputs, "tosa")
    (emitted,) = (stage.op_counts for stage in report.stages if stage.name == "emit")
    assert not {"tosa.gather", "tosa.select", "tosa.scatter"} & set(emitted)


def test_scatters_with_constant_indices_in_any_pattern():
    net, random, outputs = Net(), np.random.default_rng(0), []
    x = net.feed(floats(60, 2))
    boxes = (np.kron(random.random(outer) < 0.7, random.random(60 // outer) < 0.7) for outer in (2, 3, 5, 12, 20))
    for marks in (*boxes, random.random(60) < 0.5, np.arange(60) % 7 == 2, np.ones(60, bool)):
        rows = np.flatnonzero(marks)
        for indices, reduction in ((rows, "none"), (rows[::-1], "max"), (np.tile(rows, 2), "add")):
            updates = net.feed(floats(len(indices), 2, seed=1))
            outputs.append(net.ScatterND(x, indices.reshape(-1, 1), updates, reduction=reduction))
    assert_like_runtime(net, [net.Concat(*outputs, axis=0)], "tosa")


def in_integers(net, outputs, samples, folder, target="tosa", **options):
    """Quantizes a float model, and returns its report and each output's SNR against ONNX Runtime on the source."""
    model, options = net.save(folder / "m.onnx", *outputs), ({"profile": "int"} if target == "tosa" else {}) | options
    report = converters.convert(model, target, folder / "out", inputs=samples, **{"quantize": "int8", **options})
    assert_verified(report)
    feeds = {name: x[0] for name, x in samples.items()}
    actual, expected = converters.run(folder / "out", feeds), onnx_runtime(model, feeds)
    return report, [snr_db(actual[name], expected[name]) for name in outputs]


def test_the_quantizer_keeps_scatters_in_integers(tmp_path):
    net, shape = Net(), (1, 30, 3)
    x = scaled = net.input("x", shape)
    for column in range(3):  # On the way, a tensor holds columns that are 500 times apart.
        part = net.Div(net.Slice(scaled, [column], [column + 1], [2]), np.float32(500))
        scaled = assigned(net, scaled, shape, np.s_[..., column : column + 1], lambda _, part=part: part)
    rows = np.random.default_rng(0).permutation(30)[:14]
    irregular = net.ScatterND(net.Reshape(x, [30, 3]), rows.reshape(-1, 1), net.Neg(net.input("rows", [14, 3])))
    samples = {"x": floats(4, *shape) * 300, "rows": floats(4, 14, 3) * 300}
    _, snrs = in_integers(net, [net.Tanh(scaled), irregular], samples, tmp_path)
    assert min(snrs) > 30


@pytest.mark.extended
@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("tosa", {}),
        ("tosa", {"max_dims": {"batch": 2}}),
        extended("tosa", {"quantize": "w8a16"}),
        *(extended(target, {}) for target in ("stablehlo", "hexagon", "adreno")),
        extended("hexagon", {"backend": "qnn"}),
    ],
)
def test_the_quantizer_takes_grid_samples_and_deformable_convolutions(tmp_path, target, options):
    net, width = Net(), 12 if options.get("backend") == "qnn" else 200  # The HTP computes positions in float16.
    batch = "batch" if "max_dims" in options else 1
    image, points = net.input("image", [batch, 4, 6, width]), net.input("points", [batch, 5, 7, 2])
    warped = net.GridSample(image, net.Sub(net.Mul(points, np.float32(2)), np.float32(1)), name="warp")
    offsets, mask = (net.Conv(warped, floats(n, 4, 2, 2) / 16) for n in (16, 8))
    operands = warped, floats(6, 2, 2, 2), offsets, floats(6), net.Sigmoid(mask)
    deformed = net.DeformConv(*operands, group=2, offset_group=2, name="deform")
    samples = {"image": floats(4, 1, 4, 6, width), "points": floats(4, 1, 5, 7, 2) / 5 + 0.5}
    report, snrs = in_integers(net, [warped, deformed], samples, tmp_path, target, **options)
    assert min(snrs) > 25  # With coordinates in 8 bits, the samples would miss by most of a pixel.
    exported = onnx.load(tmp_path / "out/model.quantized.onnx").graph.node
    assert [node.op_type for node in exported].count("GridSample") == 2
    named = {x.node for x in (*report.cost.nodes, *report.quantized_ops, *report.diagnostics)}
    assert named <= {None, *(node.name for node in net.nodes)}


def test_profile_int_blames_only_the_users_nodes_that_have_no_integer_form(tmp_path):
    net = Net()
    total = net.CumSum(net.Tanh(net.input("x", [2, 8])), 1, name="total")
    moved = net.Div(net.Transpose(net.Reshape(total, [4, 4])), np.float32(3))
    model = net.save(tmp_path / "m.onnx", net.MatMul(net.ReduceProd(moved, [0], name="product"), floats(4, 3)))
    options = {"profile": "int", "quantize": "int8", "diagnose_seconds": 0}
    report = converters.convert(model, "tosa", tmp_path / "out", inputs={"x": floats(4, 2, 8)}, **options)
    assert [(found.node, found.code) for found in report.diagnostics if found.node] == [
        ("total", "needs_float"),
        ("product", "needs_float"),
    ]
    assert all("because it has no integer form" in found.message for found in report.errors)
