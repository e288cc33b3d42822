"""Cuts a model at named tensors."""

import onnx
from onnx import helper

from converters.diagnostics import Code, ConversionError, error
from converters.importers.onnx.ordering import name_of, names_read_by, needed_nodes
from converters.importers.onnx.schemas import inferred_infos, type_proto
from converters.importers.source import Cut
from converters.options import suggestion


def cut_model(model: onnx.ModelProto, cut: Cut) -> None:
    """In place. The model's own inputs stay where the remaining nodes still read them."""
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
    names = [*(x.name for x in graph.input), *(name for node in graph.node for name in node.output if name), *weights]
    _check_names(graph, cut, names)
    infos = inferred_infos(model, {}) if set(cut.inputs) - cut.types.keys() else {}
    infos |= {name: helper.make_value_info(name, type_proto(type)) for name, type in cut.types.items()}
    if untyped := [name for name in cut.inputs if name not in infos or not infos[name].type.tensor_type.elem_type]:
        message = f'Option "cut_inputs": the type of "{untyped[0]}" is not stated, and can\'t be inferred.'
        raise ConversionError(
            error(Code.INVALID_OPTION, message, "Cut after a standard operator, or add a value_info.")
        )
    new_inputs = {name: _without_made_up_names(infos[name]) for name in cut.inputs}
    outputs = [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(cut.outputs)] or [*graph.output]

    for index, node in enumerate(graph.node):
        node.name = name_of(node, index)  # Or a node without a name would be called otherwise after the cut.
        node.output[:] = [f"{name}/before the cut" if name in new_inputs else name for name in node.output]
    kept = [graph.node[index] for index in needed_nodes(graph.node, (x.name for x in outputs), set(names))]
    used = {name for node in kept for name in names_read_by(node)} | {x.name for x in outputs}
    if idle := [name for name in new_inputs if name not in used and name not in cut.types]:
        message = f'Option "cut_inputs": no output depends on "{idle[0]}".'
        raise ConversionError(error(Code.INVALID_OPTION, message, "Leave it out, or cut elsewhere."))
    inputs = [x for name, x in new_inputs.items() if name in used]
    used -= new_inputs.keys()
    inputs += [x for x in graph.input if x.name in used]
    for field, items in ((graph.node, kept), (graph.input, inputs), (graph.output, outputs)):
        field.extend(items)  # type: ignore[arg-type]
        del field[: len(field) - len(items)]
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]
    del graph.value_info[:]


def _check_names(graph: onnx.GraphProto, cut: Cut, names: list[str]) -> None:
    known, nodes, found = set(names), {node.name: node for node in graph.node}, []
    for option, wanted in (("cut_inputs", cut.inputs), ("cut_outputs", cut.outputs)):
        for name in (name for name in wanted if name not in known):
            hint = suggestion(name, names).partition("Known:")[0] or "ir/01-import.txt and Netron show the graph."
            if name in nodes:
                hint = f"That is a node. It reads {list(nodes[name].input)} and gives {list(nodes[name].output)}."
            found.append(error(Code.INVALID_OPTION, f'Option "{option}": there is no tensor "{name}".', hint.strip()))
    if found:
        raise ConversionError(*found)


def _without_made_up_names(info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    for dim in info.type.tensor_type.shape.dim:
        if dim.dim_param.startswith("unk__"):
            dim.ClearField("dim_param")
    return info
