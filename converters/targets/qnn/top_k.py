"""Builds a stable top-k from the HTP's own, which finds the right values but takes equal ones in any order."""

from converters.ir import TensorType, Value, constant, ops
from converters.ir.builder import primitive
from converters.ir.types import F32, I32, highest
from converters.targets.onnx.nodes import Nodes
from converters.targets.onnx.operators import EMITTERS

_MOST_COUNT = 2048  # Float16 counts exactly up to here.


@primitive()
def largest_values(x: Value, *, count: int) -> TensorType:
    """The `count` largest elements of each row, in descending order."""
    return TensorType(x.dtype, (*x.shape[:-1], count))


largest_values.worth_folding = lambda *_, **__: False


@EMITTERS.register(largest_values)
def _emit(out: Nodes, op: Value, x: str) -> str:
    return out.several("TopK", [x, out.vector([op.attrs["count"]])], 2)[0]


def stable_top_k(op: Value) -> Value | None:
    """Ranks by integer keys that no two elements share. Returns None for what a sorting network must do.

    The k-th value says which elements are in. Each of those is ranked by how many of the top values exceed it.
    """
    (x,), axis, count = op.operands, op.attrs["axis"], op.attrs["count"]
    length: int = x.static_shape[axis]
    if x.dtype != F32 or not 0 < count <= _MOST_COUNT or (count + 2) * length > highest(I32):
        return None
    moved = ops.move_axis(x if op.attrs["descending"] else -x, axis, -1)
    rows = moved.reshape((-1, length))
    top, from_end = largest_values(rows, count=count), length - 1 - ops.iota(rows.shape, 1)

    def indices_in(keys: Value) -> Value:
        """Decodes keys of the form n × length + `from_end`."""
        return length - 1 - (keys - keys / constant(length, I32) * length)

    last = top[:, count - 1 :]
    standing = (rows > last).astype(I32) + (rows >= last).astype(I32)
    chosen = indices_in(largest_values(standing * length + from_end, count=count))
    values = ops.take_along(rows, chosen, 1)
    not_above = ops.sum_((values.reshape((-1, count, 1)) >= top.reshape((-1, 1, count))).astype(F32), [2])
    keys = not_above.reshape(chosen.shape).astype(I32) * length + (length - 1 - chosen)
    order = indices_in(largest_values(keys, count=count))
    return ops.move_axis(order.reshape((*moved.shape[:-1], count)), -1, axis)
