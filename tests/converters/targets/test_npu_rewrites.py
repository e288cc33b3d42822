"""Each rewrite for NPUs keeps a graph's results exactly. NumPy, or the graph as it was, gives the expected values."""

import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from converters.ir import Graph, TensorType, constant, ops, parameter
from converters.ir.builder import building
from converters.ir.interpreter import interpret
from converters.ir.types import I8, I16, I32, I64
from converters.passes import Declined, PassContext
from converters.passes.legalize import legalize
from converters.passes.permutations import merge_permutations
from converters.passes.quantized_lowering.fixed_point import multiplier_and_shift, widened
from converters.passes.quantized_lowering.tables import approximated
from converters.passes.whole_layers import raise_written_out_layers
from converters.targets.tosa.npu.arithmetic import fold_rescales
from converters.targets.tosa.npu.booleans import without_booleans
from converters.targets.tosa.npu.chips import Chip
from converters.targets.tosa.npu.convolutions import rewrite_convolutions
from converters.targets.tosa.npu.reductions import lay_out_reductions
from converters.targets.tosa.npu.transposes import split_transposes
from tests.support.models import floats, integers
from tests.support.vela import U55, U85

CHIPS, SEEDS = st.sampled_from([Chip(U55), Chip(U85)]), st.integers(0, 1000)
MANY = settings(max_examples=6 * settings.default.max_examples)


def graph_of(function, *arrays):
    inputs = {f"x{n}": parameter(TensorType(x.dtype, x.shape)) for n, x in enumerate(arrays)}
    with building():
        return Graph(inputs, {"y": function(*inputs.values())})


def result_of(graph, *arrays):
    return interpret(graph, dict(zip(graph.inputs, arrays, strict=True)))["y"]


def legal_on(chip, graph):
    context = PassContext()
    graph = legalize(lay_out_reductions(without_booleans(graph) if chip.is_u55 else graph), context, chip.legality)
    assert context.errors == []
    return fold_rescales(split_transposes(merge_permutations(graph)))


def assert_same_on(chip, function, *arrays):
    legal = legal_on(chip, graph := graph_of(function, *arrays))
    np.testing.assert_array_equal(result_of(legal, *arrays), result_of(graph, *arrays), strict=True)
    return legal


