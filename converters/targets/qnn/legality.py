"""Decides which ops go to Qualcomm's compiler as they are, and rewrites the rest."""

import math
from functools import partial, reduce
from itertools import groupby

import numpy as np

from converters.diagnostics import Code, NodeError
from converters.ir import Graph, TensorType, Trait, Value, constant, ops
from converters.ir.builder import OPAQUE
from converters.ir.ops.composites import expm1_by_series, log1p_by_series
from converters.ir.types import BOOL, F32, I32, is_float
from converters.passes import PassContext, fewer_axes
from converters.passes.legalize import Legality, blame
from converters.targets.onnx.legality import has_form
from converters.targets.onnx.native_node import native_node, onnx_node
from converters.targets.qnn import convolutions, integers
from converters.targets.qnn.activations import OWN_OPS
from converters.targets.qnn.forms import highest_rank, rank_of, support
from converters.targets.qnn.layers import is_taken_whole
from converters.targets.qnn.top_k import largest_values, stable_top_k

_SAFE_RANK = 4
_SERIES_RANGE = 0.15  # Up to here, three terms of a Taylor series beat a direct formula in float16.
_MOST_TERMS = 1 << 22  # The most multiplications in an integer matrix product that is written out.
# Reshapes of a high rank cancel once their neighbours are rewritten, and `check_ranks` finds the others.
_ALWAYS = (ops.reshape, onnx_node, largest_values, OPAQUE)


def _most_axes() -> int:
    return int(support()["forms"]["reshape"]["f32"])


def _why_illegal(op: Value) -> str | None:
    if op.regions:
        return "a loop that is long, or whose length depends on data, can't run"
    if op.prim in _ALWAYS or not op.operands or is_taken_whole(op):
        return None
    if op.prim in (ops.quantize, ops.dequantize):
        return None if op.rank <= _most_axes() else f"a quantized tensor of rank {op.rank} does not exist"
    if op.prim in (ops.prelu, ops.resize_nearest):
        return f"this form of {op.prim} does not exist"
    if op.prim is ops.layer_norm and list(op.attrs["axes"]) != [op.rank - 1]:
        return "a layer norm over any axis but the last does not exist"
    if op.prim is ops.conv and (convolutions.needs_plain_kernel(op) or convolutions.needs_one_group(op)):
        return "this strided depthwise convolution does not exist"
    if rank_of(op) <= highest_rank(op) and (has_form(op) or op.prim in OWN_OPS):
        return None
    return f"{op.prim} of {op.operands[-1 if op.prim is ops.select else 0].dtype} does not exist in this form"


LEGALITY = Legality("Qualcomm's HTP", _why_illegal)
_rule = LEGALITY.rule

_rule(ops.and_, ops.or_, ops.xor, ops.not_)(integers.bitwise)
_rule(ops.shift_left)(integers.shift_left)
_rule(ops.shift_right)(integers.shift_right)
_rule(ops.sign_bit)(lambda op: op.operands[0] < 0)
_rule(ops.log1p)(lambda op: log1p_by_series(op.operands[0], _SERIES_RANGE))
_rule(ops.expm1)(lambda op: expm1_by_series(op.operands[0], _SERIES_RANGE))


@_rule(ops.rescale, ops.integer_average_pool, ops.interpolated_table, ops.conv, ops.conv_transpose, ops.matmul)
def _no_exact_layers(op: Value) -> Value | None:
    is_small = op.prim is ops.matmul and op.static_size * op.operands[0].static_shape[-1] <= _MOST_TERMS
    if is_float(op.dtype) or is_small:
        return None
    hint = (
        "Send the model with its scales (QDQ, or the .tflite file), or the float one with quantize. Or use backend=c."
    )
    raise NodeError(
        "it is integer arithmetic with no scales, which Qualcomm's HTP does not run", hint, Code.NOT_LEGALIZABLE
    )


def _slice_by_axis(op: Value) -> Value:
    (x,) = op.operands
    for axis, (start, size, stride) in enumerate(zip(*map(op.attrs.get, ("starts", "sizes", "strides")), strict=True)):
        span = slice(start, start + (size - 1) * stride + 1, stride)
        x = fewer_axes.by_axis(x, axis, partial(ops.along, axis=1, part=span))
    return x


