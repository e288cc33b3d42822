"""Walks an ONNX graph: calls each node's importer, and inlines functions."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import onnx
from onnx import AttributeProto, TensorProto

import converters.importers.onnx.ops  # noqa: F401  (fills the table)
from converters.diagnostics import Code, Diagnostic, NodeError, error
from converters.formats.onnx.loading import domain_of, opsets_of
from converters.formats.onnx.ordering import names_read_by, needed_nodes, node_names
from converters.formats.onnx.tensors import WeightFiles, dtype_of, read_sparse_tensor, read_tensor
from converters.importers.context import REFUSALS, UNKNOWN, ImportContext, NodeImport, Unknown, require_known
from converters.importers.onnx import schemas
from converters.importers.onnx.refusals import refusal_for, why_the_runtime_refuses
from converters.importers.onnx.registry import NodeInfo, Subgraph, Tensors, onnx_op
from converters.importers.registry import qualified
from converters.ir import Graph, Origin, Role, TensorType, Value, constant, ops
from converters.ir.builder import PARAMETER, building, credited_to
from converters.ir.types import require

_INVALID_HINT = "Check the dimensions that you bound, and that the model runs in ONNX Runtime with them."

Slot = Value | Tensors | Unknown | None  # None is an omitted input.


@dataclass(frozen=True)
class _Scope:
    """The state of one graph, or of one call of a function."""

    slots: ChainMap[str, Slot]
    opsets: Mapping[str, int]
    stored_types: dict[str, int] = field(default_factory=dict)
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # The calling node's attributes.
    prefix: str = ""  # The prefix of its nodes' names. It is empty in the main graph.
    standing_for: Origin | None = None  # The user's node, while its operator's standard body is imported.


@dataclass(frozen=True)
class _Subgraph(Subgraph):
    walker: "_Walker"
    graph: onnx.GraphProto
    origin: Origin
    scope: _Scope

    @property
    def outputs(self) -> int:
        return len(self.graph.output)

    def __call__(self, *arguments: Any, trial: bool = False) -> list[Any]:
        context, names = self.walker.context, [info.name for info in self.graph.input]
        require(len(names) >= len(arguments), f"its subgraph takes {len(names)} inputs, not {len(arguments)}")
        slots = self.scope.slots.new_child(dict(zip(names, arguments, strict=False)))
        with context.nested(), context.raising() if trial else nullcontext():
            results = self.walker.graph(self.graph, replace(self.scope, slots=slots, prefix=f"{self.origin.node}/"))
        require_known(results)
        return results


def role_of(node: onnx.NodeProto) -> Role:
    return onnx_op.role_of(qualified(domain_of(node.domain), node.op_type))


def import_model(
    model: onnx.ModelProto, files: WeightFiles, inputs: Mapping[str, Value], prefix: str = ""
) -> tuple[Graph | None, list[Diagnostic], dict[str, Value]]:
    """Returns the graph, the diagnostics, and the value of each tensor of the main graph.

    Only the inputs that are parameters become inputs of the graph. `prefix` goes before each node's name.
    """
    walker = _Walker(model, files, {name: x.type for name, x in inputs.items()})
    scope = _Scope(ChainMap(dict(inputs)), opsets_of(model.opset_import), prefix=prefix)
    with building():
        slots = walker.graph(model.graph, scope)
        outputs = {info.name: walker.output(info, slot) for info, slot in zip(model.graph.output, slots, strict=True)}
    values = {name: slot for name, slot in scope.slots.items() if isinstance(slot, Value)}
    parameters = {name: x for name, x in inputs.items() if x.prim is PARAMETER}
    return walker.context.graph(parameters, outputs), walker.context.found, values


class _Walker:
    def __init__(self, model: onnx.ModelProto, files: WeightFiles, types: Mapping[str, TensorType]) -> None:
        self.model, self.files, self.types = model, files, types
        self.functions = {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}
        self.context = ImportContext(_INVALID_HINT, nesting_code=Code.INVALID_NODE)

    @cached_property
    def inferred(self) -> dict[str, TensorType]:
        return schemas.inferred_types(self.model, self.types)

    def output(self, info: onnx.ValueInfoProto, slot: Slot) -> Slot:
        """Checks a result against its declaration.

        Shapes in a file are often stale, so only the element type counts.
        """
        if slot is UNKNOWN:
            return slot
        try:
            if not isinstance(slot, Value):
                hint = "Join a sequence with ConcatFromSequence, or give its tensors as outputs."
                raise NodeError("only tensors are supported", hint, Code.UNSUPPORTED_TYPE)
            declared = info.type.tensor_type.elem_type
            if declared and dtype_of(declared) != slot.dtype:
                message = f'Output "{info.name}" is declared {dtype_of(declared)}, but computed as {slot.dtype}.'
                self.context.found.append(error(Code.INVALID_MODEL, message, "Export the model again."))
            elif declared == TensorProto.BFLOAT16:
                with credited_to(slot):
                    return ops.round_to_bfloat16(slot)
        except NodeError as refusal:
            self.context.found.append(refusal.at(info.name, "Output"))
        return slot

    def graph(self, graph: onnx.GraphProto, scope: _Scope) -> list[Slot]:
        used = {name for node in graph.node for name in names_read_by(node)} | {one.name for one in graph.output}
        readers = {tensor.name: partial(read_tensor, tensor) for tensor in graph.initializer}
        readers |= {s.values.name: partial(read_sparse_tensor, s) for s in graph.sparse_initializer}
        scope.stored_types.update({tensor.name: tensor.data_type for tensor in graph.initializer})
        for name, read in readers.items():
            try:
                scope.slots[name] = constant(read(self.files)) if name in used else UNKNOWN
            except REFUSALS as failure:
                self.context.found.append(self.context.as_refusal(failure).at(name, "Initializer"))
                scope.slots[name] = UNKNOWN
        return self.nodes(graph.node, [output.name for output in graph.output], scope)

    def nodes(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: _Scope) -> list[Slot]:
        names = node_names(nodes)
        for index in needed_nodes(nodes, outputs, scope.slots):
            node = _with_references_resolved(nodes[index], scope.attributes)
            origin = scope.standing_for or Origin(scope.prefix + names[index], node.op_type, role_of(node))
            inputs = [scope.slots[name] if name else None for name in node.input]
            results = self.context.import_node(
                NodeImport(
                    origin,
                    inputs,
                    build=partial(self.node, node, inputs, origin, scope),
                    result_types=partial(self.result_types, node, scope),
                    why_invalid=partial(why_the_runtime_refuses, node, inputs, scope.opsets),
                )
            )
            scope.slots.update((name, result) for name, result in zip(node.output, results, strict=False) if name)
        return [scope.slots[name] for name in outputs]

    def result_types(self, node: onnx.NodeProto, scope: _Scope) -> list[TensorType | None]:
        """Returns the node's inferred types. ONNX infers them for the main graph only."""
        return [None if scope.prefix else self.inferred.get(name) for name in node.output]

    def node(self, node: onnx.NodeProto, inputs: Sequence[Slot], origin: Origin, scope: _Scope) -> Sequence[Slot]:
        results = self.results(node, inputs, origin, scope)
        require(len(results) >= len(_trimmed(node.output)), "it asks for outputs that it doesn't have")
        return results

    def results(self, node: onnx.NodeProto, inputs: Sequence[Slot], origin: Origin, scope: _Scope) -> Sequence[Slot]:
        domain = domain_of(node.domain)
        opset = scope.opsets.get(domain, 1)
        importer = onnx_op.find(qualified(domain, node.op_type), opset)
        if importer is None and (function := self.functions.get((domain, node.op_type, node.overload))):
            return self.call(function, node, inputs, replace(scope, prefix=f"{origin.node}/"))
        schema = None if domain else schemas.find_schema(node.op_type, opset)
        if importer is None and not (schema and schemas.has_function_body(schema)):
            raise refusal_for(domain, node.op_type, opset)
        if not domain:
            schemas.check_node(node, opset)
        require_known(inputs)
        if importer is None:
            assert schema is not None
            body = schemas.function_body(schema, node, [x if isinstance(x, Value) else None for x in inputs])
            with self.context.raising():
                return self.call(body, node, inputs, replace(scope, standing_for=origin))

        def describe() -> NodeInfo:
            stored = [scope.stored_types.get(name, TensorProto.UNDEFINED) for name in node.input]
            return NodeInfo(opset, list(map(bool, node.output)), stored)

        attributes = {attribute.name: self.attribute(attribute, origin, scope) for attribute in node.attribute}
        if node.op_type == "Constant" and node.attribute:
            scope.stored_types[node.output[0]] = node.attribute[0].t.data_type
        return importer(inputs[: len(_trimmed(node.input))], attributes, describe)

    def call(
        self, function: onnx.FunctionProto, node: onnx.NodeProto, inputs: Sequence[Slot], scope: _Scope
    ) -> list[Slot]:
        require(len(inputs) <= len(function.input), f"it takes {len(function.input)} inputs, got {len(inputs)}")
        slots: dict[str, Slot] = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        inner = replace(
            scope,
            slots=ChainMap(slots),
            opsets={**scope.opsets, **opsets_of(function.opset_import)},
            stored_types={},
            attributes={attribute.name: attribute for attribute in (*function.attribute_proto, *node.attribute)},
        )
        wanted = [name for name, outer in zip(function.output, node.output, strict=False) if outer]
        with self.context.nested():
            results = dict(zip(wanted, self.nodes(function.node, wanted, inner), strict=True))
        return [results.get(name) for name in function.output]

    def attribute(self, attribute: AttributeProto, origin: Origin, scope: _Scope) -> Any:
        if attribute.type == AttributeProto.GRAPH:
            return _Subgraph(self, attribute.g, origin, scope)
        if attribute.type == AttributeProto.TENSOR:
            return read_tensor(attribute.t, self.files)
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            return read_sparse_tensor(attribute.sparse_tensor, self.files)
        value = onnx.helper.get_attribute_value(attribute)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _trimmed(names: Sequence[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _with_references_resolved(node: onnx.NodeProto, given: Mapping[str, AttributeProto]) -> onnx.NodeProto:
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    resolved = onnx.NodeProto()
    resolved.CopyFrom(node)
    del resolved.attribute[:]
    for attribute in node.attribute:
        source = given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            resolved.attribute.append(source)
            resolved.attribute[-1].name = attribute.name
    return resolved
