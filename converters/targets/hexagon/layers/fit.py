"""Rewrites transposed convolutions and channel multipliers, which have no kernel, into layers that have one."""

from collections.abc import Mapping
from dataclasses import replace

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
    x, _, bias = op.operands
    form: LayerForm = op.attrs["form"]
    phases = Phases.of(op, form.window, form.groups, constant(form.weight_zero, I8))
    dense = replace(form.of_channels(phases.channels), kind="conv", window=phases.window)
    return phases.interleaved(
        _without_multiplier(op.with_operands(x, phases.filters, phases.by_filter(bias), form=dense))
    )
