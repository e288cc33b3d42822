"""Tells data from bookkeeping. Masks, counts, indices and shapes get their range from the graph, never from samples.

Samples may hold only short sentences, or none with padding, and a count that was calibrated on them would saturate.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from converters.engines.reference import Arrays
from converters.ir import Graph, Trait, Value, ops
from converters.ir.builder import DIMENSIONS
from converters.ir.symbols import LARGEST, Dim, most_of, product_of
from converters.ir.types import BOOL, F32, F64, compact, is_float, is_integer
from converters.passes.quantized_lowering.sink import data_operands, keeps_values
from converters.passes.value_ranges import UNBOUNDED, Range, hull

_AT_CORNERS = (ops.add, ops.subtract, ops.multiply, ops.divide, ops.maximum, ops.minimum)
_WITHIN_ONE = (ops.sin, ops.cos, ops.tanh, ops.sigmoid, ops.erf)
_POINTS = 1025
_SENTINEL = 1e4


def _of_input(x: Value, name: str, samples: Sequence[Arrays]) -> Range | None:
    """Bounds an input that is not data. Zeros and ones are a mask, but zeros alone more likely an empty state.

    Integers of 8 or 16 bits are pixels or audio, and so are data.
    """
    is_binary = all((((array := one[name]) == 0) | (array == 1)).all() for one in samples)
    if is_binary and (not is_float(x.dtype) or any(one[name].any() for one in samples)):
        return Range(0, 1)
    return UNBOUNDED if is_integer(x.dtype) and x.dtype.itemsize > 2 else None


def _of_elementwise(op: Value, ranges: list[Range]) -> Range:
    if op.prim is ops.select:
        return hull(ranges[1:])
    if op.prim is ops.convert:
        return ranges[0]
    if op.prim in _WITHIN_ONE:
        return Range(-1, 1)
    if op.prim is ops.clamp:
        return Range(*(min(max(end, op.attrs["low"]), op.attrs["high"]) for end in ranges[0]))
    if not all(one.is_finite for one in ranges) or op.prim.numpy is None:
        return UNBOUNDED
    if op.prim in (ops.divide, ops.reciprocal) and ranges[-1].low <= 0 <= ranges[-1].high:
        return UNBOUNDED
    with np.errstate(all="ignore"):
        if op.prim in _AT_CORNERS:
            values = op.prim.numpy(*np.array(list(itertools.product(*ranges)), F64).T)
        elif len(ranges) == 1 and is_float(op.dtype):
            values = op.prim.numpy(np.linspace(*ranges[0], _POINTS), **op.attrs)
        else:
            return UNBOUNDED
    return _exact_range(values)


def _exact_range(values: object) -> Range:
    array = np.asarray(values, F64)
    return UNBOUNDED if np.isnan(array).any() or not array.size else Range(float(array.min()), float(array.max()))


def _least_of(size: Dim) -> int:
    return -most_of(-size)


def _of_op(op: Value, bounds: Mapping[Value, Range]) -> Range | None:
    if op.is_constant:
        data = compact(op.array)
        return _exact_range([data.min(), data.max()] if data.size else [])
    if op.dtype == BOOL:
        return Range(0, 1)
    if op.prim in (DIMENSIONS, ops.open_iota):
        return Range(min(0, *map(_least_of, sizes := op.attrs.get("sizes", op.shape))), max(map(most_of, sizes)))
    is_table = op.prim is ops.gather and op.operands[0].is_constant
    numbers = op.operands[1:] if op.prim is ops.select else data_operands(op)
    if op.regions or op.prim is ops.get_result or is_table or ops.multiply_adds(op) is not None:
        return UNBOUNDED if is_integer(op.dtype) else None
    if any(x not in bounds for x in numbers):
        is_still_data = is_float(op.dtype) or all(not is_float(x.dtype) for x in numbers)
        return None if is_still_data else UNBOUNDED
    if Trait.ELEMENTWISE in op.prim.traits:
        return _of_elementwise(op, [bounds.get(x, UNBOUNDED) for x in op.operands])
    ranges = [bounds[x] for x in numbers]
    if keeps_values(op) or op.prim in (ops.mean, ops.average_pool):
        return hull([*ranges, Range(*[op.attrs["value"]] * 2)] if op.prim is ops.pad else ranges)
    if op.prim in (ops.reduce, ops.cumulative) and op.attrs["kind"] == "sum":
        axes = op.attrs["axes"] if op.prim is ops.reduce else [op.attrs["axis"]]
        count = product_of(op.operands[0].shape[axis] for axis in axes)
        return UNBOUNDED if most_of(count) >= LARGEST else hull([ranges[0], ranges[0].times(most_of(count))])
    return UNBOUNDED


def bookkeeping(
    graph: Graph, samples: Sequence[Arrays], input_ranges: Mapping[Value, Range] = {}
) -> dict[Value, Range]:
    """Returns the values that are not data, with bounds that hold for every input."""
    found = {x: _of_input(x, name, samples) for name, x in graph.inputs.items()}
    bounds = {x: known for x, known in found.items() if known} | dict(input_ranges)
    for op in graph.ops:
        if known := _of_op(op, bounds):
            bounds[op] = known
    return bounds


def holding_sentinels(graph: Graph, bounds: Mapping[Value, Range]) -> set[Value]:
    """Returns the tensors that may hold a mask value such as −1e9, whether or not the samples show it."""
    found: set[Value] = set()

    def is_sentinel(x: Value) -> bool:
        return x in found or (x in bounds and x.dtype == F32 and max(map(abs, bounds[x])) >= _SENTINEL)

    for op in (op for op in graph.ops if op.dtype == F32 and op.operands):
        if op.prim is ops.pad:
            holds = op.operands[0] in found or abs(op.attrs["value"]) >= _SENTINEL
        elif op.prim in (ops.select, ops.concat):
            holds = any(map(is_sentinel, op.operands))
        elif op.prim in (ops.add, ops.subtract):
            holds = any(is_sentinel(x) for x in op.operands if x.size != 1)
        else:
            holds = Trait.MOVEMENT in op.prim.traits and op.operands[0] in found
        if holds:
            found.add(op)
    return found
