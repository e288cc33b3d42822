"""Packs the weights of dense layers and embeddings in blocks.

%1 = matmul(%x, f32[576,960])    →    %1 = project(%x, …, u8[960,18,16], %scales, %zeros, bits=4)
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from converters.engines.onnx.observing import Moments, Patches
from converters.engines.reference import Arrays
from converters.ir import Array, Graph, Origin, Value, constant, ops
from converters.ir.builder import building
from converters.ir.graph import in_order
from converters.ir.rewrite import rewrite_graph
from converters.ir.symbols import example_of
from converters.ir.types import F16, F32, U8
from converters.options import KEPT_FLOAT
from converters.passes.blocks import are_equal
from converters.quantizer.block_rounding import BLOCK, in_blocks
from converters.quantizer.float_model import legal_form
from converters.quantizer.simulator import Simulator
from converters.report import Precision, QuantizedLayer

_LEAST_WEIGHTS = 1024
_LEAST_WORDS = 8192  # A table with fewer rows is more likely of positions, which are few bytes and suffer more.
_MOST_ROWS = 8192  # Of a layer's input, for its second moments.
_NO_MATRIX = "it is no dense layer with stored weights"
_PRECISIONS: dict[int | None, Precision] = {4: "int4", 8: "int8", None: "float"}


@dataclass(eq=False)
class Matrix:
    """One weight matrix and its readers. A tied embedding is one matrix, even if the file stores it twice."""

    weights: Array  # [outputs, depth]
    readers: list[Value] = field(default_factory=list)
    bits: int | None = None
    reason: str | None = None  # Why it does not have 4 bits.
    blocks: dict[int, list[Value]] = field(default_factory=dict)  # By the bits that it has been rounded to.

    def round(self, bits: int, moments: Moments | None = None) -> None:
        packed, scales = in_blocks(self.weights, bits, moments)
        self.blocks[bits] = [constant(packed), constant(scales), ops.full(scales.shape, 2 ** (bits - 1), U8)]


def _is_stored_matrix(x: Value) -> bool:
    return x.is_constant and x.rank == 2 and x.dtype in (F16, F32) and x.static_size >= _LEAST_WEIGHTS


def _is_function_of_position(table: Array) -> bool:
    """True for a table of sines or cosines, whose slowest column hardly changes from row to row."""
    column = table[:256, -1].astype(F32)
    return bool(np.abs(np.diff(column)).sum() < np.abs(column).sum() / 10)


def _weights_of(op: Value) -> Array | None:
    if op.prim is ops.gather and op.attrs["axis"] == 0 and _is_stored_matrix(table := op.operands[0]):
        return None if table.static_shape[1] % BLOCK or _is_function_of_position(table.array) else table.array
    if op.prim is ops.project_by_expert:
        return weights.array if _is_stored_matrix(weights := ops.matrix_of(op)[0]) else None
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


def _routers(graph: Graph) -> set[Value]:
    """Returns the products whose results choose experts, among the other ops on the way."""
    choices = [op.operands[2] for op in graph.all_ops if op.prim is ops.project_by_expert]
    return set(in_order(choices, stop=lambda op: ops.multiply_adds(op) is not None))


def _why_float(matrix: Matrix, is_kept: Callable[[Origin], bool], routers: set[Value]) -> str | None:
    if any(is_kept(origin) for op in matrix.readers for origin in op.origins):
        return KEPT_FLOAT if len(matrix.readers) == 1 else f"{KEPT_FLOAT}, or a node with the same weights"
    if all(op.prim is ops.gather for op in matrix.readers) and len(matrix.weights) < _LEAST_WORDS:
        return "it is a small table"
    if any(op in routers and op.prim is ops.matmul for op in matrix.readers):
        return "it chooses experts, and a small error would choose others"
    if matrix.weights.shape[1] < BLOCK:
        return "its rows are shorter than a block"
    return None if np.isfinite([matrix.weights.min(), matrix.weights.max()]).all() else "a weight is not finite"


@dataclass(frozen=True)
class Inputs:
    """What a graph's dense layers read in use."""

    simulator: Simulator
    samples: Sequence[Arrays]
    are_texts: bool


