"""Prints the loop IR's scalar statements as C."""

import math

import numpy as np

from converters.ir import DType
from converters.ir.types import BOOL, I32, I64, is_float, short_name
from converters.loops.expressions import Apply, Number, dtype_of
from converters.loops.index import Index
from converters.loops.operations import Op
from converters.loops.printer import Printer
from converters.loops.statements import Define, Loop

FLOAT_OPERATORS = {Op.ADD: "+", Op.SUBTRACT: "-", Op.MULTIPLY: "*", Op.DIVIDE: "/"}


class CPrinter(Printer):
    """Prints C. Operations that C leaves undefined, such as signed overflow, call a helper named `<op>_<type>`."""

    long_suffix = "ll"

    def index(self, node: Index) -> str:
        return node.text(self.type_name(I64))

    def type_name(self, dtype: DType) -> str:
        return "uint8_t" if dtype == BOOL else "float" if is_float(dtype) else f"{dtype.name}_t"

    def number(self, node: Number) -> str:
        if not is_float(node.dtype):
            value = int(node.value)
            suffix = ("u" if node.dtype.kind == "u" else "") + (self.long_suffix if node.dtype.itemsize == 8 else "")
            if value in (-(2**31), -(2**63)):
                return f"({value + 1}{suffix} - 1)"
            return f"({value}{suffix})" if value < 0 else f"{value}{suffix}"
        real = np.float32(node.value)
        if math.isfinite(real):
            return f"({real!s}f)" if np.signbit(real) else f"{real!s}f"
        return "NAN_F32" if math.isnan(real) else "INFINITY_F32" if real > 0 else "(-INFINITY_F32)"

    def application(self, node: Apply, operands: list[str]) -> str:
        source, op = dtype_of(node.operands[-1]), node.op
        if op is Op.SELECT:
            return f"({operands[0]} ? {operands[1]} : {operands[2]})"
        if op in FLOAT_OPERATORS and is_float(source):
            return f"({operands[0]} {FLOAT_OPERATORS[op]} {operands[1]})"
        if op is Op.BITCAST and is_float(source) != is_float(node.dtype):
            return self.float_bitcast(source, node.dtype, operands[0])
        if op not in (Op.CONVERT, Op.BITCAST):
            return f"{op.text}_{self.helper_type(source)}({', '.join(operands)})"
        if node.dtype == BOOL:
            return f"({operands[0]} != 0)"
        if is_float(source):
            return f"to_{short_name(node.dtype)}({operands[0]})"
        return f"({self.type_name(node.dtype)}){operands[0]}"

    def float_bitcast(self, source: DType, result: DType, x: str) -> str:
        return f"float_of_bits((uint32_t){x})" if is_float(result) else f"({self.type_name(result)})bits_of_float({x})"

    def helper_type(self, dtype: DType) -> str:
        return short_name(dtype)

    def definition(self, node: Define) -> str:
        return f"{'' if node.mutable else 'const '}{self.type_name(node.local.dtype)} {node.local.name}"

    def loop(self, node: Loop, start: str, stop: str) -> str:
        name, is_long = node.variable, isinstance(node.stop, Index) and node.stop.high >= 2**31
        advance = f"{name} += {node.step}" if node.step else f"++{name}"
        return f"for ({self.type_name(I64 if is_long else I32)} {name} = {start}; {name} < {stop}; {advance})"
