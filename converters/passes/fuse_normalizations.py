"""Finds layer normalization and softmax where an exporter wrote them out, for targets with kernels for them."""

from collections.abc import Callable, Mapping

from converters.ir import AnyPrimitive, Graph, Shape, Value, ops
from converters.ir.builder import uniform_value
from converters.ir.graph import in_order
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.symbols import product_of
from converters.ir.types import is_float

Match = tuple[Value, dict[str, object]] | None  # The operand and the attributes.


def _reduction(op: Value, kind: str) -> tuple[Value, Shape] | None:
    return (op.operands[0], op.attrs["axes"]) if op.prim is ops.reduce and op.attrs["kind"] == kind else None


def _mean(op: Value) -> tuple[Value, Shape] | None:
    if op.prim is ops.mean:
        return op.operands[0], op.attrs["axes"]
    total = _reduction(op.operands[0], "sum") if op.prim is ops.divide else None
    is_mean = total and uniform_value(op.operands[1]) == product_of(total[0].shape[axis] for axis in total[1])
    return total if is_mean else None


def _layer_norm(op: Value) -> Match:
    """(x − mean) / sqrt(mean((x − mean)²) + epsilon), or times rsqrt."""
    deviation, root = op.operands[::-1] if op.operands[0].prim is ops.rsqrt else op.operands
    if (op.prim, root.prim) not in ((ops.divide, ops.sqrt), (ops.multiply, ops.rsqrt)):
        return None
    if deviation.prim is not ops.subtract or root.operands[0].prim is not ops.add:
        return None
    (x, center), (variance, epsilon) = deviation.operands, root.operands[0].operands
    mean, spread = _mean(center), _mean(variance)
    if not mean or not spread or mean != (x, spread[1]) or uniform_value(epsilon) is None:
        return None
    is_square = spread[0].prim is ops.multiply and spread[0].operands == (deviation, deviation)
    return (x, {"axes": mean[1], "epsilon": uniform_value(epsilon)}) if is_square else None


def _softmax(op: Value) -> Match:
    """exp(x − max) / sum(exp(x − max))."""
    weights, total = op.operands[0], _reduction(op.operands[1], "sum")
    if op.prim is not ops.divide or not total or total[0] is not weights or weights.prim is not ops.exp:
        return None
    if weights.operands[0].prim is not ops.subtract:
        return None
    x, peak = weights.operands[0].operands
    return (x, {"axes": total[1]}) if _reduction(peak, "max") == (x, total[1]) else None


_PATTERNS: dict[AnyPrimitive, Callable[[Value], Match]] = {ops.layer_norm: _layer_norm, ops.softmax: _softmax}


def fuse_normalizations(graph: Graph) -> Graph:
    """Before and after:

    %1 = exp(%0 - max(%0, axes=[1]))
    %2 = %1 / sum(%1, axes=[1])         →    %2 = softmax(%0, axes=[1])
    """

    def fuse(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim not in (ops.divide, ops.multiply) or not is_float(op.dtype):
            return None
        for prim, find in _PATTERNS.items():
            if (match := find(op)) and match[0].type == op.type:
                x, attributes = match
                absorb(
                    *(part for part in in_order([op], stop={x}.__contains__) if part is not x and not part.is_constant)
                )
                return prim(new[x], **attributes)
        return None

    return rewrite_graph(graph, fuse)
