"""Merges dense layers that share their input into one, such as the query, key and value projections of an attention."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from converters.ir import AnyPrimitive, Graph, Trait, Value, constant, ops
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import compact

# The ops that may follow, in order, with their identities.
_FOLLOWERS: Mapping[AnyPrimitive, int] = {ops.add: 0, ops.multiply: 1}


@dataclass(frozen=True)
class DenseLayer:
    """A product, optionally followed by a bias and a scale."""

    steps: Sequence[Value]
    constants: Mapping[AnyPrimitive, Value]

    @classmethod
    def ending_in(cls, x: Value, graph: Graph) -> Self:
        """Takes a bias and a scale off `x`. It is for the caller to check that what remains is a product."""
        steps, constants = [x], {}
        for prim in reversed(list(_FOLLOWERS)):
            for before, other in (x.operands, x.operands[::-1]) if x.prim is prim and x.rank else ():
                is_row = other.is_constant and other.size == other.shape[-1]
                if is_row and before.shape == x.shape and graph.has_one_use(before):
                    steps.insert(0, x := before)
                    constants[prim] = other
                    break
        return cls(steps, constants)

    @property
    def product(self) -> Value:
        return self.steps[0]

    @property
    def width(self) -> int:
        return self.product.static_shape[-1]


def _joined(parts: Sequence[Value], axis: int) -> Value:
    """Concatenates constants. One number that is broadcast to all of them, as a zero point often is, stays so."""
    distinct = [compact(x.array) for x in parts]
    if all(x.size == 1 and x.item() == distinct[0].item() for x in distinct):
        shape = ops.replaced(parts[0].shape, axis, sum(x.static_shape[axis] for x in parts))
        return ops.full(shape, distinct[0].item(), parts[0].dtype)
    return constant(np.concatenate([x.array for x in parts], axis))


def _merged(parts: Sequence[DenseLayer], new: Mapping[Value, Value]) -> Value:
    absorb(*(step for part in parts for step in part.steps))
    first = parts[0].product
    shared, axis = (1, 1) if first.prim is ops.matmul else (len(first.operands) - len(ops.matrix_of(first)), 0)
    weights = zip(*(part.product.operands[shared:] for part in parts), strict=True)
    whole = first.with_operands(*(new[x] for x in first.operands[:shared]), *(_joined(x, axis) for x in weights))
    for prim, neutral in _FOLLOWERS.items():
        if any(prim in part.constants for part in parts):
            rows = [
                np.broadcast_to(part.constants[prim].array.ravel() if prim in part.constants else neutral, part.width)
                for part in parts
            ]
            whole = prim(whole, constant(np.concatenate(rows), whole.dtype).reshape((*[1] * (whole.rank - 1), -1)))
    return whole


def merge_layers(graph: Graph, layers: Iterable[tuple[Hashable, DenseLayer]]) -> Graph:
    """Computes the layers that have the same key as one, of which each becomes a slice."""
    groups = defaultdict[Hashable, list[DenseLayer]](list)
    for key, layer in layers:
        groups[key].append(layer)
    siblings = {part.steps[-1]: parts for parts in groups.values() if len(parts) > 1 for part in parts}
    wholes: dict[Value, Value] = {}  # Keyed by the first product.

    def merge(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if (parts := siblings.get(op)) is None:
            return None
        if (first := parts[0].product) not in wholes:
            wholes[first] = _merged(parts, new)
        start = sum(part.width for part in parts[: [part.steps[-1] for part in parts].index(op)])
        return wholes[first][..., start : start + op.static_shape[-1]]

    return rewrite_graph(graph, merge) if siblings else graph


def merge_projections(graph: Graph) -> Graph:
    """Merges the projections of one input, unless they end in an activation, which would then be a step of its own.

    %q = project(%x, …, %a)    →    %0 = project(%x, …, concat(%a, %b))
    %k = project(%x, …, %b)         %q = slice(%0), %k = slice(%0)
    """
    layers = []
    for op in graph.ops:
        layer = DenseLayer.ending_in(op, graph)
        if layer.product.prim is not ops.project or graph.is_output(op):
            continue
        matrix = ops.matrix_of(layer.product)
        is_last = not any(Trait.ELEMENTWISE in user.prim.traits for user in graph.users[op])
        if is_last and all(x.is_constant for x in matrix) and graph.has_one_use(matrix[0]):
            form = tuple((x.dtype, x.shape[1:]) for x in matrix)
            layers.append(((layer.product.operands[: -len(matrix)], *layer.product.attrs.values(), form), layer))
    return merge_layers(graph, layers)
