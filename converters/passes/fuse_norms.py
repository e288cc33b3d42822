"""Fuses a layer norm or an RMS norm, with its gain and its shift, into the projections that read it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from converters.ir import AnyPrimitive, Graph, Value, constant, ops
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import F64
from converters.passes.blocks import has_blocks

_ROWS_AT_A_TIME = 1024


@dataclass(frozen=True)
class _Norm:
    steps: list[Value]  # The layer_norm or the rms_norm comes last.
    gain: Value | None
    shift: Value | None


def _keeps_rows(op: Value) -> bool:
    return op.prim is ops.reshape and op.shape[-1:] == op.operands[0].shape[-1:]


def _readers(x: Value, graph: Graph) -> Iterator[Value | None]:
    """Yields the ops that read the rows of `x` in any shape, and None for an output."""
    if graph.is_output(x):
        yield None
    for user in graph.users[x]:
        yield from _readers(user, graph) if _keeps_rows(user) else [user]


def _norm_before(x: Value, graph: Graph, takes_norm: Callable[[Value], bool]) -> _Norm | None:
    """Matches norm(y) × gain + shift, with or without either constant, if all its readers can take it in."""
    while _keeps_rows(x):
        x = x.operands[0]
    if not all(op is not None and op.prim is ops.project and takes_norm(op) for op in _readers(x, graph)):
        return None
    steps, constants = [x], dict[AnyPrimitive, Value]()
    for prim in (ops.add, ops.multiply):
        for before, other in (x.operands, x.operands[::-1]) if x.prim is prim else ():
            is_row = other.is_constant and other.size == other.shape[-1]
            if is_row and before.type == x.type and graph.has_one_use(before):
                steps.append(x := before)
                constants[prim] = ops.broadcast(other.reshape((-1,)), shape=x.shape[-1:])
                break
    is_by_row = x.prim in (ops.layer_norm, ops.rms_norm) and x.attrs["axes"] == (x.rank - 1,)
    return _Norm(steps, constants.get(ops.multiply), constants.get(ops.add)) if is_by_row else None


def _projected(shift: Value, op: Value) -> Value:
    """Multiplies a constant row by the op's matrix, of which only a part is dequantized at a time."""
    parts, row = [], shift.array.astype(F64)
    for start in range(0, op.static_shape[-1], _ROWS_AT_A_TIME):
        rows = [x.array[start : start + _ROWS_AT_A_TIME] for x in ops.matrix_of(op)]
        parts.append(ops.real_matrix(rows, op.attrs["bits"]) @ row)
    return constant(np.concatenate(parts), op.dtype)


def fuse_norms_into_projections(graph: Graph, takes_norm: Callable[[Value], bool]) -> Graph:
    """Fuses each norm whose readers the target's `takes_norm` all accepts. The shift joins the layer's bias.

    %1 = layer_norm(%0, epsilon=1e-5) * %gain + %shift
    %2 = project(%1, …, %w) + %bias
    →    %2 = project(%0, …, %gain, %w, centered=True, epsilon=1e-5) + (%w @ %shift + %bias)
    """
    shifted: dict[Value, tuple[Value, Value]] = {}  # The fused projection, and what the shift adds to it.

    def can_fuse(op: Value) -> bool:
        return op.attrs["epsilon"] is None and all(x.is_constant for x in ops.matrix_of(op)) and takes_norm(op)

    def fuse(op: Value, new: Mapping[Value, Value]) -> Value | None:
        for product, bias in (op.operands, op.operands[::-1]) if op.prim is ops.add else ():
            if product in shifted and bias.is_constant and graph.has_one_use(product):
                return shifted[product][0] + (shifted[product][1] + bias)
        if op.prim is not ops.project or (found := _norm_before(op.operands[0], graph, can_fuse)) is None:
            return None
        (rows, used, _, *matrix), norm = (new[x] for x in op.operands), found.steps[-1]
        absorb(op, *found.steps)  # The product comes first, since the cost is credited to the first node.
        gain = ops.full(rows.shape[-1:], 1, rows.dtype) if found.gain is None else found.gain
        settings = {"epsilon": norm.attrs["epsilon"], "centered": norm.prim is ops.layer_norm}
        fused = op.with_operands(new[norm.operands[0]].reshape(rows.shape), used, gain, *matrix, **settings)
        if found.shift is None or not found.shift.array.any():
            return fused
        shifted[op] = fused, _projected(found.shift, op)
        return fused + shifted[op][1]

    return rewrite_graph(graph, fuse) if has_blocks(graph) else graph
