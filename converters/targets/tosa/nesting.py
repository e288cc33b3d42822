"""Keeps loops and conditionals within the depth that TOSA's level allows."""

from collections.abc import Mapping

from converters.diagnostics import Code, warning
from converters.ir import Graph, Value, opaque, ops
from converters.ir.rewrite import rewrite_graph
from converters.passes import PassContext
from converters.passes.legalize import blame, illegal
from converters.targets.tosa.legality import MAX_NESTING


def limit_nesting(graph: Graph, context: PassContext, depth: int = 0) -> Graph:
    """Turns a conditional that is nested too deep into selects, with a warning. A loop that deep is refused.

    y = if c: exp(x) else: -x    →    y = select(c, exp(x), -x)
    """

    def flatten(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not op.regions or depth < MAX_NESTING:
            return None
        operands = [new[x] for x in op.operands]
        if any(inner.prim is ops.while_ for inner in (op, *(x for region in op.regions for x in region.all_ops))):
            blame(op, illegal(f"loops and conditionals nest at most {MAX_NESTING} deep", "TOSA"), context.diagnostics)
            return opaque(op.type, *operands)
        message = f'"{op.origins[0].node}" runs both its branches: TOSA nests conditionals at most {MAX_NESTING} deep.'
        hint = "Check that the branch which is not taken can't divide by zero."
        context.diagnostics.append(warning(Code.BOTH_BRANCHES_RUN, message, hint))
        return ops.both_branches(*operands, regions=op.regions)

    if not graph.has_regions:
        return graph
    return rewrite_graph(graph, flatten, regions=lambda region: limit_nesting(region, context, depth + 1))
