"""Reads an ONNX file, and checks what must hold before any node is looked at."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from converters.diagnostics import Code, ConversionError, error
from converters.formats.onnx.skeleton import OWN_FILE, without_weights
from converters.formats.onnx.tensors import WeightFiles, check_external_data
from converters.limits import check_node_count

OLDEST_OPSET = 7
_EXPORT_AGAIN = "Export or download the model again."


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def load_model(files: WeightFiles) -> onnx.ModelProto:
    model = parse_model(files)
    opset, newest = opsets_of(model.opset_import).get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if opset > newest or (opset < OLDEST_OPSET and not _means_the_same_later(model, opset)):
        message = f"The model uses opset {opset}; opsets {OLDEST_OPSET} to {newest} are read."
        hint = "Export it at one of those, or pass it through onnx.version_converter."
        raise ConversionError(error(Code.UNSUPPORTED_OPSET, message, hint))
    if not model.graph.output:
        raise ConversionError(error(Code.INVALID_MODEL, "The model has no outputs.", _EXPORT_AGAIN))
    if not all(isinstance(name, str) for name in _names(model)):  # Protobuf hands invalid text over as bytes.
        message = "The model is damaged: a name in it is not UTF-8."
        raise ConversionError(error(Code.INVALID_MODEL, message, _EXPORT_AGAIN))
    check_external_data(stored_tensors(model), files.model.parent)
    return model


def _means_the_same_later(model: onnx.ModelProto, opset: int) -> bool:
    """True if none of the model's operators changed between its opset and the oldest one that is read."""
    try:
        names = {node.op_type for node in all_nodes(model) if not domain_of(node.domain)}
        return all(onnx.defs.get_schema(name, OLDEST_OPSET).since_version <= opset for name in names)
    except (onnx.defs.SchemaError, TypeError):
        return False


def parse_model(files: WeightFiles) -> onnx.ModelProto:
    """Parses the model, and leaves its weights in the files."""
    if len(data := files[OWN_FILE]) >= 2**31:
        message = "The file is over 2 GB, which no single ONNX file can be."
        raise ConversionError(error(Code.INVALID_MODEL, message, "Save the weights as external data."))
    model = onnx.ModelProto()
    try:
        model.ParseFromString(without_weights(data))
        if model.HasField("graph") and model.opset_import:
            return model
    except DecodeError:
        pass
    # It starts with ir_version and a known field.
    if re.match(rb"\x08([\x01-\x1f]([\x12\x1a\x22\x28\x32\x3a\x42]|\Z)|\Z)", data):
        message = f"The file starts as an ONNX model, but is truncated or damaged ({len(data):,} bytes)."
        raise ConversionError(error(Code.TRUNCATED_MODEL, message, _EXPORT_AGAIN))
    hint = "Send a binary .onnx file, as torch.onnx.export or onnx.save writes it."
    raise ConversionError(error(Code.UNSUPPORTED_FORMAT, "The file is not an ONNX model.", hint))


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def _nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        pending += [inner for graph in subgraphs(node) for inner in graph.node]


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    defaults = [x.g.node for function in model.functions for x in function.attribute_proto]
    return _nested(chain(model.graph.node, *(function.node for function in model.functions), *defaults))


def all_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [model.graph, *(graph for node in all_nodes(model) for graph in subgraphs(node))]


def count_operators(model: onnx.ModelProto) -> Counter[str]:
    """Counts the uses of each operator. Refuses a model with too many nodes."""

    def qualified(domain: str, name: str) -> str:
        return f"{domain}.{name}" if domain_of(domain) else name

    def counted(nodes: Iterable[onnx.NodeProto]) -> Counter[str]:
        return Counter(qualified(node.domain, node.op_type) for node in _nested(nodes))

    used, bodies = counted(model.graph.node), dict[str, Counter[str]]()
    for function in model.functions:  # Overloads share a name, and count as the largest of them.
        name = qualified(function.domain, function.name)
        bodies[name] = bodies.get(name, Counter()) | counted(function.node)
    check_node_count(used, bodies)
    return Counter({name: n for name, n in sum(bodies.values(), used).items() if name not in bodies})


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yields the tensors from every place where ONNX can hold one, since any of them may name an external file."""
    attributes = [x for node in all_nodes(model) for x in node.attribute]
    attributes += [x for function in model.functions for x in function.attribute_proto]
    graphs, sparse = [model.graph], list[onnx.SparseTensorProto]()
    for attribute in attributes:
        graphs += [attribute.g] if attribute.HasField("g") else attribute.graphs
        sparse += [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else attribute.sparse_tensors
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
    for graph in graphs:
        yield from graph.initializer
        sparse += graph.sparse_initializer
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def _names(model: onnx.ModelProto) -> Iterator[Any]:
    for info in (*model.graph.input, *model.graph.output):
        yield from (info.name, *(dim.dim_param for dim in info.type.tensor_type.shape.dim))
    for node in all_nodes(model):
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)
    for tensor in stored_tensors(model):
        yield from (tensor.name, *(entry.value for entry in tensor.external_data))
