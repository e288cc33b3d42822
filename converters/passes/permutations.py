"""Merges each chain of reshapes and transposes into one transpose of the least rank, or cancels it.

Such a chain only reorders elements. It is described by factors: the result's axes, split as finely as needed, each
with its size and its stride in the first tensor.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from converters.ir import Graph, Shape, StaticShape, Trait, Value, ops
from converters.ir.builder import credited_to
from converters.ir.rewrite import rewrite_graph
from converters.ir.symbols import is_symbolic, static

HIGHEST_RANK = 6  # No target transposes more axes at once.
Step = tuple[StaticShape, StaticShape]  # A shape to view a tensor in, and a permutation of that shape.


class Factor(NamedTuple):
    size: int
    stride: int


def by_axis(factors: Sequence[Factor], shape: StaticShape) -> list[list[Factor]] | None:
    """Deals the factors out to the axes of `shape`. Returns None if an axis would end inside a factor unevenly."""
    rest, axes = list(factors), list[list[Factor]]()
    for wanted in shape:
        axes.append([])
        while wanted > 1:
            size, stride = rest.pop(0)
            taken = min(size, wanted)
            if max(size, wanted) % taken:
                return None
            axes[-1].append(Factor(taken, stride * size // taken))
            rest[:0] = [Factor(size // taken, stride)] if taken < size else []
            wanted //= taken
    return axes


def _coalesced(factors: Sequence[Factor]) -> list[Factor]:
    merged: list[Factor] = []
    for size, stride in (one for one in factors if one.size > 1):
        continues = merged and merged[-1].stride == size * stride
        merged.append(Factor(size * merged.pop().size if continues else size, stride))
    return merged


def composed(steps: Sequence[Step]) -> list[Factor] | None:
    """Returns the factors after all these transposes, or None if one transpose can't stand for them."""
    factors = _coalesced([Factor(math.prod(steps[0][0]), 1)])
    for shape, perm in steps:
        if (axes := by_axis(factors, shape)) is None:
            return None
        factors = _coalesced([factor for axis in perm for factor in axes[axis]])
    return factors


def factors_of(chain: Sequence[Value]) -> list[Factor] | None:
    return composed([(op.operands[0].static_shape, op.attrs["perm"]) for op in chain if op.prim is ops.transpose])


def as_transpose(factors: Sequence[Factor]) -> Step:
    stored = sorted(factors, key=lambda factor: -factor.stride)
    return tuple(factor.size for factor in stored), tuple(map(stored.index, factors))


def permuted(x: Value, factors: Sequence[Factor], shape: StaticShape) -> Value:
    view, perm = as_transpose(_coalesced(factors))
    return x.reshape(view).transpose(perm).reshape(shape)


def reshaped_before_transposing(x: Value, shape: Shape) -> Value | None:
    """Reshapes a transpose of an image to one of tokens, or back, and keeps the transpose last. Else returns None."""
    if x.prim is not ops.transpose or is_symbolic((*x.shape, *shape)) or not x.size:
        return None
    if len(shape) > 5 or sum(size != 1 for size in shape) > 4:  # Windows and heads are left to merge_permutations.
        return None
    axes = by_axis(factors_of([x]) or [], tuple(map(static, shape)))
    if axes is None or any(len(factors) > 1 for factors in axes):
        return None

    def place(axis: int) -> float:
        """Leading axes of length 1 stay first. Any other stays before the next axis, which a concat may join it to."""
        if not any(axes[: axis + 1]):
            return -math.inf
        return next((-factors[0].stride for factors in axes[axis:] if factors), 0)

    order = sorted(range(len(shape)), key=place)
    return x.operands[0].reshape([shape[axis] for axis in order]).transpose(ops.inverse(order))


def _ignores_layout(op: Value) -> bool:
    is_unary = all(x.is_constant and x.size == 1 for x in op.operands[1:])
    return Trait.ELEMENTWISE in op.prim.traits and is_unary


def _chain_to(last: Value, graph: Graph, takes_elementwise: bool) -> list[Value]:
    """Returns the longest chain that starts with a transpose, ends in `last`, and has factors. It may be empty."""
    chain, x, is_private = list[Value](), last, True
    while not is_symbolic((*x.shape, *(x.operands[0].shape if x.operands else ()))) and x.size != 0:
        is_private = is_private and (x is last or graph.has_one_use(x))
        if x.prim not in (ops.reshape, ops.transpose) and not (takes_elementwise and is_private and _ignores_layout(x)):
            break
        chain.insert(0, x)
        x = x.operands[0]
    firsts = ((n, factors_of(chain[n:])) for n, op in enumerate(chain) if op.prim is ops.transpose)
    starts = (n for n, factors in firsts if factors is not None and len(factors) <= HIGHEST_RANK)
    return chain[next(starts, len(chain)) :]


def _merged(op: Value, new: Mapping[Value, Value], graph: Graph) -> Value | None:
    if op.prim is not ops.transpose or len(chain := _chain_to(op, graph, takes_elementwise=True)) < 2:
        return None
    x = new[chain[0].operands[0]]
    for step in filter(_ignores_layout, chain):
        with credited_to(step):
            x = step.with_operands(x, *(new[number].reshape(()) for number in step.operands[1:]))
    return permuted(x, factors_of(chain) or [], op.static_shape)


def _sliced_first(op: Value, new: Mapping[Value, Value], graph: Graph) -> Value | None:
    """Takes a slice before the chain, as when queries, keys and values are split after a common transpose."""
    if op.prim is not ops.slice_ or is_symbolic((*op.shape, *op.attrs["starts"])) or max(op.attrs["strides"]) != 1:
        return None
    whole = op.operands[0]
    chain = _chain_to(whole, graph, takes_elementwise=False)
    is_only_sliced = not graph.is_output(whole) and all(user.prim is ops.slice_ for user in graph.users[whole])
    if not (chain and is_only_sliced and all(map(graph.has_one_use, chain[:-1]))):
        return None
    axis, *others = (axis for axis in range(op.rank) if op.shape[axis] != whole.shape[axis])
    axes = by_axis(factors_of(chain) or [], whole.static_shape)
    if others or axes is None or len(axes[axis]) != 1:
        return None
    (cut,), start, size = axes[axis], op.attrs["starts"][axis], op.static_shape[axis]
    rows = new[chain[0].operands[0]].reshape((-1, cut.size * cut.stride))
    axes[axis] = [Factor(size, cut.stride)]
    kept = [
        Factor(length, stride // cut.size * size if stride > cut.stride else stride)
        for length, stride in itertools.chain(*axes)
    ]
    return permuted(rows[:, start * cut.stride : (start + size) * cut.stride], kept, op.static_shape)


def merge_permutations(graph: Graph) -> Graph:
    """Before and after, for tokens that become an image:

    %1 = transpose(%0, perm=[0,2,1])
    %2 = reshape(%1, shape=[1,64,32,32])    →    %3 = reshape(%0, shape=[1,32,32,64])
    %3 = transpose(%2, perm=[0,2,3,1])
    """
    if not any(op.prim is ops.transpose for op in graph.ops):
        return graph
    sliced = rewrite_graph(graph, lambda op, new: _sliced_first(op, new, graph))
    return rewrite_graph(sliced, lambda op, new: _merged(op, new, sliced))
