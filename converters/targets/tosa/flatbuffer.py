"""Writes a TOSA module as a flatbuffer, with Arm's serializer.

The serializer would hold several copies of the weights, so it gets one element of each large constant. The weights
follow its output, and the tensors are pointed at them.
"""

import struct
from typing import Any

import numpy as np
from tosa_tools import tosa_serializer as serializer

from converters.flatbuffer_tables import root_of
from converters.ir import Array
from converters.ir.types import BOOL, F16, F32, I8, I16, I32, rounded_up
from converters.mlir.writer import Ref
from converters.streaming import LARGE_BYTES, Sink, write_array
from converters.targets.tosa.emitter import Attribute, TosaModule

_DTYPES = {BOOL: "BOOL", I8: "INT8", I16: "INT16", I32: "INT32", F16: "FP16", F32: "FP32"}
_MOST_BYTES = 2**31 - 1  # In a larger file, the schema puts data after the flatbuffer, by offset and size.
_REGIONS, _BLOCKS, _TENSORS = 1, 1, 2  # Fields of the schema's tables.
_NAME, _DATA, _OFFSET, _SIZE = 0, 3, 7, 8
_ALIGNMENT = 8
_ATTRIBUTE_SETTERS = {name.lower(): name for name in dir(serializer.TosaSerializerAttribute)}


def _tensor_names(module: TosaModule) -> dict[Ref, str]:
    """Inputs and outputs keep their names. The rest get a prefix that none of those has."""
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
    tensors = root_of(head).records(_REGIONS)[0].records(_BLOCKS)[0].records(_TENSORS) if weights else []
    by_name = {tensor.text(_NAME): tensor for tensor in tensors}
    end, gaps = len(head), []
    for name, array in weights.items():
        tensor, length = by_name[name], struct.pack("<I", array.nbytes) if is_inside else b""
        start = rounded_up(end + len(length), _ALIGNMENT)
        if is_inside:  # An offset counts from its own place, to the length that a vector starts with.
            struct.pack_into("<I", head, tensor.place(_DATA), start - len(length) - tensor.place(_DATA))
        else:
            struct.pack_into("<Q", head, tensor.place(_OFFSET), start)
            struct.pack_into("<Q", head, tensor.place(_SIZE), array.nbytes)
        gaps.append(length.rjust(start - end, b"\0"))
        end = start + array.nbytes
    file.write(memoryview(head))
    for gap, array in zip(gaps, weights.values(), strict=True):
        file.write(gap)
        write_array(file, array)


def _serialized(module: TosaModule, most_bytes: int) -> tuple[bytearray, dict[str, Array]]:
    """Also gives the constants that it left out, by tensor."""
    version = {"targetMajor": 1, "targetMinor": 0, "targetPatch": 0, "targetDraft": False}
    graph = serializer.TosaSerializer("", **version, fb_size_cap=most_bytes)
    block, names, weights = graph.currRegion.currBasicBlock, _tensor_names(module), {}

    def declare(ref: Ref, data: Any) -> None:
        if ref not in module.types:
            block.addShape(names[ref], len(data), data)
        else:
            type = module.types[ref]
            if data is not None and data.nbytes >= LARGE_BYTES:
                weights[names[ref]], data = data, data.flat[:1]
            array = None if data is None else np.ascontiguousarray(data)
            block.addTensor(names[ref], type.shape, getattr(serializer.DType, _DTYPES[type.dtype]), array)

    for ref in module.inputs.values():
        declare(ref, None)
        block.addInput(names[ref])
    for op in module.ops:
        name, fields = op.name.removeprefix("tosa."), dict(op.attributes)
        declare(op.results[0], fields.pop("values").array if "values" in fields else None)
        attribute = serializer.TosaSerializerAttribute()
        setter = _ATTRIBUTE_SETTERS[f"{name.replace('_', '')}attribute"]
        getattr(attribute, setter)(*map(_field, fields.values()), *([False] if name == "cast" else []))
        inputs = [names[operand] for operand in op.operands]
        location = serializer.TosaOpLocation(op.location)
        block.addOperator(getattr(serializer.Op, name.upper()), inputs, [names[op.results[0]]], attribute, location)
    for ref in module.outputs.values():
        block.addOutput(names[ref])
    return bytearray(graph.serialize()), weights
