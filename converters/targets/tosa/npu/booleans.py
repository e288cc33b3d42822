"""Computes comparisons and choices in int32 arithmetic, for the NPUs that have no boolean tensors."""

from collections.abc import Callable, Mapping

from converters.ir import Graph, Value, ops
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import BOOL, I8, I16, I32, U8, U16, highest
from converters.passes.quantized_lowering.fixed_point import saturated
from converters.passes.quantized_lowering.sink import keeps_values

_FITS_INT32 = (BOOL, I8, I16, I32, U8, U16)


def _is_greater(a: Value, b: Value) -> Value:
    """Clamps `a` between b and b + 1 before it subtracts, since a − b could overflow."""
    return ops.minimum(ops.maximum(a, b), ops.minimum(b, highest(I32) - 1) + 1) - b


_FORMULAS: dict[object, Callable[..., Value]] = {
    ops.greater: _is_greater,
    ops.greater_equal: lambda a, b: 1 - _is_greater(b, a),
    ops.equal: lambda a, b: 1 - _is_greater(ops.maximum(a, b), ops.minimum(a, b)),
    ops.convert: lambda x: abs(ops.clip(x, -1, 1)),
    ops.not_: lambda x: 1 - x,
    ops.and_: ops.minimum,
    ops.or_: ops.maximum,
    ops.xor: lambda a, b: abs(a - b),
}


def without_booleans(graph: Graph) -> Graph:
    """Before and after, where a truth value is 0 or 1:

    %2: bool = greater(%0, 0)       →    %2: i32 = clamp(%0, 0, 1)
    %3 = select(%2, %0, %1)              %3 = %2 * %0 + (1 - %2) * %1

    A boolean input or output stays, and is refused later.
    """
    numbers: dict[Value, Value] = {}

    def compute(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not op.operands or op.regions or any(x.dtype not in _FITS_INT32 for x in (op, *op.operands)):
            return None
        if all(x.dtype != BOOL for x in (op, *op.operands)):
            return None
        operands = [numbers[x] if x in numbers else new[x].astype(I32) for x in op.operands]
        if op.prim is ops.select:
            chosen, a, b = operands
            result = chosen * a + (1 - chosen) * b
        elif op.prim is ops.convert and op.dtype != BOOL:
            result = operands[0]
        elif op.prim in _FORMULAS:
            result = _FORMULAS[op.prim](*operands)
        elif op.prim is ops.reduce:
            result = op.with_operands(saturated(operands[0], I8)).astype(I32)
        elif keeps_values(op):
            result = op.with_operands(*operands)
        else:
            return None
        if op.dtype == BOOL:
            numbers[op] = result
        return saturated(result, op.dtype) if op.dtype in (I8, I16) else result.astype(op.dtype)

    return rewrite_graph(graph, compute)
