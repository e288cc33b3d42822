"""Makes quotients and roots exact where they are rounded or compared next.

TOSA has no float division or square root, and XLA turns division by a broadcast value into a product. Through a
reciprocal, 41 / 41 is 0.99999994, and its floor is 0. Random samples would never show that. Only results near a
whole number or a half matter, so the error from the nearest of those is worked out exactly, and added back.
"""

from collections.abc import Mapping

from converters.ir import Graph, Value, constant, ops
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F32, F64, is_float

_DISCONTINUOUS = {ops.floor, ops.ceil, ops.round_even, ops.equal, ops.greater, ops.greater_equal}


def _nearest_half(x: Value) -> Value:
    return ops.floor(x * 2 + 0.5) * 0.5


def _quotient(a: Value, b: Value, whole_when_large: bool = True) -> Value:
    half_bits = 27 if a.dtype == F64 else 12
    rough = a / b
    nearest = _nearest_half(rough)
    # Dekker's split: each part of b has half the bits, so its product with a small `nearest` is exact.
    spread = b * (2**half_bits + 1)
    high = spread - (spread - b)
    refined = nearest + (a - nearest * high - nearest * (b - high)) / b
    if whole_when_large:
        rough = ops.select(ops.equal(nearest * b, a) & ops.equal(ops.floor(b), b), nearest, rough)
    return ops.select(abs(refined) < 2 ** (half_bits - 1), refined, rough)  # False for NaN too.


def _root(x: Value) -> Value:
    nearest = _nearest_half(rough := ops.sqrt(x))
    return ops.select(ops.equal(nearest * nearest, x), nearest, rough)


def keep_quotients_exact(graph: Graph, in_quantize: bool = True) -> Graph:
    """Before and after:

    %0 = divide(%a, %b)         %0 = divide(%a, %b)
    %1 = floor(%0)         →    %n = the multiple of a half that is nearest to %0
                                %1 = floor(%n + (%a - %n × %b) / %b), with an exact product
    """

    def is_rounded(value: Value) -> bool:
        return any(
            user.prim in _DISCONTINUOUS or (user.prim is ops.convert and not is_float(user.dtype))
            for _, user, _ in graph.uses(value)
        )

    def refine(op: Value, new: Mapping[Value, Value]) -> Value | None:
        operands = [new[operand] for operand in op.operands]
        if op.prim is ops.quantize and in_quantize:
            x, scale, zero = operands
            return ops.quantize(_quotient(x.astype(F32), scale.astype(F32), False), constant(1, F32), zero)
        if op.prim in (ops.divide, ops.sqrt) and is_float(op.dtype) and is_rounded(op):
            return ops.in_float32(_quotient if op.prim is ops.divide else _root, *operands)
        return None

    return rewrite_graph(graph, refine)
