import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from converters.importers.formats import open_source
from converters.ir import Graph, Module, TensorType, constant, ops, parameter
from converters.ir.builder import building
from converters.ir.interpreter import interpret
from converters.ir.ops.scatters import _scatter_by_sorting
from converters.ir.printer import print_graph
from converters.ir.types import F32, I32, TypeRuleError
from converters.passes import PassContext
from converters.passes.propagate_layout import propagate_layout
from converters.targets import find_target
from tests.support.checks import assert_same, onnx_runtime
from tests.support.models import floats


def test_known_operands_fold_and_equal_ops_are_shared():
    x = parameter(TensorType(F32, (2,)))
    with building():
        scale = ops.exp(constant([0, 0], F32)) * 3
        ops.log(x)  # Dead.
        graph = Graph({"x": x}, {"y": ops.tanh(x * scale) + ops.tanh(x * constant([3, 3], F32))})
    assert graph.op_counts() == {"add": 1, "constant": 1, "multiply": 1, "tanh": 1}


def test_weights_are_not_copied_and_not_printed():
    weights = floats(64, 32)
    x = parameter(TensorType(F32, (1, 32)))
    product = ops.matmul(x, constant(weights).transpose((1, 0)))
    assert np.shares_memory(product.operands[1].array, weights)
    assert print_graph(Graph({"x": x}, {'a"\n': product})).splitlines() == [
        "graph {",
        '  %in0: f32[1,32] = input "x"',
        "  %0: f32[32,64] = constant(data=<2048 values>)",
        "  %1: f32[1,64] = matmul(%in0, %0, zeros=[0,0])",
        '  output "a\\"\\n" = %1',
        "}",
    ]


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x + x.astype(I32),
        lambda x: x.reshape((4,)),
        lambda x: ops.matmul(x, x),
        lambda x: x & x,
        lambda x: x.astype(I32) * 0.5,
    ],
)
def test_type_rules_refuse(build):
    with pytest.raises(TypeRuleError):
        build(parameter(TensorType(F32, (2, 3))))


@given(st.slices(5), st.slices(7))
def test_slicing_is_numpys(rows, columns):
    x, data = parameter(TensorType(F32, (5, 7))), floats(5, 7)
    np.testing.assert_array_equal(
        interpret(Graph({"x": x}, {"y": x[rows, columns]}), {"x": data})["y"], data[rows, columns]
    )


def test_a_long_chain_needs_no_recursion():
    y = x = parameter(TensorType(F32, ()))
    for _ in range(5000):
        y = y + 1
    assert interpret(propagate_layout(Graph({"x": x}, {"y": y})), {"x": np.float32(1)})["y"] == 5001


def test_the_interpreter_runs_every_stage(depthwise_network, target):
    feeds = {"image": floats(1, 3, 96, 96)}
    expected = onnx_runtime(depthwise_network, feeds)
    graph, _ = open_source(depthwise_network).import_graph({"image": TensorType(F32, (1, 3, 96, 96))})
    compiler = find_target(target).compiler(find_target(target).parse_options({}))
    assert_same(interpret(graph, feeds), expected)
    module = Module.of(graph)
    for stage in compiler.stages(graph):
        for one in stage.passes:
            module = one.run(module, PassContext())
        assert_same(interpret(module.main, feeds), expected)


def test_the_interpreter_runs_nested_loops():
    """Sums i × j over j < i < n, with a factor that doesn't change."""
    n, zero = parameter(TensorType(np.dtype(np.int32), ())), constant(np.int32(0))

    def outer(state):
        i, total = state
        inner = ops.while_loop([zero, total], lambda s: s[0] < i, lambda s: [s[0] + 1, s[1] + i * s[0] * (n + 1)])
        return [i + 1, inner[1]]

    with building():
        graph = Graph({"n": n}, {"total": ops.while_loop([zero, zero], lambda s: s[0] < n, outer)[1]})
    for count in (0, 1, 6):
        expected = sum(i * j * (count + 1) for i in range(count) for j in range(i))
        assert interpret(graph, {"n": np.int32(count)})["total"] == expected


@given(st.integers(1, 40), st.integers(1, 9), st.sampled_from([None, "sum", "max"]), st.integers(0, 99))
def test_each_way_to_scatter_without_the_op(count, rows, kind, seed):
    random = np.random.default_rng(seed)
    x, updates = (random.integers(-9, 9, (length, 2), np.int32) for length in (rows, count))
    indices, expected = random.integers(-1, rows + 1, count, np.int32), x.copy()
    for row, update in zip(indices, updates, strict=True):
        if 0 <= row < rows:
            expected[row] = {None: update, "sum": expected[row] + update, "max": np.maximum(expected[row], update)}[
                kind
            ]
    places = parameter(constant(indices).type)
    for formula, given_places in [
        (ops.scatter.decompose, constant(indices)),
        (ops.scatter.decompose, places),
        (_scatter_by_sorting, places),
    ]:
        graph = Graph({"i": places}, {"y": formula(constant(x), given_places, constant(updates), kind=kind)})
        np.testing.assert_array_equal(interpret(graph, {"i": indices})["y"], expected)
