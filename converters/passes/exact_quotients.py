"""Keeps whole quotients and roots whole where they are rounded or compared next.

TOSA has no float division or square root, and XLA turns division by a broadcast value into a product.
Through a reciprocal, 41 / 41 is 0.99999994, and its floor is 0.
Random samples would never show that, so the result snaps to the whole number that proves to be exact.
"""

from collections.abc import Mapping

from converters.ir import Graph, Value, ops
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import is_float

_DISCONTINUOUS = {ops.floor, ops.ceil, ops.round_even, ops.equal, ops.greater, ops.greater_equal}


def keep_quotients_exact(graph: Graph) -> Graph:
    def is_rounded(value: Value) -> bool:
        return any(
            user.prim in _DISCONTINUOUS or (user.prim is ops.convert and not is_float(user.dtype))
            for user in graph.users[value]
        )

    def snap(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim not in (ops.divide, ops.sqrt) or not is_float(op.dtype) or not is_rounded(op):
            return None
        operands = [new[operand] for operand in op.operands]
        rough = op.with_operands(*operands)
        nearest = ops.floor(rough * 2 + 0.5) * 0.5  # Halves too: they decide which way Round goes.
        factor = operands[1] if op.prim is ops.divide else nearest
        # With a divisor such as 0.1 the product is rounded, and being equal would prove nothing.
        has_few_bits = ops.equal(ops.floor(factor * 256), factor * 256)
        return ops.select(ops.equal(nearest * factor, operands[0]) & has_few_bits, nearest, rough)

    return rewrite_graph(graph, snap)
