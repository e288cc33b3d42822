"""Chooses between a node's exact integer form and one that is within a step of it, by Vela's estimate of each."""

import math
from collections.abc import Callable, Mapping

from converters.diagnostics import Code, first_few, warning
from converters.engines.isolation import EngineError
from converters.ir import Graph, Value, ops, parameter
from converters.ir.builder import building, credited_to
from converters.ir.rewrite import rewrite_graph, substituted
from converters.passes import Declined, PassContext
from converters.targets.tosa.npu.chips import Chip
from converters.targets.tosa.npu.estimates import cycles_of

Lowering = Callable[[Graph], Graph | None]  # Makes a graph legal, or returns None.
_LEAST_FACTOR = 1.1  # A smaller gain is not worth the exactness.
_LEAST_SHARE = 0.01  # Of the cycles that the model's multiply-adds alone need.


def _cycles(op: Value, lower: Lowering, chip: Chip) -> tuple[float, float]:
    """Returns the cycles of the exact and of the quick form, each on its own. One that can't run takes forever."""
    exact, *operands = op.operands
    inputs = {x: parameter(x.type) for x in operands if x.prim is not ops.stored_constant and not x.is_constant}
    quick = op.attrs["quick"].build

    def measure(build: Callable[[], Value]) -> float:
        try:
            with building(), credited_to(op):
                graph = Graph({f"x{n}": x for n, x in enumerate(inputs.values())}, {"y": build()})
            return math.inf if (legal := lower(graph)) is None else cycles_of(legal, chip.name)
        except (Declined, EngineError):
            return math.inf

    arguments = [inputs.get(x, x) for x in operands]
    return measure(lambda: substituted([exact], inputs)[0]), measure(lambda: quick(*arguments))


def choose_forms(graph: Graph, context: PassContext, lower: Lowering, chip: Chip, may_be_inexact: bool) -> Graph:
    """Takes the quick forms that pay if `may_be_inexact`, and otherwise names them in a warning."""
    least_saving = (
        _LEAST_SHARE * sum(int(ops.multiply_adds(op) or 0) for op in graph.ops) / chip.multiply_adds_per_cycle
    )
    factors: dict[str, float] = {}

    def choose(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.with_quick_form:
            return None
        (exact, quick), (result, *operands) = _cycles(op, lower, chip), (new[x] for x in op.operands)
        # Vela folds the rescale into a resize, and then rounds once, whatever the rescale asks for.
        is_inexact_anyway = may_be_inexact and any(x.prim is ops.resize for x in op.operands[0].operands)
        pays = exact >= _LEAST_FACTOR * quick and exact - quick > least_saving
        if quick == math.inf or not (is_inexact_anyway or pays):
            return result
        factors[op.origins[0].node] = exact / quick
        return op.attrs["quick"].build(*operands) if may_be_inexact else result

    def choose_all(graph: Graph) -> Graph:
        return rewrite_graph(graph, choose, regions=choose_all)

    graph = choose_all(graph)
    if factors and may_be_inexact:
        nodes = first_few([f'"{node}"' for node in factors])
        message = f"{nodes}: computed in a form that suits an {chip.name}, and may be one step from LiteRT's result."
        hint = 'The report\'s "inexact_nodes" lists each. Without "accelerator", the TOSA module is bit-exact.'
        context.manifest.inexact_nodes = list(factors)
        context.diagnostics.append(warning(Code.WITHIN_ONE_STEP, message, hint))
    elif factors:
        hint = 'The option "accelerator" takes the quicker form.'
        for node, factor in factors.items():
            cost = "does not run, unlike" if factor == math.inf else f"takes {factor:.1f} times the cycles of"
            message = f'"{node}" is bit-exact. On an {chip.name}, that {cost} a form that is within one step.'
            context.diagnostics.append(warning(Code.EXACT_BUT_SLOW, message, hint).model_copy(update={"node": node}))
    return graph