class WeightPacker:
    """Rounds each matrix of a graph once, and puts the result into that graph or into another form of it."""

    def __init__(self, graph: Graph, is_kept: Callable[[Origin], bool], release_pages: Callable[[], None]) -> None:
        self._graph, self._release_pages, self.matrices = graph, release_pages, list[Matrix]()
        self._matrix_of: dict[Value, Matrix] = {}
        for op in graph.all_ops:
            if (weights := _weights_of(op)) is not None:
                if (matrix := self._matrix_with(weights)) is None:
                    self.matrices.append(matrix := Matrix(weights))
                matrix.readers.append(op)
                self._matrix_of[op] = matrix
        last, routers = {op for op in _last_layers(graph) if op.prim is ops.matmul}, _routers(graph)
        for matrix in self.matrices:
            matrix.reason = _why_float(matrix, is_kept, routers)
            matrix.bits = None if matrix.reason else 4
            # With this layer in 4 bits, DistilGPT-2 is 20 times as far from its float self.
            if matrix.bits and len(matrix.weights) >= _LEAST_WORDS and not last.isdisjoint(matrix.readers):
                matrix.bits, matrix.reason = 8, "it scores the vocabulary, which 4 bits harm most"
            release_pages()

    def round_with_feedback(self, inputs: Inputs) -> None:
        """Rounds each 4-bit matrix that one dense layer has to itself. The others go to their nearest values."""
        waiting, outermost = dict[tuple[Value, Patches], list[Matrix]](), set(self._graph.ops)
        for matrix in self.matrices:
            op, *others = matrix.readers
            is_dense = op.prim is ops.matmul and _is_stored_matrix(op.operands[1])
            if matrix.bits == 4 and is_dense and not others and op in outermost:
                waiting.setdefault((op.operands[0], Patches(is_text=inputs.are_texts)), []).append(matrix)
        for key, moments in inputs.simulator.moments(
            self._graph, list(waiting), inputs.samples, _MOST_ROWS, legal_form
        ):
            for matrix in waiting[key]:
                matrix.round(4, moments)
            self._release_pages()

    def _matrix_with(self, weights: Array) -> Matrix | None:
        def is_same(known: Array) -> bool:
            return known.__array_interface__ == weights.__array_interface__ or are_equal(known, weights)

        return next((matrix for matrix in self.matrices if is_same(matrix.weights)), None)

    @property
    def layers(self) -> list[QuantizedLayer]:
        """The report's entry for each reader of a matrix, and for each other product."""
        found = []
        for op in self._graph.all_ops:
            matrix, work = self._matrix_of.get(op), ops.multiply_adds(op)
            for origin in op.origins[:1] if matrix or work is not None else ():
                precision, reason = (_PRECISIONS[matrix.bits], matrix.reason) if matrix else ("float", _NO_MATRIX)
                own = {"precision": precision, "reason": reason, "multiply_adds": example_of(work or 0)}
                found.append(QuantizedLayer(node=origin.node, op=origin.op, nodes=[origin.node], **own))
        return found

    def packed(self, graph: Graph, bits: Mapping[Matrix, int | None] | None = None) -> Graph:
        """`bits` gives some matrices other widths than their own, for a trial."""

        def pack(op: Value, new: Mapping[Value, Value]) -> Value | None:
            matrix = self._matrix_of.get(op) or (
                None if (weights := _weights_of(op)) is None else self._matrix_with(weights)
            )
            if matrix is None or (own := (bits or {}).get(matrix, matrix.bits)) is None:
                return None
            if own not in matrix.blocks:
                with building():
                    matrix.round(own)
                self._release_pages()
            return _with_blocks(op, new, matrix.blocks[own], own)

        return rewrite_graph(graph, pack, regions=partial(self.packed, bits=bits))


def _with_blocks(op: Value, new: Mapping[Value, Value], blocks: Sequence[Value], bits: int) -> Value:
    if op.prim is ops.gather:
        return ops.block_rows(new[op.operands[1]], *blocks, bits=bits, dtype=op.dtype)
    if op.prim is ops.project_by_expert:
        x, used, chosen = (new[operand] for operand in op.operands[:3])
        return op.with_operands(ops.in_whole_blocks(x, BLOCK), used, chosen, *blocks, bits=bits)
    is_on_the_right = _is_stored_matrix(op.operands[1])
    rows = new[op.operands[0]] if is_on_the_right else new[op.operands[1]].transpose((1, 0))
    product = ops.projection(ops.in_whole_blocks(rows, BLOCK), blocks, bits)
    return product if is_on_the_right else product.transpose((1, 0))
