"""Checks a cut that a user asks for, and finds the types of its inputs."""

import onnx
from onnx import helper

from converters.diagnostics import Code, ConversionError, error
from converters.formats.onnx.cutting import TypedCut, cut_model, tensor_names
from converters.importers.onnx.schemas import inferred_infos, type_proto
from converters.importers.source import Cut, require_tensors


def apply_cut(model: onnx.ModelProto, cut: Cut) -> TypedCut:
    """Cuts the model in place. Returns the cut with its types, to repeat it on another copy of the file."""
    hints = {x.name: f"That is a node. It reads {list(x.input)} and gives {list(x.output)}." for x in model.graph.node}
    require_tensors(cut, tensor_names(model.graph), hints)
    infos = inferred_infos(model, {}) if set(cut.inputs) - cut.types.keys() else {}
    infos |= {name: helper.make_value_info(name, type_proto(type)) for name, type in cut.types.items()}
    if untyped := [name for name in cut.inputs if name not in infos or not infos[name].type.tensor_type.elem_type]:
        message = f'Option "cut_inputs": the type of "{untyped[0]}" is not stated, and can\'t be inferred.'
        hint = "Cut after a standard operator, or add a value_info."
        raise ConversionError(error(Code.INVALID_OPTION, message, hint))
    typed = TypedCut([_without_made_up_names(infos[name]) for name in cut.inputs], cut.outputs)
    cut_model(model, typed)
    cut.require_all_read({info.name for info in model.graph.input})
    return typed


def _without_made_up_names(info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    for dim in info.type.tensor_type.shape.dim:
        if dim.dim_param.startswith("unk__"):
            dim.ClearField("dim_param")
    return info
