"""Prints the loop IR. The base class gives the readable stage in ir/, and CPrinter states how C differs."""

import json
import math
from collections.abc import Iterator, Sequence

import numpy as np

from converters.ir import DType, Origin
from converters.ir.types import BOOL, I32, I64, is_float, short_name
from converters.loops.index import Index
from converters.loops.nest import dtype_of
from converters.loops.nodes import (
    Apply,
    Assign,
    Barrier,
    Buffer,
    Call,
    Define,
    Element,
    Expression,
    If,
    Local,
    Loop,
    Number,
    Program,
    Statement,
    Texel,
)


def comment_text(text: str) -> str:
    """A user's name for a `/* */` comment: quoted ASCII with no way to end the comment or form a trigraph."""
    return json.dumps(text).replace("*", "\\u002a").replace("?", "\\u003f")


def describe_origins(origins: Sequence[Origin]) -> str:
    return ", ".join(comment_text(origin.node) for origin in origins)


class Printer:
    def expression(self, node: Expression) -> str:
        match node:
            case Index():
                return self.index(node)
            case Local():
                return node.name
            case Element():
                return self.element(node)
            case Texel():
                return self.texel(node)
            case Number():
                return self.number(node)
            case Apply(name="convert", operands=(x,)) if dtype_of(x) == node.dtype:
                return self.expression(x)
        return self.application(node, [self.expression(operand) for operand in node.operands])

    def index(self, node: Index) -> str:
        return str(node)

    def element(self, node: Element) -> str:
        return f"{node.buffer.name}[{self.index(node.index)}]"

    def texel(self, node: Texel) -> str:
        return f"{node.buffer.name}.texel[{', '.join(map(self.index, node.coordinates))}]"

    def assignment(self, place: Local | Element | Texel, value: str) -> str:
        return f"{self.expression(place)} = {value}"

    def barrier(self) -> str:
        return "barrier"

    def number(self, node: Number) -> str:
        return str(np.asarray(node.value, node.dtype))

    def application(self, node: Apply, operands: list[str]) -> str:
        return f"{short_name(node.dtype) if node.name == 'convert' else node.name}({', '.join(operands)})"

    def definition(self, node: Define) -> str:
        lanes = f"x{node.local.lanes}" * (node.local.lanes > 1)
        return f"{'var' if node.mutable else 'let'} {node.local.name}: {short_name(node.local.dtype)}{lanes}"

    def loop(self, node: Loop, start: str, stop: str) -> str:
        return f"for {node.variable} in {start} .. {stop}" + (f" by {node.step}" if node.step else "")

    def call(self, node: Call, addresses: list[str]) -> str:
        return f"{node.function}({', '.join([*addresses, *(f'{name}={size}' for name, size in node.sizes.items())])})"

    def condition(self, node: If) -> str:
        tests = []
        for index, wanted in node.ranges:
            tests += [f"{self.index(index)} >= {wanted.start}"] * (index.low < wanted.start)
            tests += [f"{self.index(index)} < {wanted.stop}"] * (index.high >= wanted.stop)
        return " && ".join(tests) or "1"

    def block(self, statements: Sequence[Statement], indent: str) -> Iterator[str]:
        for node in statements:
            match node:
                case Define():
                    yield f"{indent}{self.definition(node)} = {self.expression(node.value)};"
                case Assign():
                    yield f"{indent}{self.assignment(node.place, self.expression(node.value))};"
                case Barrier():
                    yield f"{indent}{self.barrier()};"
                case Call():
                    yield f"{indent}{self.call(node, [f'&{self.expression(x)}' for x in node.addresses])};"
                case Loop():
                    yield f"{indent}{self.loop(node, *map(self.expression, (node.start, node.stop)))} {{"
                case If():
                    yield f"{indent}if ({self.condition(node)}) {{"
            if isinstance(node, Loop | If):
                yield from self.block(node.body, indent + "    ")
                yield f"{indent}}}"


def describe_buffer(buffer: Buffer) -> str:
    return f"{buffer.type}{' as f16' * buffer.halved}{f' in {buffer.texels}' if buffer.texels else ''}"


def _placed(buffer: Buffer) -> str:
    return f"{buffer.name}: {describe_buffer(buffer)} at {buffer.space}+{buffer.place}"


def print_program(program: Program) -> str:
    lines = [f"weights {program.weight_bytes} bytes, workspace {program.workspace_bytes} bytes"]
    for name, buffer in (*program.inputs.items(), *program.outputs.items()):
        lines.append(f"{buffer.space} {buffer.name}: {buffer.type}  # {comment_text(name)}")
    for step in program.steps:
        lines += ["", f"{step.name} {{  # {describe_origins(step.origins)}"]
        if step.launch:
            unit = "groups" if step.launch.counts_groups else "work items, in groups"
            lines.append(f"    launch {step.launch.count} {unit} of up to {step.launch.group_size}")
        lines += [f"    buffer {_placed(buffer)}" for buffer in step.buffers if buffer.space not in ("input", "output")]
        lines += [*Printer().block(step.body, "    "), "}"]
        if step.jump:
            lines.append(f"{f'unless {step.result.name}: ' * step.jump.if_false}go to step{step.jump.target}")
    return "\n".join(lines) + "\n"


_FLOAT_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}


class CPrinter(Printer):
    """Whatever C leaves undefined, such as signed overflow, goes through a function named `<op>_<type>`."""

    long_suffix = "ll"

    def index(self, node: Index) -> str:
        return node.text(self.type_name(I64))

    def type_name(self, dtype: DType) -> str:
        return "uint8_t" if dtype == BOOL else "float" if is_float(dtype) else f"{dtype.name}_t"

    def number(self, node: Number) -> str:
        if not is_float(node.dtype):
            value = int(node.value)
            suffix = "u" * (node.dtype.kind == "u") + self.long_suffix * (node.dtype.itemsize == 8)
            if value in (-(2**31), -(2**63)):
                return f"({value + 1}{suffix} - 1)"
            return f"({value}{suffix})" if value < 0 else f"{value}{suffix}"
        real = np.float32(node.value)
        if math.isfinite(real):
            return f"({real!s}f)" if np.signbit(real) else f"{real!s}f"
        return "NAN_F32" if math.isnan(real) else "INFINITY_F32" if real > 0 else "(-INFINITY_F32)"

    def application(self, node: Apply, operands: list[str]) -> str:
        source, name = dtype_of(node.operands[-1]), node.name
        if name == "select":
            return f"({operands[0]} ? {operands[1]} : {operands[2]})"
        if name in _FLOAT_OPERATORS and is_float(source):
            return f"({operands[0]} {_FLOAT_OPERATORS[name]} {operands[1]})"
        if name == "bitcast" and is_float(source) != is_float(node.dtype):
            return self.float_bitcast(source, node.dtype, operands[0])
        if name in ("convert", "bitcast"):
            if node.dtype == BOOL:
                return f"({operands[0]} != 0)"
            return (
                f"to_{short_name(node.dtype)}({operands[0]})"
                if is_float(source)
                else f"({self.type_name(node.dtype)}){operands[0]}"
            )
        return f"{name}_{self.helper_type(source)}({', '.join(operands)})"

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

    def call(self, node: Call, addresses: list[str]) -> str:
        sizes = ", ".join(f".{name} = {size}" for name, size in node.sizes.items())
        return f"{node.function}({', '.join(addresses)}, ({node.function}_shape){{{sizes}}})"
