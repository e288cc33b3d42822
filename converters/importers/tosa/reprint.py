"""Writes a parsed TOSA function in the generic form with static, signless types, which Arm's translator reads."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from converters.engines.isolation import EngineError
from converters.formats.mlir import writer
from converters.formats.mlir.syntax import Operation
from converters.formats.mlir.writer import Ref
from converters.importers.mlir.cuts import FunctionPart, captured_by
from converters.ir import Origin, TensorType
from converters.ir.types import I64, signless

_ENUMS = {"nan_mode": "nan_mode", "rounding_mode": "rounding_mode", "mode": "resize_mode"}
_TEXTS = ("operator_name", "domain_name", "implementation_attrs")  # These are the string attributes of tosa.custom.


def _text_of(type: TensorType) -> str:
    return writer.shaped(type.shape, "i48" if type.dtype == I64 else writer.element_type(signless(type.dtype)))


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
    if name in _TEXTS:
        return writer.string(str(value))
    return f"{value} : i32" if name == "axis" else str(value).lower()


def result_types(op: Operation, computed: Mapping[Operation, Sequence[TensorType]]) -> Sequence[TensorType] | None:
    """Returns an op's computed types. An op that was refused or never reached has only the types that it states."""
    if op in computed:
        return computed[op]
    stated = [TensorType(x.dtype, x.shape) for x in op.results.values() if x.dtype is not None and x.shape is not None]
    return stated if len(stated) == len(op.results) else None


class _Reprinter:
    def __init__(self, types: Mapping[Operation, Sequence[TensorType]]) -> None:
        self.module, self._types = writer.ModuleOp("tosa.tensor_name", "tosa.tensor_name"), types

    def body(self, operations: Sequence[Operation], refs: dict[str, Ref], returned: Iterable[str]) -> list[Ref]:
        for op in operations:
            results = zip(op.results, self._operation(op, refs), strict=False)
            refs.update({name: x for name, x in results if name not in refs})  # A cut may supply a result as an input.
        return [self.module.add("tosa.identity", [refs[x]], refs[x].type) for x in returned]  # Each needs its own op.

    def _operation(self, op: Operation, refs: Mapping[str, Ref]) -> list[Ref]:
        if not (types := result_types(op, self._types)):
            raise EngineError("it has a branch that is never taken, whose shapes are unknown")
        captured = captured_by(op)  # TOSA 1.0 needs captured values as operands.
        operands, is_loop = [refs[name] for name in (*op.operands, *captured)], op.name == "tosa.while_loop"
        if op.name in ("tosa.reshape", "tosa.slice"):  # The reference model doesn't take a size of −1.
            sizes = writer.Dense(np.array(types[0].shape, np.int64), writer.shaped([len(types[0].shape)], "index"))
            operands[-1] = self.module.add("tosa.const_shape", [], f"!tosa.shape<{sizes.array.size}>", values=sizes)
        regions = []
        for number, block in enumerate(op.regions):
            with self.module.region([x.type for x in operands[0 if is_loop else 1 :]]) as region:
                inner = dict(zip(block.arguments, region.arguments, strict=False))
                inner.update(zip(captured[::-1], region.arguments[::-1], strict=False))
                is_loop_body = is_loop and number == 1  # The body passes the captures on as part of the state.
                *operations, last = block.operations
                returned = [*last.operands, *(captured if is_loop_body else [])]
                self.module.add_several("tosa.yield", self.body(operations, inner, returned), [])
            regions.append(region)
        texts = [f"!tosa.shape<{x.size}>" if op.name == "tosa.const_shape" else _text_of(x) for x in types]
        texts += [refs[name].type for name in captured if is_loop]
        attributes = {key: _attribute(key, x, op, types[0]) for key, x in op.attributes.items() if "." not in key}
        self.module.origins = [Origin(op.location, op.name)]
        return self.module.add_several(op.name, operands, texts, regions, **attributes)


def write_generic(
    part: FunctionPart, known: Mapping[str, TensorType], types: Mapping[Operation, Sequence[TensorType]], path: Path
) -> None:
    """Writes a part as a module. `known` has the types of its inputs, by SSA value."""
    if unknown := [name for name, value in part.inputs.items() if value not in known]:
        raise EngineError(f'the type of "{unknown[0]}" is not known')
    printer = _Reprinter(types)
    module = printer.module
    refs = {value: module.add_input(name, _text_of(known[value])) for name, value in part.inputs.items()}
    module.outputs = dict(zip(part.outputs, printer.body(part.operations, refs, part.outputs.values()), strict=True))
    with path.open("wb") as file:
        module.write(file)
