"""Replaces a slice of a concat with the concat's operands.

A detector joins boxes and class scores only to split them again. Apart, each can have a scale of its own.
"""

from collections.abc import Mapping

from converters.ir import Graph, Value, ops
from converters.ir.builder import credited_to
from converters.ir.rewrite import rewrite_graph
from converters.ir.symbols import is_symbolic, product_of, static

_MOST_DEPTH = 6


def _axis_before_reshape(x: Value, axis: int) -> int | None:
    shape, wanted = x.operands[0].shape, (product_of(x.shape[:axis]), x.shape[axis])
    return next((n for n, size in enumerate(shape) if (product_of(shape[:n]), size) == wanted), None)


def _from_parts(x: Value, axis: int, start: int, size: int, depth: int = 0) -> Value | None:
    """Builds the slice from the operands of the concats behind `x`, or returns None if it has none along that axis."""
    if x.shape[axis] == size:
        return x
    if depth > _MOST_DEPTH:
        return None
    with credited_to(x):
        if x.prim is ops.reshape and (earlier := _axis_before_reshape(x, axis)) is not None:
            inner = _from_parts(x.operands[0], earlier, start, size, depth + 1)
            return None if inner is None else inner.reshape(ops.replaced(x.shape, axis, size))
        if x.prim is not ops.concat:
            return None
        if x.attrs["axis"] != axis:
            pieces = [_from_parts(part, axis, start, size, depth + 1) for part in x.operands]
            return None if any(piece is None for piece in pieces) else x.with_operands(*pieces)  # type: ignore[arg-type]
    overlaps = []
    for part in x.operands:
        overlaps.append(ops.along(part, axis, slice(max(start, 0), max(start + size, 0))))
        start -= static(part.shape[axis])
    return ops.concat(*overlaps, axis=axis)


def slice_parts(graph: Graph) -> Graph:
    """Bypasses each concat that is sliced back into its parts.

    %2 = concat(%0, %1, axis=1)
    %3 = slice(%2, the place of %1)    →    %1
    """

    def take(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.slice_ or max(op.attrs["strides"]) != 1:
            return None
        x = new[op.operands[0]]
        axis, *others = (axis for axis in range(op.rank) if op.shape[axis] != x.shape[axis])
        start, size = op.attrs["starts"][axis], op.shape[axis]
        if others or is_symbolic((start, size, x.shape[axis])):
            return None
        return _from_parts(x, axis, start, static(size))

    return rewrite_graph(graph, take)
