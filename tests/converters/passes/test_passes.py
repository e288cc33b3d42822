import numpy as np
import pytest
from hypothesis import strategies as st

import converters
from converters.ir import Graph, Origin, TensorType, ops, parameter
from converters.ir.builder import building
from converters.ir.types import F32
from converters.passes import PassContext
from converters.passes.legalize import Legality, legalize
from tests.support.checks import assert_like_runtime, codes, onnx_runtime
from tests.support.marks import quick_on
from tests.support.models import Net, floats
from tests.support.properties import given_on_target


def counts_after(report, name):
    return next(stage.op_counts for stage in report.stages if stage.name == name)


def batch_norm(net, x, channels):
    return net.BatchNormalization(x, *(floats(channels, seed=i) for i in range(3)), abs(floats(channels)) + 0.1)


@quick_on("tosa")
def test_batch_norm_folds_into_each_kind_of_layer(target):
    net = Net()
    x = batch_norm(net, net.Conv(net.feed(floats(1, 4, 5, 5)), floats(6, 2, 3, 3), floats(6), group=2), 6)
    x = batch_norm(net, net.ConvTranspose(x, floats(6, 2, 2, 2), group=2), 4)
    assert set(counts_after(assert_like_runtime(net, x, target, 1e-4), "simplify")) == {
        "constant",
        "conv",
        "conv_transpose",
        "transpose",
    }


@quick_on("tosa")
def test_batch_norm_stays_when_the_convolution_has_another_use(target):
    net = Net()
    features = net.Conv(net.feed(floats(1, 2, 4, 4)), floats(3, 2, 1, 1))
    counts = counts_after(assert_like_runtime(net, [features, batch_norm(net, features, 3)], target), "simplify")
    assert (counts["conv"], counts["multiply"]) == (1, 1)


def test_shape_arithmetic_vanishes():
    net = Net()
    x = net.feed(floats(2, 3, 4))
    shape = net.Concat(net.Unsqueeze(net.Gather(net.Shape(x), 0), [0]), [-1], axis=0)
    assert counts_after(assert_like_runtime(net, net.Reshape(x, shape), "tosa"), "import") == {"reshape": 1}


def test_transposes_sink_through_a_whole_block():
    net = Net()
    image = net.feed(floats(1, 4, 6, 6))
    x = net.Add(image, net.Conv(image, floats(4, 4, 1, 1)))
    x = net.Mul(x, net.Sigmoid(net.Conv(net.GlobalAveragePool(x), floats(4, 4, 1, 1))))
    x = net.Concat(x, net.PRelu(x, floats(4, 1, 1)), axis=1)
    x = net.Resize(net.Pad(net.Slice(x, [1], [7], [1]), [0, 0, 1, 1] * 2), "", np.float32([1, 1, 2, 2]), mode="linear")
    x = net.Conv(net.Softmax(x, axis=1), floats(2, 6, 3, 3))
    assert counts_after(assert_like_runtime(net, x, "tosa"), "simplify")["transpose"] == 2


STEPS = [
    lambda net, x, y: net.Add(x, y),
    lambda net, x, y: net.Mul(net.Tanh(x), floats(3, 1, 1)),
    lambda net, x, y: net.Transpose(x, perm=[0, 2, 3, 1]),
    lambda net, x, y: net.Transpose(x, perm=[0, 1, 3, 2]),
    lambda net, x, y: batch_norm(net, net.Conv(x, floats(3, 3, 3, 3) / 5, pads=[1] * 4), 3),
    lambda net, x, y: net.Sub(x, net.ReduceMean(y, [1, 3])),
    lambda net, x, y: net.Slice(net.Concat(x, y, axis=2), [5], [0], [2], [-2]),
    lambda net, x, y: net.MaxPool(net.Relu(x), kernel_shape=[2, 2], pads=[1, 0, 0, 1]),
    lambda net, x, y: net.Softmax(x, axis=1),
    lambda net, x, y: net.Gather(net.Pad(x, [0, 1, 0, 0] * 2), [4, 1, 2], axis=1),
    lambda net, x, y: net.Where(net.Greater(x, floats(3)), x, y),
    lambda net, x, y: net.CumSum(net.Clip(x, np.float32(-1), np.float32(2)), 1),
    lambda net, x, y: net.MatMul(x, net.Tanh(y)),
    lambda net, x, y: net.Reshape(net.Transpose(net.Reshape(x, [9, 3])), [1, 3, 3, 3]),
]


