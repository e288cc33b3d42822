"""Explains why a node can't be imported, and what its user can do."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from converters.diagnostics import NodeError
from converters.engines.onnx.runtimes import why_node_is_invalid
from converters.formats.model_config import OPERATOR_FUNCTIONS
from converters.formats.onnx.loading import subgraphs
from converters.importers.onnx.schemas import find_schema
from converters.importers.run_time import CUT_BEFORE_IT
from converters.ir import Array, Value, ops
from converters.ir.symbols import example_of


def refusal_for(domain: str, name: str, opset: int) -> NodeError:
    if domain:
        hint = f"Export the model with standard operators, or define this one in {OPERATOR_FUNCTIONS} beside the model."
        return NodeError(f"the operator {domain}.{name} is not supported", hint)
    if find_schema(name, opset) is None:
        return NodeError(f"ONNX opset {opset} has no such operator", "Check the model's opset and the node's domain.")
    if name == "Multinomial":
        return NodeError("this operator is not supported", "Draw with RandomUniform, or pass the draws in as an input.")
    return NodeError("this operator is not supported", f"Express it with supported operators. Or: {CUT_BEFORE_IT}")


def _example_array(value: Value) -> Array:
    if (known := ops.known_sizes(value)) is None:
        return np.zeros(tuple(map(example_of, value.shape)), value.dtype)
    return np.array(np.vectorize(example_of, [value.dtype])(known) if known.dtype == object else known)


def why_the_runtime_refuses(node: onnx.NodeProto, inputs: Sequence[object], opsets: Mapping[str, int]) -> str | None:
    """Runs a node that crashed its importer on ONNX Runtime, and returns the error. If it runs, the fault is ours."""
    named = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
    if subgraphs(node) or not all(isinstance(x, Value) for x in named.values()):  # Such a node can't run alone.
        return None
    arrays = {name: _example_array(x) for name, x in named.items() if isinstance(x, Value)}
    said = why_node_is_invalid(node, arrays, opsets)
    return said and f"ONNX Runtime refuses it too: {said}"
