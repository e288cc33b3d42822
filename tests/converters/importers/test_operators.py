"""Semantics that the onnx package's own cases don't reach, against ONNX Runtime."""

import math

import numpy as np
import onnx
import pytest
from hypothesis import strategies as st
from onnx import AttributeProto, helper

from tests.support.checks import ALL_TARGETS, assert_like_runtime, assert_same, convert_and_run, onnx_runtime
from tests.support.models import Net, floats, integers
from tests.support.properties import given_on_target

SPECIAL = np.float32([0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-6, -1e-6, 30, -30, np.inf, -np.inf, np.nan])

BY_OPSET = {
    "softmax of a matrix": (11, lambda net, x: [net.Softmax(x), net.LogSoftmax(x, axis=2), net.Hardmax(x)]),
    "softmax of an axis": (
        13,
        lambda net, x: [net.Softmax(x), net.LogSoftmax(x, axis=1), net.Hardmax(x, axis=1)],
    ),
    "attributes": (
        7,
        lambda net, x: [
            net.Clip(x, min=-0.5),
            net.Pad(x, pads=[0, 0, 1, 2] * 2, value=3.0),
            net.Slice(x, starts=[1], ends=[99], axes=[2]),
        ],
    ),
    "axes as attributes": (
        11,
        lambda net, x: [
            net.ReduceSum(x, axes=[-1, 1]),
            net.Squeeze(net.Unsqueeze(x, axes=[-1, 0]), axes=[0]),
            *net.Split(x, split=[1, 2], axis=1, outputs=2),
        ],
    ),
    "axes as inputs": (
        18,
        lambda net, x: [
            net.ReduceMean(x, [0, 2], keepdims=0),
            net.ReduceSum(x, noop_with_empty_axes=1),
            *net.Split(x, num_outputs=2, axis=3, outputs=2),
        ],
    ),
    "upsample": (
        7,
        lambda net, x: [
            net.Upsample(x, scales=[1.0, 1.0, 2.0, 1.5]),
            net.Upsample(x, scales=[1.0, 1.0, 2.0, 3.0], mode="linear"),
        ],
    ),
    "old resize": (10, lambda net, x: [net.Resize(x, np.float32([1, 1, 0.6, 1.7]))]),
    "backward slices": (
        13,
        lambda net, x: [
            net.Slice(x, [-1, -99], [-(2**63), -99], [3, 2], [-2, -1]),
            net.Slice(x, [1], [2**63 - 1], [3], [3]),
        ],
    ),
    "negative pads": (
        19,
        lambda net, x: [
            net.Pad(x, [0, 0, -1, 2, 0, 1, 1, -2]),
            net.Pad(x, [0, 0, 2, 1, 0, 0, 1, 3], mode="reflect"),
        ],
    ),
    "function bodies": (21, lambda net, x: [net.Mish(x), net.Shrink(x), net.MeanVarianceNormalization(x)]),
}


@pytest.mark.parametrize("name", BY_OPSET)
def test_each_opset_has_its_own_semantics(target, name):
    opset, build = BY_OPSET[name]
    net = Net(opset)
    assert_like_runtime(net, build(net, net.feed(floats(2, 3, 4, 5))), target)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_keeps_ties_in_order(target, largest):
    net = Net()
    tied, whole = net.feed(np.round(floats(3, 11, 2) * 2)), net.feed(np.array([5, -(2**31), 5, 2**31 - 1, 0], np.int32))
    outputs = [
        *net.TopK(tied, [7], axis=-2, largest=largest, outputs=2),
        *net.TopK(whole, [5], largest=largest, outputs=2),
    ]
    assert_like_runtime(net, outputs, target)


def test_top_k_takes_nan_for_the_largest(target):
    net = Net()
    values, positions = net.TopK(net.feed(np.array([1, np.nan, np.inf, -0.0, 0, np.nan], np.float32)), [5], outputs=2)
    _, actual = convert_and_run(net.model(values, positions), net.feeds, target, verify=False)
    assert actual[positions].tolist() == [1, 5, 2, 0, 3]


