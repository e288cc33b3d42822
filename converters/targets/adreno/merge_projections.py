"""Merges the query, key and value projections of an attention into one matmul, where they share an input."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from converters.ir import AnyPrimitive, Graph, Value, constant, ops
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import is_float
from converters.targets.adreno.fuse_attention import fused_attention
from converters.targets.adreno.storage import LANES

# The ops that may follow, in order, with their identities.
_FOLLOWERS: Mapping[AnyPrimitive, int] = {ops.add: 0, ops.multiply: 1}


@dataclass(frozen=True)
class _Projection:
    """A matmul with constant weights, optionally followed by a bias and a scale."""

    steps: Sequence[Value]  # The matmul comes first.
    constants: Mapping[AnyPrimitive, Value]

    @property
    def width(self) -> int:
        return self.steps[0].static_shape[-1]


def _projection_behind(x: Value, graph: Graph) -> _Projection | None:
    while x.prim in (ops.reshape, ops.transpose) and graph.has_one_use(x):
        x = x.operands[0]
    steps, constants = [x], {}
    for prim in reversed(list(_FOLLOWERS)):
        for before, other in (x.operands, x.operands[::-1]) if x.prim is prim else ():
            if other.is_constant and other.size == other.shape[-1] and before.shape == x.shape:
                steps.insert(0, x := before)
                constants[prim] = other
                break
    if x.prim is not ops.matmul or not is_float(x.dtype) or not all(map(graph.has_one_use, steps)):
        return None
    weights = x.operands[1]
    is_plain = weights.is_constant and weights.rank == 2 and weights.static_shape[1] % LANES == 0
    return _Projection(steps, constants) if is_plain else None


def _merged(parts: Sequence[_Projection], x: Value) -> Value:
    absorb(*(step for part in parts for step in part.steps))
    whole = ops.matmul(x, constant(np.concatenate([part.steps[0].operands[1].array for part in parts], axis=1)))
    for prim, neutral in _FOLLOWERS.items():
        if any(prim in part.constants for part in parts):
            rows = [
                np.broadcast_to(part.constants[prim].array.ravel() if prim in part.constants else neutral, part.width)
                for part in parts
            ]
            whole = prim(whole, constant(np.concatenate(rows), x.dtype).reshape((*[1] * (whole.rank - 1), -1)))
    return whole


def merge_projections(graph: Graph) -> Graph:
    """Merges the projections that feed a fused attention.

    %q = matmul(%x, %a)              %0 = matmul(%x, concat(%a, %b))
    %k = matmul(%x, %b)         →    fused_attention(slice(%0), slice(%0), %v)
    fused_attention(%q, %k, %v)
    """
    siblings: dict[Value, list[_Projection]] = {}  # Keyed by each projection's last op.
    for attention in (op for op in graph.ops if op.prim is fused_attention):
        by_input = defaultdict(list)
        for part in filter(None, (_projection_behind(x, graph) for x in attention.operands[:3])):
            by_input[part.steps[0].operands[0]].append(part)
        siblings |= {part.steps[-1]: parts for parts in by_input.values() if len(parts) > 1 for part in parts}
    wholes: dict[Value, Value] = {}  # Keyed by the first matmul.

    def merge(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if (parts := siblings.get(op)) is None:
            return None
        if (first := parts[0].steps[0]) not in wholes:
            wholes[first] = _merged(parts, new[first.operands[0]])
        start = sum(part.width for part in parts[: [part.steps[-1] for part in parts].index(op)])
        return wholes[first][..., start : start + op.static_shape[-1]]

    return rewrite_graph(graph, merge) if siblings else graph
