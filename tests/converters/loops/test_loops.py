import itertools
import math
import re
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import converters
from converters.ir import Graph, TensorType, constant, ops, parameter
from converters.ir.types import F32
from converters.loops.index import Index, Variable, flatten, unflatten
from converters.loops.lowering import lower_to_loops
from converters.loops.passes.memory import place_workspace
from converters.loops.passes.vector_loops import split_vector_loops
from converters.loops.passes.widen_loads import widen_loads
from converters.targets.adreno import compiler as adreno
from tests.support.checks import assert_like_runtime, assert_verified
from tests.support.models import Net, floats


def evaluate(index, values):
    """As C would: every division must have a dividend that isn't negative."""
    total = index.offset
    for term, factor in index.terms:
        if isinstance(term, Variable):
            total += factor * values[term.name]
        else:
            dividend = evaluate(term.dividend, values)
            assert dividend >= 0
            total += factor * divmod(dividend, term.divisor)[term.operator == "%"]
    assert index.low <= total <= index.high
    return total


@settings(max_examples=300)
@given(st.integers(-12, 12), st.integers(-12, 12), st.integers(-20, 20), st.integers(1, 8), st.integers(1, 5))
def test_index_division_is_pythons(a, b, offset, divisor, again):
    index = Index.of(Variable("i", 0, 3)) * a + Index.of(Variable("j", 0, 4)) * b + offset
    quotient, remainder = divmod(index, divisor)
    for i, j in itertools.product(range(4), range(5)):
        want = divmod(a * i + b * j + offset, divisor)
        assert [evaluate(x, {"i": i, "j": j}) for x in (quotient, remainder, quotient // again)] == [
            *want,
            want[0] // again,
        ]


def test_a_reshape_that_only_merges_axes_needs_no_division():
    position = [Index.of(Variable(name, 0, size - 1)) for name, size in zip("ijk", (2, 3, 4), strict=True)]
    assert list(map(str, unflatten(flatten(position, (2, 3, 4)), (6, 4)))) == ["i * 3 + j", "k"]


def test_elementwise_and_index_only_ops_fuse_into_one_nest():
    net = Net()
    x = net.LeakyRelu(net.MatMul(net.feed(floats(4, 6)), floats(6, 8)))
    x = net.Pad(
        net.Slice(net.Transpose(net.Reshape(net.Mul(x, net.Sigmoid(x)), [2, 16])), [1], [15], [0], [3]), [1, 0, 0, 2]
    )
    assert len(assert_like_runtime(net, x, "hexagon").kernels) == 1


def test_max_pool_clamps_its_window_and_copies_nothing(tmp_path):
    net = Net()
    model = net.save(
        tmp_path / "m.onnx",
        net.MaxPool(net.input("x", [1, 1, 9, 9]), kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
    )
    report = converters.convert(model, "hexagon", tmp_path)
    text = (tmp_path / next(stage.ir for stage in report.stages if stage.name == "loops")).read_text()
    assert "workspace 0 bytes" in text and "if (" not in text
    assert len(re.findall(r"for reduction k\d in maximum\(.*\) \.\. minimum\(", text)) == 2


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 20)), min_size=1, max_size=20))
def test_live_buffers_never_overlap(layers):
    values = [parameter(TensorType(F32, (3, 5)))]
    for width, other in layers:
        joined = ops.concat(values[-1], values[other % len(values)], axis=1)
        values.append(ops.matmul(joined, constant(floats(joined.shape[1], width))))
    program = place_workspace(lower_to_loops(Graph({"x": values[0]}, {"y": values[-1]})), 16)
    spans = {x: [i for i, step in enumerate(program.steps) if x in step.buffers] for x in program.buffers("workspace")}
    assert all(
        program.places[x] % 16 == 0 and program.places[x] + x.type.nbytes <= program.workspace_bytes for x in spans
    )
    for a, b in itertools.combinations(spans, 2):
        if spans[a][0] <= spans[b][-1] and spans[b][0] <= spans[a][-1]:
            assert (
                program.places[a] + a.type.nbytes <= program.places[b]
                or program.places[b] + b.type.nbytes <= program.places[a]
            )


def test_memory_is_reused():
    y = x = parameter(TensorType(F32, (8, 8)))
    for _ in range(30):
        y = ops.matmul(y, constant(np.eye(8, dtype=F32)))
    program = place_workspace(lower_to_loops(Graph({"x": x}, {"y": y})), 128)
    assert program.workspace_bytes == 2 * 4 * math.prod(x.shape)


def test_a_long_chain_stays_within_the_recursion_limit():
    y = x = parameter(TensorType(F32, (2,)))
    for _ in range(3000):
        y = ops.tanh(y) + y
    assert 1 < len(lower_to_loops(Graph({"x": x}, {"y": y})).steps) < 3000 / 10


@pytest.mark.parametrize("lanes", [2, 8, 16])
@pytest.mark.parametrize("width", [32, 21])
def test_the_vector_passes_take_any_lane_count(monkeypatch, tmp_path, lanes, width):
    usual = adreno._loop_passes

    def with_other_lanes(device):
        passes = {one.func: one for one in usual(device)}
        passes[split_vector_loops] = partial(split_vector_loops, lanes_for=lambda step, length: lanes)
        passes[widen_loads] = partial(passes[widen_loads], lanes=lanes)
        return list(passes.values())

    monkeypatch.setattr(adreno, "_loop_passes", with_other_lanes)
    net = Net()
    y = net.Mul(net.Tanh(net.feed(floats(16, width))), net.feed(floats(16, 1)))
    assert_verified(converters.convert(net.save(tmp_path / "m.onnx", y), "adreno", tmp_path))
    kernels = (tmp_path / "kernels.cl").read_text()
    assert f"float{lanes} " in kernels or width % lanes