def _gather_of_rank_3(op: Value) -> Value:
    x, indices = op.operands
    return ops.gather(ops.around_axis(x, op.attrs["axis"]), indices.reshape((-1,)), axis=1).reshape(op.shape)


_WITH_FEWER_AXES = {
    ops.broadcast: fewer_axes.broadcast_by_axis,
    ops.concat: fewer_axes.concat_around_axis,
    ops.gather: _gather_of_rank_3,
    ops.matmul: fewer_axes.matmul_of_rank_3,
    ops.pad: fewer_axes.pad_by_axis,
    ops.slice_: _slice_by_axis,
    ops.transpose: fewer_axes.transpose_by_moves,
    **dict.fromkeys(
        [ops.argmax, ops.argsort, ops.cumulative, ops.mean, ops.reduce, ops.reverse], fewer_axes.along_each_axis
    ),
}


def _elementwise_on_merged_axes(op: Value) -> Value:
    """Merges neighbouring axes along which the same operands vary, so that none has to be broadcast first."""
    axes = (axis for axis in range(op.rank) if op.shape[axis] != 1)
    runs = [list(run) for _, run in groupby(axes, lambda axis: [x.rank and x.shape[axis] != 1 for x in op.operands])]
    if len(runs) > _SAFE_RANK:
        return fewer_axes.flat_elementwise(op)
    merged = (
        x.reshape([math.prod(x.static_shape[axis] for axis in run) for run in runs or [[]]]) if x.rank else x
        for x in op.operands
    )
    return op.with_operands(*merged).reshape(op.shape)


@_rule()
def _with_fewer_axes(op: Value) -> Value | None:
    if rank_of(op) <= _SAFE_RANK:
        return None
    if Trait.ELEMENTWISE in op.prim.traits:
        return _elementwise_on_merged_axes(op)
    return _WITH_FEWER_AXES[op.prim](op) if op.prim in _WITH_FEWER_AXES else None


@_rule(ops.softmax, ops.layer_norm)
def _over_rows(op: Value) -> Value:
    (x,), axes = op.operands, sorted(op.attrs["axes"])
    perm = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    moved, length = x.transpose(perm), math.prod(x.static_shape[axis] for axis in axes)
    return op.with_operands(moved.reshape((-1, length)), axes=[1]).reshape(moved.shape).transpose(ops.inverse(perm))


@_rule(ops.equal)
def _equal_booleans(op: Value) -> Value | None:
    a, b = op.operands
    return ~(a ^ b) if a.dtype == BOOL else None


@_rule()
def _booleans_as_integers(op: Value) -> Value | None:
    data = op.operands[1:] if op.prim is ops.select else op.operands[:1] if op.prim is ops.gather else op.operands
    if op.prim in (ops.convert, ops.scatter) or data[0].dtype != BOOL:
        return None
    operands = [x.astype(I32) if x in data else x for x in op.operands]
    operands[0] = op.operands[0] if op.prim is ops.select else operands[0]
    result = op.with_operands(*operands, **({"value": int(op.attrs["value"])} if op.prim is ops.pad else {}))
    return result > 0 if result.dtype != op.dtype else result


@_rule(ops.convert)
def _convert_in_steps(op: Value) -> Value | None:
    (x,) = op.operands
    if op.dtype == BOOL:
        return ~ops.equal(x, 0)
    return None if I32 in (x.dtype, op.dtype) else x.astype(I32).astype(op.dtype)


@_rule(ops.negate)
def _negate_by_difference(op: Value) -> Value | None:
    return native_node("Sub", op.type, constant(0, op.dtype), *op.operands) if op.rank <= _SAFE_RANK else None


@_rule(ops.divide)
def _divide_by_a_whole_tensor(op: Value) -> Value | None:
    """Broadcasts a constant divisor. The HTP shifts for a scalar power of two, which rounds negative quotients down."""
    a, b = op.operands
    if not b.is_constant or rank_of(op) > _SAFE_RANK:
        return None
    whole = constant(np.ascontiguousarray(np.broadcast_to(b.array, op.static_shape)))
    return native_node("Div", op.type, a, whole)


