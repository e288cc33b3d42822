"""Normalizes an image where it lies. A group norm's importer first makes each group of channels one row."""

from collections.abc import Mapping

from converters.ir import Graph, Value, ops
from converters.ir.rewrite import rewrite_graph
from converters.passes.permutations import by_axis, factors_of, permuted
from converters.passes.propagate_layout import propagate_layout
from converters.targets.adreno.storage import LANES


def _in_place(op: Value, new: Mapping[Value, Value]) -> Value | None:
    if op.prim is not ops.layer_norm or (rows := new[op.operands[0]]).prim is not ops.reshape:
        return None
    if (moved := rows.operands[0]).prim is not ops.transpose or not op.size:
        return None
    if (axes := by_axis(factors_of([moved]) or [], op.static_shape)) is None:
        return None
    factors = [factor for own in axes for factor in own]
    stored = sorted(factors, key=lambda factor: -factor.stride)
    normalized = sorted(stored.index(factor) for axis in op.attrs["axes"] for factor in axes[axis])
    if len(normalized) < 2 or stored[-1].size % LANES:  # A texel must not span two groups.
        return None
    result = op.with_operands(moved.operands[0].reshape([size for size, _ in stored]), axes=normalized)
    return permuted(result, factors, op.static_shape)


def normalize_in_place(graph: Graph) -> Graph:
    """Before and after, for eight groups of four channels:

    %1 = transpose(%0, perm=[0,3,1,2])            %1 = reshape(%0, shape=[256,8,4])
    %2 = reshape(%1, shape=[1,8,1024])       →    %2 = layer_norm(%1, axes=[0,2])
    %3 = layer_norm(%2, axes=[2])                 %3 = transpose(%2, perm=[1,2,0]), which the next layer's cancels
    """
    if not any(op.prim is ops.layer_norm and op.operands[0].prim is ops.reshape for op in graph.ops):
        return graph
    return propagate_layout(rewrite_graph(graph, _in_place))
