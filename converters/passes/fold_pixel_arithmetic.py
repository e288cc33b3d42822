"""Folds the arithmetic on an image's channels into the convolutions that read it."""

import math
from collections.abc import Mapping

import numpy as np

from converters.ir import Array, Graph, Value, constant, ops
from converters.ir.builder import credited_to
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.symbols import static
from converters.ir.types import F32, F64, U8

_MOST_CHANNELS, _MOST_STEPS = 4, 16
_PIXELS_IN_A_PIECE = 32


def _comes_from_bytes(x: Value) -> bool:
    """True for pixels, which are finite. A weight of zero can then stand for a channel that is dropped."""
    is_narrow = x.shape[-1] in range(_MOST_CHANNELS + 1)
    for _ in range(_MOST_STEPS):
        x = x.operands[0] if x.dtype == F32 and x.operands else x
    return is_narrow and x.dtype == U8


def _by_channel(op: Value) -> Array | None:
    known = op.operands[1]
    if not known.is_constant or known.size not in (1, known.shape[-1]) or op.operands[0].shape != op.shape:
        return None
    return np.broadcast_to(known.array.reshape(-1), static(op.shape[-1]))


def _as_affine(op: Value) -> tuple[Array, Array] | None:
    """Returns the matrix [outputs, inputs] and the offsets, if the op only mixes the channels of each pixel."""
    if op.dtype != F32 or not op.operands or (x := op.operands[0]).dtype != F32 or x.shape[:-1] != op.shape[:-1]:
        return None
    if not (isinstance(inputs := x.shape[-1], int) and isinstance(outputs := op.shape[-1], int)):
        return None
    same, zeros = np.eye(inputs), np.zeros(outputs)
    if op.prim in (ops.multiply, ops.add, ops.subtract) and (vector := _by_channel(op)) is not None:
        if op.prim is not ops.multiply:
            return same, vector if op.prim is ops.add else -vector
        # The step from bytes to fractions stays. It is free, and without it float16 weights would be subnormal.
        return None if x.prim is ops.convert else (same * vector, zeros)
    if op.prim is ops.slice_ and not any(op.attrs["starts"]) and op.attrs["strides"][-1] == 1:
        return same[:outputs], zeros
    if op.prim is ops.reverse and tuple(op.attrs["axes"]) == (op.rank - 1,):
        return same[::-1], zeros
    return (np.ones((outputs, 1)), zeros) if op.prim is ops.broadcast and inputs == 1 else None


def _on_whole_rows(x: Value) -> Value:
    """Subtracts from long pieces of a row. Three or four channels would leave most of a vector idle."""
    if x.prim is not ops.subtract or not isinstance(width := x.shape[-2], int) or _as_affine(x) is None:
        return x
    if (offsets := _by_channel(x)) is None or not np.ptp(offsets):
        return x
    with credited_to(x):
        pixels = math.gcd(width, _PIXELS_IN_A_PIECE)
        rows = x.operands[0].reshape((*x.shape[:-2], width // pixels, pixels * len(offsets)))
        return (rows - constant(np.tile(offsets, pixels), F32)).reshape(x.shape)


def fold_pixel_arithmetic(graph: Graph) -> Graph:
    """Folds scales, offsets and the choice of channels. An offset stays before a convolution that pads with zeros.

    %2 = slice(%1, the first 3 of 4 channels)
    %3 = multiply(%2, s)                         →    %4 = conv(%1, w × s and zeros for the fourth channel, b)
    %4 = conv(%3, w, b)
    """

    def fold(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.conv or op.dtype != F32 or op.attrs["groups"] != 1:
            return None
        x, *stored = (new[operand] for operand in op.operands)
        if not (all(one.is_constant for one in stored) and _comes_from_bytes(x)):
            return None
        (weights, bias), pads = (one.array.astype(F64) for one in stored), any(map(any, op.attrs["window"].pads))
        while (affine := _as_affine(x)) and not (pads and affine[1].any()):
            bias = bias + (weights @ affine[1]).reshape(len(weights), -1).sum(1)
            absorb(op, x)
            weights, x = weights @ affine[0], x.operands[0]
        x = _on_whole_rows(x)
        return None if x is new[op.operands[0]] else op.with_operands(x, constant(weights, F32), constant(bias, F32))

    return rewrite_graph(graph, fold) if any(x.dtype == U8 for x in graph.inputs.values()) else graph
