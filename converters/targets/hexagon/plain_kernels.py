"""Kernels for ops that are no quantized ones: quantizing itself, an image's change of layout, and float products."""

import math
from collections.abc import Mapping, Sequence

from converters.ir import Graph, Value, ops
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F32
from converters.loops.index import ZERO
from converters.loops.nest import Nest
from converters.loops.nodes import Buffer, Call
from converters.loops.routines import Routine, call_for, for_each_part
from converters.targets.hexagon.elementwise_kernels import flip_of

_FEWEST_ELEMENTS = 256  # Below that, loops that fuse with their neighbours cost no more.
_MOST_PLANES = 8
_FLOAT_TILE, _LEAST_DEPTH = 4, 16


def _emit_quantize(nest: Nest, buffers: Sequence[Buffer]) -> None:
    *_, zero, out = buffers
    sizes = {"count": out.type.size, "zero_flip": flip_of(zero), "flip": flip_of(out)}
    nest.add(Call("quantize", tuple(nest.element(x, ZERO) for x in buffers), sizes))


def _quantized(x: Value, scale: Value, zero: Value) -> Value:
    if x.prim is ops.transpose:  # Bytes are less to move.
        return _interleaved(_quantized(x.operands[0], scale, zero).transpose(x.attrs["perm"]))
    op = ops.quantize(x, scale, zero)
    return call_for(Routine("hvx_quantize", op, (0, 1, 2), _emit_quantize, any_sign=True))


def _interleaved(op: Value) -> Value:
    """Itself, unless it moves a short axis to the end."""
    if op.prim is not ops.transpose:
        return op
    *others, moved = op.attrs["perm"]
    if others != sorted(others) or op.shape[-1] > _MOST_PLANES:
        return op
    sizes = {"channels": op.shape[-1], "pixels": math.prod(op.shape[moved:-1])}
    if sizes["channels"] * sizes["pixels"] < _FEWEST_ELEMENTS:
        return op
    emit = for_each_part("interleave", math.prod(op.shape[:moved]), lambda _: sizes, (0, 1))
    return call_for(Routine("hvx_interleave", op, (0,), emit))


def with_byte_kernels(graph: Graph) -> Graph:
    def choose(op: Value, new: Mapping[Value, Value]) -> Value | None:
        operands = [new[operand] for operand in op.operands]
        if not ops.is_byte(op.dtype) or op.size < _FEWEST_ELEMENTS:
            return None
        if op.prim is ops.quantize and operands[0].dtype == F32 and operands[1].size == operands[2].size == 1:
            return _quantized(*operands)
        return _interleaved(op.with_operands(*operands)) if op.prim is ops.transpose else None

    return rewrite_graph(graph, choose)


def with_float_kernels(graph: Graph) -> Graph:
    def choose(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.matmul or op.dtype != F32:
            return None
        a, b = (new[operand] for operand in op.operands)
        (depth, columns), sets = b.shape[-2:], math.prod(b.shape[:-2])
        rows = op.size // (sets * columns)
        if min(rows, columns) < _FLOAT_TILE or depth < _LEAST_DEPTH:
            return None
        sizes = {"rows": rows, "depth": depth, "columns": columns}
        emit = for_each_part("float_matmul", sets, lambda _: sizes, (0, 1, 2))
        return call_for(Routine("float_matmul", op.with_operands(a, b), (0, 1), emit))

    return rewrite_graph(graph, choose)
