"""Computes a resize or a grid sample in one kernel. Their decompositions would store every index and weight."""

import math
from collections.abc import Mapping

from converters.ir import Graph, Value, ops, parameter
from converters.ir.builder import building
from converters.ir.regions import numbered_graph
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F32, F64
from converters.loops.formulas import formula
from converters.passes import PassContext
from converters.passes.legalize import Legality, legalize

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}  # Along each axis.
_MOST_TAPS = 16  # Beyond that, resizing one axis after the other reads much less.


def _is_sampler(op: Value) -> bool:
    if op.prim is ops.resize:
        return op.dtype == F32 and math.prod(len(taps.indices) for taps in op.attrs["taps"]) <= _MOST_TAPS
    if op.prim is ops.grid_sample:
        return all(x.dtype == F32 for x in op.operands) and _TAPS[op.attrs["mode"]] ** (op.rank - 2) <= _MOST_TAPS
    return op.prim is ops.resize_nearest and op.dtype != F64


def fuse_samplers(graph: Graph, context: PassContext, legality: Legality) -> Graph:
    """%1 = grid_sample(%image, %points)    →    %1 = formula(%image, %points, body=its decomposition)"""

    def fuse(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not _is_sampler(op):
            return None
        inputs = [parameter(x.type) for x in op.operands]
        with building():
            body = numbered_graph(inputs, [op.with_operands(*inputs)])
        return formula(*(new[x] for x in op.operands), body=legalize(body, context, legality))

    def fused(graph: Graph) -> Graph:
        return rewrite_graph(graph, fuse, regions=fused)

    return fused(graph) if any(map(_is_sampler, graph.all_ops)) else graph
