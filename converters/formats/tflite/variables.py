"""Rewrites a subgraph's resource variables as inputs and outputs.

    handle = VAR_HANDLE("total")
    old = READ_VARIABLE(handle)        →    old = RESHAPE(total)
    ASSIGN_VARIABLE(handle, new)            total/next = RESHAPE(new)

A reshape to the same shape copies the bytes, as both operators do.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from converters.diagnostics import NodeError
from converters.formats.tflite.editing import changed, next_state_name
from converters.formats.tflite.loading import OMITTED, Model, Operator, Subgraph, Tensor, operator_name, text_of
from converters.formats.tflite.tensors import array_of, has_data
from converters.ir import Array
from converters.ir.types import TypeRuleError

RESOURCE_OPERATORS = _ONCE, _HANDLE, _READ, _ASSIGN = "CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"
_OPERANDS_AND_RESULTS = {_ONCE: (0, 0), _HANDLE: (0, 1), _READ: (1, 1), _ASSIGN: (2, 0)}


class _Unusual(Exception):
    """The variables are used in a way that has no rewrite. The importer then names the operators."""


def _names_of_edges(model: Model) -> set[str]:
    names = {text_of(one.tensors[x].name) for one in model.subgraphs for x in (*one.inputs, *one.outputs)}
    return names | {text_of(x.name) for one in model.signatureDefs for x in (*one.inputs, *one.outputs)}


def _accesses(model: Model, subgraph: Subgraph) -> Iterator[tuple[Operator, str, str]]:
    """Yields each operator but VAR_HANDLE, with its name and the variable that it reads or assigns, if any."""
    handles, taken = dict[int, str](), _names_of_edges(model)
    for operator in subgraph.operators:
        op, counts = operator_name(model, operator), (len(operator.inputs), len(operator.outputs))
        if op in RESOURCE_OPERATORS and (counts != _OPERANDS_AND_RESULTS[op] or OMITTED in operator.inputs):
            raise _Unusual
        if op == _HANDLE and isinstance(options := operator.builtinOptions, schema.VarHandleOptionsT):
            name = "/".join(filter(None, map(text_of, (options.container, options.sharedName)))) or "variable"
            while name in taken or next_state_name(name) in taken:
                name += "_"
            handles[operator.outputs[0]] = name
        elif op in (_READ, _ASSIGN) and operator.inputs[0] in handles:
            yield operator, op, handles[operator.inputs[0]]
        elif op in (_HANDLE, _READ, _ASSIGN) or not handles.keys().isdisjoint(operator.inputs):
            raise _Unusual
        else:
            yield operator, op, ""
    if not handles.keys().isdisjoint(subgraph.outputs):
        raise _Unusual


def _initializers(model: Model) -> dict[str, Tensor]:
    """Returns the constant that CALL_ONCE assigns to each variable."""
    found = {}
    for call in (x for one in model.subgraphs for x in one.operators if operator_name(model, x) == _ONCE):
        if not 0 < (index := getattr(call.builtinOptions, "initSubgraphIndex", 0)) < len(model.subgraphs):
            raise _Unusual
        for operator, op, name in _accesses(model, subgraph := model.subgraphs[index]):
            if op != _ASSIGN or not has_data(model, tensor := subgraph.tensors[operator.inputs[1]]):
                raise _Unusual
            found[name] = tensor
    return found


class _Rewriter:
    def __init__(self, model: Model, subgraph: Subgraph, initializers: Mapping[str, Tensor]) -> None:
        self._model, self._subgraph, self._initializers = model, subgraph, initializers
        self._tensors, self._buffers = list(subgraph.tensors), list(model.buffers or [schema.BufferT()])
        self._operators: list[Operator] = []
        self.read: dict[str, int] = {}  # The input for each variable whose old value is read.
        self.assigned: dict[str, int] = {}  # The tensor that each was last assigned.
        for operator, op, name in _accesses(model, subgraph):
            if op == _ASSIGN:
                self.assigned[name] = operator.inputs[1]
            elif op == _READ:
                if name not in self.assigned and name not in self.read:
                    self.read[name] = self._edge(name, name, operator.outputs[0])
                self._copy(name, (self.read | self.assigned)[name], operator.outputs[0])
            elif op != _ONCE:
                self._operators.append(operator)

    def _shape_of(self, variable: str, like: int) -> Sequence[int]:
        shape: Sequence[int] = self._initializers.get(variable, self._tensors[self.read.get(variable, like)]).shape
        return shape

    def _add(self, tensor: Tensor) -> int:
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def _edge(self, name: str, variable: str, like: int) -> int:
        fields = {"name": name.encode(), "shape": self._shape_of(variable, like), "shapeSignature": None}
        return self._add(changed(self._tensors[like], buffer=0, isVariable=False, **fields))

    def _copy(self, variable: str, source: int, result: int) -> None:
        sizes = np.array(self._shape_of(variable, source), "<i4")
        self._buffers.append(changed(schema.BufferT(), data=sizes.view(np.uint8)))
        stated = {"type": schema.TensorType.INT32, "shape": [len(sizes)], "buffer": len(self._buffers) - 1}
        inputs = [source, self._add(changed(schema.TensorT(), name=b"", **stated))]
        edges = {"inputs": inputs, "outputs": [result], "intermediates": []}
        self._operators.append(changed(schema.OperatorT(), opcodeIndex=len(self._model.operatorCodes), **edges))

    def model(self) -> Model:
        old, outputs = self._subgraph, []
        for name, x in self.assigned.items():
            outputs.append(self._edge(next_state_name(name), name, x))
            self._copy(name, x, outputs[-1])
        edges = {"inputs": [*old.inputs, *self.read.values()], "outputs": [*old.outputs, *outputs]}
        new = changed(old, tensors=self._tensors, operators=self._operators, **edges)
        reshape = schema.BuiltinOperator.RESHAPE
        code = changed(schema.OperatorCodeT(), builtinCode=reshape, deprecatedBuiltinCode=reshape)
        subgraphs = [new if one is old else one for one in self._model.subgraphs]
        codes = [*self._model.operatorCodes, code]
        return changed(self._model, subgraphs=subgraphs, buffers=self._buffers, operatorCodes=codes)


def with_explicit_variables(model: Model, index: int) -> tuple[Model, dict[str, Array]]:
    """Rewrites one subgraph. Also returns the initial value of each variable that it uses, or a zero for none."""
    subgraph = model.subgraphs[index]
    if not any(operator_name(model, x) in RESOURCE_OPERATORS for x in subgraph.operators):
        return model, {}
    try:
        rewriter = _Rewriter(model, subgraph, known := _initializers(model))
        names = rewriter.read | rewriter.assigned
        return rewriter.model(), {x: array_of(model, known[x]) if x in known else np.zeros(()) for x in names}
    except (_Unusual, NodeError, TypeRuleError):
        return model, {}
