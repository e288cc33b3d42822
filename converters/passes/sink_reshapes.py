"""Moves reshapes past elementwise ops, so that none stands between a layer and its bias or activation."""

import math
from collections.abc import Mapping

from converters.ir import Graph, StaticShape, Trait, Value, ops
from converters.ir.rewrite import rewrite_graph


def _spans(shape: StaticShape) -> list[tuple[int, int]]:
    """Returns each axis's stride, and the stride of the axis before it."""
    return [(math.prod(shape[axis + 1 :]), math.prod(shape[axis:])) for axis in range(len(shape))]


def _shape_before(operand: StaticShape, after: StaticShape, before: StaticShape) -> StaticShape | None:
    """Returns the shape with which an operand broadcasts to `before` as it now does to `after`, if there is one."""
    if operand == after:
        return before
    varying = [span for size, span in zip(operand, _spans(after), strict=True) if size != 1]

    def varies(stride: int, end: int) -> bool:
        return any(low <= stride and end <= high and stride % low == high % end == 0 for low, high in varying)

    shape = tuple(size if varies(*span) else 1 for size, span in zip(before, _spans(before), strict=True))
    return shape if math.prod(shape) == math.prod(operand) else None


def sink_reshapes(graph: Graph) -> Graph:
    """Swaps each reshape with the elementwise op after it.

    %1 = reshape(%0, shape=[2,8,64])    →    %1 = tanh(%0)
    %2 = tanh(%1)                            %2 = reshape(%1, shape=[2,8,64])
    """

    places = {op: number for number, op in enumerate(graph.ops) if not op.is_constant}

    def computed_at(x: Value) -> int:
        return computed_at(x.operands[0]) if x.prim is ops.reshape else places.get(x, -1)

    def sink(op: Value, new: Mapping[Value, Value]) -> Value | None:
        operands = [new[operand] for operand in op.operands]
        if Trait.ELEMENTWISE not in op.prim.traits or not op.size:
            return None
        # The operand that is computed last is the one whose kernel can take this op in.
        leader = new[max(op.operands, key=lambda x: (x.shape == op.shape, computed_at(x)))]
        if leader.prim is not ops.reshape or leader.shape != op.shape or not leader.operands[0].operands:
            return None
        shapes = [_shape_before(x.static_shape, op.static_shape, leader.operands[0].static_shape) for x in operands]
        moved = [x.reshape(shape) for x, shape in zip(operands, shapes, strict=True) if shape is not None]
        return op.with_operands(*moved).reshape(op.shape) if len(moved) == len(operands) else None

    return rewrite_graph(graph, sink)
