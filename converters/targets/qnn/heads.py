"""Computes float attention one head at a time, which spares the HTP the transposes to and from the heads' layout."""

from collections.abc import Mapping
from contextlib import suppress

from converters.ir import Graph, Trait, Value, ops
from converters.ir.builder import credited_to
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F32
from converters.passes import Declined, decline_unless
from converters.passes.attention import attention_ending_in, over_scores
from converters.targets.qnn.dense_layers import with_channel_constant

_TILE_DEPTH = 32  # A slice of the channels is free if it starts at a multiple of this.
_MOST_HEADS = 32
_LEAST_ROWS = 64  # With fewer queries, the matrix unit loses more than the vector unit gains.


def _columns(x: Value, part: slice) -> Value:
    """Slices the last axis. If the slice would start inside a tile, a dense layer computes only those columns."""
    if (part.stop - part.start) % _TILE_DEPTH or part.start % _TILE_DEPTH:
        with credited_to(x):
            if x.prim is ops.matmul and x.operands[1].is_constant:
                return x.with_operands(x.operands[0], x.operands[1][..., part])
            if x.prim is ops.add and (found := with_channel_constant(x)) and found[1].size > 1:
                return _columns(found[0], part) + found[1][part]
    return x[..., part]


def _part(x: Value, axis: int, start: int, size: int) -> Value:
    """Slices one axis. The slice moves up through changes of layout, towards the dense layer that makes the heads."""
    if x.shape[axis] == size:
        return x
    shape = ops.replaced(x.static_shape, axis, size)
    with credited_to(x):
        if x.prim is ops.transpose:
            return x.with_operands(_part(x.operands[0], x.attrs["perm"][axis], start, size))
        if x.prim is ops.slice_ and x.attrs["strides"][axis] == 1:
            inner = _part(x.operands[0], axis, x.attrs["starts"][axis] + start, size)
            return x.with_operands(inner, starts=ops.replaced(x.attrs["starts"], axis, 0), sizes=shape)
        if x.prim is ops.reshape:
            source, depth = x.operands[0], ops.around_axis(x, axis).static_shape[2]
            if source.rank and source.shape[-1] == x.static_shape[axis] * depth:
                return _part(source, source.rank - 1, start * depth, size * depth).reshape(shape)
    span = slice(start, start + size)
    return _columns(x, span) if axis == x.rank - 1 else ops.along(x, axis, span)


def _head(x: Value, number: int) -> Value:
    """Returns one head of [batch, heads, rows, columns], with rank 3. Any of the four axes may be broadcast."""
    one = _part(x, 1, number, 1) if x.shape[1] != 1 else x
    if one.prim is ops.transpose and one.attrs["perm"][-1] != 3:  # Keys: only their last two axes really swap.
        swapped = one.transpose((0, 1, 3, 2))
        return swapped.reshape((x.shape[0], *swapped.shape[2:])).transpose((0, 2, 1))
    return one.reshape((x.shape[0], *x.shape[2:]))


def _by_heads(mix: Value, graph: Graph, new: Mapping[Value, Value]) -> Value:
    found = attention_ending_in(mix)
    chain, scores, (batch, heads, rows, depth) = [*found.score_ops, *found.weight_ops], found.score_ops[0], mix.shape
    factors = found.queries, found.keys, found.values
    decline_unless(all(x.shape[:2] == mix.shape[:2] and x.rank == 4 for x in factors), "its operands are broadcast")
    decline_unless(any(x.prim is ops.transpose for x in factors), "its heads are in their layout already")
    decline_unless(scores.static_shape[0] * scores.static_shape[2] >= _LEAST_ROWS, "its heads are too small")
    is_private = all(not graph.is_output(op) and set(graph.users[op]) <= {*chain, mix} for op in chain)
    decline_unless(is_private, "its scores are read elsewhere")

    def attend(number: int) -> Value:
        queries, keys, values = (_head(new[x], number) for x in factors)
        with credited_to(scores):
            own = {scores: ops.matmul(queries, keys)}
        for op in chain[1:]:
            with credited_to(op):
                operands = [own[x] if x in own else _head(over_scores(new[x], op, scores), number) for x in op.operands]
                if op.prim is ops.softmax:
                    own[op] = op.with_operands(*operands, axes=(2,))
                else:
                    own[op] = op.with_operands(*operands) if Trait.ELEMENTWISE in op.prim.traits else operands[0]
        return ops.matmul(own[mix.operands[0]], values)

    joined = ops.concat(*map(attend, range(mix.static_shape[1])), axis=2)
    return joined.reshape((batch, rows, heads, depth)).transpose((0, 2, 1, 3))


def split_heads(graph: Graph) -> Graph:
    """Replaces attention over a batch of heads with one attention for each head, on slices of the projections.

    softmax(heads(%q) @ heads(%k)ᵀ) @ heads(%v)    →    heads(concat(softmax(%q₀ @ %k₀ᵀ) @ %v₀, softmax(…) @ %v₁, …))
    """

    def split(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is ops.matmul and op.dtype == F32 and op.rank == 4 and 1 < op.static_shape[1] <= _MOST_HEADS:
            with suppress(Declined):
                return _by_heads(op, graph, new)
        return None

    return rewrite_graph(graph, split)
