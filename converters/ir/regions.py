"""Makes regions: the graphs that a loop or a conditional runs.

A region sees nothing outside itself. What it reads from there is *captured*: it becomes an operand of the op, and an
input of each of the op's regions.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from converters.ir.builder import PARAMETER, building, current_builder, parameter
from converters.ir.graph import Graph, Value, in_order
from converters.ir.ops.movement import broadcast, reshape, transpose
from converters.ir.ops.quantization import dequantize
from converters.ir.rewrite import substituted


@dataclass(frozen=True)
class Trace:
    """Holds the ops that a Python function built, before they are closed into a region."""

    results: Sequence[Value]
    made: set[Value]


def trace(function: Callable[[], Iterable[Value]]) -> Trace:
    """Records the ops that a function builds. None is shared with the outer graph, so none can run outside."""
    outer = current_builder()
    with building(outer.intercept) as builder:
        builder.origins, builder.made = outer.origins, set()
        return Trace(list(function()), builder.made)


def numbered_graph(inputs: Iterable[Value], outputs: Iterable[Value]) -> Graph:
    return Graph({str(n): x for n, x in enumerate(inputs)}, {str(n): x for n, x in enumerate(outputs)})


def is_constant_like(x: Value) -> bool:
    return not x.operands and x.prim is not PARAMETER


def _is_copied_in(x: Value) -> bool:
    """True if a region gets its own copy of `x` instead of capturing it.

    A broadcast is free where it is read, and a dequantize must stand beside the op that it will be fused with.
    """
    if is_constant_like(x) or x.prim is broadcast:
        return True
    while x.prim in (reshape, transpose):
        x = x.operands[0]
    return x.prim is dequantize


def close(traces: Sequence[Trace], arguments: Sequence[Value] = ()) -> tuple[list[Value], list[Graph]]:
    """Returns the captured values, and a region for each trace. Regions take the `arguments`, then the captures."""
    inside = set(arguments).union(*(one.made for one in traces))

    def is_captured(x: Value) -> bool:
        return x not in inside and not _is_copied_in(x)

    read = in_order((x for one in traces for x in one.results), stop=is_captured)
    stand_ins = {x: parameter(x.type) for x in read if is_captured(x)}
    regions = []
    for one in traces:
        with building():
            regions.append(numbered_graph([*arguments, *stand_ins.values()], substituted(one.results, stand_ins)))
    return list(stand_ins), regions


def with_fewer_captures(captures: Sequence[Value], regions: Sequence[Graph]) -> tuple[list[Value], list[Graph]] | None:
    """Moves constants into the regions, and drops duplicate and unread captures. Returns None if nothing changes."""
    first = len(regions[0].inputs) - len(captures)
    inputs = [list(region.inputs.values()) for region in regions]

    def is_read(place: int) -> bool:
        pairs = zip(regions, inputs, strict=True)
        return any(region.users[own[place]] or region.is_output(own[place]) for region, own in pairs)

    needed = (x for place, x in enumerate(captures, first) if not is_constant_like(x) and is_read(place))
    stand_ins = {x: parameter(x.type) for x in dict.fromkeys(needed)}
    if len(stand_ins) == len(captures):
        return None
    smaller = []
    for region, own in zip(regions, inputs, strict=True):
        replacements = {inner: stand_ins.get(x, x) for inner, x in zip(own[first:], captures, strict=True)}
        with building(current_builder().intercept):
            outputs = substituted(list(region.outputs.values()), replacements)
        smaller.append(numbered_graph([*own[:first], *stand_ins.values()], outputs))
    return list(stand_ins), smaller
