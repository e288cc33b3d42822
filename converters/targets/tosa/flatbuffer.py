"""Writes a TOSA module as a flatbuffer, with Arm's serializer. Weights go in as arrays, never as text."""

from pathlib import Path
from typing import Any

import numpy as np
from tosa_tools import tosa_serializer as serializer

from converters.mlir.writer import Ref
from converters.targets.tosa.emitter import Attribute, TosaModule

_DTYPES = {
    "bool": "BOOL",
    "int8": "INT8",
    "int16": "INT16",
    "int32": "INT32",
    "float16": "FP16",
    "float32": "FP32",
}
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


def write_flatbuffer(module: TosaModule, path: Path) -> None:
    graph = serializer.TosaSerializer("", targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False)
    block, names = graph.currRegion.currBasicBlock, _tensor_names(module)

    def declare(ref: Ref, data: Any) -> None:
        if ref not in module.types:
            block.addShape(names[ref], len(data), data)
        else:
            type = module.types[ref]
            array = None if data is None else np.ascontiguousarray(data)
            block.addTensor(names[ref], type.shape, getattr(serializer.DType, _DTYPES[type.dtype.name]), array)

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
    path.write_bytes(graph.serialize())
