"""Changes which tensors are a model's inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
from onnx import helper, numpy_helper

from converters.formats.onnx.ordering import name_nodes, names_read_by, needed_nodes
from converters.ir import Array


@dataclass(frozen=True)
class TypedCut:
    inputs: Sequence[onnx.ValueInfoProto]
    outputs: Sequence[str]  # If this is empty, the model keeps its own outputs.


def tensor_names(graph: onnx.GraphProto) -> list[str]:
    return [
        *(x.name for x in graph.input),
        *(name for node in graph.node for name in node.output if name),
        *(x.name for x in graph.initializer),
        *(x.values.name for x in graph.sparse_initializer),
    ]


def cut_model(model: onnx.ModelProto, cut: TypedCut) -> None:
    """Cuts the model in place. An input, new or old, stays only if the remaining nodes read it."""
    graph = model.graph
    known = set(tensor_names(graph))
    new_inputs = {info.name: info for info in cut.inputs}
    outputs = [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(cut.outputs)] or [*graph.output]

    name_nodes(graph.node)
    for node in graph.node:
        node.output[:] = [f"{name}/before the cut" if name in new_inputs else name for name in node.output]
    kept = [graph.node[index] for index in needed_nodes(graph.node, (x.name for x in outputs), known)]
    used = {name for node in kept for name in names_read_by(node)} | {x.name for x in outputs}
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


def fix_inputs(model: onnx.ModelProto, values: Mapping[str, Array]) -> None:
    """Turns these inputs into initializers, in place."""
    graph = model.graph
    for index in reversed(range(len(graph.input))):
        if (info := graph.input[index]).name in values:
            dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
            graph.initializer.append(numpy_helper.from_array(values[info.name].astype(dtype), info.name))
            del graph.input[index]
    model.ir_version = max(model.ir_version, 4)  # Before IR version 4, every initializer had to be an input.


def unchain(model: onnx.ModelProto, inputs: Sequence[onnx.ValueInfoProto], renamed: Mapping[str, str]) -> None:
    """Splits each of these tensors, in place: its readers get a new input, and its computed value becomes an output."""
    graph = model.graph
    for node in graph.node:
        node.output[:] = [renamed.get(name, name) for name in node.output]
    outputs = [*renamed.values(), *(info.name for info in graph.output if info.name not in renamed)]
    del graph.output[:], graph.value_info[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    graph.input.extend(inputs)
