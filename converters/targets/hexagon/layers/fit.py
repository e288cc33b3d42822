"""Turns the layers that no kernel takes as they are into ones that a kernel does."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from converters.ir import Graph, Value, constant, ops
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import I8, ceil_divide
from converters.targets.hexagon.layers.layer import Form, is_depthwise, layer


def fit_layers(graph: Graph) -> Graph:
    """Before and after, for strides of 2 and for a channel multiplier of 3:

    layer(%x: [1,5,5,8], conv_transpose)     →    transpose(layer(%x, conv)), with four times the filters
    layer(%x: [1,5,5,8], 24 filters of 1)    →    layer(broadcast(%x): [1,5,5,24], 24 filters of 1)
    """

    def fit(old: Value, new: Mapping[Value, Value]) -> Value | None:
        if old.prim is not layer:
            return None
        op = old.with_operands(*(new[x] for x in old.operands))
        return _by_phases(op) if op.attrs["form"].kind == "conv_transpose" else _without_multiplier(op)

    return rewrite_graph(graph, fit) if any(op.prim is layer for op in graph.ops) else graph


def _without_multiplier(op: Value) -> Value:
    if not is_depthwise(op) or op.shape[-1] == op.operands[0].shape[-1]:
        return op
    (x, *others), channels = op.operands, op.static_shape[-1]
    repeated = ops.broadcast_to(x.reshape((*x.shape, 1)), (*x.shape, channels // x.static_shape[-1]))
    form = replace(op.attrs["form"], groups=channels)
    return op.with_operands(repeated.reshape((*x.shape[:-1], channels)), *others, form=form)


def _by_phases(op: Value) -> Value:
    """The outputs at each offset within a stride meet only their own taps, so each is a small plain convolution."""
    (x, weights, bias), rank = op.operands, op.rank - 2
    form: Form = op.attrs["form"]
    strides, groups, channels = form.window.strides, form.groups, op.static_shape[-1]
    taps = [ceil_divide(extent, stride) for extent, stride in zip(form.window.extents, strides, strict=True)]

    # For each phase and tap, the filter's element; or the one past its end, which holds the zero point.
    zero = constant(form.weight_zero, I8).reshape((-1, *[1] * (rank + 1)))
    pads, starts = [], []
    for axis, (count, stride) in enumerate(zip(taps, strides, strict=True)):
        size, gap, cropped = form.window.sizes[axis], form.window.dilations[axis], form.window.pads[axis][0]
        reach = (count - 1 - np.arange(count)) * stride + np.arange(stride)[:, None]
        chosen = np.where((reach % gap == 0) & (reach // gap < size), reach // gap, size).reshape(-1)
        filler = ops.broadcast_to(zero, ops.replaced(weights.shape, axis + 1, 1))
        weights = ops.gather(ops.concat(weights, filler, axis=axis + 1), constant(chosen), axis=axis + 1)
        first, last = cropped // stride, (cropped + op.static_shape[axis + 1] - 1) // stride
        pads.append((max(count - 1 - first, 0), max(last + 1 - x.static_shape[axis + 1], 0)))
        starts.append(cropped - (count - 1 - pads[-1][0]) * stride)

    # The filters go in the order [group][phases][channel], which keeps each group's together.
    phase_axes, tap_axes = range(2, 2 + 2 * rank, 2), range(3, 2 + 2 * rank, 2)
    by_phase = weights.reshape((groups, -1, *np.ravel([strides, taps], "F").tolist(), weights.shape[-1]))
    filters = by_phase.transpose((0, *phase_axes, 1, *tap_axes, 2 + 2 * rank)).reshape((-1, *taps, weights.shape[-1]))
    order = np.arange(channels).reshape(groups, 1, -1).repeat(np.prod(strides), 1).reshape(-1)
    window = replace(ops.Window.plain(tuple(taps)), pads=tuple(pads))
    dense = replace(form.of_channels(order), kind="conv", window=window)
    phases = _without_multiplier(op.with_operands(x, filters, ops.gather(bias, constant(order), axis=0), form=dense))

    space = phases.static_shape[1:-1]
    apart = phases.reshape((x.shape[0], *space, groups, *strides, -1))
    side_by_side = [axis for spatial in range(1, rank + 1) for axis in (spatial, spatial + rank + 1)]
    whole = apart.transpose((0, *side_by_side, rank + 1, 2 * rank + 2))
    whole = whole.reshape((x.shape[0], *np.multiply(space, strides).tolist(), channels))
    return ops.slice_(whole, starts=(0, *starts, 0), sizes=op.shape, strides=(1,) * op.rank)
