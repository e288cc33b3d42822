"""Walks a TFLite model: picks each operator's importer by the types of its tensors, and inlines subgraphs."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ai_edge_litert.schema_py_generated import TensorType as TensorTypes

import converters.importers.tflite.ops  # noqa: F401  (registers the importers)
from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError
from converters.formats.tflite.editing import next_state_name, variables_of
from converters.formats.tflite.loading import (
    DETECTION,
    OMITTED,
    Model,
    Operator,
    Subgraph,
    custom_options,
    damaged,
    is_custom,
    operator_name,
    text_of,
)
from converters.formats.tflite.tensors import Grid, array_of, block_scales, dtype_of, grid_of, has_data
from converters.formats.tflite.variables import RESOURCE_OPERATORS
from converters.importers.context import REFUSALS, ImportContext, NodeImport, require_known
from converters.importers.registry import Importer
from converters.importers.tflite.grids import dequantized, quantized
from converters.importers.tflite.node import Node, any_op, quantized_op, real_op
from converters.ir import Graph, Origin, Role, TensorType, Value, constant, ops, parameter
from converters.ir.builder import building
from converters.ir.types import U8, is_float, require
from converters.report import QuantizationForm

_INVALID_HINT = "Check the dimensions that you bound, and that LiteRT runs the model."
_FIRST_DATA_OPERAND = {"TRANSPOSE_CONV": 2}
_ARITHMETIC_ON_ANY_TYPE = ("QUANTIZE", "RESIZE_BILINEAR")
_TAKE_BLOCKS = ("FULLY_CONNECTED", "EMBEDDING_LOOKUP")
_WITH_STATE = ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "SVDF")  # These have inner scales that no operand has.

Slots = dict[int, Any]  # The values of a subgraph's tensors so far, by index.


def origin_of(model: Model, subgraph: Subgraph, operator: Operator, prefix: str = "") -> Origin:
    """Names an operator after its first result, since TFLite operators have no names."""
    op, role = operator_name(model, operator), Role.COMPUTE
    name = text_of(subgraph.tensors[operator.outputs[0]].name) if operator.outputs else ""
    if op == "DEQUANTIZE":
        role = Role.DEQUANTIZE
    elif op == "QUANTIZE" and operator.inputs and subgraph.tensors[operator.inputs[0]].type == TensorTypes.FLOAT32:
        role = Role.QUANTIZE
    return Origin(prefix + (name or op), op, role)


def _options_of(operator: Operator) -> dict[str, Any]:
    """Returns the options that differ from the schema's defaults, so that an importer need not know newer ones."""
    options = operator.builtinOptions or operator.builtinOptions2
    if options is None:
        return {}
    defaults, found = vars(type(options)()), {}
    for name, given in vars(options).items():
        value = given.tolist() if hasattr(given, "tolist") else given
        if value != defaults[name]:
            found[re.sub("(?=[A-Z])", "_", name).lower()] = value
    return found


def _refusal(name: str, custom: bool) -> NodeError:
    if custom and name.startswith("Flex"):
        hint = "Export the model with TFLITE_BUILTINS alone, or cut it before this node (option cut_outputs)."
        return NodeError(f"it is the Flex operator for TensorFlow's {name.removeprefix('Flex')}", hint)
    if custom:
        hint = (
            "Its code is not in the file. Cut the model before it (option cut_outputs), and do it in the application."
        )
        return NodeError("it is a custom operator", hint)
    if name in RESOURCE_OPERATORS:
        reason = "resource variables are supported only outside loops and branches, and with constant initial values"
        return NodeError(reason, "Export the model with its state as inputs and outputs, and use the option state.")
    return NodeError("this operator is not supported", "Express it with other operators, or cut the model before it.")


def _is_activation(grid: Grid | None) -> bool:
    return grid is not None and grid.dtype.itemsize <= 2


def _signed(x: Any, grid: Grid | None) -> Any:
    return ops.flip_sign(x) if grid and grid.dtype == U8 else x


