"""Raises every form of a quantized convolution or matmul to one `layer` op, for targets that take layers whole.

ONNX and StableHLO write dequantize → op → quantize, which `fuse_quantized` has made one op. TFLite and TOSA write an
integer product, a bias, a rescale and a clamp: `as_layer` raises the product, and `fuse_into_layers` adds the rest.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from converters.ir import Array, Graph, Value, constant, ops
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import I8, I32, highest, lowest
from converters.passes.quantized_lowering.fixed_point import multiplier_and_shift
from converters.passes.quantized_lowering.layers import LAYER_KINDS, LayerForm, Rescaling, layer
from converters.passes.quantized_lowering.products import accumulation
from converters.passes.zero_points import with_signed_operands

_LARGEST_RATIO = 256  # A ratio of this or more saturates int8 for any accumulator but zero.


def is_quantized_layer(op: Value) -> bool:
    """True if `op` is a fused quantized convolution or matmul, or a plain one of 8-bit or 16×8-bit integers."""
    return op.attrs["kind"] in LAYER_KINDS if op.prim is ops.quantized else ops.is_integer_product(op)


def rescaling_for(ratio: ArrayLike, output: ops.Quantization) -> Rescaling:
    multiplier, shift = multiplier_and_shift(np.minimum(ratio, _LARGEST_RATIO))
    return Rescaling(multiplier, shift.astype(I32), False, int(output.zero), output.low, output.high)


def as_layer(op: Value) -> Value:
    """Raises an 8-bit op for which `is_quantized_layer` holds. A plain one gives its accumulator. Raises Declined."""
    if op.prim is ops.quantized:
        sums = accumulation(op)
        form = replace(sums.form, rescaling=rescaling_for(sums.ratio, op.attrs["output"]))
        return layer_like(op, form, op.operands[0], sums.weights, constant(sums.bias))
    op = op if (signed := with_signed_operands(op)) is None else signed
    return layer_like(op, LayerForm.of(op), *op.operands)


def layer_like(
    op: Value, form: LayerForm, x: Value, weights: Value, bias: Value | None = None, *, is_counted: bool = True
) -> Value:
    """Builds a layer of the shape of `op`. Padding of `x` with its zero point becomes part of the window."""
    # A transposed convolution multiplies once per input pixel, and the others once per output pixel.
    pixels = math.prod((x if form.kind == "conv_transpose" else op).static_shape[:-1])
    multiply_adds = pixels * op.static_shape[-1] * form.depth(weights) if is_counted else 0
    if form.kind == "conv" and _pads_space_with(x, form.input_zero):
        absorb(x)
        pads = tuple((a[0] + b[0], a[1] + b[1]) for a, b in zip(form.window.pads, x.attrs["pads"][1:-1], strict=True))
        x, form = x.operands[0], replace(form, window=replace(form.window, pads=pads))
    bias = ops.full(op.shape[-1:], 0, I32) if bias is None else bias
    return layer(x, weights, bias, form=form, multiply_adds=multiply_adds)


def _pads_space_with(x: Value, zero: int) -> bool:
    if x.prim is not ops.pad or x.attrs["value"] != zero or not x.operands[0].size:
        return False
    return not any((*x.attrs["pads"][0], *x.attrs["pads"][-1]))


def fuse_into_layers(graph: Graph, takes: Callable[[Rescaling], bool]) -> Graph:
    """Fuses the bias, rescale and clamp after a layer into it, unless a value between them has another user.

    `takes` says whether the target's kernels can apply a rescaling.

    clamp(rescale(add(layer(%x, %w, 0), %b), %m, %s))    →    layer(%x, %w, %b), with that rescaling
    """

    def fuse(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim not in (ops.add, ops.rescale, ops.clamp):
            return None
        chain = _back_to_layer(graph, op, new)
        if chain is None or (fused := _with_user(op, chain, new, takes)) is None:
            return None
        return fused.reshape(op.shape)

    return rewrite_graph(graph, fuse) if any(op.prim is layer for op in graph.ops) else graph


def _unshaped(x: Value) -> Value:
    return x.operands[0] if x.prim is ops.reshape else x


def _back_to_layer(graph: Graph, user: Value, new: Mapping[Value, Value]) -> list[Value] | None:
    """Returns the ops from the user's operand back to a layer. Clamps may lie between the layer and a rescale."""
    between = (ops.reshape, ops.minimum, ops.maximum, ops.clamp) if user.prim is ops.rescale else (ops.reshape,)
    chain = [user.operands[0]]
    while graph.has_one_use(x := chain[-1]) and x.size == user.size and x.shape[-1:] == user.shape[-1:]:
        if _unshaped(new[x]).prim is layer:
            return chain if _unshaped(new[x]).shape[-1:] == user.shape[-1:] else None
        if x.prim not in between:
            break
        chain.append(x.operands[0])
    return None


def _by_channel(x: Value, channels: int) -> Array | None:
    """Returns a constant's entry for each channel, or None unless it varies along the last axis alone."""
    if not x.is_constant or x.size != (x.shape[-1] if x.rank else 1):
        return None
    return np.broadcast_to(x.array.reshape(-1), channels)


def _with_user(
    user: Value, chain: list[Value], new: Mapping[Value, Value], takes: Callable[[Rescaling], bool]
) -> Value | None:
    op = _unshaped(new[chain[-1]])
    (x, weights, bias), form, channels = op.operands, op.attrs["form"], op.static_shape[-1]
    constants = [found for other in user.operands[1:] if (found := _by_channel(new[other], channels)) is not None]
    if len(constants) < len(user.operands) - 1 or (user.prim is ops.clamp) != (form.rescaling is not None):
        return None
    if user.prim is ops.add:
        bias += constant(constants[0])
    elif user.prim is ops.clamp:
        low, high = np.clip([form.rescaling.low, form.rescaling.high], user.attrs["low"], user.attrs["high"]).tolist()
        form = replace(form, rescaling=replace(form.rescaling, low=low, high=high))
    else:
        multiplier, shift = (part.astype(I32) for part in constants)
        rescaling = Rescaling(multiplier, shift, user.attrs["twice"], user.attrs["zeros"][1])
        is_plain = user.dtype == I8 and user.attrs["zeros"][0] == 0 and takes(rescaling)
        if not is_plain or not all(_changes_nothing(limit, rescaling) for limit in chain[:-1]):
            return None
        form = replace(form, rescaling=rescaling)
    absorb(op, *reversed(chain))
    return op.with_operands(x, weights, bias, form=form)


def _changes_nothing(limit: Value, rescaling: Rescaling) -> bool:
    """True if the clamp is redundant: each accumulator that it cuts off saturates int8 with it or without."""
    if limit.prim is ops.reshape:
        return True
    if limit.prim is ops.clamp:
        bounds = [(limit.attrs["low"], -1), (limit.attrs["high"], 1)]
    elif (entries := _by_channel(limit.operands[1], len(rescaling.shift))) is not None:
        bounds = [(entries, -1 if limit.prim is ops.maximum else 1)]
    else:
        return False
    ratio = np.ldexp(rescaling.multiplier.astype(float), -rescaling.shift)
    return all(
        ((sign * ratio * bound > 257) | (bound >= highest(I32) if sign > 0 else bound <= lowest(I32) + 1)).all()
        for bound, sign in bounds
    )
