"""The text form of a graph, with weights elided. It is for reading and diffing, and is never parsed."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from converters.ir.graph import Graph, Value
from converters.ir.types import Array, compact, short_name

_SHOWN_ELEMENTS = 8


def quoted(name: str) -> str:
    return json.dumps(name)


def describe_array(array: Array) -> str:
    distinct = compact(array)
    if distinct.size == 1:
        return str(distinct.flat[0])
    if array.size <= _SHOWN_ELEMENTS:
        return f"[{', '.join(map(str, array.flat))}]"
    return f"<{array.size} values>"


def _attribute(attr: Any) -> str:
    if isinstance(attr, np.ndarray):
        return describe_array(attr)
    if isinstance(attr, np.dtype):
        return short_name(attr)
    if isinstance(attr, Graph):
        return "{" + "; ".join(line.strip() for line in _body(attr, origins=False)) + "}"
    if type(attr) is tuple:
        return f"[{','.join(map(_attribute, attr))}]"
    return str(attr)


def _body(graph: Graph, origins: bool, prefix: str = "%", indent: str = "  ") -> Iterator[str]:
    """Yields a graph's lines. A region's values are named after its op: %7.2 is the third value within %7."""
    names: dict[Value, str] = {value: f"{prefix}in{i}" for i, value in enumerate(graph.inputs.values())}
    for index, op in enumerate(graph.ops):
        names[op] = f"{prefix}{index}"
        arguments = [names[operand] for operand in op.operands]
        arguments += [f"{name}={_attribute(attr)}" for name, attr in op.attrs.items() if name != "regions"]
        line = f"{indent}{names[op]}: {op.type} = {op.prim.name}({', '.join(arguments)})"
        if origins and op.origins and not op.is_constant:
            line += "  # " + ", ".join(quoted(origin.node) for origin in op.origins)
        yield line
        for region in op.regions:
            taken = ", ".join(f"{names[op]}.in{i}: {x.type}" for i, x in enumerate(region.inputs.values()))
            yield f"{indent}region ({taken}) {{"
            yield from _body(region, origins, f"{names[op]}.", indent + "  ")
            yield f"{indent}}}"
    for name, value in graph.outputs.items():
        yield f"{indent}output {quoted(name)} = {names[value]}"


def print_graph(graph: Graph) -> str:
    inputs = [
        f"  %in{index}: {value.type} = input {quoted(name)}" for index, (name, value) in enumerate(graph.inputs.items())
    ]
    return "\n".join(["graph {", *inputs, *_body(graph, origins=True), "}", ""])