class SubgraphWalker:
    def __init__(
        self, model: Model, why_invalid: Callable[[], str | None], is_exact: bool, quick_forms: ops.QuickForms
    ) -> None:
        """Makes a walker. If `is_exact`, quantized operators become LiteRT's own integer arithmetic."""
        self._model, self._why_invalid, self._is_exact = model, why_invalid, is_exact
        self._quick_forms = quick_forms
        self._context = ImportContext(_INVALID_HINT, nesting_code=Code.INVALID_MODEL)
        self.forms: set[QuantizationForm] = set()

    def graph(
        self, types: Mapping[str, TensorType], inputs: Mapping[str, int], outputs: Mapping[str, int]
    ) -> tuple[Graph | None, list[Diagnostic], dict[str, Value]]:
        """Returns the graph, the diagnostics, and the value of each tensor by name."""
        main, parameters = self._model.subgraphs[0], {name: parameter(type) for name, type in types.items()}
        slots: Slots = {inputs[name]: x for name, x in parameters.items()}
        with building():
            self._walk(main, slots, "")
            try:
                results = {name: self._read(main, slots, index) for name, index in outputs.items()}
            except REFUSALS as failure:
                raise ConversionError(*self._context.found, *damaged(str(failure)).diagnostics) from None
        values = {}
        for index, x in slots.items():
            name = text_of(main.tensors[index].name)
            values[next_state_name(name) if main.tensors[index].isVariable else name] = x
        values = {name: x for name, x in values.items() if isinstance(x, Value)} | parameters
        return self._context.graph(parameters, results), self._context.found, values

    def _walk(self, subgraph: Subgraph, slots: Slots, prefix: str) -> None:
        for operator in subgraph.operators:
            origin = origin_of(self._model, subgraph, operator, prefix)
            written = [*operator.outputs, *variables_of(subgraph, operator)]
            build = partial(self._results, subgraph, operator, slots, origin, written)
            types = partial(self._stated_types, subgraph, written)
            operands = [slots.get(index) for index in operator.inputs]
            results = self._context.import_node(NodeImport(origin, operands, build, types, self._why_invalid))
            slots.update(zip(written, results, strict=True))

    def _call(self, holder: Origin, index: int, arguments: Sequence[Value]) -> list[Value]:
        require(0 < index < len(self._model.subgraphs), f"there is no subgraph {index} to call")
        subgraph = self._model.subgraphs[index]
        require(len(arguments) == len(subgraph.inputs), f"subgraph {index} takes {len(subgraph.inputs)} values")
        if any(variables_of(subgraph, operator) for operator in subgraph.operators):
            raise NodeError("state inside a subgraph is not supported", "Pass the state in and out.")
        slots: Slots = dict(zip(subgraph.inputs, arguments, strict=True))
        with self._context.nested():
            self._walk(subgraph, slots, f"{holder.node}/")
        results = [self._read(subgraph, slots, x) for x in subgraph.outputs]
        require_known(results)
        return results

    def _read(self, subgraph: Subgraph, slots: Slots, index: int) -> Any:
        if index == OMITTED:
            return None
        if index in slots:
            return slots[index]
        tensor = subgraph.tensors[index]
        is_constant = has_data(self._model, tensor) or 0 in tensor.shape or tensor.sparsity is not None
        require(is_constant, f'nothing computes the tensor "{text_of(tensor.name)}" before it is read')
        slots[index] = constant(array_of(self._model, tensor))
        return slots[index]

    def _stated_types(self, subgraph: Subgraph, indices: Sequence[int]) -> list[TensorType | None]:
        types: list[TensorType | None] = [None] * len(indices)
        for place, tensor in enumerate(subgraph.tensors[index] for index in indices):
            with suppress(NodeError):
                if min(tensor.shapeSignature or tensor.shape, default=1) > 0:
                    types[place] = TensorType(dtype_of(tensor.type), tuple(tensor.shape))
        return types

    def _results(
        self, subgraph: Subgraph, operator: Operator, slots: Slots, origin: Origin, written: Sequence[int]
    ) -> list[Value]:
        is_known = any(table.find(origin.op) for table in (any_op, real_op, quantized_op))
        custom = is_custom(self._model, operator)
        if not is_known or (custom and origin.op != DETECTION):
            raise _refusal(origin.op, custom)
        require(operator.inputs and operator.outputs, "it has no operand or no result")
        operands = [self._read(subgraph, slots, index) for index in operator.inputs]
        require_known(operands)

        weights = operator.inputs[1] if origin.op in _TAKE_BLOCKS and len(operator.inputs) > 1 else OMITTED
        scales = None if weights == OMITTED else block_scales(self._model, subgraph.tensors, subgraph.tensors[weights])
        without_grid = {OMITTED} if scales is None else {OMITTED, weights}
        if scales is not None:
            self.forms.add("dynamic" if origin.op == "FULLY_CONNECTED" else "weights")

        def grids(indices: Sequence[int]) -> list[Grid | None]:
            return [None if x in without_grid else grid_of(subgraph.tensors[x]) for x in indices]

        dtypes = [dtype_of(subgraph.tensors[index].type) for index in written]
        stated = TensorType(dtypes[0], tuple(subgraph.tensors[written[0]].shape))
        inner, call = grids(operator.intermediates), partial(self._call, origin)
        node = Node(
            origin.op, grids(operator.inputs), grids(written)[0], inner, stated, call, scales, self._quick_forms
        )
        results = self._apply(node, operands, (custom_options if custom else _options_of)(operator))
        require(len(results) == len(written), f"it has {len(results)} results and states, not {len(written)}")
        for result, dtype in zip(results, dtypes, strict=True):
            require(result.dtype == dtype, f"its result is {result.dtype}, but is declared {dtype}")
        return results

    def _apply(self, node: Node, operands: Sequence[Any], options: Mapping[str, Any]) -> list[Value]:
        def run(importer: Importer, operands: Sequence[Any], node: Node) -> list[Value]:
            return importer(operands, options, lambda: node)

        if not self._is_exact and node.name in _ARITHMETIC_ON_ANY_TYPE and _is_activation(node.input_grids[0]):
            return self._through_reals(any_op.find(node.name), node, operands, options)
        if importer := any_op.find(node.name):
            if node.name == "DEQUANTIZE" and node.input_grids[0] and operands[0].is_constant:
                self.forms.add("weights")
            return run(importer, operands, node)
        for_reals, for_grids = real_op.find(node.name), quantized_op.find(node.name)
        data = node.input_grids[min(_FIRST_DATA_OPERAND.get(node.name, 0), len(operands) - 1)]
        if not _is_activation(data):
            if is_float(node.stated.dtype) and any(map(_is_activation, node.input_grids)):
                self.forms.add("dynamic")
                if not self._is_exact and (node.name in _WITH_STATE or node.block_scales is not None):
                    return self._through_reals(for_reals, node, operands, options)
            assert for_reals
            return run(for_reals, operands, node)
        self.forms.add("integer")
        if for_grids and (self._is_exact or for_reals is None or node.name in _WITH_STATE):
            signed = [grid and grid.as_signed() for grid in node.input_grids]
            as_signed = replace(node, input_grids=signed, output_grid=node.output_grid and node.output_grid.as_signed())
            first, *others = run(for_grids, list(map(_signed, operands, node.input_grids)), as_signed)
            return [_signed(first, node.output_grid), *others]
        return self._through_reals(for_reals, node, operands, options)

    def _through_reals(
        self, importer: Importer | None, node: Node, operands: Sequence[Any], options: Mapping[str, Any]
    ) -> list[Value]:
        assert importer
        reals = [dequantized(x, grid) if grid else x for x, grid in zip(operands, node.input_grids, strict=True)]
        results = importer(reals, options, lambda: replace(node, input_grids=[None] * len(reals)))
        return [quantized(x, node.output) if is_float(x.dtype) and node.output_grid else x for x in results]
