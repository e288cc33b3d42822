"""Writes a parsed TOSA function in the generic form with static, signless types, which Arm's translator reads."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from converters.engines.isolation import EngineError
from converters.formats.mlir import writer
from converters.formats.mlir.syntax import Block, Function, Operation
from converters.formats.mlir.writer import Ref
from converters.ir import TensorType
from converters.ir.types import signless

_ENUMS = {"nan_mode": "nan_mode", "rounding_mode": "rounding_mode", "mode": "resize_mode"}


def _text_of(type: TensorType) -> str:
    return writer.tensor_type(TensorType(signless(type.dtype), type.shape))


def _attribute(name: str, value: Any, operation: Operation, result: TensorType) -> Any:
    stored = signless(result.dtype)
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


def _captured(operation: Operation) -> list[str]:
    """What its regions read from outside. TOSA 1.0 wants that passed in."""
    inside = [op for region in operation.regions for op in region.walk()]
    defined = {name for op in (operation, *inside) for region in op.regions for name in region.arguments}
    defined.update(name for op in inside for name in op.results)
    return list(dict.fromkeys(name for op in inside for name in op.operands if name not in defined))


class _Reprinter:
    def __init__(self, types: Mapping[Operation, Sequence[TensorType]]) -> None:
        self.module, self._types = writer.Module("tosa.tensor_name", "tosa.tensor_name"), types

    def body(self, block: Block, refs: dict[str, Ref], also_returned: Sequence[str] = ()) -> list[Ref]:
        for op in block.operations[:-1]:
            if op not in self._types:
                raise EngineError("it has a branch that is never taken, whose shapes are unknown")
            refs.update(zip(op.results, self._operation(op, refs), strict=False))
        returned = [refs[name] for name in (*block.operations[-1].operands, *also_returned)]
        return [self.module.add("tosa.identity", [x], x.type) for x in returned]  # Each needs a tensor of its own.

    def _operation(self, op: Operation, refs: Mapping[str, Ref]) -> list[Ref]:
        types, captured = self._types[op], _captured(op)
        operands, is_loop = [refs[name] for name in (*op.operands, *captured)], op.name == "tosa.while_loop"
        if op.name in ("tosa.reshape", "tosa.slice"):  # The reference model doesn't take a size of −1.
            sizes = writer.Dense(np.array(types[0].shape, np.int64), writer.shaped([len(types[0].shape)], "index"))
            operands[-1] = self.module.add("tosa.const_shape", [], f"!tosa.shape<{sizes.array.size}>", values=sizes)
        regions = []
        for number, block in enumerate(op.regions):
            with self.module.region([x.type for x in operands[0 if is_loop else 1 :]]) as region:
                inner = dict(zip(block.arguments, region.arguments, strict=False))
                inner.update(zip(captured[::-1], region.arguments[::-1], strict=False))
                is_loop_body = is_loop and number == 1  # It hands the captures on as part of the state.
                self.module.add_several("tosa.yield", self.body(block, inner, captured if is_loop_body else []), [])
            regions.append(region)
        texts = [f"!tosa.shape<{x.size}>" if op.name == "tosa.const_shape" else _text_of(x) for x in types]
        texts += [refs[name].type for name in captured if is_loop]
        attributes = {key: _attribute(key, x, op, types[0]) for key, x in op.attributes.items() if "." not in key}
        return self.module.add_several(op.name, operands, texts, regions, **attributes)


def write_generic(
    function: Function, inputs: Sequence[TensorType], types: Mapping[Operation, Sequence[TensorType]], path: Path
) -> None:
    printer, names = _Reprinter(types), function.body.arguments
    module = printer.module
    refs = {name: module.add_input(name, _text_of(type)) for name, type in zip(names, inputs, strict=True)}
    module.outputs = {f"out{number}": x for number, x in enumerate(printer.body(function.body, refs))}
    with path.open("wb") as file:
        module.write(file)
