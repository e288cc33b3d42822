"""Asks the onnx package about nodes: whether they are valid, their function bodies, and their types."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

import onnx
from onnx import helper

from converters.diagnostics import NodeError
from converters.engines.isolation import EngineError, engine_process
from converters.formats.onnx.loading import subgraphs
from converters.importers.onnx.interface import declare
from converters.ir import TensorType, Value
from converters.ir.symbols import Size
from converters.ir.types import TypeRuleError


def type_proto(type: TensorType) -> onnx.TypeProto:
    shape = [str(size) if isinstance(size, Size) else size for size in type.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(type.dtype), shape)


@lru_cache(1024)
def find_schema(name: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(name, opset)
    except onnx.defs.SchemaError:
        return None


def check_node(node: onnx.NodeProto, opset: int) -> None:
    """Checks the number of inputs and outputs, and the attributes' names and types."""
    if subgraphs(node) or node.op_type == "Constant":  # The checker can't see outer names or external data.
        return
    if find_schema(node.op_type, opset) is None and node.op_type.endswith("LayerNormalization"):
        return  # ONNX Runtime's optimizer writes these into the standard's domain, at any opset.
    if node.op_type == "Attention" and opset >= 25:
        return  # This onnx lacks some of its attributes. The importer's signature checks them.
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset, "ai.onnx": opset}
    try:
        onnx.checker.check_node(node, context)
    except onnx.checker.ValidationError as invalid:
        raise TypeRuleError(str(invalid).splitlines()[0]) from None


def has_function_body(schema: onnx.defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def function_body(
    schema: onnx.defs.OpSchema, node: onnx.NodeProto, inputs: Sequence[Value | None]
) -> onnx.FunctionProto:
    """Returns the standard's own definition of an operator in terms of others."""
    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        types = [(onnx.TypeProto() if x is None else type_proto(x.type)).SerializeToString() for x in inputs]
        body = onnx.FunctionProto()
        body.ParseFromString(schema.get_context_dependent_function(node.SerializeToString(), types))  # type: ignore[attr-defined]
    else:
        body = schema.function_body
    if not body.node:
        raise TypeRuleError("the ONNX standard does not define it for these inputs and attributes")
    defaults = [attribute.default_value for attribute in schema.attributes.values()]
    body.attribute_proto.extend(default for default in defaults if default.name)
    return body


def inferred_infos(model: onnx.ModelProto, inputs: Mapping[str, TensorType]) -> dict[str, onnx.ValueInfoProto]:
    graph = model.graph
    small = [tensor for tensor in graph.initializer if math.prod(tensor.dims) <= 1024]
    large = [tensor for tensor in graph.initializer if math.prod(tensor.dims) > 1024]
    infos = {x.name: x for x in graph.input} | {x: helper.make_value_info(x, type_proto(t)) for x, t in inputs.items()}
    infos |= {t.name: helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in large}
    light = helper.make_graph(graph.node, "types", [*infos.values()], graph.output, small, value_info=graph.value_info)
    bound = helper.make_model(light, opset_imports=model.opset_import, functions=model.functions)
    with suppress(EngineError):  # Inference aborts on some malformed nodes. The stated types then do.
        graph = engine_process(onnx.shape_inference.infer_shapes, bound, data_prop=True).graph
    infos |= {t.name: helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in small}
    return {info.name: info for info in (*graph.value_info, *graph.output)} | infos


def inferred_types(model: onnx.ModelProto, inputs: Mapping[str, TensorType]) -> dict[str, TensorType]:
    """Returns the static types that ONNX can infer. They let the import go on past a refused node."""
    types = {}
    for info in inferred_infos(model, inputs).values():
        try:
            declared = declare(info)
        except NodeError:
            continue
        sizes = tuple(dim for dim in declared.dims or () if isinstance(dim, int))
        if sizes == declared.dims:
            types[info.name] = TensorType(declared.dtype, sizes)
    return types
