"""Keeps 64-bit integer arithmetic from wrapping silently on a target that computes it in 32 bits."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np

from converters.diagnostics import Code, NodeError
from converters.ir import DType, Graph, Value, constant, ops
from converters.ir.builder import OPAQUE, building, uniform_value
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import BOOL, I32, I64, U32, U64, Scalar, is_float, is_integer
from converters.passes import PassContext
from converters.passes.legalize import blame
from converters.passes.poison import poisoned_unless
from converters.passes.quantized_lowering.sink import keeps_values
from converters.passes.value_ranges import Range, exact_range, term_count, value_ranges

NARROWER = {I64: I32, U64: U32}
# Adding so little overflows only at the very edge of the range. Counters and `1 - mask` are common, and get no guard.
_SMALL_OFFSET = 1 << 10
_MODULAR = (ops.add, ops.subtract, ops.multiply, ops.negate, ops.select, ops.wrap_index, ops.convert)
_NO_ARITHMETIC = (OPAQUE, ops.get_result, ops.bitcast)


def _limits(dtype: DType) -> Range:
    return Range.of_type(NARROWER.get(dtype, dtype))


def _needing_32_bits_only(graph: Graph, wraps: bool) -> set[Value]:
    """Returns the values that only become indices or narrower integers, for which wrapping changes nothing."""
    found: set[Value] = set()

    def takes_32_bits(user: Value, x: Value) -> bool:
        if user.prim in (ops.gather, ops.scatter) and user.operands[1] is x and user.operands[0] is not x:
            return True
        if user.prim is ops.convert and is_integer(user.dtype) and user.dtype not in NARROWER:
            return wraps
        is_sum = user.prim in (ops.reduce, ops.cumulative) and user.attrs["kind"] == "sum"
        moves = keeps_values(user) and "kind" not in user.attrs
        return user in found and (user.prim in _MODULAR or is_sum or moves)

    for op in reversed(graph.ops):
        if op.dtype in NARROWER and not graph.is_output(op) and all(takes_32_bits(x, op) for x in graph.users[op]):
            found.add(op)
    return found


def at_risk_of_overflow(
    graph: Graph, stays_wide: Callable[[Value], bool] = lambda _: False, wraps: bool = True
) -> list[Value]:
    ranges, harmless = value_ranges(graph, _limits), _needing_32_bits_only(graph, wraps)

    def may_overflow(op: Value) -> bool:
        if op.prim is ops.late_identity:
            return uniform_value(op.operands[0]) != 0
        offsets = map(uniform_value, op.operands) if op.prim in (ops.add, ops.subtract) and op.dtype == I64 else ()
        if any(offset is not None and abs(offset) <= _SMALL_OFFSET for offset in offsets):
            return False
        return not exact_range(op, [ranges[x] for x in op.operands]).is_within(_limits(op.dtype))

    computing = (op for op in graph.ops if op.dtype in NARROWER and op.operands and op.prim not in _NO_ARITHMETIC)
    return [op for op in computing if op not in harmless and not stays_wide(op) and may_overflow(op)]


def _everywhere(holds: Value) -> Value:
    return ops.reduce(holds.reshape((-1,)), kind="min", axes=[0]).reshape(())


def _fits(op: Value, operands: list[Value]) -> Value | None:
    """Returns where the result surely fits, computed without overflow. None if there is no such test."""
    high = int(_limits(op.dtype).high)
    low = -high if op.dtype.kind == "i" else 0  # Qualcomm's HTP widens the lowest int32 to a positive number.
    a, b = operands[0], operands[-1]

    def size(x: Value) -> Value:
        return abs(ops.maximum(x, -high)) if low else x

    def has_size(*values: Value) -> Value:
        return reduce(operator.and_, (_everywhere(x >= -high) for x in values)) if low else constant(True)

    if op.prim is ops.late_identity:
        return ~a
    if op.prim is ops.add:
        return (a <= high - ops.maximum(b, 0)) & (a >= low - ops.minimum(b, 0))
    if op.prim is ops.subtract:
        return (a >= low + ops.maximum(b, 0)) & (a <= high + ops.minimum(b, 0))
    if op.prim is ops.multiply:
        return (size(a) <= high / ops.maximum(size(b), 1)) & has_size(a, b)
    if op.prim in (ops.negate, ops.abs_):
        return a > low if low else ops.equal(a, 0)
    if op.prim is ops.divide:
        return (a > low) | ~ops.equal(b, -1)
    if op.prim is ops.shift_left:
        return ((b < 31) & (size(a) <= constant(high, op.dtype) >> ops.minimum(b, 30)) & has_size(a)) | ops.equal(a, 0)
    if op.prim is ops.matmul:
        largest = ops.max_(size(b).reshape((-1,)), [0]).reshape(())
        return (size(a) <= high // a.static_shape[-1] / ops.maximum(largest, 1)) & has_size(a, b)
    if op.prim in (ops.reduce, ops.cumulative) and op.attrs["kind"] == "product":
        powers = constant(2 ** np.arange(31), op.dtype)
        bits = ops.sum_((size(a).reshape((*a.shape, 1)) > powers).astype(I32), [a.rank]).reshape(a.shape)
        return ops.sum_(bits, op.attrs.get("axes") or [op.attrs["axis"]]) <= 30
    if op.prim in (ops.reduce, ops.cumulative):
        return (size(a) <= high // term_count(op)) & has_size(a)
    if op.prim is ops.convert and is_float(a.dtype):
        most = min(float(high + 1), float(np.finfo(a.dtype).max))
        return (a > (-most if low else -1.0)) & (a < most)
    if op.prim is ops.convert:
        return a >= 0 if a.dtype.kind == "i" else a <= high
    return None


def guard_overflow(
    graph: Graph,
    context: PassContext,
    target: str,
    poison: Callable[[DType], Scalar],
    stays_wide: Callable[[Value], bool] = lambda _: False,
    wraps: bool = True,
) -> Graph:
    """Adds a run-time test to each op that may overflow 32 bits. If a test fails, all outputs are poisoned.

    %2: i64 = multiply(%0, %1)    →    %ok = all(|%0| <= 2147483647 / max(|%1|, 1))
                                       %2: i64 = select(%ok, multiply(select(%ok, %0, 0), %1), -2147483648)

    `wraps` is false for a target whose integers saturate.
    """
    hint = "Compute it in int32 if its values fit, or use a target that has 64-bit integers."

    def refuse(op: Value, why: str) -> None:
        reason = f"its {op.dtype} result may need more than the 32 bits that {target} has, {why}"
        blame(op, NodeError(reason, hint, Code.UNSUPPORTED_TYPE), context.diagnostics)

    if not any(op.dtype in NARROWER for op in graph.all_ops):
        return graph
    for region in (region for op in graph.all_ops for region in op.regions):
        for op in at_risk_of_overflow(region, stays_wide, wraps):
            refuse(op, "and that can't be tested inside a loop or a conditional")
    at_risk, tests = dict.fromkeys(at_risk_of_overflow(graph, stays_wide, wraps)), list[Value]()
    can_tell = any(x.dtype != BOOL and x.size != 0 for x in graph.outputs.values())

    def guard(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op not in at_risk:
            return None
        first, *others = operands = [new[x] for x in op.operands]
        if not can_tell or (fits := _fits(op, operands)) is None:
            refuse(op, "and that can't be tested" if can_tell else "and boolean outputs could not show that")
            return None
        tests.append(holds := _everywhere(fits))
        context.manifest.overflow_guards += [
            x.node for x in op.origins if x.node not in context.manifest.overflow_guards
        ]
        # An overflow makes a whole TOSA graph unpredictable, so the op gets harmless operands when the test fails.
        others = [ops.select(holds, x, 1 if op.prim is ops.divide else 0) for x in others]
        return op.with_operands(ops.select(holds, first, 0), *others)

    guarded = rewrite_graph(graph, guard) if at_risk else graph
    if not tests:
        return guarded
    with building():
        is_valid = reduce(operator.and_, tests)
        outputs = {name: poisoned_unless(is_valid, x, poison(x.dtype)) for name, x in guarded.outputs.items()}
    return Graph(guarded.inputs, outputs)