def test_every_opset_is_read(target):
    for opset in range(7, onnx.defs.onnx_opset_version() + 1):
        net = Net(opset)
        assert_like_runtime(
            net, net.Softmax(net.Conv(net.feed(floats(1, 2, 3, 3)), floats(2, 2, 2, 2))), target, verify=False
        )


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_special_values(target):
    net = Net()
    x = net.feed(SPECIAL)
    names = [
        "Abs",
        "Atan",
        "Ceil",
        "Erf",
        "Exp",
        "Floor",
        "IsInf",
        "IsNaN",
        "Log",
        "Reciprocal",
        "Round",
        "Sigmoid",
        "Softplus",
        "Sqrt",
        "Tanh",
    ]
    grid = net.feed(SPECIAL[:, None])
    pairs = [getattr(net, name)(grid, x) for name in ("Max", "Min", "Equal", "Less", "GreaterOrEqual")]
    pairs += [net.Where(compare(grid, x), grid, x) for compare in (net.Greater, net.LessOrEqual)]
    assert_like_runtime(net, [*(getattr(net, name)(x) for name in names), *pairs], target, may_show_little=True)


def test_pow_outside_tosas_domain(target):
    net = Net()
    base = net.feed(np.float32([-2, -1, -0.5, 0, 0.5, 1, 2, np.inf, np.nan])[:, None])
    assert_like_runtime(
        net,
        [net.Pow(base, net.feed(np.float32([-3, -2, 0, 0.7, 1, 4, 5]))), net.Pow(base, np.float32(4))],
        target,
    )


def test_whole_quotients_and_roots_stay_whole(target):
    net, numbers = Net(), np.arange(1, 400, dtype=np.float32)
    quotient = net.Div(net.feed(numbers[:, None] * np.float32([*range(1, 9), 5001])), net.feed(numbers[:, None]))
    outputs = [net.Floor(quotient), net.Cast(quotient, to=6), net.Ceil(net.Sqrt(net.feed(numbers**2)))]
    assert_like_runtime(net, outputs, target, tolerance=0)


def test_quotients_near_a_whole_number_round_as_a_true_division_does(target):
    net, divisors = Net(), abs(floats(2000)) + np.float32(0.1)
    halves = net.feed(divisors * np.arange(2000, dtype=np.float32) / 2)
    quotient = net.Div(halves, net.feed(divisors))
    special = net.Div(net.feed(SPECIAL[:, None]), net.feed(SPECIAL))
    assert_like_runtime(net, [net.Floor(quotient), net.Round(quotient), net.Ceil(special)], target, tolerance=0)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32"])
def test_integer_arithmetic_over_the_whole_range(target, dtype):
    net = Net()
    divisors = integers(dtype, 64, seed=1) >> np.arange(64, dtype=dtype) % (8 * np.dtype(dtype).itemsize - 1)
    a, b = (
        net.feed(integers(dtype, 64)),
        net.feed(np.where(np.isin(divisors, (0, -1)), 3, divisors).astype(dtype)),
    )
    outputs = [getattr(net, name)(a, b) for name in ("Div", "Mod", "Greater", "Equal", "BitwiseXor")]
    outputs += [
        net.Mod(a, b, fmod=1),
        net.Cast(a, to=1),
        net.Cast(a, to=2),
        net.Cast(a, to=9),
        net.Concat(a, b, axis=0),
    ]
    assert_like_runtime(net, outputs, target, tolerance=2e-7)


def test_ties_and_negative_indices(target):
    net = Net()
    x, indices = net.feed(np.round(floats(3, 7))), net.feed(np.int64([[-1, 0], [-7, 6], [2, -3]]))
    outputs = [
        getattr(net, name)(x, axis=1, select_last_index=last) for name in ("ArgMax", "ArgMin") for last in (0, 1)
    ]
    assert_like_runtime(net, [*outputs, net.Gather(x, indices, axis=1), net.GatherElements(x, indices, axis=1)], target)


