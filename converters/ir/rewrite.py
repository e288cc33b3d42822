"""Rebuilds graphs op by op. Graphs are immutable, so this is how every pass works."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from converters.ir.builder import CONSTANT, OPAQUE, adopted, building, constant, credited_to, current_builder, opaque
from converters.ir.graph import Graph, Value, in_order
from converters.ir.symbols import NeedsStaticShape

# Takes an op of the old graph and the new value of everything before it. None keeps the op.
Rewrite = Callable[[Value, Mapping[Value, Value]], Value | None]


def rebuilt(op: Value, operands: Sequence[Value], regions: Callable[[Graph], Graph] | None = None) -> Value:
    if regions and op.regions:
        return op.with_operands(*operands, regions=[regions(region) for region in op.regions])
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
    regions: Callable[[Graph], Graph] | None = None,
) -> Graph:
    """Rebuilds a graph. New ops are folded, simplified and shared, and inherit the old op's origins.

    `rewrite` sees the ops of this graph only. The regions of an op that it keeps go through `regions`.
    """
    inputs = inputs or graph.inputs
    new = {old: inputs[name] for name, old in graph.inputs.items()}
    with building(intercept) as builder:
        for op in graph.ops:
            builder.origins = op.origins
            try:
                replacement = rewrite(op, new)
                new[op] = rebuilt(op, [new[x] for x in op.operands], regions) if replacement is None else replacement
            except NeedsStaticShape as refusal:
                refusal.origin = refusal.origin or next(iter(op.origins), None)
                raise
    return Graph(inputs, {name: new[old] for name, old in graph.outputs.items()})


def in_every_region(transform: Callable[[Graph], Graph], graph: Graph) -> Graph:
    """Transforms each region, the innermost first, and then the graph itself."""
    if graph.has_regions:
        graph = rewrite_graph(graph, lambda op, new: None, regions=partial(in_every_region, transform))
    return transform(graph)


def substituted(roots: Sequence[Value], replacements: Mapping[Value, Value]) -> list[Value]:
    """Rebuilds the roots with some of the values that they depend on replaced."""
    new = dict(replacements)
    for op in in_order(roots, stop=replacements.__contains__) if new else ():
        if op not in new and any(x in new for x in op.operands):
            with credited_to(op):
                new[op] = rebuilt(op, [new.get(x, x) for x in op.operands])
    return [new.get(root, root) for root in roots]


def inline_region(region: Graph, arguments: Sequence[Value]) -> list[Value]:
    """Builds a region's ops again, into the graph under construction. Each keeps its own origins."""
    new = dict(zip(region.inputs.values(), arguments, strict=True))
    for op in region.ops:
        with credited_to(op):
            new[op] = rebuilt(op, [new[operand] for operand in op.operands])
    return [new[output] for output in region.outputs.values()]


def inline(graph: Graph, arguments: Sequence[Value]) -> list[Value]:
    """Copies a formula's ops into the graph under construction, and attributes them to the current source nodes."""
    new = dict(zip(graph.inputs.values(), arguments, strict=True))
    for op in graph.ops:
        new[op] = rebuilt(op, [new[operand] for operand in op.operands])
    return [new[output] for output in graph.outputs.values()]


def absorb(*ops: Value) -> None:
    """Credits the ops built from here on to the source nodes of `ops` too, which they replace."""
    builder = current_builder()
    origins = [origin for op in ops for origin in op.origins]
    builder.origins = tuple(dict.fromkeys([*origins, *builder.origins]))
