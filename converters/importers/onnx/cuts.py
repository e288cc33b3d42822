"""Checks a cut that a user asks for, and finds the types of its inputs."""

import onnx
from onnx import helper

from converters.diagnostics import Code, ConversionError, error
from converters.formats.onnx.cutting import TypedCut, cut_model, tensor_names
from converters.importers.onnx.schemas import inferred_infos, type_proto
from converters.importers.source import Cut
from converters.options import suggestion


def apply_cut(model: onnx.ModelProto, cut: Cut) -> TypedCut:
    """Cuts the model in place. What it gives repeats that cut on another copy of the file."""
    _check_names(model.graph, cut, tensor_names(model.graph))
    infos = inferred_infos(model, {}) if set(cut.inputs) - cut.types.keys() else {}
    infos |= {name: helper.make_value_info(name, type_proto(type)) for name, type in cut.types.items()}
    if untyped := [name for name in cut.inputs if name not in infos or not infos[name].type.tensor_type.elem_type]:
        message = f'Option "cut_inputs": the type of "{untyped[0]}" is not stated, and can\'t be inferred.'
        hint = "Cut after a standard operator, or add a value_info."
        raise ConversionError(error(Code.INVALID_OPTION, message, hint))
    typed = TypedCut([_without_made_up_names(infos[name]) for name in cut.inputs], cut.outputs)
    cut_model(model, typed)
    read = {info.name for info in model.graph.input}
    if idle := [name for name in cut.inputs if name not in read and name not in cut.types]:
        message = f'Option "cut_inputs": no output depends on "{idle[0]}".'
        raise ConversionError(error(Code.INVALID_OPTION, message, "Leave it out, or cut elsewhere."))
    return typed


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
