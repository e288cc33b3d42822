"""Rewrites for weights that are quantized in blocks, and for the products that read them."""

from collections.abc import Mapping

import numpy as np

from converters.ir import Array, Graph, Value, constant, ops
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import U8, compact, highest, is_float, lowest

_ROWS_COMPARED_AT_ONCE = 256


def has_blocks(graph: Graph) -> bool:
    return any(op.prim in ops.MATRIX_READERS for op in graph.all_ops)


def expand_blocks(graph: Graph) -> Graph:
    """Decomposes block-quantized ops, for targets that can't read packed weights.

    Each weight becomes a byte, and is widened at run time.
    """

    def expand(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim not in ops.MATRIX_READERS:
            return None
        assert op.prim.decompose
        return op.prim.decompose(*(new[x] for x in op.operands), **op.attrs)

    return rewrite_graph(graph, expand) if has_blocks(graph) else graph


def as_blocks(stored: Array, scales: Array, zeros: Array) -> tuple[list[Value], int]:
    """Packs integers [outputs, blocks, size] into 4 or 8 bits. Returns the matrix operands and the bit width."""
    low, high = min(stored.min(), zeros.min()), max(stored.max(), zeros.max())
    if low >= 0 and high < 16:
        bits, shift = 4, 0
    elif low >= -8 and high < 8:
        bits, shift = 4, 8
    else:
        bits, shift = 8, -int(lowest(stored.dtype))
    fields, zeros = (x.view(U8) + np.uint8(shift) for x in (stored, zeros))
    by_block = (np.broadcast_to(x, (*stored.shape[:2], 1))[..., 0] for x in (scales, zeros))
    return [constant(x) for x in (ops.pack_fields(fields, bits), *by_block)], bits


def _dequantized_matrix(weights: Value, depth_axis: int, by_channel: bool) -> tuple[list[Value], int] | None:
    """Returns the packed blocks and their bit width, if `weights` is a constant dequantized along `depth_axis`."""
    if weights.rank != 2:
        return None
    if weights.prim is ops.transpose:
        return _dequantized_matrix(weights.operands[0], 1 - depth_axis, by_channel)
    op = weights.operands[0] if weights.prim is ops.reshape else weights
    if op.prim is not ops.dequantize or not all(x.is_constant for x in op.operands):
        return None
    arrays, outputs = [x.array for x in op.operands], weights.shape[1 - depth_axis]
    if op is weights and by_channel:  # A whole row is one block.
        arrays = [np.expand_dims(x, depth_axis) for x in arrays]
    if arrays[0].ndim != 3 or highest(arrays[0].dtype) > 255:
        return None
    stored, scales, zeros = (x.transpose(2, 0, 1) if depth_axis == 0 else x for x in arrays)
    fits = len(stored) == outputs and stored.shape[2] % ops.BLOCK_MULTIPLE == 0
    return as_blocks(stored, scales, zeros) if fits and scales.shape[2] == zeros.shape[2] == 1 else None


def pack_blocks(graph: Graph, by_channel: bool = False) -> Graph:
    """Packs the weights that a model dequantizes in blocks. `by_channel` also takes those with a scale for each row.

    %0 = dequantize(%w: i8[18,32,960], %scales, %zeros)
    %1 = matmul(%x, reshape(%0, shape=[576,960]))    →    %1 = project(%x, …, u8[960,18,16], %scales, %zeros, bits=4)
    """

    def pack(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is ops.matmul and (found := _dequantized_matrix(op.operands[1], 0, by_channel)):
            absorb(op.operands[1])
            return ops.projection(new[op.operands[0]], *found)
        is_embedding = op.prim is ops.gather and op.attrs["axis"] == 0
        if is_embedding and (found := _dequantized_matrix(op.operands[0], 1, by_channel)):
            absorb(op.operands[0])
            return ops.block_rows(new[op.operands[1]], *found[0], bits=found[1], dtype=op.dtype)
        return None

    return rewrite_graph(graph, pack) if any(op.prim is ops.dequantize for op in graph.ops) else graph


def are_equal(a: Array, b: Array) -> bool:
    """Compares two weight matrices piecewise, starting with the first row, where nearly all unequal ones differ."""
    if (a.dtype, a.shape) != (b.dtype, b.shape) or not np.array_equal(a[:1], b[:1]):
        return False
    parts = (slice(start, start + _ROWS_COMPARED_AT_ONCE) for start in range(0, len(a), _ROWS_COMPARED_AT_ONCE))
    return all(np.array_equal(a[part], b[part]) for part in parts)


def is_dense_layer(op: Value) -> bool:
    """True for a matmul with stored float weights that a `project` can take."""
    if op.prim is not ops.matmul or not is_float(op.dtype) or not (weights := op.operands[1]).is_constant:
        return False
    is_whole = weights.rank == 2 and compact(weights.array).shape == weights.shape
    return is_whole and weights.static_shape[0] % ops.BLOCK_MULTIPLE == 0


def _float_tables(graph: Graph) -> list[Value]:
    gathered = (op.operands[0] for op in graph.ops if op.prim is ops.gather)
    return [x for x in gathered if x.is_constant and x.rank == 2]


def tied_layers(graph: Graph) -> dict[Value, Value]:
    """Returns each dense layer whose weights are the transpose of an embedding table, with that table."""
    tables, layers = _float_tables(graph), filter(is_dense_layer, graph.ops)
    return {op: table for op in layers for table in tables if are_equal(table.array, op.operands[1].array.T)}


def project_tied_layers(graph: Graph, tied: Mapping[Value, Value]) -> Graph:
    """Makes the `tied_layers` read their tables, so that no transposed copy is stored."""
    return rewrite_graph(
        graph, lambda op, new: ops.projection(new[op.operands[0]], [tied[op]], None) if op in tied else None
    )


def tie_embeddings(graph: Graph) -> Graph:
    """Makes a projection share the embedding table that equals its matrix, so that tied weights are stored once."""
    if not has_blocks(graph):
        return graph
    tables = [ops.matrix_of(op) for op in graph.ops if op.prim is ops.block_rows]
    tables += [[table] for table in _float_tables(graph)]

    def tie(op: Value, new: Mapping[Value, Value]) -> Value | None:
        for table in tables if op.prim is ops.project else ():
            if all(are_equal(a.array, b.array) for a, b in zip(table, ops.matrix_of(op), strict=False)):
                return op.with_operands(*(new[x] for x in op.operands[:3]), *(new.get(x, x) for x in table))
        return None

    return rewrite_graph(graph, tie)
