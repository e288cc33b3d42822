"""Keeps operands out of the parts of float16's range in which the HTP's operators go wrong.

`tests/support/half_range.py` finds those parts. A guard is left out where the ranges of the graph prove it needless.
"""

import math
from collections.abc import Callable, Mapping

from converters.ir import DType, Graph, Value, constant, ops
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F32
from converters.passes.exact_quotients import is_rounded
from converters.passes.quantized_lowering.sink import is_known
from converters.passes.value_ranges import Range, value_ranges
from converters.targets.onnx.native_node import native_node
from converters.targets.qnn.halves import LARGEST_HALF, SMALLEST_HALF, SMALLEST_NORMAL

# The HTP's exponential has float32's exponent inside, and gives garbage once that overflows, at about ±88.
_EXPONENTS = Range(-80, 80)
_ZERO_FROM = -20  # The exponential of anything less is zero in float16.
# The HTP multiplies by a reciprocal, which is flushed to zero when subnormal, and saturates for a subnormal divisor.
_LARGEST_DIVISOR = 2.0**13
_SATURATED = 2 * LARGEST_HALF  # What an overflow gives: the HTP uses the exponent of infinity for numbers too.

_Guard = Callable[..., Value | None]  # Takes an op, the ranges of its operands, and its new operands.


def _limits(dtype: DType) -> Range:
    return Range(-_SATURATED, _SATURATED) if dtype == F32 else Range.of_type(dtype)


def _exponential(op: Value, ranges: list[Range], x: Value) -> Value | None:
    """Clamps the exponent: exp(%x) becomes exp(clamp(%x, -80, 80))."""
    return None if ranges[0].is_within(_EXPONENTS) else op.with_operands(ops.clip(x, *_EXPONENTS))


def _quotient(op: Value, ranges: list[Range], a: Value, b: Value) -> Value | None:
    """Scales both operands of a division by a power of two that brings the divisor into range."""
    sizes = ranges[1].absolute
    if b.is_constant and b.size == 1:  # `fit_constants` sees to that.
        return None
    scale = one = constant(1, F32)
    if sizes.low < SMALLEST_NORMAL:
        scale = ops.select(abs(b) < SMALLEST_NORMAL, constant(2**10, F32), scale)
    if sizes.high > _LARGEST_DIVISOR:
        scale = ops.select(abs(b) > _LARGEST_DIVISOR, constant(2**-4, F32), scale)
    return None if scale is one else (a * scale) / (b * scale)


def _reciprocal(op: Value, ranges: list[Range], x: Value) -> Value | None:
    """Divides instead where the operand may be zero, because the HTP's reciprocal of zero is negative."""
    return native_node("Div", op.type, constant(1, F32), x) if ranges[0].low <= 0 <= ranges[0].high else None


def _power(op: Value, ranges: list[Range], x: Value, y: Value) -> Value | None:
    """Computes a power's sign and extremes separately.

    The HTP takes a base of -0 for -2, is inexact for a negative base, and has the faults of its exponential.
    """
    sizes, exponents = ranges[0].absolute.clipped(Range(SMALLEST_HALF, _SATURATED)), ranges[1]
    logarithms = [math.log(size) * exponent for size in sizes for exponent in exponents]
    base = x if ranges[0].low > 0 else abs(x)
    result = op.with_operands(base, y)
    scaled = y * (ops.log(base) / 32)  # Scaled, because a product that has overflowed fails every comparison.
    if min(logarithms) < _EXPONENTS.low:
        result = ops.select(scaled < _ZERO_FROM / 32, 0, result)
    if max(logarithms) > _EXPONENTS.high:
        result = ops.select(scaled > -_ZERO_FROM / 32, LARGEST_HALF, result)
    if ranges[0].low >= 0:
        return result
    is_odd = ops.equal(y - 2 * ops.floor(y / 2), 1)
    return result if is_odd.is_constant and not is_odd.array.any() else ops.select((x < 0) & is_odd, -result, result)


def _is_qdq_group(graph: Graph, op: Value) -> bool:
    """True if an op is a QDQ group, which QNN computes on integers."""
    is_fed = all(x.prim is ops.dequantize or is_known(x) for x in op.operands)
    return is_fed and not graph.is_output(op) and all(user.prim is ops.quantize for user in graph.users[op])


def _guarded(graph: Graph, guards: Mapping[object, _Guard]) -> Graph:
    if not any(op.prim in guards for op in graph.ops):
        return graph
    ranges = value_ranges(graph, _limits)

    def guard(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim not in guards or op.dtype != F32 or not op.size or _is_qdq_group(graph, op):
            return None
        return guards[op.prim](op, [ranges[x] for x in op.operands], *(new[x] for x in op.operands))

    return rewrite_graph(graph, guard)


def guard_powers(graph: Graph) -> Graph:
    """Guards powers. This runs before legalizing, which hides them."""
    return _guarded(graph, {ops.power: _power})


def guard_ranges(graph: Graph) -> Graph:
    """Guards exponentials and quotients. This runs after legalizing, which adds more of them."""
    return _guarded(graph, {ops.exp: _exponential, ops.divide: _quotient, ops.reciprocal: _reciprocal})


def needs_guards(graph: Graph) -> bool:
    return len(guard_ranges(guard_powers(graph)).ops) > len(graph.ops)


def keep_whole_results(graph: Graph) -> Graph:
    """Makes a whole quotient or root exact if it is rounded next. The HTP's 11 / 11 is just short of 1.

    %q = %a / %b    →    select(round(%q) × %b == %a, round(%q), %q)
    """

    def snap(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim not in (ops.divide, ops.sqrt) or op.dtype != F32 or not is_rounded(graph, op):
            return None
        first, *divisor = operands = [new[x] for x in op.operands]
        whole = ops.round_even(rough := op.with_operands(*operands))
        return ops.select(ops.equal(whole * (divisor[0] if divisor else whole), first), whole, rough)

    return rewrite_graph(graph, snap)
