"""Writes a parsed TOSA function in the generic form with static, signless types, which Arm's translator reads."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from converters.ir import TensorType
from converters.isolation import EngineError
from converters.mlir import writer
from converters.mlir.syntax import Block, Function, Operation
from converters.mlir.writer import Ref
from converters.targets.tosa.emitter import storage_type

_ENUMS = {"nan_mode": "nan_mode", "rounding_mode": "rounding_mode", "mode": "resize_mode"}


def _text_of(type: TensorType) -> str:
    return writer.tensor_type(TensorType(storage_type(type.dtype), type.shape))


def _attribute(name: str, value: Any, operation: Operation, result: TensorType) -> Any:
    stored = storage_type(result.dtype)
    if isinstance(value, np.ndarray):
        is_shape = operation.name == "tosa.const_shape"
        return writer.Dense(value.view(stored), writer.shaped(value.shape, "index") if is_shape else _text_of(result))
    if name in _ENUMS:
        return f"#tosa.{_ENUMS[name]}<{value}>"
    if name in ("min_val", "max_val"):
        return f"{writer.number(value, stored)} : {writer.element_type(stored)}"
    if isinstance(value, list):
        return writer.int_array(value, "i32" if name == "perms" else "i64")
    return f"{value} : i32" if name == "axis" else str(value).lower()


def write_generic(
    function: Function, inputs: Sequence[TensorType], types: Mapping[Operation, Sequence[TensorType]], path: Path
) -> None:
    module = writer.Module("tosa.tensor_name", "tosa.tensor_name")

    def region(block: Block, refs: ChainMap[str, Ref]) -> writer.Region:
        declared = [TensorType(x.dtype, x.shape) for x in block.arguments.values() if x.dtype and x.shape is not None]
        with module.region(list(map(_text_of, declared))) as written:
            module.add_several("tosa.yield", body(block, refs, written.arguments), [])
        return written

    def body(block: Block, outer: ChainMap[str, Ref], arguments: Sequence[Ref]) -> list[Ref]:
        if len(arguments) != len(block.arguments) or not all(op in types for op in block.operations[:-1]):
            raise EngineError("a region of it has no static types")
        refs = outer.new_child(dict(zip(block.arguments, arguments, strict=True)))
        for op in block.operations[:-1]:
            texts = [f"!tosa.shape<{x.size}>" if op.name == "tosa.const_shape" else _text_of(x) for x in types[op]]
            attributes = {k: _attribute(k, x, op, types[op][0]) for k, x in op.attributes.items() if "." not in k}
            regions = [region(inner, refs) for inner in op.regions]
            results = module.add_several(op.name, [refs[name] for name in op.operands], texts, regions, **attributes)
            refs.update(zip(op.results, results, strict=True))
        returned = [refs[name] for name in block.operations[-1].operands]
        return [module.add("tosa.identity", [x], x.type) for x in returned]  # Each needs a tensor of its own.

    arguments = [module.add_input(f"in{number}", _text_of(type)) for number, type in enumerate(inputs)]
    module.outputs = {f"out{number}": x for number, x in enumerate(body(function.body, ChainMap(), arguments))}
    with path.open("wb") as file:
        module.write(file)
