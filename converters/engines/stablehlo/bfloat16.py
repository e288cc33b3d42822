"""Rewrites a module to compute in float32 where it says bfloat16, for both the importer and the reference.

XLA rounds between some ops and not between others, depending on how it fuses them. Here only the module's own
conversions round, so a result doesn't depend on the runtime.
"""

import re
from typing import Any

import numpy as np

from converters.engines.stablehlo.module import ParsedModule
from converters.formats.mlir.attributes import AttributeParser
from converters.ir.types import BF16, as_bfloat16


def _is_narrow(type: Any) -> bool:
    return str(type).endswith("bf16>") and "!quant" not in str(type)


def _values_of(op: Any) -> list[Any]:
    return [*op.results, *(x for region in op.regions for block in region.blocks for x in block.arguments)]


def uses_bfloat16(module: ParsedModule) -> bool:
    return any(_is_narrow(x.type) for op in module.operations() for x in _values_of(op))


def _as_float32(module: ParsedModule, constant: Any) -> Any:
    """Converts a bfloat16 constant to float32 through its text.

    The bindings give no access to its elements, but print them as bits, or as numbers that round back to them.
    """
    text = str(constant)
    if is_bits := '"0x' in text:
        text = text.replace("bf16>", "ui16>")
    else:  # Only an infinity or a NaN is printed as bits here.
        text = re.sub(r"\b0x[0-9A-F]{4}\b", r"\g<0>0000", text).replace("bf16>", "f32>")
    array, _ = AttributeParser(text.encode()).constant()
    assert isinstance(array, np.ndarray)
    return module.ir.DenseElementsAttr.get(np.array(as_bfloat16(array.view(BF16) if is_bits else array), order="C"))


def _widened(module: ParsedModule, type: Any) -> Any:
    return module.ir.Type.parse(str(type).replace("bf16>", "f32>")) if _is_narrow(type) else type


def _round_result(module: ParsedModule, convert: Any) -> None:
    from jaxlib.mlir.dialects import stablehlo

    with module.ir.InsertionPoint(convert), convert.location:
        wide = stablehlo.convert(convert.result.type, convert.operands[0])
        convert.operands[0] = stablehlo.reduce_precision(wide, exponent_bits=8, mantissa_bits=7)


def _keep_narrow(module: ParsedModule, op: Any, operand_type: Any) -> None:
    """Keeps bfloat16 around a bitcast, which depends on the bits. The importer then refuses that op by its type."""
    from jaxlib.mlir.dialects import stablehlo

    with module.ir.InsertionPoint(op), op.location:
        narrow = stablehlo.bitcast_convert(op.result.type, stablehlo.convert(operand_type, op.operands[0]))
        op.result.replace_all_uses_with(stablehlo.convert(_widened(module, op.result.type), narrow))
    op.erase()


def widen_bfloat16(module: ParsedModule) -> None:
    if not uses_bfloat16(module):
        return
    module.inline_resources()
    ir, operations = module.ir, module.operations()
    bitcasts = [(op, op.operands[0].type) for op in operations if op.name == "stablehlo.bitcast_convert"]
    for op in (op for op in operations if op.name != "stablehlo.bitcast_convert"):
        was_narrow = any(_is_narrow(x.type) for x in op.results)
        for value in _values_of(op):
            value.set_type(_widened(module, value.type))
        if op.name == "func.func":
            type = op.attributes["function_type"].value
            sides = ([_widened(module, x) for x in side] for side in (type.inputs, type.results))
            op.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*sides))
        elif was_narrow and op.name == "stablehlo.constant":
            op.attributes["value"] = _as_float32(module, op.attributes["value"])
        elif was_narrow and op.name == "stablehlo.convert":
            _round_result(module, op)
    for op, operand_type in bitcasts:
        if _is_narrow(operand_type) or _is_narrow(op.result.type):
            _keep_narrow(module, op, operand_type)
