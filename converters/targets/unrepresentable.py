"""Finds the first node that meets a value which a target can't hold."""

from collections.abc import Callable, Mapping

import numpy as np

from converters.diagnostics import Code, Diagnostic, NodeError
from converters.ir import Array, Graph, Value
from converters.ir.interpreter import evaluate, interpret

# Given an op, its operands and its result: what the target lacks there, if anything.
Why = Callable[[Value, list[Array], Array], str | None]


def blame_first(graph: Graph, inputs: Mapping[str, Array], why: Why, hint: str) -> Diagnostic | None:
    found: list[Diagnostic] = []

    def checked(op: Value, operands: list[Array]) -> Array:
        result = np.asarray(evaluate(op, operands))
        if not found and op.origins and (reason := why(op, operands, result)):
            refusal = NodeError(f"on the sample inputs {reason}", hint, Code.UNREPRESENTABLE_VALUE)
            found.append(op.origins[0].blame(refusal))
        return result

    interpret(graph, inputs, checked)
    return found[0] if found else None
