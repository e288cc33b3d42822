"""Brings constants into float16's range, in which the HTP stores them."""

from collections.abc import Callable, Mapping

import numpy as np

from converters.diagnostics import Code, NodeError
from converters.ir import Array, Graph, Trait, Value, constant, ops
from converters.ir.builder import OPAQUE
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F16, F32, F64, compact
from converters.passes import PassContext
from converters.passes.legalize import blame
from converters.passes.narrow_types import ORDERING
from converters.targets.qnn.halves import LARGEST_HALF, SMALLEST_NORMAL

_MASK = 20_000.0  # It silences any score, and three of them still add up.
_MEANT_AS_INFINITY = 1e8
_CARRYING_MASKS = (ops.add, ops.subtract, ops.multiply, ops.select, ops.concat, ops.pad, ops.maximum, ops.minimum)
_SATURATING = (ops.exp, ops.sigmoid, ops.tanh)
_EXPONENT_OF_A_FACTOR, _MOST_FACTORS = 14, 3  # Three take any float16 to zero or beyond the range.


def _takes_masks(op: Value) -> bool:
    return op.prim is ops.softmax or (op.prim in (ops.reduce, ops.pool) and op.attrs["kind"] == "max")


def _ignores_magnitude(op: Value) -> bool:
    """True if an op's result is the same for any very large operand."""
    is_extreme = op.prim in (ops.reduce, ops.pool) and op.attrs["kind"] in ("max", "min")
    return is_extreme or op.prim in (*ORDERING, *_SATURATING, ops.softmax, ops.argmax)


def _ending_in(graph: Graph, is_end: Callable[[Value], bool]) -> set[Value]:
    """Returns the ops that can carry a mask, and whose results reach only ops for which `is_end` holds."""
    found: set[Value] = set()
    for op in reversed(graph.ops):
        carries = op.prim in _CARRYING_MASKS or Trait.MOVEMENT in op.prim.traits
        if carries and not graph.is_output(op) and all(is_end(x) or x in found for x in graph.users[op]):
            found.add(op)
    return found


def _as_factors(numbers: Array) -> list[Array] | None:
    """Splits numbers into factors that float16 holds. Returns None if it holds the largest, which dominates."""
    with np.errstate(over="ignore"):
        largest = float(np.abs(numbers).max())
        if not np.isfinite(largest) or abs(float(F16.type(largest)) - largest) <= largest * 2**-10:
            return None
    factors: list[Array] = []
    while len(factors) < _MOST_FACTORS - 1 and not SMALLEST_NORMAL <= np.abs(numbers).max() <= LARGEST_HALF:
        is_outside = (np.abs(numbers) > LARGEST_HALF) | (largest < 1)
        factors.append(np.where(is_outside, 2.0 ** (_EXPONENT_OF_A_FACTOR * (1 if largest > 1 else -1)), 1))
        numbers = numbers / factors[-1]
    return [np.clip(numbers, -LARGEST_HALF, LARGEST_HALF), *factors]


def _in_steps(op: Value, operands: list[Value]) -> Value | None:
    x, by = operands[::-1] if op.prim is ops.multiply and operands[0].is_constant else operands
    if not by.is_constant or x.is_constant or not by.size:
        return None
    with np.errstate(divide="ignore"):
        numbers = compact(by.array).astype(F64)
        factors = _as_factors(numbers if op.prim is ops.multiply else 1 / numbers)
    if factors is None:
        return x * constant(1 / numbers, F32) if op.prim is ops.divide and _as_factors(numbers) else None
    for factor in factors:
        x = x * constant(factor, F32)
    return ops.broadcast_to(x, op.shape)


def fit_constants(graph: Graph, context: PassContext) -> Graph:
    """Shrinks masks so that they can still be added, and applies a factor beyond float16 in steps.

    softmax(%scores + %hidden × −3.4e38)    →    softmax(%scores + %hidden × −20000)
    %x × 1e6                                →    %x × 61.04 × 16384

    Any other constant beyond float16 saturates. The node is refused if that constant's magnitude matters.
    """
    masks, saturable = _ending_in(graph, _takes_masks), _ending_in(graph, _ignores_magnitude)

    def fitted(op: Value, data: Array) -> Array:
        sizes = np.abs(data)
        lost = sizes[(sizes > LARGEST_HALF) & (sizes < _MEANT_AS_INFINITY)]
        if lost.size and op not in saturable and not _ignores_magnitude(op):
            hint = "Rescale that part of the model, or use backend=c, which computes in float32."
            reason = f"its constant {lost.max():g} is beyond float16, in which Qualcomm's HTP computes"
            blame(op, NodeError(reason, hint, Code.FLOAT16_RANGE), context.diagnostics)
        limit = np.float32(_MASK if op in masks else LARGEST_HALF)
        return np.where(sizes > LARGEST_HALF, np.copysign(limit, data), data)

    def fit_operand(op: Value, x: Value) -> Value:
        if not x.is_constant or x.dtype != F32 or not (np.abs(data := compact(x.array)) > LARGEST_HALF).any():
            return x
        return constant(np.broadcast_to(fitted(op, data), x.static_shape))

    def fit(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not op.operands or op.regions or op.prim in (ops.quantize, ops.dequantize, OPAQUE):
            return None
        operands, changes = [new[x] for x in op.operands], {}
        if op.prim in (ops.multiply, ops.divide) and op.dtype == F32:
            is_mask = op in masks and any(x.is_constant and (np.abs(compact(x.array)) > 1).all() for x in operands)
            if not (is_mask and op.prim is ops.multiply) and (stepped := _in_steps(op, operands)) is not None:
                return stepped
        if op.prim is ops.pad and op.dtype == F32:
            changes["value"] = float(fitted(op, np.asarray(op.attrs["value"], F32)))
        return op.with_operands(*(fit_operand(op, x) for x in operands), **changes)

    return rewrite_graph(graph, fit)
