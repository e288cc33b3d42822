"""Writes a TOSA module as a flatbuffer, with Arm's serializer.

The serializer would hold several copies of the weights, so it gets one element of each large constant. The weights
follow its output, and the tensors are pointed at them.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from tosa_tools import tosa_serializer as serializer

from converters.formats.flatbuffer_tables import Record, root_of
from converters.formats.mlir.writer import Ref
from converters.formats.streaming import LARGE_BYTES, Sink, write_array
from converters.ir import Array, TensorType
from converters.ir.types import BOOL, F16, F32, I8, I16, I32, I64, rounded_up
from converters.targets.tosa.emitter import Attribute, TosaModule

_DTYPES = {BOOL: "BOOL", I8: "INT8", I16: "INT16", I32: "INT32", I64: "INT48", F16: "FP16", F32: "FP32"}
_MOST_BYTES = 2**31 - 1  # In a larger file, the schema puts data after the flatbuffer, by offset and size.
_REGIONS, _BLOCKS, _TENSORS = 1, 1, 2  # Fields of the schema's tables.
_NAME, _DATA, _OFFSET, _SIZE = 0, 3, 7, 8
_ALIGNMENT = 8
_MOST_TENSORS = 4096  # Per serializer, whose check for duplicate names takes quadratic time.
_ATTRIBUTE_SETTERS = {name.lower(): name for name in dir(serializer.TosaSerializerAttribute)}

_Tensor = tuple[str, TensorType, Array | None]


def _tensor_names(module: TosaModule) -> dict[Ref, str]:
    """Names every tensor. Inputs and outputs keep their names, and the rest get a prefix that avoids those."""
    names = {ref: name for name, ref in module.inputs.items()}
    for name, ref in module.outputs.items():
        while name in names.values():  # A model may hand an input back under its own name.
            name += "_out"
        names[ref] = name
    prefix = "t"
    while any(name.startswith(prefix) and name[len(prefix) :].isdigit() for name in names.values()):
        prefix += "_"
    return {op.results[0]: f"{prefix}{index}" for index, op in enumerate(module.ops)} | names


def _field(attribute: Attribute) -> Any:
    if isinstance(attribute.value, tuple):
        enum, member = attribute.value
        return getattr(getattr(serializer, enum), member)
    return attribute.value


def write_flatbuffer(module: TosaModule, file: Sink) -> None:
    head, weights = _serialized(module, _MOST_BYTES)
    is_inside = len(head) + sum(array.nbytes + 2 * _ALIGNMENT for array in weights.values()) <= _MOST_BYTES
    head = head if is_inside else _serialized(module, 0)[0]
    by_name = {tensor.text(_NAME): tensor for tensor in _block_of(head).records(_TENSORS)} if weights else {}
    end, gaps = len(head), []
    for name, array in weights.items():
        tensor, length = by_name[name], struct.pack("<I", array.nbytes) if is_inside else b""
        start = rounded_up(end + len(length), _ALIGNMENT)
        if is_inside:
            _point(head, tensor.place(_DATA), start - len(length))
        else:
            struct.pack_into("<Q", head, tensor.place(_OFFSET), start)
            struct.pack_into("<Q", head, tensor.place(_SIZE), array.nbytes)
        gaps.append(length.rjust(start - end, b"\0"))
        end = start + array.nbytes
    file.write(memoryview(head))
    for gap, array in zip(gaps, weights.values(), strict=True):
        file.write(gap)
        write_array(file, array)


def _block_of(data: bytes | bytearray) -> Record:
    return root_of(data).records(_REGIONS)[0].records(_BLOCKS)[0]


def _point(data: bytearray, place: int, target: int) -> None:
    """Writes at `place` the relative offset to `target`, which is a table or a vector's length field."""
    struct.pack_into("<I", data, place, target - place)


def _new_graph(most_bytes: int, tensors: Sequence[_Tensor] = ()) -> Any:
    version = {"targetMajor": 1, "targetMinor": 0, "targetPatch": 0, "targetDraft": False}
    graph = serializer.TosaSerializer("", **version, fb_size_cap=most_bytes)
    block = graph.currRegion.currBasicBlock
    for name, type, data in tensors:
        block.addTensor(name, type.shape, getattr(serializer.DType, _DTYPES[type.dtype]), data)
    return graph


def _serialized(module: TosaModule, most_bytes: int) -> tuple[bytearray, dict[str, Array]]:
    """Returns the flatbuffer, and the large constants that were left out of it, by tensor name."""
    names, tensors, weights = _tensor_names(module), list[_Tensor](), {}
    constants = {op.results[0]: op.attributes["values"].array for op in module.ops if "values" in op.attributes}
    for ref, type in module.types.items():
        if (data := constants.get(ref)) is not None and data.nbytes >= LARGE_BYTES and type.dtype != I64:
            weights[names[ref]], data = data, data.flat[:1]
        tensors.append((names[ref], type, None if data is None else np.ascontiguousarray(data)))
    groups = [tensors[start : start + _MOST_TENSORS] for start in range(0, len(tensors), _MOST_TENSORS)]

    graph = _new_graph(most_bytes, tensors if len(groups) == 1 else ())
    block = graph.currRegion.currBasicBlock
    for ref in module.inputs.values():
        block.addInput(names[ref])
    for op in module.ops:
        name, (result,) = op.name.removeprefix("tosa."), op.results
        if result not in module.types:
            block.addShape(names[result], len(constants[result]), constants[result])
        attribute = serializer.TosaSerializerAttribute()
        fields = [_field(field) for key, field in op.attributes.items() if key != "values"]
        if name == "cast":
            fields.append(False)  # The serializer wants `input_unsigned`, which the text leaves out.
        getattr(attribute, _ATTRIBUTE_SETTERS[f"{name.replace('_', '')}attribute"])(*fields)
        inputs = [names[operand] for operand in op.operands]
        location = serializer.TosaOpLocation(op.location)
        block.addOperator(getattr(serializer.Op, name.upper()), inputs, [names[result]], attribute, location)
    for ref in module.outputs.values():
        block.addOutput(names[ref])
    head = bytearray(graph.serialize())
    if len(groups) > 1:
        _append_tensors(head, [_new_graph(most_bytes, group).serialize() for group in groups], len(tensors))
    return head, weights


def _append_tensors(head: bytearray, others: Sequence[bytes], count: int) -> None:
    """Merges in the tensors of other flatbuffers, by appending one vector of all tensors and then those buffers."""
    head += bytes(-len(head) % _ALIGNMENT)
    _point(head, _block_of(head).place(_TENSORS), len(head))
    slots = iter(range(len(head) + 4, len(head) + 4 + 4 * count, 4))
    head += struct.pack("<I", count) + bytes(4 * count)
    for other in others:
        head += bytes(-len(head) % _ALIGNMENT)
        base = len(head)
        head += other
        for tensor in _block_of(other).records(_TENSORS):
            _point(head, next(slots), base + tensor.table.Pos)
            if offset := tensor.number(_OFFSET, "Q"):
                struct.pack_into("<Q", head, base + tensor.place(_OFFSET), base + offset)
