"""Decides which state an entry point may overwrite at once, and which only after all its other steps."""

import math
from collections.abc import Container

from converters.ir import Graph, Value, ops
from converters.loops.routines import call

_VIEWS = (ops.reshape, ops.slice_)  # A target may leave these in their operand's memory.


def _producer(x: Value) -> Value:
    while x.prim in (ops.reshape, ops.get_result):
        x = x.operands[0]
    return x


def updates_in_place(new: Value) -> bool:
    """True for a write to a KV cache, whose kernels change some rows of their result and leave the rest."""
    op = _producer(new)
    return (op.attrs["routine"].meaning if op.prim is call else op).prim is ops.write_cache


def writable_at_once(graph: Graph, state: Container[str], stored: Container[Value]) -> set[str]:
    """Returns the state whose new value can be computed directly into its buffer, since no step reads the old one then.

    `stored` has the values that get a step of their own. Any other is computed in the steps of its users.
    """
    place = {op: number for number, op in enumerate(graph.ops)}
    last_read: dict[Value, float] = {}  # The last step that reads each value's memory, or computes it.
    for x in (*reversed(graph.ops), *graph.inputs.values()):
        steps = (place[op] if op in stored and op.prim not in _VIEWS else last_read[op] for op in graph.users[x])
        last_read[x] = math.inf if graph.is_output(x) else max(steps, default=-1)

    def is_safe(name: str, new: Value) -> bool:
        last = last_read[graph.inputs[name]] if name in graph.inputs else -1
        return last < place.get(_producer(new), 0) or updates_in_place(new)

    return {name for name, new in graph.outputs.items() if name in state and is_safe(name, new)}
