"""Finds the nodes that outputs depend on, in an order that can be run."""

from collections.abc import Container, Iterable, Sequence

import onnx

from converters.diagnostics import Code, ConversionError, error
from converters.formats.onnx.loading import subgraphs


def node_names(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    """Returns a distinct name for each node, so that a report can point at it. A duplicate gets its index appended."""
    names: dict[str, None] = {}
    for index, node in enumerate(nodes):
        name = node.name or f"{node.op_type}_{index}"
        while name in names:
            name = f"{name}#{index}"
        names[name] = None
    return list(names)


def name_nodes(nodes: Sequence[onnx.NodeProto]) -> None:
    """Writes `node_names` into the nodes, so that the names survive edits of the graph."""
    for node, name in zip(nodes, node_names(nodes), strict=True):
        node.name = name


def names_read_by(node: onnx.NodeProto) -> list[str]:
    """Returns the node's inputs, and the outer tensors that its subgraphs read."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = {one.name for one in graph.input} | {one.name for one in graph.initializer}
        local |= {name for inner in graph.node for name in inner.output}
        read = [name for inner in graph.node for name in names_read_by(inner)]
        names += [name for name in (*read, *(output.name for output in graph.output)) if name not in local]
    return names


def needed_nodes(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Container[str]) -> list[int]:
    """Returns the indices of the nodes that `outputs` need, sorted topologically. Dead nodes are left out."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, index) != index:
                raise _invalid(f'Two nodes produce "{name}".')
    order: list[int] = []
    finished: dict[int, bool] = {}
    stack = [(name, False) for name in reversed(list(outputs))]
    while stack:
        name, expanded = stack.pop()
        if name not in producers:
            if name not in given:
                raise _invalid(f'"{name}" is used, but no node, input or initializer provides it.')
        elif expanded:
            finished[producers[name]] = True
            order.append(producers[name])
        elif producers[name] not in finished:
            finished[producers[name]] = False
            stack += [
                (name, True),
                *((read, False) for read in reversed(names_read_by(nodes[producers[name]]))),
            ]
        elif not finished[producers[name]]:
            raise _invalid(f'"{name}" depends on itself.')
    return order


def main_order(graph: onnx.GraphProto) -> list[int]:
    given = {x.name for x in graph.input} | {x.name for x in graph.initializer}
    given |= {x.values.name for x in graph.sparse_initializer}
    return needed_nodes(graph.node, (x.name for x in graph.output), given)


def _invalid(message: str) -> ConversionError:
    return ConversionError(error(Code.INVALID_MODEL, message, "Export the model again."))
