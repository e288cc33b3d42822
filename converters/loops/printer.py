"""Prints the loop IR as the readable text in a bundle's ir/ folder. `c_printer` overrides what differs in C."""

import json
from collections.abc import Iterator, Sequence

import numpy as np

from converters.ir import Origin
from converters.ir.types import short_name
from converters.loops.buffers import Buffer
from converters.loops.expressions import (
    Apply,
    Choose,
    Element,
    Expression,
    Gather,
    Lane,
    Local,
    Number,
    Numbers,
    Pack,
    Place,
    Total,
)
from converters.loops.index import Index
from converters.loops.operations import Op
from converters.loops.program import Block, Program, Step, While
from converters.loops.statements import Assign, Axis, Barrier, Call, Define, If, Loop, Statement

INDENT = "    "


def comment_text(text: str) -> str:
    """Quotes a user's name for a C comment, as ASCII that can't end the comment or form a trigraph."""
    return json.dumps(text).replace("*", "\\u002a").replace("?", "\\u003f")


def describe_origins(origins: Sequence[Origin]) -> str:
    return ", ".join(comment_text(origin.node) for origin in origins)


def _abridged(numbers: Sequence[int], shown: int = 8) -> str:
    words = list(map(str, numbers))
    return f"({', '.join(words if len(words) <= shown + 1 else [*words[:shown], '...', words[-1]])})"


class Printer:
    def expression(self, node: Expression) -> str:
        match node:
            case Local():
                return node.name
            case Apply():
                return self.application(node, [self.expression(operand) for operand in node.operands])
            case Index():
                return self.index(node)
            case Element():
                return self.element(node)
            case Number():
                return self.number(node)
            case Lane():
                return self.lane(node, self.expression(node.vector))
            case Pack():
                return self.pack(node, [self.expression(element) for element in node.elements])
            case Numbers():
                return _abridged(node.values)
            case Gather():
                return f"gather(&{self.element(node.first)}, {self.expression(node.offsets)})"
            case Total():
                return f"{node.op.text}_of_lanes({node.vector.name})"
            case Choose():
                *options, last = map(self.expression, node.options)
                return "".join(f"{self.index(node.index)} == {n} ? {x} : " for n, x in enumerate(options)) + last

    def index(self, node: Index) -> str:
        return str(node)

    def element(self, node: Element) -> str:
        place = self.index(node.index) if node.lanes == 1 else f"{self.index(node.index)} : {node.lanes}"
        return (
            f"{node.buffer.name}[{self.index(node.row)}, {place}]"
            if node.buffer.is_image
            else f"{node.buffer.name}[{place}]"
        )

    def lane(self, node: Lane, vector: str) -> str:
        return f"{vector}[{self.index(node.lane)}]"

    def pack(self, node: Pack, elements: list[str]) -> str:
        return f"({', '.join(elements)})"

    def assignment(self, place: Place, value: str) -> str:
        return f"{self.expression(place)} = {value}"

    def barrier(self) -> str:
        return "barrier"

    def number(self, node: Number) -> str:
        return str(np.asarray(node.value, node.dtype))

    def application(self, node: Apply, operands: list[str]) -> str:
        return f"{short_name(node.dtype) if node.op is Op.CONVERT else node.op.text}({', '.join(operands)})"

    def definition(self, node: Define) -> str:
        local = node.local
        type = short_name(local.dtype) if local.lanes == 1 else f"{short_name(local.dtype)}x{local.lanes}"
        return f"{'var' if node.mutable else 'let'} {local.name}: {type}"

    def loop(self, node: Loop, start: str, stop: str) -> str:
        axis = f"vector({node.length})" if node.axis is Axis.VECTOR else node.axis.value
        return f"for {axis} {node.variable} in {start} .. {stop}" + (f" by {node.step}" if node.step else "")

    def call(self, node: Call, addresses: list[str]) -> str:
        return f"{node.function}({', '.join([*addresses, *(f'{name}={size}' for name, size in node.sizes.items())])})"

    def condition(self, node: If) -> str:
        tests = []
        for index, wanted in node.ranges:
            if index.low < wanted.start:
                tests.append(f"{self.index(index)} >= {wanted.start}")
            if index.high >= wanted.stop:
                tests.append(f"{self.index(index)} < {wanted.stop}")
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
                yield from self.block(node.body, indent + INDENT)
                yield f"{indent}}}"


def describe_buffer(buffer: Buffer) -> str:
    words = [str(buffer.type)]
    if buffer.halved:
        words.append("as f16")
    if buffer.packing:
        words.append(f"in {buffer.packing}")
    return " ".join(words)


def _step_lines(step: Step, program: Program, indent: str) -> Iterator[str]:
    yield ""
    yield f"{indent}{step.name} {{  # {describe_origins(step.origins)}"
    if launch := step.launch:
        unit = "groups" if launch.counts_groups else "work items, in groups"
        yield f"{indent}{INDENT}launch {launch.count} {unit} of up to {launch.group_size}"
    for x in (buffer for buffer in step.buffers if buffer.space not in ("input", "output")):
        yield f"{indent}{INDENT}buffer {x.name}: {describe_buffer(x)} at {x.space}+{program.places.get(x, 0)}"
    yield from Printer().block(step.vector_body or step.body, indent + INDENT)
    yield f"{indent}}}"


def _block_lines(block: Block, program: Program, indent: str) -> Iterator[str]:
    for node in block:
        if isinstance(node, Step):
            yield from _step_lines(node, program, indent)
            continue
        flag = node.flag.name
        opening, between = (
            ("loop {", f"}} while {flag} {{")
            if isinstance(node, While)
            else (f"if {flag}{node.comparison} {{", "} else {")
        )
        yield f"\n{indent}{opening}"
        yield from _block_lines(node.blocks[0], program, indent + INDENT)
        yield indent + between
        yield from _block_lines(node.blocks[1], program, indent + INDENT)
        yield f"{indent}}}"


def print_program(program: Program) -> str:
    lines = [f"weights {program.weight_bytes} bytes, workspace {program.workspace_bytes} bytes"]
    for name, buffer in (*program.inputs.items(), *program.outputs.items()):
        lines.append(f"{buffer.space} {buffer.name}: {buffer.type}  # {comment_text(name)}")
    return "\n".join([*lines, *_block_lines(program.body, program, ""), ""])
