"""Packs the weights of dense layers and embeddings in blocks.

%1 = matmul(%x, f32[576,960])    →    %1 = project(%x, …, u8[960,18,16], %scales, %zeros, bits=4)
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from converters.ir import Array, Graph, Origin, Value, constant, ops
from converters.ir.graph import in_order
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F16, F32, U8
from converters.passes.blocks import are_equal
from converters.quantizer.block_rounding import BLOCK, in_blocks
from converters.report import Precision, QuantizedLayer

_LEAST_WEIGHTS = 1024
_LEAST_WORDS = 8192  # A table with fewer rows is more likely of positions, which are few bytes and suffer more.
_KEPT = "keep_float names it"
_PRECISIONS: dict[int | None, Precision] = {4: "int4", 8: "int8", None: "float"}


@dataclass(eq=False)
class _Matrix:
    """One weight matrix and its readers. A tied embedding is one matrix, even if the file stores it twice."""

    weights: Array  # [outputs, depth]
    readers: list[Value] = field(default_factory=list)
    bits: int | None = None
    reason: str | None = None  # Why it does not have 4 bits.
    blocks: list[Value] = field(default_factory=list)


def _is_stored_matrix(x: Value) -> bool:
    return x.is_constant and x.rank == 2 and x.dtype in (F16, F32) and x.static_size >= _LEAST_WEIGHTS


def _is_function_of_position(table: Array) -> bool:
    """True for a table of sines or cosines, whose slowest column hardly changes from row to row."""
    column = table[:256, -1].astype(F32)
    return bool(np.abs(np.diff(column)).sum() < np.abs(column).sum() / 10)


def _weights_of(op: Value) -> Array | None:
    if op.prim is ops.gather and op.attrs["axis"] == 0 and _is_stored_matrix(table := op.operands[0]):
        return None if table.static_shape[1] % BLOCK or _is_function_of_position(table.array) else table.array
    if op.prim is not ops.matmul:
        return None
    left, right = op.operands
    return (
        right.array.T
        if _is_stored_matrix(right)
        else left.array
        if _is_stored_matrix(left) and right.rank == 2
        else None
    )


def _last_layers(graph: Graph) -> Iterator[Value]:
    """Yields the products that reach an output with no further product on the way."""
    for op in in_order(graph.outputs.values(), stop=lambda op: ops.multiply_adds(op) is not None):
        yield op
        for region in op.regions:
            yield from _last_layers(region)


def _why_float(matrix: _Matrix, is_kept: Callable[[Origin], bool]) -> str | None:
    if any(is_kept(origin) for op in matrix.readers for origin in op.origins):
        return _KEPT if len(matrix.readers) == 1 else f"{_KEPT}, or a node with the same weights"
    if all(op.prim is ops.gather for op in matrix.readers) and len(matrix.weights) < _LEAST_WORDS:
        return "it is a small table"
    if matrix.weights.shape[1] < BLOCK:
        return "its rows are shorter than a block"
    return None if np.isfinite([matrix.weights.min(), matrix.weights.max()]).all() else "a weight is not finite"


class WeightPacker:
    """Rounds each matrix of a graph once, and puts the result into that graph or into another form of it."""

    def __init__(self, graph: Graph, is_kept: Callable[[Origin], bool], release_pages: Callable[[], None]) -> None:
        self._matrices: list[_Matrix] = []
        for op in graph.all_ops:
            if (weights := _weights_of(op)) is not None:
                if (matrix := self._matrix_with(weights)) is None:
                    self._matrices.append(matrix := _Matrix(weights))
                matrix.readers.append(op)
        last = {op for op in _last_layers(graph) if op.prim is ops.matmul}
        for matrix in self._matrices:
            matrix.reason = _why_float(matrix, is_kept)
            matrix.bits = None if matrix.reason else 4
            # With this layer in 4 bits, DistilGPT-2 is 20 times as far from its float self.
            if matrix.bits and len(matrix.weights) >= _LEAST_WORDS and not last.isdisjoint(matrix.readers):
                matrix.bits, matrix.reason = 8, "it scores the vocabulary, which 4 bits harm most"
            if matrix.bits:
                packed, scales = in_blocks(matrix.weights, matrix.bits)
                matrix.blocks = [constant(packed), constant(scales), ops.full(scales.shape, 2 ** (matrix.bits - 1), U8)]
            release_pages()

    def _matrix_with(self, weights: Array) -> _Matrix | None:
        def is_same(known: Array) -> bool:
            return known.__array_interface__ == weights.__array_interface__ or are_equal(known, weights)

        return next((matrix for matrix in self._matrices if is_same(matrix.weights)), None)

    @property
    def layers(self) -> list[QuantizedLayer]:
        """The report's entry for each reader of a matrix, with the multiply-adds of one row."""
        return [
            QuantizedLayer(
                node=origin.node,
                op=origin.op,
                nodes=[origin.node],
                precision=_PRECISIONS[matrix.bits],
                reason=matrix.reason,
                multiply_adds=0 if op.prim is ops.gather else matrix.weights.size,
            )
            for matrix in self._matrices
            for op in matrix.readers
            for origin in op.origins[:1]
        ]

    def packed(self, graph: Graph) -> Graph:
        return rewrite_graph(graph, self._pack, regions=self.packed)

    def _pack(self, op: Value, new: Mapping[Value, Value]) -> Value | None:
        matrix = None if (weights := _weights_of(op)) is None else self._matrix_with(weights)
        if matrix is None or matrix.bits is None:
            return None
        if op.prim is ops.gather:
            return ops.block_rows(new[op.operands[1]], *matrix.blocks, bits=matrix.bits, dtype=op.dtype)
        is_on_the_right = _is_stored_matrix(op.operands[1])
        rows = new[op.operands[0]] if is_on_the_right else new[op.operands[1]].transpose((1, 0))
        rows = ops.pad_axis(rows, rows.rank - 1, 0, -matrix.weights.shape[1] % BLOCK, 0)
        product = ops.projection(rows, matrix.blocks, matrix.bits)
        return product if is_on_the_right else product.transpose((1, 0))