@MANY
@given(CHIPS, SEEDS, st.integers(1, 3), st.sampled_from([I8, I16]), st.booleans(), st.sampled_from([1, 1, 2, 6]))
def test_convolutions(chip, seed, rank, dtype, is_transposed, groups):
    random = np.random.default_rng(seed)
    sizes, strides = (tuple(random.integers(1, most + 1, rank).tolist()) for most in (4, random.choice([1, 2, 5])))
    dilations = (1,) * rank if is_transposed else tuple(random.integers(1, random.choice([2, 8]), rank).tolist())
    reach = [(size - 1) * gap for size, gap in zip(sizes, dilations, strict=True)]
    pads = tuple(tuple(random.integers(0, n + 1, 2).tolist()) for n in reach)
    window, zeros = ops.Window(sizes, strides, dilations, pads), (-7, 3) if dtype == I8 else (0, 0)
    channels = 6 if groups > 1 or rank == 3 else random.choice([6, 96])
    x = integers(
        dtype, random.integers(1, 3), *(n + random.integers(1, 8 // rank + 2) for n in reach), channels, seed=seed
    )
    assume(x.size < 50_000)
    weights, bias = integers(I8, 12, *sizes, channels // groups), np.arange(12, dtype=I32 if dtype == I8 else I64) * 99
    factors = multiplier_and_shift(np.linspace(1, 2, 12) / 200 / math.sqrt(weights[0].size))

    def layer(x):
        product = ops.conv_transpose if is_transposed else ops.conv
        sums = product(x, constant(weights), constant(bias), window=window, groups=groups, zeros=zeros)
        return ops.clip(ops.rescale(sums, *map(constant, factors), dtype=dtype), -100)

    rewritten = rewrite_convolutions(graph := graph_of(layer, x), chip)
    np.testing.assert_array_equal(result_of(rewritten, x), result_of(graph, x), strict=True)
    for op in (op for op in rewritten.ops if op.prim is ops.conv):
        assert op.rank == 4 and max(op.attrs["window"].dilations) <= 2
        assert max(op.attrs["window"].strides) <= 3 or not chip.is_u55


@MANY
@given(SEEDS, st.lists(st.sampled_from([1, 2, 2, 3, 4, 6]), min_size=2, max_size=6), st.integers(1, 4))
def test_chains_of_transposes(seed, sizes, length):
    random, x = np.random.default_rng(seed), np.arange(math.prod(sizes), dtype=I32)
    steps = []
    for _ in range(length):
        shape = random.permutation(sizes).tolist()
        shape[:2] = [shape[0] * shape[1]] if len(shape) > 2 and random.random() < 0.4 else shape[:2]
        steps.append((shape, random.permutation(len(shape)).tolist(), random.random() < 0.3))

    def chain(x):
        for shape, perm, adds in steps:
            x = x.reshape(shape).transpose(perm) + int(adds)
        return x[(slice(None),) * (seed % len(x.shape)) + (slice(-1, None),)]

    merged = merge_permutations(graph_of(chain, x))
    for graph in (merged, split_transposes(merged)):
        np.testing.assert_array_equal(result_of(graph, x), chain(x), strict=True)
    assert all(op.rank <= 4 for op in graph.ops if op.prim is ops.transpose)


def test_a_window_and_its_reverse_cancel():
    def there_and_back(x):
        windows = x.reshape((1, 2, 7, 2, 7, 8)).transpose((0, 1, 3, 2, 4, 5)).reshape((4, 49, 8))
        return ops.tanh(windows).reshape((1, 2, 2, 7, 7, 8)).transpose((0, 1, 3, 2, 4, 5)).reshape((1, 14, 14, 8))

    assert "transpose" not in merge_permutations(graph_of(there_and_back, floats(1, 14, 14, 8))).op_counts()


@MANY
@given(CHIPS, SEEDS, st.sampled_from([I8, I16]), st.sampled_from(["sum", "max", "min"]), st.integers(1, 5))
def test_reductions(chip, seed, dtype, kind, rank):
    random = np.random.default_rng(seed)
    shape = [1, 20, 12, 24] if rank == 4 else random.choice([1, 3, 9], rank)
    axes = sorted(random.choice(rank, random.integers(1, rank + 1), replace=False).tolist())
    x = integers(dtype, *shape, seed=seed)
    wide = (lambda x: widened(x, -5 * (dtype == I8))) if kind == "sum" else (lambda x: x)
    assert_same_on(chip, lambda x: ops.reduce(wide(x), kind=kind, axes=axes), x)


@MANY
@given(
    CHIPS, SEEDS, st.sampled_from([I8, I16, I32]), st.sampled_from(["shift", "enlarge", "reflect", "random", "step"])
)
def test_gathers_with_known_indices_become_slices(chip, seed, dtype, pattern):
    random, line = np.random.default_rng(seed), np.arange(12)
    indices = {
        "shift": np.roll(line, seed),
        "enlarge": (np.arange(36) + seed % 3 - 1) // 3,
        "reflect": np.pad(line, 4, "reflect"),
        "random": random.integers(-2, 14, (3, 5)),
        "step": line[seed % 2 :: seed % 5 + 2],
    }[pattern]
    x = integers(dtype, 1, 12, 12, 12, seed=seed)
    legal = assert_same_on(chip, lambda x: ops.gather(x, constant(indices, I32), axis=1 + seed % 3), x)
    assert "tosa_gather" not in legal.op_counts()


@given(SEEDS, st.sampled_from([I8, I16, I32]), st.sampled_from([1, 2, 100, 256]))
def test_gathers_from_a_small_constant_become_tables(seed, dtype, length):
    table, indices = integers(dtype, length, seed=seed), np.arange(-3, 300, dtype=I32)
    assert_same_on(Chip(U55), lambda x: ops.gather(constant(table), x, axis=0), indices)


EDGES = np.int32([-(2**31), -(2**31) + 1, -(2**30), -3, -1, 0, 1, 2, 255, 256, 2**30, 2**31 - 2, 2**31 - 1])


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: ops.select(a > b, a, b),
        lambda a, b: ((a >= b) ^ ops.equal(a, 1) | ~(b < 0) & a.astype(np.dtype(bool))).astype(I8),
        lambda a, b: ops.max_(ops.equal(a, b + 0), [1]).astype(I32),
        lambda a, b: a >> ops.clip(b, 0, 31),
        lambda a, b: (a & 255) + ~ops.clip(b, -9, 9),
    ],
)
def test_what_a_u55_lacks_is_computed_without_overflow(function):
    arrays = EDGES[:, None], EDGES[None]
    legal = assert_same_on(Chip(U55), function, *arrays)
    for op in (
        op for op in legal.ops if op.prim in (ops.add, ops.subtract)
    ):  # TOSA leaves a wrapped sum unpredictable.
        a, b = (result_of(Graph(legal.inputs, {"y": x}), *arrays).astype(I64) for x in op.operands)
        assert np.abs(op.prim.numpy(a, b) + 0.5).max() < 2**31


@pytest.mark.parametrize("width", [4, 30, 400])
def test_an_interpolated_table_is_within_a_step_on_every_input(width):
    x = np.arange(-(2**15), 2**15).astype(I16)
    reals = x * (width / 2**15)
    table = np.rint(reals / (1 + np.exp(-reals)) * (32767 / width)).astype(I16)
    assert np.abs(result_of(graph_of(lambda x: approximated(x, table), x), x).astype(int) - table).max() <= 1


def test_a_step_function_is_not_interpolated():
    with pytest.raises(Declined):
        approximated(parameter(TensorType(I16, (4,))), (np.arange(2**16) > 999).astype(I8))


@pytest.mark.parametrize(
    ("layer", "written_out"),
    [
        ("prelu", lambda x: ops.select(x >= 0, x, x * constant(floats(6)))),
        ("prelu", lambda x: ops.select(x < 0, constant(floats(6)) * x, x)),
        ("resize_nearest", lambda x: ops.gather(x, constant(np.arange(10) * 4 // 10, I32), axis=1)),
        (
            "resize_nearest",
            lambda x: ops.broadcast(x.reshape((1, 4, 1, 5, 1, 6)), shape=(1, 4, 2, 5, 3, 6)).reshape((1, 8, 15, 6)),
        ),
        (None, lambda x: ops.broadcast(x.reshape((1, 1, 4, 1, 5, 6)), shape=(1, 2, 4, 3, 5, 6)).reshape((1, 8, 15, 6))),
        (None, lambda x: ops.select(x < 0, x, x * constant(floats(6)))),
    ],
)
def test_written_out_layers_are_raised(layer, written_out):
    raised = raise_written_out_layers(graph := graph_of(written_out, x := floats(1, 4, 5, 6)))
    assert {"prelu", "resize_nearest"} & set(raised.op_counts()) == {layer} - {None}
    np.testing.assert_array_equal(result_of(raised, x), result_of(graph, x), strict=True)
