"""The target-independent clean-up.

Constant folding and the removal of dead code and common subexpressions need no pass: they happen
whenever a graph is built.
"""

from converters.ir import Graph
from converters.passes.fold_batch_norm import fold_batch_norm
from converters.passes.propagate_layout import propagate_layout
from converters.report import Report


def simplify(graph: Graph, _: Report) -> Graph:
    return fold_batch_norm(propagate_layout(graph))