def test_ranks_past_tosas_level_inside_a_model(target):
    net = Net()
    x = net.Reshape(net.feed(floats(8, 24)), [2, 2, 2, 2, 2, 2, 3])
    x = net.Add(net.Transpose(x, perm=[6, 0, 5, 1, 4, 2, 3]), floats(3, 1, 2, 1, 2, 1, 2))
    x = net.Pad(net.Slice(net.Concat(x, net.Tanh(x), axis=3), [3], [0], [3], [-2]), [0, 1] + [0] * 12)
    assert_like_runtime(net, [net.Flatten(net.ReduceMax(x, [0, 5])), net.Flatten(net.ArgMax(x, axis=2))], target)


@given_on_target(
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]),
    st.sampled_from(["linear", "cubic", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    st.tuples(st.integers(1, 12), st.integers(1, 12)),
)
def test_resize(target, coordinates, mode, sizes):
    net = Net()
    modes = {"mode": mode} if mode in ("linear", "cubic") else {"nearest_mode": mode}
    y = net.Resize(
        net.feed(floats(1, 2, 4, 6)),
        "",
        "",
        [1, 2, *sizes],
        coordinate_transformation_mode=coordinates,
        **modes,
    )
    assert_like_runtime(net, y, target)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,jk,kl", [(2, 3, 4), (4, 5), (5, 2)]),
        ("iij->j", [(3, 3, 2)]),
    ],
)
def test_einsum(target, equation, shapes):
    net = Net()
    assert_like_runtime(net, net.Einsum(*(net.feed(floats(*shape)) for shape in shapes), equation=equation), target)


def test_functions_are_inlined_with_their_attributes(target):
    net, opsets = Net(), [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    leak = helper.make_node("LeakyRelu", ["a"], ["b"])
    leak.attribute.append(AttributeProto(name="alpha", ref_attr_name="slope", type=AttributeProto.FLOAT))
    inner = helper.make_function(
        "local", "Leak", ["a"], ["b"], [leak], opsets, attribute_protos=[helper.make_attribute("slope", 0.3)]
    )
    body = [
        helper.make_node("Leak", ["a"], ["t"], domain="local", slope=0.5),
        helper.make_node("Mul", ["t", "a"], ["b"]),
    ]
    net.functions = [inner, helper.make_function("local", "Block", ["a"], ["b"], body, opsets)]
    x = net.feed(floats(8))
    assert_like_runtime(
        net,
        [(net.Block(x, domain="local"), "float32", [8]), (net.Leak(x, domain="local"), "float32", [8])],
        target,
    )


@pytest.mark.parametrize("condition", [True, False])
def test_if(target, condition):
    def branch(op):
        return helper.make_graph(
            [helper.make_node(op, ["x"], [op])], op, [], [helper.make_tensor_value_info(op, 1, [4])]
        )

    net = Net()
    net.feed(floats(4), "x")
    conditions = net.feed(np.array(condition)), np.array(condition)
    assert_like_runtime(
        net, [net.If(c, then_branch=branch("Neg"), else_branch=branch("Exp")) for c in conditions], target
    )


def test_old_files_with_unsorted_nodes_and_weights_as_inputs(target):
    net = Net(9)
    model = net.model(net.Relu(net.Mul(net.feed(floats(3)), floats(3, seed=1))))
    expected = onnx_runtime(model, net.feeds)
    model.graph.node.reverse()
    model.graph.input.append(helper.make_tensor_value_info("w0", 1, [3]))
    assert_same(convert_and_run(model, net.feeds, target)[1], expected)


def test_erf_is_accurate_bounded_and_exactly_one_far_out(target):
    net = Net()
    x = np.float32([*np.linspace(-6, 6, 20_001), 1e-30, -1e-7, 1e30, np.inf, -np.inf, np.nan])
    (got,) = convert_and_run(net.model(net.Erf(net.feed(x))), net.feeds, target, verify=False)[1].values()
    np.testing.assert_allclose(got, list(map(math.erf, x)), rtol=5e-7)
    assert np.nanmax(np.abs(got)) == 1 and (got == np.sign(x))[np.abs(x) > 4].all()
