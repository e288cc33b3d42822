"""Rewrites the convolutions that the HTP refuses or gets wrong as simpler ones with the same results."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from converters.ir import Graph, Value, constant, ops
from converters.ir.interpreter import interpret
from converters.ir.types import I32
from converters.passes.quantized_lowering.sink import is_known, known_value

_MOST_SHALLOW_CHANNELS = 4


def _is_strided_depthwise(conv: Value) -> bool:
    return conv.operands[1].shape[-1] == 1 and bool(max(conv.attrs["window"].strides) > 1)


def needs_plain_kernel(conv: Value) -> bool:
    """True for a depthwise convolution with both a stride and a dilation, which the HTP mostly refuses."""
    return _is_strided_depthwise(conv) and bool(max(conv.attrs["window"].dilations) > 1)


def needs_one_group(conv: Value) -> bool:
    """True for a quantized, strided depthwise convolution of two to four channels, which the HTP gets wrong."""
    is_shallow = 1 < conv.attrs["groups"] <= _MOST_SHALLOW_CHANNELS
    return is_shallow and _is_strided_depthwise(conv) and conv.operands[1].prim is ops.dequantize


def with_zeros(weights: Value, insert_zeros: Callable[[Value], Value]) -> Value:
    """Inserts zeros into each filter. Quantized filters stay quantized, and get their zero point there."""
    if weights.prim is not ops.dequantize or not is_known(weights):
        return insert_zeros(weights)
    stored, scale, zero = weights.operands
    if any(x.size not in (1, x.shape[0]) for x in (scale, zero) if x.rank):
        return insert_zeros(known_value(weights))
    filled = insert_zeros(stored.astype(I32) - zero.astype(I32)) + zero.astype(I32)
    (integers,) = interpret(Graph({}, {"filled": filled}), {}).values()  # Folding leaves large constants alone.
    return weights.with_operands(constant(integers, stored.dtype), scale, zero)


def _in_one_group(conv: Value) -> Value:
    (x, weights, bias), groups = conv.operands, conv.attrs["groups"]
    own_channel = np.repeat(np.eye(groups, dtype=bool), weights.static_shape[0] // groups, axis=0)
    mask = constant(own_channel.reshape(-1, *[1] * (weights.rank - 2), groups))
    return conv.with_operands(x, with_zeros(weights, lambda w: ops.select(mask, w, 0)), bias, groups=1)


def _without_dilation(conv: Value) -> Value:
    (x, weights, bias), window = conv.operands, conv.attrs["window"]
    spread = with_zeros(weights, lambda w: ops.spread(w, (1, *window.dilations, 1), 0))
    plain = replace(window, sizes=window.extents, dilations=(1,) * window.rank)
    return conv.with_operands(x, spread, bias, window=plain)


def simpler_form(conv: Value) -> Value | None:
    """Removes one thing from a convolution that the HTP does not take: its groups, its padding or its dilation."""
    (x, weights, bias), window = conv.operands, conv.attrs["window"]
    if needs_one_group(conv):
        return _in_one_group(conv)
    if any(map(any, window.pads)) and not needs_plain_kernel(conv):
        return conv.with_operands(ops.pad_for(x, window, 0), weights, bias, window=window.unpadded())
    return _without_dilation(conv) if max(window.dilations) > 1 else None
