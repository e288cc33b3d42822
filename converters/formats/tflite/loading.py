"""Reads a TFLite file. Weights stay mapped, and every index in it is checked once, here."""

import mmap
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from converters.diagnostics import Code, ConversionError, error
from converters.ir.types import TypeRuleError
from converters.limits import current_limits, over_limit

# The schema's classes have no type annotations.
Model: TypeAlias = Any
Subgraph: TypeAlias = Any
Operator: TypeAlias = Any
Tensor: TypeAlias = Any

OMITTED = -1  # The index of an omitted optional operand.
DETECTION = "TFLite_Detection_PostProcess"  # The only custom operator that LiteRT itself implements.

_OPERATOR_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_HIGHEST_RANK = 32
UNREADABLE = struct.error, IndexError, TypeError, ValueError, OverflowError


def damaged(reason: str) -> ConversionError:
    hint = "It may be truncated or damaged. Download or export it again."
    return ConversionError(error(Code.INVALID_MODEL, f"The TFLite model is invalid: {reason}.", hint))


def text_of(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def numbers_of(vector: Any) -> list[int]:
    """Returns a flatbuffer vector as a list. An empty vector may be missing from the file."""
    return [] if vector is None else np.asarray(vector).tolist()


def operator_name(model: Model, operator: Operator) -> str:
    """Returns a builtin's name, such as CONV_2D, or the name that a custom operator is registered under."""
    code = model.operatorCodes[operator.opcodeIndex]
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    if number == schema.BuiltinOperator.CUSTOM:
        return text_of(code.customCode) or "CUSTOM"
    return str(_OPERATOR_NAMES.get(number, f"BUILTIN_{number}"))


def is_custom(model: Model, operator: Operator) -> bool:
    code = model.operatorCodes[operator.opcodeIndex]
    return bool(max(code.builtinCode, code.deprecatedBuiltinCode) == schema.BuiltinOperator.CUSTOM)


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def load_model(data: mmap.mmap) -> Model:
    """Loads and checks a model.

    In the result no list is None, indices are plain ints, and each buffer holds its data.
    """
    try:
        _check_size(schema.Model.GetRootAs(data), len(data))
        model = schema.ModelT.InitFromPackedBuf(data)
    except UNREADABLE:
        raise damaged("an offset in it points outside the file") from None
    for field in ("operatorCodes", "subgraphs", "buffers", "signatureDefs"):
        setattr(model, field, getattr(model, field) or [])
    if not model.subgraphs:
        raise damaged("it has no subgraph")
    for buffer in model.buffers:
        _take_outside_data(buffer, data)
    for subgraph in model.subgraphs:
        _tidy(subgraph)
        _check_indices(model, subgraph)
    for signature in model.signatureDefs:
        _require_within([signature.subgraphIndex], len(model.subgraphs), "subgraph")
        signature.inputs, signature.outputs = signature.inputs or [], signature.outputs or []
        tensors = [entry.tensorIndex for entry in (*signature.inputs, *signature.outputs)]
        _require_within(tensors, len(model.subgraphs[signature.subgraphIndex].tensors), "tensor")
    return model


def _check_size(root: Any, nbytes: int) -> None:
    """Checks the counts before objects are made.

    Subgraphs may share tables, so a small file could state a huge model.
    """
    subgraphs = [root.Subgraphs(number) for number in range(root.SubgraphsLength())]
    operators = sum(subgraph.OperatorsLength() for subgraph in subgraphs)
    if 4 * (operators + sum(subgraph.TensorsLength() for subgraph in subgraphs)) > nbytes:
        raise damaged("it lists more operators and tensors than it holds")
    if operators > (most := current_limits().max_nodes):
        raise over_limit(f"The model has {operators:,} nodes. The limit is {most:,}.", "max_nodes")


def _take_outside_data(buffer: Any, data: mmap.mmap) -> None:
    """Maps a buffer that lies after the flatbuffer, as in a model over 2 GB. An offset of 1 is only a placeholder."""
    if buffer.offset > 1:
        if buffer.offset + buffer.size > len(data):
            raise damaged("a buffer lies beyond the end of the file")
        buffer.data = np.frombuffer(data, np.uint8, buffer.size, buffer.offset)
    buffer.offset = buffer.size = 0


def _tidy(subgraph: Subgraph) -> None:
    subgraph.tensors, subgraph.operators = subgraph.tensors or [], subgraph.operators or []
    for holder in (subgraph, *subgraph.operators):
        holder.inputs, holder.outputs = numbers_of(holder.inputs), numbers_of(holder.outputs)
    for operator in subgraph.operators:
        operator.intermediates = numbers_of(operator.intermediates)
    for tensor in subgraph.tensors:
        tensor.shape, tensor.shapeSignature = numbers_of(tensor.shape), numbers_of(tensor.shapeSignature) or None


def _require_within(indices: Iterable[int], count: int, what: str) -> None:
    for index in indices:
        if not 0 <= index < count:
            raise damaged(f"it refers to {what} {index}, and has {count}")


def _check_indices(model: Model, subgraph: Subgraph) -> None:
    tensors = [*subgraph.inputs, *subgraph.outputs]
    for operator in subgraph.operators:
        tensors += [*(x for x in operator.inputs if x != OMITTED), *operator.outputs, *operator.intermediates]
    _require_within(tensors, len(subgraph.tensors), "tensor")
    _require_within((x.opcodeIndex for x in subgraph.operators), len(model.operatorCodes), "operator code")
    _require_within((x.buffer for x in subgraph.tensors if x.buffer), len(model.buffers), "buffer")
    for tensor in subgraph.tensors:
        if len(tensor.shape) > _HIGHEST_RANK or min(tensor.shape, default=0) < -1:
            raise damaged(f'the tensor "{text_of(tensor.name)[:200]}" has an impossible shape')


def custom_options(operator: Operator) -> dict[str, Any]:
    """Returns a custom operator's numeric options. The others are not read, since a damaged one may contain itself."""
    try:
        given = flexbuffers.GetRoot(bytes(operator.customOptions)).AsMap
        entries = ((key.AsKey, given[key.AsKey]) for key in given.Keys)
        return {name: x.Value for name, x in entries if x.IsNumeric or x.IsBool}
    except (TypeError, ValueError, LookupError, struct.error):
        raise TypeRuleError("its options can't be read") from None
