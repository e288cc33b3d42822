"""Sinks transposes toward the outputs, until they meet their inverse.

Importers wrap each convolution and pool in transposes to and from channels-last. After this pass a
convolutional network keeps only the ones at its edges.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from converters.ir import Graph, Trait, Value, ops
from converters.ir.rewrite import rewrite_graph
from converters.ir.symbols import example_of
from converters.passes.permutations import reshaped_before_transposing

_NORMS = (ops.layer_norm, ops.rms_norm)
_BY_AXIS_NUMBER = {"axis", "axes"}
_ONE_PER_AXIS = {"starts", "sizes", "strides", "pads", "shape"}
_ANY_LAYOUT = {
    *(ops.argmax, ops.argsort, ops.broadcast, ops.concat, ops.cumulative, ops.gather, ops.layer_norm, ops.mean),
    *(ops.pad, ops.reduce, ops.resize, ops.resize_nearest, ops.reverse, ops.rms_norm, ops.slice_, ops.softmax),
}


def _works_in_any_layout(op: Value) -> bool:
    if op.prim is ops.gather:
        return op.operands[1].rank == 1
    return Trait.ELEMENTWISE in op.prim.traits or op.prim in _ANY_LAYOUT


def _has_contiguous_rows(norm: Value, perm: Sequence[int]) -> bool:
    axes: Sequence[int] = norm.attrs["axes"]
    return min(perm[axis] for axis in axes) == norm.rank - len(axes)


def _attributes_before(op: Value, perm: ops.Ints) -> dict[str, Any]:
    attrs = dict(op.attrs)
    for name in attrs.keys() & _BY_AXIS_NUMBER:
        attrs[name] = perm[attrs[name]] if name == "axis" else [perm[axis] for axis in attrs[name]]
    for name in attrs.keys() & _ONE_PER_AXIS:
        attrs[name] = [attrs[name][axis] for axis in ops.inverse(perm)]
    return attrs


def propagate_layout(graph: Graph) -> Graph:
    """Moves transposes past the ops that work in any layout.

    %1 = transpose(%0, perm=[0,3,1,2])
    %2 = tanh(%1)                         →    %3 = tanh(%0)
    %3 = transpose(%2, perm=[0,2,3,1])
    """

    reaches_transpose: set[Value] = set()
    for op in reversed(graph.ops):
        lets_pass = _works_in_any_layout(op) or op.prim is ops.reshape
        if op.prim is ops.transpose or (lets_pass and not reaches_transpose.isdisjoint(graph.users[op])):
            reaches_transpose.add(op)

    def sink(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is ops.reshape and op in reaches_transpose:
            return reshaped_before_transposing(new[op.operands[0]], op.shape)
        if not _works_in_any_layout(op):
            return None
        operands = [new[operand] for operand in op.operands]
        tensors, indices = (operands[:1], operands[1:]) if op.prim is ops.gather else (operands, [])
        transposed = [x for x in tensors if x.prim is ops.transpose]
        if not transposed:
            return None
        leader = max(transposed, key=lambda x: example_of(x.size))
        perm = leader.attrs["perm"]
        if op.prim in _NORMS and _has_contiguous_rows(op, range(op.rank)) and not _has_contiguous_rows(op, perm):
            return None  # Every target normalizes contiguous rows much faster.
        before = [x.transpose(ops.inverse(perm)) for x in tensors]
        added = max((example_of(x.size) for x in before if x.prim is ops.transpose), default=0)
        # A norm that reads the leader keeps it, so one more transpose of that size would gain nothing.
        is_kept = any(user.prim in _NORMS for user in graph.users[op.operands[operands.index(leader)]])
        if added > example_of(leader.size) or (is_kept and added == example_of(leader.size)):
            return None
        # New transposes, or a larger one, pay off only if a transpose further on cancels this one.
        costs_more = example_of(leader.size) < example_of(op.size) or added > 0
        if costs_more and op not in reaches_transpose:
            return None
        return op.prim(*before, *indices, **_attributes_before(op, perm)).transpose(perm)

    return rewrite_graph(graph, sink)
