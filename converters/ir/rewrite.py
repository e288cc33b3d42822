"""Graphs are immutable, so a pass builds a new one, op by op."""

from collections.abc import Callable, Mapping, Sequence

from converters.ir.builder import CONSTANT, OPAQUE, adopted, building, constant, current_builder, opaque
from converters.ir.graph import Graph, Value
from converters.ir.symbols import NeedsStaticShape

# Takes an op of the old graph and the new value of everything before it. None keeps the op.
Rewrite = Callable[[Value, Mapping[Value, Value]], Value | None]


def rebuilt(op: Value, operands: Sequence[Value]) -> Value:
    if op.prim is OPAQUE:
        return opaque(op.type, *operands)
    if op.origins is current_builder().origins and op.operands == tuple(operands):
        return adopted(op)
    if op.prim is CONSTANT:
        return constant(op.array)
    return op.with_operands(*operands)


def rewrite_graph(
    graph: Graph,
    rewrite: Rewrite,
    inputs: Mapping[str, Value] | None = None,
    intercept: Callable[[Value], Value] | None = None,
) -> Graph:
    """New ops are folded, simplified and shared as they are built, and inherit the old op's origins."""
    inputs = inputs or graph.inputs
    new = {old: inputs[name] for name, old in graph.inputs.items()}
    with building(intercept) as builder:
        for op in graph.ops:
            builder.origins = op.origins
            try:
                replacement = rewrite(op, new)
                new[op] = rebuilt(op, [new[x] for x in op.operands]) if replacement is None else replacement
            except NeedsStaticShape as refusal:
                refusal.origin = op.origins[0] if op.origins else refusal.origin
                raise
    return Graph(inputs, {name: new[old] for name, old in graph.outputs.items()})


def inline(graph: Graph, arguments: Sequence[Value]) -> list[Value]:
    """Builds a graph's ops again, into the graph under construction."""
    new = dict(zip(graph.inputs.values(), arguments, strict=True))
    for op in graph.ops:
        new[op] = rebuilt(op, [new[operand] for operand in op.operands])
    return [new[output] for output in graph.outputs.values()]


def absorb(*ops: Value) -> None:
    """Credits the ops built from here on to the source nodes of `ops` too, which they replace."""
    builder = current_builder()
    origins = [origin for op in ops for origin in op.origins]
    builder.origins = tuple(dict.fromkeys([*origins, *builder.origins]))
