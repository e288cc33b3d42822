"""Finds fixed-point scaling that was written out in int64, for targets that have it whole but have no int64."""

from collections.abc import Mapping

import numpy as np

from converters.ir import AnyPrimitive, Array, Graph, Value, constant, ops
from converters.ir.builder import uniform_value
from converters.ir.graph import in_order
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import I8, I16, I32, I64, compact, converted, highest, lowest


def _peeled(value: Value, prim: AnyPrimitive, otherwise: int) -> tuple[Value, Array]:
    """Returns the operand and the constant of an op, which may have been simplified away."""
    if value.prim is prim and value.operands[1].is_constant and value.operands[0].shape == value.shape:
        return value.operands[0], compact(value.operands[1].array)
    return value, np.asarray(otherwise, I64)


def _narrow_source(value: Value) -> Value | None:
    return value.operands[0] if value.prim is ops.convert and value.operands[0].dtype in (I8, I16, I32) else None


def _is_double_rounding(term: Value, centered: Value, shift: Array) -> bool:
    if term.prim is not ops.select or not all(x.is_constant for x in term.operands[1:]):
        return False
    test, up, down = term.operands
    is_sign_test = (
        test.prim is ops.greater_equal and test.operands[0] is centered and uniform_value(test.operands[1]) == 0
    )
    nudge = np.where(shift > 31, 1 << 30, 0)
    return is_sign_test and bool((up.array == nudge).all() and (down.array == -nudge).all())


def _rounded_shift(value: Value) -> tuple[Value, Array, Value | None] | None:
    """Matches (product + half [+ nudge]) >> shift, and returns the product, the shift and the nudge."""
    total, shift = _peeled(value, ops.shift_right, 0)
    nudge = total.operands[1] if total.prim is ops.add and not total.operands[1].is_constant else None
    product, half = _peeled(total if nudge is None else total.operands[0], ops.add, 0)
    return (
        (product, shift, nudge) if 1 <= shift.min() <= shift.max() <= 62 and (half == 1 << (shift - 1)).all() else None
    )


def _as_multiply_shift(op: Value, new: Mapping[Value, Value]) -> Value | None:
    if op.dtype != I32 or not (parts := _rounded_shift(op.operands[0])):
        return None
    product, shift, nudge = parts
    if product.prim is not ops.multiply or nudge is not None or shift.size > 1:
        return None
    factors = [
        x if x.is_constant and converted(x.array, I32) is not None else _narrow_source(x) for x in product.operands
    ]
    narrow = [new[x].astype(I32) for x in factors if x is not None]
    return ops.multiply_shift(*narrow, shift=shift.item()) if len(narrow) == 2 else None


def _as_rescale(op: Value, new: Mapping[Value, Value]) -> Value | None:
    (clamp,) = op.operands
    shifted, output_zero = _peeled(clamp.operands[0], ops.add, 0)
    if output_zero.size > 1 or not (parts := _rounded_shift(shifted)):
        return None
    product, shift, nudge = parts
    centered, multiplier = _peeled(product, ops.multiply, 1)
    widened, input_zero = _peeled(centered, ops.subtract, 0)
    x, bounds = _narrow_source(widened), (clamp.attrs["low"], clamp.attrs["high"])
    fits = shift.min() >= 2 and 0 <= multiplier.min() <= multiplier.max() < 2**31 and input_zero.size == 1
    if x is None or not fits or not lowest(op.dtype) <= bounds[0] <= bounds[1] <= highest(op.dtype):
        return None
    if nudge is not None and not _is_double_rounding(nudge, centered, shift):
        return None
    absorb(*(part for part in in_order([op], stop={x}.__contains__) if part is not x and not part.is_constant))
    # A 16-bit multiplier puts no limit on its input.
    factor = constant(multiplier.astype(I16 if multiplier.max() < 2**15 and nudge is None else I32))
    zeros = input_zero.item(), output_zero.item()
    scaled = ops.rescale(
        new[x], factor, constant(shift.astype(I8)), dtype=op.dtype, zeros=zeros, twice=nudge is not None
    )
    return ops.clip(scaled, *bounds)


def recover_rescales(graph: Graph) -> Graph:
    """Replaces written-out fixed-point scaling with `rescale` or `multiply_shift`.

    %1: i64 = convert(%0) × m + 2^(s - 1)
    %2: i32 = convert(shift_right(%1, s))    →    %2 = rescale(%0, m, s)
    """

    def ends_one(op: Value) -> bool:
        return op.prim is ops.convert and op.operands[0].dtype == I64 and op.dtype in (I8, I16, I32)

    def recover(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not ends_one(op):
            return None
        return _as_rescale(op, new) if op.operands[0].prim is ops.clamp else _as_multiply_shift(op, new)

    return rewrite_graph(graph, recover) if any(map(ends_one, graph.ops)) else graph
