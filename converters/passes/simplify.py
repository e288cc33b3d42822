"""The target-independent clean-up.

Constant folding and the removal of dead code and common subexpressions need no pass: they happen
whenever a graph is built.
"""

from converters.diagnostics import Diagnostic
from converters.ir import Graph
from converters.passes.fold_batch_norm import fold_batch_norm
from converters.passes.propagate_layout import propagate_layout


def simplify(graph: Graph, _: list[Diagnostic]) -> Graph:
    return fold_batch_norm(propagate_layout(graph))
