"""Computes the statistics of a written-out normalization in float32, where the model says float16.

A square overflows float16 from 256 on, and vanishes below 2⁻¹². ONNX Runtime computes such a chain in float32.
"""

from collections.abc import Callable, Mapping

from converters.ir import Graph, Trait, Value, ops
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F16, F32, is_float


def _is_total(op: Value) -> bool:
    return op.prim in (ops.mean, ops.average_pool) or (op.prim in (ops.reduce, ops.pool) and op.attrs["kind"] == "sum")


def _is_half_square(op: Value) -> bool:
    return op.prim is ops.multiply and op.operands[0] is op.operands[1] and op.dtype == F16


def _leads_to(graph: Graph, x: Value, is_wanted: Callable[[Value], bool]) -> bool:
    """True if `x` reaches a wanted op through ops that only move, convert or scale it."""
    for user in graph.users[x]:
        scales = user.prim in (ops.multiply, ops.divide) and any(operand.is_constant for operand in user.operands)
        passes_on = scales or Trait.MOVEMENT in user.prim.traits or user.prim in (ops.convert, ops.pad)
        if is_wanted(user) or (passes_on and _leads_to(graph, user, is_wanted)):
            return True
    return False


def _starts_a_statistic(graph: Graph, op: Value) -> bool:
    if _is_half_square(op):
        return _leads_to(graph, op, _is_total)
    return _is_total(op) and is_float(op.dtype) and _leads_to(graph, op, _is_half_square)


def widen_half_statistics(graph: Graph) -> Graph:
    """Widens from a summed square, or a squared mean, up to the op that applies the statistic to the data.

    %1: f16 = multiply(%0, %0)           %w: f32 = convert(%0)
    %2: f16 = sqrt(mean(%1))        →    %2: f32 = sqrt(mean(multiply(%w, %w)))
    %3: f16 = divide(%0, %2)             %3: f16 = convert(divide(%w, %2))
    """
    wide: dict[Value, Value] = {}

    def widen(op: Value, new: Mapping[Value, Value]) -> Value | None:
        starts = _starts_a_statistic(graph, op)
        continues = any(x in wide for x in op.operands) and (op.prim.traits != Trait.NONE or _is_total(op))
        if not (starts or continues) or op.prim is ops.bitcast:
            return None
        operands = [wide[x] if x in wide else new[x].astype(F32) if x.dtype == F16 else new[x] for x in op.operands]
        result = operands[0] if op.prim is ops.convert and op.dtype == F16 else op.with_operands(*operands)
        if starts or all(x in wide or x.is_constant for x in op.operands):
            wide[op] = result
        return result.astype(op.dtype)

    return rewrite_graph(graph, widen) if any(op.dtype == F16 for op in graph.ops) else graph
