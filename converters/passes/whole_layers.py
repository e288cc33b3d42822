"""Raises layers that a source wrote out in smaller ops, so that a target can take them whole."""

from collections.abc import Callable, Mapping

import numpy as np

from converters.ir import Graph, Value, ops
from converters.ir.builder import uniform_value
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.symbols import is_symbolic
from converters.ir.types import is_float
from converters.passes.quantized_lowering.sink import is_known

New = Mapping[Value, Value]
_LARGEST_TRACED = 1 << 24  # Elements.


def _prelu(op: Value, new: New) -> Value | None:
    """Matches a choice by the sign of x between x and x × slopes. With one slope, it is a plain activation."""
    test, *branches = op.operands
    if test.prim not in (ops.greater, ops.greater_equal) or not is_float(op.dtype):
        return None
    is_negative = uniform_value(test.operands[0]) == 0
    (x, zero), (kept, leak) = (pair[::-1] if is_negative else pair for pair in (list(test.operands), branches))
    if uniform_value(zero) != 0 or kept is not x or x.type != op.type or leak.prim is not ops.multiply:
        return None
    slopes = leak.operands[leak.operands[0] is x]
    if x not in leak.operands or not is_known(slopes) or slopes.size == 1:
        return None
    absorb(test, leak)
    return ops.prelu(new[x], new[slopes])


def _nearest_by_gather(op: Value, new: New) -> Value | None:
    (x, indices), axis = op.operands, op.attrs["axis"]
    if x.rank != 4 or indices.rank != 1 or not indices.is_constant or is_symbolic(x.shape):
        return None
    taps = ops.Taps.nearest(np.clip(indices.array, 0, (length := x.static_shape[axis]) - 1))
    is_upsampling = taps.size > length > 1 and taps.sampling(length)
    return ops.resize_nearest(new[x], axes=[axis], taps=[taps]) if is_upsampling else None


def _nearest_by_repeats(op: Value, new: New) -> Value | None:
    """Matches reshapes and broadcasts that repeat each pixel along two axes, by following every element."""
    chain, x = list[Value](), op
    while x.prim in (ops.reshape, ops.broadcast):
        chain.insert(0, x)
        x = x.operands[0]
    has_repeats = any(one.prim is ops.broadcast for one in chain) and x.rank == op.rank == 4
    if not has_repeats or any(is_symbolic(one.shape) for one in (x, *chain)) or op.static_size > _LARGEST_TRACED:
        return None
    axes = [axis for axis in range(4) if op.shape[axis] != x.shape[axis]]
    if axes not in ([1, 2], [2, 3]) or any(x.shape[axis] == 1 or op.shape[axis] % x.shape[axis] for axis in axes):
        return None
    moved = wanted = np.arange(x.static_size, dtype=np.int32).reshape(x.static_shape)
    for one in chain:
        moved = (np.reshape if one.prim is ops.reshape else np.broadcast_to)(moved, one.static_shape)
    taps: list[ops.Taps] = []
    for axis in axes:
        indices = np.arange(op.static_shape[axis]) // (op.static_shape[axis] // x.static_shape[axis])
        wanted, taps = wanted.take(indices, axis), [*taps, ops.Taps.nearest(indices)]
    if not np.array_equal(moved, wanted):
        return None
    absorb(*chain)
    return ops.resize_nearest(new[x], axes=axes, taps=taps)


_RECOGNISERS: dict[object, Callable[[Value, New], Value | None]] = {
    ops.select: _prelu,
    ops.gather: _nearest_by_gather,
    ops.reshape: _nearest_by_repeats,
}


def raise_written_out_layers(graph: Graph) -> Graph:
    """Before and after:

    %1 = select(%0 < 0, %0 * slopes, %0)              →    %1 = prelu(%0, slopes)
    %2 = reshape(broadcast(reshape(%1), …), …)        →    %2 = resize_nearest(%1, axes=[1,2])
    """
    return rewrite_graph(graph, lambda op, new: _RECOGNISERS[op.prim](op, new) if op.prim in _RECOGNISERS else None)
