"""Binds the open dimensions of a graph to numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from converters.ir import Graph, TensorType, Value, constant, ops, parameter
from converters.ir.builder import DIMENSIONS
from converters.ir.rewrite import rewrite_graph
from converters.ir.symbols import Size, is_symbolic, size_at
from converters.ir.types import Shape, TupleType

Sizes = dict[str, int]  # By symbol.


def sizes_in_shapes(values: Mapping[str, Value], shapes: Mapping[str, Shape]) -> Sizes:
    """Reads the value of each symbol that is a whole dimension from the actual shapes of those tensors."""
    pairs = (pair for name, x in values.items() if name in shapes for pair in zip(x.shape, shapes[name], strict=True))
    return {size.label: int(true) for size, true in pairs if isinstance(size, Size) and size.label in size.names}


def bind_sizes(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """Returns the static graph that `graph` is at these sizes. Raises KeyError if it has another symbol."""

    def bound(attribute: Any) -> Any:
        if type(attribute) is tuple:
            return tuple(map(bound, attribute))
        if isinstance(attribute, Graph):
            return bind_sizes(attribute, sizes)
        return size_at(attribute, sizes) if isinstance(attribute, Size) else attribute

    def bind(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not isinstance(op.type, TupleType) and is_symbolic(op.shape) and 0 in bound(op.shape):
            return constant(np.empty(bound(op.shape), op.dtype))  # An empty slice's ends may be out of range.
        if not (op.regions or is_symbolic(op.attrs.values())):
            return None
        attributes = {name: bound(attribute) for name, attribute in op.attrs.items()}
        if op.prim is DIMENSIONS:
            return constant(attributes["sizes"], op.dtype, op.shape)
        if op.prim is ops.open_iota:
            return ops.iota(bound(op.shape), 0, op.dtype)
        return op.with_operands(*(new[x] for x in op.operands), **attributes)

    inputs = {name: parameter(TensorType(x.dtype, bound(x.shape))) for name, x in graph.inputs.items()}
    return rewrite_graph(graph, bind, inputs)
