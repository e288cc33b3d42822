"""Walks an ONNX graph, calls each node's importer, inlines functions, and collects every refusal."""

import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Any

import onnx
from onnx import AttributeProto, TensorProto

import converters.importers.onnx.ops  # noqa: F401  (fills the table)
from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError, error
from converters.formats.onnx.loading import domain_of, opsets_of
from converters.formats.onnx.ordering import name_of, names_read_by, needed_nodes
from converters.formats.onnx.tensors import WeightFiles, dtype_of, read_sparse_tensor, read_tensor
from converters.importers.onnx import schemas
from converters.importers.onnx.refusals import refusal_for
from converters.importers.onnx.registry import NodeInfo, Tensors, find_importer
from converters.ir import Graph, Origin, TensorType, Value, constant, opaque, ops, parameter
from converters.ir.builder import building, credited_to, current_builder
from converters.ir.graph import in_order
from converters.ir.types import require
from converters.limits import current_limits, how_to_raise, over_limit

# What a node with nonsense in its attributes or operands makes an importer raise.
_MALFORMED = (ValueError, TypeError, IndexError, KeyError, ArithmeticError, AttributeError)


class _Unknown:
    """The result of a refused node whose type can't be inferred."""


class _DependsOnUnknown(Exception):
    pass


Slot = Value | Tensors | _Unknown | None  # None is an omitted input.


@dataclass(frozen=True)
class _Scope:
    """One graph or one call of a function."""

    slots: ChainMap[str, Slot]
    opsets: Mapping[str, int]
    stored_types: dict[str, int] = field(default_factory=dict)
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # The caller's.
    prefix: str = ""
    standing_for: Origin | None = None  # Inside a standard operator's body, the user's node is that operator.
    depth: int = 0
    reached: Value | None = None
    is_trial: bool = False


@dataclass(frozen=True)
class _Subgraph:
    walker: "_Walker"
    graph: onnx.GraphProto
    origin: Origin
    scope: _Scope

    @property
    def outputs(self) -> int:
        return len(self.graph.output)

    def __call__(self, *arguments: Any, only_if: Value | None = None, trial: bool = False) -> list[Any]:
        outer, names = self.scope, [info.name for info in self.graph.input]
        require(len(names) >= len(arguments), f"its subgraph takes {len(names)} inputs, not {len(arguments)}")
        conditions = [x for x in (outer.reached, only_if) if x is not None]
        inner = replace(
            outer,
            slots=outer.slots.new_child(dict(zip(names, arguments, strict=False))),
            prefix=f"{self.origin.node}/",
            depth=outer.depth + 1,
            reached=reduce(ops.and_, conditions) if conditions else None,
            is_trial=outer.is_trial or trial,
        )
        try:
            slots = self.walker.graph(self.graph, inner)
        finally:
            current_builder().origins = (self.origin,)
        if any(isinstance(slot, _Unknown) for slot in slots):
            raise _DependsOnUnknown
        return slots


def import_model(
    model: onnx.ModelProto, files: WeightFiles, types: Mapping[str, TensorType]
) -> tuple[Graph | None, list[Diagnostic], dict[str, Value]]:
    """Also gives the value of each tensor of the main graph."""
    walker = _Walker(model, files, types)
    inputs = {name: parameter(type) for name, type in types.items()}
    with building():
        slots = walker.graph(model.graph, scope := _Scope(ChainMap(dict(inputs)), opsets_of(model.opset_import)))
        outputs = {
            info.name: value
            for info, slot in zip(model.graph.output, slots, strict=True)
            if (value := walker.output(info, slot)) is not None
        }
    if len(outputs) < len({info.name for info in model.graph.output}):
        # What leads up to the refused nodes can still be checked against the target.
        outputs |= {f"#{index}": value for index, value in enumerate(walker.stranded)}
    values = {name: slot for name, slot in scope.slots.items() if isinstance(slot, Value)}
    return Graph(inputs, outputs) if outputs else None, walker.found, values


