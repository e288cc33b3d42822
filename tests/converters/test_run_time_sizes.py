"""Bounded dimensions, shapes that the data decides, and random operators, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import converters
from converters.diagnostics import ConversionError
from converters.ir import Graph, TensorType, ops, parameter
from converters.ir.builder import building
from converters.ir.types import F32, I32
from converters.passes.padding.padder import PADDING_RULES
from converters.targets.bundles import open_bundle
from converters.verify.comparison import default_tolerance
from converters.verify.perturbation import Perturbation
from tests.support.checks import assert_same, assert_verified, codes, onnx_runtime
from tests.support.marks import extended, quick_on
from tests.support.models import Net, floats

F = np.float32


def converted(net, outputs, target, folder, **options):
    model = net.save(folder / "m.onnx", *outputs)
    assert_verified(report := converters.convert(model, target, folder / "out", **options))
    return model, report


def assert_runs_alike(model, feeds, tolerance=2e-5):
    assert_same(converters.run(model.with_name("out"), feeds), onnx_runtime(model, feeds), tolerance)


# Each takes and gives [open, 4, open].
STEPS = {
    "softmax": lambda net, x: net.Softmax(x, axis=2),
    "mean": lambda net, x: net.Sub(x, net.ReduceMean(x, [0, 2])),
    "peak": lambda net, x: net.Sub(x, net.ReduceMax(net.Neg(net.Abs(x)), [2])),
    "conv": lambda net, x: net.Conv(net.Cos(x), floats(4, 4, 3), pads=[1, 1]),
    "strided": lambda net, x: net.Conv(net.Cos(x), floats(4, 4, 3), pads=[1, 1], strides=[2]),
    "transposed": lambda net, x: net.ConvTranspose(net.Cos(x), floats(4, 4, 3), strides=[2]),
    "max_pool": lambda net, x: net.MaxPool(net.Neg(net.Abs(x)), kernel_shape=[3], pads=[1, 1]),
    "average": lambda net, x: net.AveragePool(net.Cos(x), kernel_shape=[3], pads=[1, 1]),
    "attend": lambda net, x: net.MatMul(x, net.Tanh(net.MatMul(net.Transpose(x, perm=[0, 2, 1]), x))),
    "join": lambda net, x: net.Concat(x, net.Cos(x), axis=2),
    "pad": lambda net, x: net.Pad(x, [0, 0, 1, 1, 0, 2], F(3)),
    "edge": lambda net, x: net.Pad(x, [0, 0, 2, 0, 0, 1], mode="edge"),
    "reflect": lambda net, x: net.Pad(net.Concat(x, net.Cos(x), axis=2), [0, 0, 1, 0, 0, 1], mode="reflect"),
    "wrap": lambda net, x: net.Pad(x, [0, 0, 1, 0, 0, 1], mode="wrap"),
    "shrink": lambda net, x: net.Resize(net.Tile(x, [1, 1, 3]), "", F([1, 1, 1 / 3]), mode="linear"),
    "tail": lambda net, x: net.Slice(x, [-3], [99], [2]),
    "reverse": lambda net, x: net.Slice(x, [-1], [-999], [2], [-1]),
    "flatten": lambda net, x: net.Reshape(x, [1, 4, -1]),
    "sums": lambda net, x: net.CumSum(x, np.int64(2), reverse=1),
    "last": lambda net, x: net.Add(x, net.Gather(x, [-1], axis=2)),
    "largest": lambda net, x: net.Add(x, net.TopK(x, [1], outputs=2)[0]),
    "norm": lambda net, x: net.InstanceNormalization(x, floats(4), floats(4, seed=1), epsilon=0.5),
}


@pytest.mark.extended
@given(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4), st.integers(1, 3), st.integers(1, 9))
def test_padding_changes_no_result(tmp_path_factory, steps, batch, length):
    net, folder = Net(), tmp_path_factory.mktemp("padded")
    x = net.input("x", ["batch", 4, "length"])
    for step in steps:
        x = STEPS[step](net, x)
    model = net.save(folder / "m.onnx", x)
    report = converters.convert(model, "stablehlo", folder / "out", max_dims={"batch": 3, "length": 9}, verify=False)
    assert (report.errors, report.constraints) == ([], [])
    assert_runs_alike(model, {"x": floats(batch, 4, length)}, 2e-4)


@quick_on("tosa", "hexagon")
def test_every_step_on_each_target(target, tmp_path):
    net = Net()
    x = net.input("x", ["batch", 4, "length"])
    outputs = [step(net, x) for step in STEPS.values()]
    model, report = converted(net, outputs, target, tmp_path, max_dims={"batch": 2, "length": 10})
    assert {(x["batch"], x["length"]) for x in report.verification.sizes} == {(1, 1), (1, 7), (2, 10)}
    assert (report.inputs[0].shape, report.inputs[0].padded_shape) == ([2, 4, 10], ["batch", 4, "length"])
    assert_runs_alike(model, {"x": floats(2, 4, 5)}, 2e-4)
    with pytest.raises(ConversionError, match="length is 11, and must be from 1 to 10"):
        converters.run(tmp_path / "out", {"x": floats(2, 4, 11)})


def test_a_missing_mask_is_caught(tmp_path, monkeypatch):
    monkeypatch.setitem(PADDING_RULES, ops.softmax, lambda pad, op, **_: pad.same_op(op))
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Softmax(net.input("x", [2, "n"])))
    assert converters.convert(model, "tosa", tmp_path / "out", max_dims={"n": 8}).verification.status == "failed"


@pytest.mark.extended
def test_work_follows_the_size_and_weights_are_stored_once(tmp_path):
    net = Net()
    model, report = converted(
        net, [net.MatMul(net.input("x", ["n", 256]), floats(256, 256))], "hexagon", tmp_path, max_dims={"n": 128}
    )
    assert report.padding.tiers == [{"n": 32}, {"n": 64}, {"n": 128}]
    assert [x["n"] for x in report.verification.sizes] == [25, 49, 97, 1, 128]
    assert (tmp_path / "out/weights.bin").stat().st_size < 1.1 * 256 * 256 * 4

    def packets(folder, feeds):
        return sum(step.whole for step in open_bundle(folder).run_padded([feeds])[1].packets)

    converters.convert(model, "hexagon", tmp_path / "static", dims={"n": 32}, verify=False)
    bounded = packets(tmp_path / "out", {"x": floats(128, 256), "sizes": np.array([32], np.int32)})
    assert bounded < 1.25 * packets(tmp_path / "static", {"x": floats(32, 256)})


@quick_on("tosa", "stablehlo")
def test_shapes_that_the_data_decides(target, tmp_path):
    net = Net()
    x, count = net.input("x", [3, 5]), net.input("count", [1], np.int64)
    positive = net.Greater(x, F(0))
    places = net.Transpose(net.NonZero(positive))
    outputs = [
        places,
        net.ReduceSum(net.Compress(x, net.Reshape(positive, [-1])), [0]),
        *net.Unique(net.Round(x), sorted=0, outputs=4),
        net.Unique(net.Sign(x), axis=1),
        *net.TopK(x, count, outputs=2),
        net.Range(np.int64(2), net.Mul(net.Squeeze(count), np.int64(3)), np.int64(2), name="steps"),
        net.ScatterND(x, places, net.Neg(net.GatherND(x, places))),
    ]
    sample = {"x": floats(3, 5), "count": np.array([2])}
    model, _ = converted(net, outputs, target, tmp_path, max_dims={"steps": 4}, inputs=sample)
    for values, k in (floats(3, 5, seed=1), 3), (-np.arange(15, dtype=F).reshape(3, 5), 0):
        assert_runs_alike(model, {"x": values, "count": np.array([k])})
    with pytest.raises(ConversionError, match='"steps" needs a size of 5 on these inputs, and its bound is 4'):
        converters.run(tmp_path / "out", sample | {"count": np.array([4])})


@quick_on("tosa", "stablehlo")
@pytest.mark.parametrize("centered", [0, extended(1)])
def test_suppression(target, centered, tmp_path):
    net = Net()
    limits = net.input("most", [1], np.int64), F([0.2]), F([0.1])
    kept = net.NonMaxSuppression(
        net.input("b", [2, 30, 4]), net.input("s", [2, 3, 30]), *limits, center_point_box=centered
    )
    sample = {"most": np.array([4]), "b": np.abs(floats(2, 30, 4)), "s": floats(2, 3, 30)}
    model, _ = converted(net, [kept], target, tmp_path, inputs=sample)
    assert_runs_alike(model, sample | {"most": np.array([99])})
    assert_runs_alike(model, sample | {"s": -np.abs(sample["s"])})


def test_a_size_without_a_bound_names_its_entry_and_overflow_is_an_error(tmp_path):
    net = Net()
    places = net.Range(np.int64(0), net.input("n", [], np.int64), np.int64(1), name="frames")
    model = net.save(tmp_path / "m.onnx", net.Range(np.int64(0), net.Size(places), np.int64(1)))
    (found,) = converters.convert(model, "tosa", tmp_path / "out").errors
    assert (found.code, found.node, 'max_dims={"frames": N}' in found.hint) == ("unbound_dimension", "frames", True)
    report = converters.convert(
        model, "tosa", tmp_path / "out", max_dims={"frames": 5, "frame": 1}, inputs={"n": np.int64(6)}
    )
    assert (codes(report), '{"frames": 6}' in report.errors[0].hint) == (["size_overflow"], True)
    assert any('Did you mean "frames"' in (found.hint or "") for found in report.diagnostics)


def test_a_masked_assignment_is_a_select(tmp_path):
    net = Net()
    x = net.input("x", [4, 6])
    places = net.Transpose(net.NonZero(net.Less(x, F(0))))
    sevens = net.Expand(F(7), net.Slice(net.Shape(places), [0], [1]))
    model, _ = converted(net, [net.ScatterND(x, places, sevens)], "stablehlo", tmp_path)
    text = (tmp_path / "out/model.stablehlo.mlir").read_text()
    assert ("stablehlo.select" in text, "stablehlo.scatter" in text, "gather" in text) == (True, False, False)
    assert_runs_alike(model, {"x": floats(4, 6)})


@quick_on("tosa", "stablehlo")
def test_random_operators_draw_from_the_seed(target, tmp_path):
    net = Net()
    x = net.input("x", [20000])
    draws = [net.RandomNormalLike(x, mean=1.0, scale=2.0), net.RandomUniform(shape=[20000], low=2.0, high=3.0)]
    _, report = converted(net, [*draws, net.Bernoulli(x)], target, tmp_path)
    feeds = {"x": np.full(20000, 0.3, F)}
    first, again, other = (list(converters.run(tmp_path / "out", feeds | {report.seed: n}).values()) for n in (5, 5, 6))
    np.testing.assert_array_equal(first, again)
    np.testing.assert_allclose([np.mean(first, 1), np.std(first, 1)], [[1, 2.5, 0.3], [2, 0.2887, 0.458]], rtol=0.04)
    assert np.abs(np.corrcoef([*first, *other]) - np.eye(6)).max() < 0.03


def test_an_empty_cache(tmp_path):
    net = Net()
    keys = net.Concat(net.input("past", [2, "cached", 3]), net.input("new", [2, "added", 3]), axis=1)
    for options in {"dynamic": True}, {"max_dims": {"cached": 6, "added": 2}}:
        model, report = converted(net, [net.Softmax(keys, axis=1)], "stablehlo", tmp_path, **options)
        assert {"cached": 0, "added": 1} in report.verification.sizes
        assert_runs_alike(model, {"past": floats(2, 0, 3), "new": floats(2, 2, 3)})


def test_a_dimension_that_cannot_stay_open_names_its_node(tmp_path):
    net = Net()
    fixed = net.Add(net.input("x", ["batch", "n"]), floats(2, 1), name="twice")
    _, report = converted(net, [fixed], "stablehlo", tmp_path, dynamic=True)
    assert [(x.code, x.node) for x in report.diagnostics] == [("pinned_dimension", "twice")]


def test_masks_and_counts_that_were_rounded_get_no_noise():
    """As a voice's durations. Noise in their sum would change the output's length, and so allow any result."""
    x = parameter(TensorType(F32, (6,)))
    with building():
        shares = ops.softmax(ops.select(ops.iota((6,), 0) < 4, ops.exp(x), -np.inf), axes=[0])
        graph = Graph({"x": x}, {"frames": ops.sum_(ops.ceil(shares * 9), [0]).astype(I32)})
    perturbation = Perturbation(graph, {"x": floats(6)}, default_tolerance([F32]), in_half=False, float_noise=True)
    *_, (leeways, _) = perturbation.leeways(3)
    assert leeways["frames"].low == leeways["frames"].high


@pytest.mark.extended
def test_many_clamped_sizes_in_a_row(tmp_path):
    """Each is a choice within the one before, and a proof doubles in time with each."""
    net = Net()
    x = net.input("x", ["n"])
    for end in range(60, 20, -1):
        x = net.Pad(net.Slice(x, [2], [end]), [0, 1], np.float32(end))
    converted(net, [x], "tosa", tmp_path, max_dims={"n": 64})
