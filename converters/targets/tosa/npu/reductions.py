"""Lays each reduction out as an NPU takes it: a sum along the channels, and a maximum along the width."""

import math
from collections.abc import Mapping

from converters.ir import Graph, Value, ops
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import BOOL, I8, I16, I32, I64
from converters.passes.quantized_lowering.fixed_point import saturated, widened
from converters.targets.tosa.npu.arithmetic import narrow_source
from converters.targets.tosa.npu.transposes import CYCLES_TO_COPY, cheapest_steps

_CYCLES_PER_ELEMENT, _CYCLES_PER_CHANNEL = 0.3, 20  # Of a depthwise convolution.
_LONGEST_KERNEL = 64
_FEW_CHANNELS, _FEW_ROWS, _WIDEST_SUM = 8, 8, 128


def _as_three_axes(x: Value, axes: ops.Ints) -> Value:
    """Views the tensor as [before, reduced, after], transposing it only if the reduced axes are not adjacent."""
    first, end = min(axes), max(axes) + 1
    between = [axis for axis in range(first, end) if axis not in axes]
    x = x.transpose([*range(first), *between, *sorted(axes), *range(end, x.rank)])
    start = first + len(between)
    return x.reshape((math.prod(x.static_shape[:start]), -1, math.prod(x.static_shape[end:])))


def _by_depthwise(image: Value, axis: int, zero: int) -> Value:
    """Sums along the height or the width of a narrow image."""
    window = ops.Window.plain(ops.replaced((1, 1), axis - 1, image.static_shape[axis]))
    channels = image.static_shape[3]
    ones, bias = (
        ops.full((channels, *window.sizes, 1), 1, I8),
        ops.full((channels,), 0, I32 if image.dtype == I8 else I64),
    )
    return saturated(ops.conv(image, ones, bias, window=window, groups=channels, zeros=(zero, 0)), I32)


def _sum(x: Value, axes: ops.Ints) -> Value:
    """A tensor that is widened for the sum is moved while it is narrow, or summed by a depthwise convolution.

    That needs several outputs for each channel to keep the NPU busy, so a whole image first has its columns summed.
    """
    if axes == (x.rank - 1,):
        count = x.static_shape[-1]
        width = max(n for n in range(1, _WIDEST_SUM + 1) if count % n == 0)
        if x.static_size < _FEW_ROWS * count and count >= 4 * width >= _WIDEST_SUM:  # A row's sum is not parallel.
            x = ops.sum_(x.reshape((-1, count // width, width)), [2]).reshape((-1, count // width))
        return ops.sum_(x, [x.rank - 1])
    narrow, zero = narrow_source(x) or (x, 0)
    channels = (rows := _as_three_axes(narrow, axes)).static_shape[2]
    is_image = x.rank == 4 and x.shape[0] == 1 and 3 not in axes
    if narrow is not x and is_image and x.static_shape[axes[0]] <= _LONGEST_KERNEL:
        saved = cheapest_steps(rows.static_shape, (0, 2, 1))[0] + x.static_size * CYCLES_TO_COPY
        cycles = x.static_size * _CYCLES_PER_ELEMENT * narrow.dtype.itemsize + x.static_shape[3] * _CYCLES_PER_CHANNEL
        if len(axes) == 1 and x.static_shape[3] >= _FEW_CHANNELS:
            return _by_depthwise(narrow, axes[0], zero)
        if narrow.dtype == I8 and channels >= _FEW_CHANNELS and cycles < saved * (1 - 2 / x.static_shape[1]):
            rows, zero = saturated(_by_depthwise(narrow, 1, zero), I16).reshape((1, -1, channels)), 0
    lines = rows.transpose((0, 2, 1)).reshape((1, -1, rows.shape[1]))
    return ops.sum_(lines if narrow is x else widened(lines, zero), [2])


def _extreme(x: Value, kind: ops.ReduceKind, axes: ops.Ints) -> Value:
    if min(axes) >= x.rank - 3 and max(axes) < x.rank - 1 and x.static_shape[-1] >= _FEW_CHANNELS:
        return ops.reduce(x, kind=kind, axes=axes)
    outer, count, inner = (rows := _as_three_axes(x, axes)).static_shape
    if inner < _FEW_CHANNELS <= outer:
        rows = rows.transpose((1, 0, 2)).reshape((1, count, -1))
    return ops.reduce(rows, kind=kind, axes=[1])


def lay_out_reductions(graph: Graph) -> Graph:
    """Before and after:

    sum(convert(%0: i8[1,7,7,64]), axes=[1,2])    →    sum(convert(transpose(%0) as [1,64,49]), axes=[2])
    """

    def lay_out(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.reduce or op.attrs["kind"] == "product" or op.dtype == BOOL or op.operands[0].size == 0:
            return None
        x, kind, axes = new[op.operands[0]], op.attrs["kind"], op.attrs["axes"]
        return (_sum(x, axes) if kind == "sum" else _extreme(x, kind, axes)).reshape(op.shape)

    return rewrite_graph(graph, lay_out)
