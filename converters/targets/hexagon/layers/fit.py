"""Rewrites transposed and 3-D convolutions and channel multipliers, which have no kernel, into layers that have one."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

from converters.ir import Graph, Value, constant, ops
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import I8
from converters.passes.phases import Phases
from converters.passes.quantized_lowering.layers import LayerForm, is_depthwise, layer


def fit_layers(graph: Graph) -> Graph:
    """Rewrites the layers that have no kernel. The examples have a stride of 2 and a channel multiplier of 3.

    layer(%x: [1,5,5,8], conv_transpose)     →    transpose(layer(%x, conv)), with four times the filters
    layer(%x: [1,5,5,8], 24 filters of 1)    →    layer(broadcast(%x): [1,5,5,24], 24 filters of 1)
    """

    def fit(old: Value, new: Mapping[Value, Value]) -> Value | None:
        if old.prim is not layer:
            return None
        op = old.with_operands(*(new[x] for x in old.operands))
        return _by_phases(op) if op.attrs["form"].kind == "conv_transpose" else _on_planes(op)

    return rewrite_graph(graph, fit) if any(op.prim is layer for op in graph.ops) else graph


def _without_multiplier(op: Value) -> Value:
    if not is_depthwise(op) or op.shape[-1] == op.operands[0].shape[-1]:
        return op
    (x, *others), channels = op.operands, op.static_shape[-1]
    repeated = ops.broadcast_to(x.reshape((*x.shape, 1)), (*x.shape, channels // x.static_shape[-1]))
    form = replace(op.attrs["form"], groups=channels)
    return op.with_operands(repeated.reshape((*x.shape[:-1], channels)), *others, form=form)


def _on_planes(op: Value) -> Value:
    """Rewrites a 3-D convolution as 2-D ones, with the planes as the batch."""
    (x, weights, bias), form = op.operands, op.attrs["form"]
    if form.kind != "conv" or form.window.rank < 3:
        return _without_multiplier(op)
    window, (batch, _, *plane) = form.window, x.static_shape
    if window.only(1, 2) == ops.Window.plain((1, 1)):
        filters = weights.reshape((weights.shape[0], window.sizes[0], 1, -1))
        image, lines = x.reshape((batch, x.shape[1], -1, plane[-1])), window.only(0).with_unit_axes(0, 1)
        result = op.with_operands(image, filters, bias, form=replace(form, window=lines))
        return _without_multiplier(result).reshape(op.shape)

    along, flat = window.only(0).with_unit_axes(0, 2), replace(form, window=window.only(1, 2))
    taps = [tap.reshape((-1, *plane)) for tap in along.taps(ops.pad_for(x, along, form.input_zero))]
    if form.groups == 1 or len(taps) == 1:  # The planes under the window become channels.
        filters = ops.move_axis(weights, 1, 3).reshape((weights.shape[0], *window.sizes[1:], -1))
        result = op.with_operands(ops.concat(*taps, axis=3), filters, bias, form=flat)
        return _without_multiplier(result).reshape(op.shape)
    raw, work = replace(flat, rescaling=None), op.attrs["multiply_adds"] // len(taps)
    filters_of = (weights[:, n : n + 1].reshape((weights.shape[0], *weights.shape[2:])) for n in range(len(taps)))
    sums = (layer(tap, own, bias * 0, form=raw, multiply_adds=work) for tap, own in zip(taps, filters_of, strict=True))
    stored: Value = form.rescaled(reduce(ops.add, map(_without_multiplier, sums), bias))
    return stored.reshape(op.shape)


def _by_phases(op: Value) -> Value:
    x, _, bias = op.operands
    form: LayerForm = op.attrs["form"]
    phases = Phases.of(op, form.window, form.groups, constant(form.weight_zero, I8))
    dense = replace(form.of_channels(phases.channels), kind="conv", window=phases.window)
    return phases.interleaved(_on_planes(op.with_operands(x, phases.filters, phases.by_filter(bias), form=dense)))