@pytest.mark.extended
@given_on_target(
    st.lists(st.tuples(st.integers(0, len(STEPS) - 1), st.integers(0, 9)), min_size=2, max_size=8), examples=40
)
def test_random_graphs(target, steps):
    net = Net()
    values = [net.feed(floats(1, 3, 3, 3, seed=seed)) for seed in (1, 2)]
    for step, other in steps:
        values.append(STEPS[step](net, values[-1], values[other % len(values)]))
    assert_like_runtime(net, values[:1:-3], target, 1e-4)


def test_the_driver_reports_each_node_once_and_survives_rules_that_undo_each_other():
    legality = Legality("nothing", lambda op: "nothing exists")
    legality.rule(ops.sin)(lambda op: ops.cos(*op.operands))
    legality.rule(ops.cos)(lambda op: ops.sin(*op.operands))
    y = x = parameter(TensorType(F32, (2,)))
    with building() as builder:
        for name in ("a", "b"):
            builder.origins = (Origin(name, "Wave"),)
            y = ops.exp(ops.sin(y))
    legalize(Graph({"x": x}, {"y": y}), context := PassContext(), legality)
    found = context.diagnostics
    assert [(one.node, one.code) for one in found] == [("a", "not_legalizable"), ("b", "not_legalizable")]


def test_narrowing_warns_and_keeps_sentinels_meaningful():
    net = Net()
    x = net.feed(np.int64([-5, 7]), "ids")
    outputs = [
        net.Min(x, np.int64(2**63 - 1)),
        net.Clip(x, np.int64(-(2**63)), np.int64(3)),
        net.Sqrt(net.feed(np.float64([2, 3]))),
    ]
    report = assert_like_runtime(net, outputs, "tosa")
    assert codes(report, "warning") == ["narrowed_type"] * 2
    assert [(x.dtype, x.artifact_dtype) for x in report.inputs] == [
        ("int64", "int32"),
        ("float64", "float32"),
    ]


@pytest.mark.parametrize(
    "build",
    [
        lambda net, x: net.Mul(x, np.int64(2**40), name="hash"),
        lambda net, x: net.Pad(x, [1, 1], np.int64(2**40), name="hash"),
    ],
)
def test_a_constant_that_narrowing_would_change_is_refused(tmp_path, build):
    net = Net()
    model = net.save(tmp_path / "m.onnx", build(net, net.feed(np.int64([1, 2]))))
    assert [(found.node, found.code) for found in converters.convert(model, "tosa", tmp_path).errors] == [
        ("hash", "unsupported_type")
    ]
    converters.convert(model, "stablehlo", tmp_path)
    assert [x.tolist() for x in converters.run(tmp_path, net.feeds).values()] == [
        x.tolist() for x in onnx_runtime(model, net.feeds).values()
    ]


def test_the_report_lists_each_stages_passes():
    net = Net()
    report = assert_like_runtime(net, net.Relu(net.feed(floats(3))), "tosa")
    passes = {stage.name: [one.name for one in stage.passes] for stage in report.stages}
    assert "propagate_layout" in passes["simplify"] and {"narrow_types", "legalize"} <= set(passes["legalize"])


def test_a_factor_is_not_folded_into_float16_weights():
    """The weights differ by one unit in the last place. Times 0.7 and rounded, they would differ by 0.5 or 1."""
    net = Net()
    weights = np.float16([1024, -1025]).reshape(1, 2, 1, 1)
    y = net.Mul(net.Conv(net.feed(np.ones((1, 2, 2, 2), np.float16)), weights), np.float16(0.7))
    assert_like_runtime(net, y, "stablehlo", tolerance=1e-3)


def test_a_batch_norm_on_flattened_tokens_is_folded_into_their_dense_layer():
    net, statistics = Net(), [np.abs(floats(6, seed=n)) + np.float32(0.5) for n in range(4)]
    rows = net.Reshape(net.MatMul(net.feed(floats(2, 5, 4)), floats(4, 6)), [10, 6])
    report = assert_like_runtime(net, net.Reshape(net.BatchNormalization(rows, *statistics), [2, 5, 6]), "tosa")
    assert "tosa.mul" not in next(stage for stage in report.stages if stage.name == "emit").op_counts
