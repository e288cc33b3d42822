"""Removes from loops and conditionals what nothing after them reads."""

from collections.abc import Mapping, Sequence

from converters.ir import Graph, Value, ops
from converters.ir.graph import in_order
from converters.ir.regions import numbered_graph
from converters.ir.rewrite import rewrite_graph


def _live_state(loop: Value, read: Sequence[int]) -> list[int]:
    """Returns the state that is read after the loop or by its condition, and the state that it is computed from."""
    condition, body = loop.regions
    inputs, outputs = list(body.inputs.values()), list(body.outputs.values())
    tested = list(condition.inputs.values())[: len(outputs)]
    live = {*read, *(n for n, x in enumerate(tested) if condition.users[x] or condition.is_output(x))}
    while True:
        needed = set(in_order(outputs[n] for n in live))
        feeding = {n for n in range(len(outputs)) if inputs[n] in needed}
        if feeding <= live:
            return sorted(live)
        live |= feeding


def _region_with(region: Graph, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
    own_inputs, own_outputs = list(region.inputs.values()), list(region.outputs.values())
    return drop_unused_results(numbered_graph([own_inputs[n] for n in inputs], [own_outputs[n] for n in outputs]))


def _with_results(op: Value, operands: Sequence[Value], kept: Sequence[int]) -> Value:
    if op.prim is ops.if_:
        regions = [_region_with(region, range(len(region.inputs)), kept) for region in op.regions]
        return ops.if_(*operands, regions=regions)
    condition, body = op.regions
    taken = [*kept, *range(len(body.outputs), len(operands))]
    regions = [_region_with(condition, taken, [0]), _region_with(body, taken, kept)]
    return ops.while_(*(operands[n] for n in taken), regions=regions)


def drop_unused_results(graph: Graph) -> Graph:
    """Drops unread results, with the ops that compute them. If only b is read:

    a, b = if c: (exp(x), -x) else: (log(x), x)    →    b = if c: -x else: x
    """
    replaced: dict[Value, Value] = {}

    def drop(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not op.regions:
            return replaced.get(op)
        readers = graph.users[op]
        read = sorted({reader.attrs["number"] for reader in readers})
        kept = _live_state(op, read) if op.prim is ops.while_ else read
        if len(kept) == len(op.regions[-1].outputs):
            return None
        smaller = _with_results(op, [new[x] for x in op.operands], kept)
        for reader in readers:
            replaced[reader] = ops.get_result(smaller, number=kept.index(reader.attrs["number"]))
        return smaller

    return rewrite_graph(graph, drop) if graph.has_regions else graph
