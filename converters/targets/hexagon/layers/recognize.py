"""Finds the layers: in quantized ops as ONNX has them, and in plain integer ops as TOSA and TensorFlow Lite do."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from converters.ir import Graph, Value, constant, ops
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import I8, I32, highest, lowest
from converters.passes import decline_unless
from converters.passes.quantized_lowering.products import accumulation
from converters.passes.zero_points import with_signed_operands
from converters.targets.hexagon.kernels.scaling import fits_kernels, rescaling_for
from converters.targets.hexagon.layers.layer import Form, Rescaling, by_channel, layer

PRODUCTS = ("conv", "conv_transpose", "matmul")


def multiply_adds_of(op: Value) -> int:
    """Of a quantized or a plain product. A transposed convolution's do not count the gaps between its inputs."""
    x, weights = op.operands[:2]
    kind = op.attrs.get("kind", op.prim.name)
    if kind == "matmul":
        return op.static_size * x.static_shape[-1]
    return math.prod((op if kind == "conv" else x).static_shape[:-1]) * weights.static_size


def layer_like(
    op: Value,
    operands: tuple[Value, Value, Value],
    zeros: tuple[int, ArrayLike],
    rescaling: Rescaling | None = None,
    is_counted: bool = True,
) -> Value:
    """A layer of the shape and the window that a quantized or a plain product has. Raises Declined."""
    (x, weights, bias), kind = operands, op.attrs.get("kind", op.prim.name)
    attrs = ops.core_attributes(op) if op.prim is ops.quantized else op.attrs
    window, groups = attrs.get("window", ops.Window.plain((1,))), attrs.get("groups", 1)
    decline_unless(window.rank <= 2, "the kernels take 1-D and 2-D windows")
    is_known = weights.is_constant and bias.is_constant
    decline_unless(groups == 1 or is_known, "its groups have filters that are computed at run time")
    if kind == "conv" and _pads_space_with(x, zeros[0]):
        absorb(x)
        pairs = zip(window.pads, x.attrs["pads"][1:-1], strict=True)
        x, window = x.operands[0], replace(window, pads=tuple((a[0] + b[0], a[1] + b[1]) for a, b in pairs))
    form = Form(kind, window, groups, zeros[0], np.broadcast_to(zeros[1], op.static_shape[-1]), rescaling)
    return layer(x, weights, bias, form=form, multiply_adds=multiply_adds_of(op) if is_counted else 0)


def _pads_space_with(x: Value, zero: int) -> bool:
    if x.prim is not ops.pad or x.attrs["value"] != zero or not x.operands[0].size:
        return False
    return not any((*x.attrs["pads"][0], *x.attrs["pads"][-1]))


def layer_of_quantized(op: Value) -> Value:
    sums = accumulation(op)
    operands = op.operands[0], sums.weights, constant(sums.bias)
    zeros = int(op.attrs["inputs"][0].zero), sums.weight_zero
    return layer_like(op, operands, zeros, rescaling_for(sums.ratio, op.attrs["output"]))


def layer_of_plain(op: Value) -> Value:
    """Of bytes, with int32 sums as its result. So is every layer of a dynamically quantized model."""
    op = op if (signed := with_signed_operands(op)) is None else signed
    x, weights, *bias = op.operands
    return layer_like(op, (x, weights, bias[0] if bias else ops.full(op.shape[-1:], 0, I32)), op.attrs["zeros"])


def fuse_into_layers(graph: Graph) -> Graph:
    """A layer takes in the bias, the rescale and the clamp that follow it, where nothing else reads what lies between.

    clamp(rescale(add(layer(%x, %w, 0), %b), %m, %s))    →    layer(%x, %w, %b), with that rescaling
    """

    def fuse(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim not in (ops.add, ops.rescale, ops.clamp):
            return None
        chain = _back_to_layer(graph, op, new)
        if chain is None or (fused := _with_user(new[chain[-1]], op, chain, new)) is None:
            return None
        return fused.reshape(op.shape)

    return rewrite_graph(graph, fuse) if any(op.prim is layer for op in graph.ops) else graph


def _unshaped(x: Value) -> Value:
    return x.operands[0] if x.prim is ops.reshape else x


def _back_to_layer(graph: Graph, user: Value, new: Mapping[Value, Value]) -> list[Value] | None:
    """The ops from the user's operand back to what has become a layer. Limits may lie between that and a rescale."""
    between = (ops.reshape, ops.minimum, ops.maximum, ops.clamp) if user.prim is ops.rescale else (ops.reshape,)
    chain = [user.operands[0]]
    while graph.has_one_use(x := chain[-1]) and x.size == user.size and x.shape[-1:] == user.shape[-1:]:
        if _unshaped(new[x]).prim is layer:
            return chain if _unshaped(new[x]).shape[-1:] == user.shape[-1:] else None
        if x.prim not in between:
            break
        chain.append(x.operands[0])
    return None


def _with_user(source: Value, user: Value, chain: list[Value], new: Mapping[Value, Value]) -> Value | None:
    op = _unshaped(source)
    (x, weights, bias), form, channels = op.operands, op.attrs["form"], op.static_shape[-1]
    constants = [found for other in user.operands[1:] if (found := by_channel(new[other], channels)) is not None]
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
        is_plain = user.dtype == I8 and user.attrs["zeros"][0] == 0 and fits_kernels(rescaling)
        if not is_plain or not all(_changes_nothing(limit, rescaling) for limit in chain[:-1]):
            return None
        form = replace(form, rescaling=rescaling)
    absorb(op, *reversed(chain))
    return op.with_operands(x, weights, bias, form=form)


def _changes_nothing(limit: Value, rescaling: Rescaling) -> bool:
    """Whether every sum that the op cuts off saturates the byte, before and after."""
    if limit.prim is ops.reshape:
        return True
    if limit.prim is ops.clamp:
        bounds = [(limit.attrs["low"], -1), (limit.attrs["high"], 1)]
    elif (entries := by_channel(limit.operands[1], len(rescaling.shift))) is not None:
        bounds = [(entries, -1 if limit.prim is ops.maximum else 1)]
    else:
        return False
    ratio = np.ldexp(rescaling.multiplier.astype(float), -rescaling.shift)
    return all(
        ((sign * ratio * bound > 257) | (bound >= highest(I32) if sign > 0 else bound <= lowest(I32) + 1)).all()
        for bound, sign in bounds
    )
