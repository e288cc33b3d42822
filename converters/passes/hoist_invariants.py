"""Loop-invariant code motion."""

from collections.abc import Mapping, Sequence

from converters.ir import Graph, Trait, Value, ops, parameter
from converters.ir.builder import building
from converters.ir.regions import is_constant_like, numbered_graph
from converters.ir.rewrite import inline_region, rewrite_graph, substituted
from converters.ir.types import is_integer

# On integers these can trap, by a zero divisor or an overflow, so they must not run unless the loop does.
_MAY_TRAP = {
    *(ops.abs_, ops.add, ops.divide, ops.multiply, ops.negate),
    *(ops.remainder, ops.shift_left, ops.shift_right, ops.subtract),
}
_FREE_VIEWS = (ops.broadcast, ops.reshape)


def _can_run_early(op: Value) -> bool:
    return not op.regions and not (op.prim in _MAY_TRAP and is_integer(op.dtype))


def _invariants(region: Graph, state_size: int, fuses_reads: bool) -> list[Value]:
    """Returns the invariant ops that the region yields, or that a state-dependent op reads."""
    unchanging = set(list(region.inputs.values())[state_size:])
    weights: set[Value] = set()  # Constants, and what only unpacks them.
    for op in region.ops:
        if is_constant_like(op) or (op.prim.traits != Trait.NONE and weights.issuperset(op.operands)):
            weights.add(op)
        if _can_run_early(op) and unchanging.issuperset(op.operands):
            unchanging.add(op)
    free_views = (*_FREE_VIEWS, ops.transpose) if fuses_reads else _FREE_VIEWS
    found = []
    for op in reversed(region.ops):
        if op in unchanging and (region.is_output(op) or not unchanging.issuperset(region.users[op])):
            if op.prim in free_views:
                unchanging.remove(op)
            elif not is_constant_like(op) and not (fuses_reads and op in weights):
                found.append(op)
    return found


def _hoisted(loop: Value, operands: Sequence[Value], fuses_reads: bool) -> Value | None:
    state_size = len(loop.regions[1].outputs)
    invariants = [_invariants(region, state_size, fuses_reads) for region in loop.regions]
    if not any(invariants):
        return None
    captures = []
    for region, own in zip(loop.regions, invariants, strict=True):
        captures += inline_region(numbered_graph(region.inputs.values(), own), operands)
    stand_ins = [{op: parameter(op.type) for op in own} for own in invariants]
    added = [x for own in stand_ins for x in own.values()]
    regions = []
    for region, own_stand_ins in zip(loop.regions, stand_ins, strict=True):
        with building():
            outputs = substituted(list(region.outputs.values()), own_stand_ins)
        regions.append(numbered_graph([*region.inputs.values(), *added], outputs))
    return ops.while_(*operands, *captures, regions=regions)


def hoist_invariants(graph: Graph, fuses_reads: bool = False) -> Graph:
    """Moves ops that don't depend on a loop's state out of the loop.

    while ...:                      %0 = exp(%y)
        x = x * exp(%y)        →    while ...:
                                        x = x * %0

    With `fuses_reads`, a transpose and the unpacking of weights stay: the target does them as it reads.
    """

    def hoist(op: Value, new: Mapping[Value, Value]) -> Value | None:
        return _hoisted(op, [new[x] for x in op.operands], fuses_reads) if op.prim is ops.while_ else None

    return rewrite_graph(graph, hoist) if graph.has_regions else graph
