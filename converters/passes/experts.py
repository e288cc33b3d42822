"""Recognises a mixture of experts that is written as PyTorch exports it: a product with gathered matrices."""

from collections.abc import Mapping

from converters.ir import Graph, Value, constant, ops
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import compact, is_float


def _gathered_matrices(x: Value) -> Value | None:
    """Returns the gather that takes one stored matrix for each row, which may then be widened."""
    x = x.operands[0] if x.prim is ops.convert and x.dtype.itemsize > x.operands[0].dtype.itemsize else x
    if x.prim is not ops.gather or x.attrs["axis"] or x.rank != 3 or not is_float(x.dtype):
        return None
    table, indices = x.operands
    is_stored = table.is_constant and table.rank == 3 and compact(table.array).shape == table.shape
    return x if is_stored and table.static_shape[0] > 1 and indices.dtype.itemsize >= 4 else None


def _as_experts(op: Value, new: Mapping[Value, Value]) -> Value | None:
    if op.prim is not ops.matmul or op.rank != 3 or not is_float(op.dtype):
        return None
    for side, (matrices, rows) in enumerate((op.operands, op.operands[::-1])):
        if op.shape[2 - side] == 1 and (gather := _gathered_matrices(matrices)) is not None:
            table, indices = gather.operands
            weights = table.array.swapaxes(1, 2) if side else table.array
            (experts, _, depth), count = weights.shape, op.shape[0]
            absorb(gather)
            chosen = ops.clip(new[indices], 0, experts - 1).reshape((count, 1))
            matrix = constant(weights.reshape(-1, depth))
            product = ops.expert_projection(new[rows].reshape((count, 1, depth)), chosen, [matrix], None, experts)
            return product.reshape(op.shape)
    return None


def has_gathered_experts(graph: Graph) -> bool:
    return any(_gathered_matrices(op) is not None for op in graph.all_ops)


def raise_experts(graph: Graph) -> Graph:
    """Multiplies by the chosen matrices where they are stored, so that none is copied.

    %1 = gather(f32[8,192,64], %chosen)
    %2 = matmul(%1, %x: f32[n,64,1])       →    %2 = project_by_expert(%x, …, %chosen, f32[1536,64], experts=8)
    """
    return rewrite_graph(graph, _as_experts) if has_gathered_experts(graph) else graph