@_rule(ops.remainder)
def _float_remainder(op: Value) -> Value | None:
    a, b = op.operands
    if not is_float(op.dtype):
        return None
    rest = abs(a) - ops.floor(abs(a) / abs(b)) * abs(b)
    rest = ops.select(rest < 0, rest + abs(b), ops.select(rest >= abs(b), rest - abs(b), rest))
    rest = ops.minimum(ops.relu(rest), abs(b))  # A quotient of over 2048 is inexact by more than one.
    return ops.select(a < 0, -rest, rest)


@_rule(ops.power)
def _power(op: Value) -> Value | None:
    """Handles an exponent of zero separately, because the HTP gives 0 for 0⁰."""
    x, y = op.operands
    if rank_of(op) > _SAFE_RANK:
        return None
    return (
        ops.select(ops.equal(y, 0), 1, native_node("Pow", op.type, x, y))
        if op.dtype == F32
        else ops.integer_power(x, y)
    )


@_rule(ops.erf)
def _erf_by_tanh(op: Value) -> Value:
    """Approximates erf within 4e-4, which is less than one unit in the last place of float16 near 1."""
    x = ops.clip(op.operands[0], -4, 4)
    return ops.tanh(x * (x * x * 0.10277 + 2 / math.sqrt(math.pi)))


def concat_padding(pad: Value, x: Value, axis: int) -> Value:
    """Joins to `x` the padding that a pad op has on one axis."""
    shapes = (ops.replaced(x.shape, axis, size) for size in pad.attrs["pads"][axis])
    before, after = (ops.full(shape, pad.attrs["value"], x.dtype) for shape in shapes)
    return ops.concat(before, x, after, axis=axis)


@_rule(ops.pad)
def _pad_by_concat(op: Value) -> Value:
    return reduce(partial(concat_padding, op), range(op.rank), op.operands[0])


@_rule(ops.slice_)
def _strides_by_gather(op: Value) -> Value | None:
    (x,), starts, strides = op.operands, op.attrs["starts"], op.attrs["strides"]
    if max(strides) == 1 or x.rank > _SAFE_RANK:
        return None
    for axis, size in enumerate(op.static_shape):
        places = constant(starts[axis] + np.arange(size) * strides[axis], I32)
        x = (
            x
            if size == x.shape[axis]
            else native_node("Gather", TensorType(x.dtype, ops.replaced(x.shape, axis, size)), x, places, axis=axis)
        )
    return x


@_rule(ops.average_pool)
def _average_by_convolution(op: Value) -> Value | None:
    """Averages with a depthwise convolution. The HTP gets some padded averages wrong, even after a separate Pad."""
    (x,), window, channels = op.operands, op.attrs["window"], op.static_shape[-1]
    if window.rank > 2:
        return None
    counts, taps = np.maximum(window.counts(x.shape[1:-1]), 1), math.prod(window.sizes)
    filters, bias = constant(np.full((channels, *window.sizes, 1), 1 / taps, F32)), ops.full((channels,), 0, F32)
    averages = ops.conv(x, filters, bias, window=window, groups=channels)
    return averages if counts.min() == taps else averages * constant(taps / counts, F32)


_rule(ops.conv)(convolutions.simpler_form)
_rule(ops.argsort)(stable_top_k)


def check_ranks(graph: Graph, context: PassContext) -> Graph:
    """Refuses tensors of too high a rank. After legalizing, only inputs and outputs can have one."""
    most = _most_axes()
    for op in graph.ops:
        if op.prim is ops.reshape and rank_of(op) > most:
            hint = "Give the model's inputs and outputs fewer axes, or use backend=c."
            reason = f"it has a tensor of rank {rank_of(op)}, and Qualcomm's HTP takes up to {most}"
            blame(op, NodeError(reason, hint, Code.NOT_LEGALIZABLE), context.diagnostics)
    return graph