class _Walker:
    def __init__(self, model: onnx.ModelProto, files: WeightFiles, types: Mapping[str, TensorType]) -> None:
        self.model, self.files, self.types = model, files, types
        self.functions = {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}
        self.found: list[Diagnostic] = []
        self.stranded: list[Value] = []
        self._blamed: set[Origin] = set()
        self._loops, self._imported = itertools.count(), itertools.count()

    @cached_property
    def inferred(self) -> dict[str, TensorType]:
        return schemas.inferred_types(self.model, self.types)

    def output(self, info: onnx.ValueInfoProto, slot: Slot) -> Value | None:
        """Shapes in a file are often stale, so only the element type is held against the result."""
        if isinstance(slot, _Unknown):
            return None
        try:
            if not isinstance(slot, Value):
                hint = "Join a sequence with ConcatFromSequence, or give its tensors as outputs."
                raise NodeError("only tensors are supported", hint, Code.UNSUPPORTED_TYPE)
            declared = info.type.tensor_type.elem_type
            if declared and dtype_of(declared) != slot.dtype:
                message = f'Output "{info.name}" is declared {dtype_of(declared)}, but computed as {slot.dtype}.'
                self.found.append(error(Code.INVALID_MODEL, message, "Export the model again."))
            elif declared == TensorProto.BFLOAT16:
                with credited_to(slot):
                    return ops.round_to_bfloat16(slot)
        except NodeError as refusal:
            self.found.append(refusal.at(info.name, "Output"))
        return slot if isinstance(slot, Value) else None

    def graph(self, graph: onnx.GraphProto, scope: _Scope) -> list[Slot]:
        used = {name for node in graph.node for name in names_read_by(node)} | {one.name for one in graph.output}
        readers = {tensor.name: partial(read_tensor, tensor) for tensor in graph.initializer}
        readers |= {s.values.name: partial(read_sparse_tensor, s) for s in graph.sparse_initializer}
        scope.stored_types.update({tensor.name: tensor.data_type for tensor in graph.initializer})
        for name, read in readers.items():
            try:
                scope.slots[name] = constant(read(self.files)) if name in used else _Unknown()
            except (NodeError, *_MALFORMED) as failure:
                self.found.append(_as_refusal(failure).at(name, "Initializer"))
                scope.slots[name] = _Unknown()
        return self.nodes(graph.node, [output.name for output in graph.output], scope)

    def nodes(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: _Scope) -> list[Slot]:
        if scope.depth > (deepest := current_limits().max_nesting):
            reason = f"functions or subgraphs nest more than {deepest} deep"
            refusal = NodeError(reason, how_to_raise("max_nesting"), Code.INVALID_NODE)
            raise ConversionError(refusal.at(*current_builder().origins[0]))
        for index in needed_nodes(nodes, outputs, scope.slots):
            if next(self._imported) > (most := current_limits().max_nodes):
                raise over_limit(f"With its loops written out, the model has over {most:,} nodes.", "max_nodes")
            node = _with_references_resolved(nodes[index], scope.attributes)
            origin = scope.standing_for or Origin(scope.prefix + name_of(node, index), node.op_type)
            current_builder().origins = (origin,)
            inputs = [scope.slots[name] if name else None for name in node.input]
            try:
                results = self.node(node, inputs, origin, scope)
                require(len(results) >= len(_trimmed(node.output)), "it asks for outputs that it doesn't have")
            except (NodeError, _DependsOnUnknown, *_MALFORMED) as failure:
                if scope.standing_for or scope.is_trial:
                    raise
                results = self.refused(node, inputs, origin, scope, failure)
            scope.slots.update((name, result) for name, result in zip(node.output, results, strict=False) if name)
        return [scope.slots[name] for name in outputs]

    def refused(
        self, node: onnx.NodeProto, inputs: Sequence[Slot], origin: Origin, scope: _Scope, failure: Exception
    ) -> list[Slot]:
        values = [slot for slot in inputs if isinstance(slot, Value)]
        refusal = _as_refusal(failure)
        # An operand may be unknown only because the node that computes it was refused.
        is_echo = isinstance(failure, _DependsOnUnknown) or (
            refusal.code is Code.DYNAMIC_OPERAND and any(x.prim.name == "opaque" for x in in_order(values))
        )
        if not is_echo and origin not in self._blamed:  # A loop's body may be imported many times.
            self._blamed.add(origin)
            self.found.append(refusal.at(*origin))
        self.stranded += values
        types = self.inferred if scope.depth == 0 else {}
        return [opaque(types[name], *values) if name in types else _Unknown() for name in node.output]

    def node(self, node: onnx.NodeProto, inputs: Sequence[Slot], origin: Origin, scope: _Scope) -> Sequence[Slot]:
        domain = domain_of(node.domain)
        opset = scope.opsets.get(domain, 1)
        importer = find_importer(domain, node.op_type, opset)
        if importer is None and (function := self.functions.get((domain, node.op_type, node.overload))):
            return self.call(function, node, inputs, replace(scope, prefix=f"{origin.node}/"))
        schema = None if domain else schemas.find_schema(node.op_type, opset)
        if importer is None and not (schema and schemas.has_function_body(schema)):
            raise refusal_for(domain, node.op_type, opset)
        if not domain:
            schemas.check_node(node, opset)
        values = [slot for slot in inputs if not isinstance(slot, _Unknown)]
        if len(values) < len(inputs):
            raise _DependsOnUnknown
        if importer is None:
            assert schema is not None
            body = schemas.function_body(schema, node, [x if isinstance(x, Value) else None for x in values])
            return self.call(body, node, inputs, replace(scope, standing_for=origin))

        attributes = {attribute.name: self.attribute(attribute, origin, scope) for attribute in node.attribute}
        if unknown := sorted(attributes.keys() - importer.keywords):
            raise NodeError(f"the attribute {', '.join(unknown)} is not supported", "Export the node without it.")
        if "node" in importer.keywords:
            stored = [scope.stored_types.get(name, TensorProto.UNDEFINED) for name in node.input]
            reached = constant(True) if scope.reached is None else scope.reached
            attributes["node"] = NodeInfo(opset, list(map(bool, node.output)), stored, reached, self._loops.__next__)
        if node.op_type == "Constant" and node.attribute:
            scope.stored_types[node.output[0]] = node.attribute[0].t.data_type
        results = importer.function(*values[: len(_trimmed(node.input))], **attributes)
        return [results] if isinstance(results, Value | Tensors) else results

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
            depth=scope.depth + 1,
        )
        wanted = [name for name, outer in zip(function.output, node.output, strict=False) if outer]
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
        return value.decode() if isinstance(value, bytes) else value


def _as_refusal(failure: Exception) -> NodeError:
    if isinstance(failure, NodeError):
        return failure
    hint = "Check the dimensions that you bound, and that the model runs in ONNX Runtime with them."
    return NodeError(str(failure), hint, Code.INVALID_NODE)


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
