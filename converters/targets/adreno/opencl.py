"""Prints kernels.cl."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from converters.ir import DType
from converters.ir.types import BOOL, F16, F32, is_float, short_name
from converters.loops.buffers import Buffer
from converters.loops.c_printer import CPrinter
from converters.loops.expressions import Apply, Element, Lane, Number, Pack, Place, dtype_of, lanes_of
from converters.loops.operations import Op
from converters.loops.printer import describe_buffer, describe_origins
from converters.loops.program import Program, Step
from converters.loops.statements import Define
from converters.targets.c_bundle import pasted

FIXED_CODE = Path(__file__).with_name("c")

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_WITHOUT_TYPE_SUFFIX = {Op.CEIL_LOG2, Op.BITONIC_LOW, Op.BITONIC_HIGH}
_IDS = {Op.GLOBAL_ID, Op.GROUP_ID, Op.LOCAL_ID, Op.LOCAL_SIZE}


class OpenClPrinter(CPrinter):
    """Halves are only stored: every float in a variable is float32."""

    long_suffix = "l"

    def __init__(self, step: Step) -> None:
        # Names that depend on the step alone make the kernels of repeated layers equal.
        counts: Counter[str] = Counter()
        self.names = {}
        self._has_global_scratch = sum(arguments_of(step).values()) > 1
        for buffer, written in step.buffers.items():
            stem = "weights" if buffer.space == "weights" else "source"
            if written:
                self.names[buffer] = "result" if buffer is step.result else buffer.name
            else:
                self.names[buffer] = f"{stem}{counts[stem]}"
                counts[stem] += 1

    def type_name(self, dtype: DType, lanes: int = 1) -> str:
        name = "uchar" if dtype == BOOL else "float" if is_float(dtype) else _INTEGERS[dtype.itemsize]
        scalar = f"u{name}" if dtype.kind == "u" else name
        return scalar if lanes == 1 else f"{scalar}{lanes}"

    def definition(self, node: Define) -> str:
        return (
            f"{'' if node.mutable else 'const '}{self.type_name(node.local.dtype, node.local.lanes)} {node.local.name}"
        )

    def barrier(self) -> str:
        return f"barrier(CLK_{'GLOBAL' if self._has_global_scratch else 'LOCAL'}_MEM_FENCE)"

    def number(self, node: Number) -> str:
        scalar = super().number(node)
        return scalar if node.lanes == 1 else f"({self.type_name(node.dtype, node.lanes)})({scalar})"

    def element(self, node: Element) -> str:
        name, dtype = self.names[node.buffer], node.buffer.stored_dtype
        if node.lanes == 1:
            assert not node.buffer.is_image, "an image is read by texel"
            index = self.index(node.index)
            return f"vload_half((size_t)({index}), {name})" if _in_halves(node.buffer) else f"{name}[{index}]"
        if node.buffer.is_image:
            read = f"read_image{_IMAGE_SUFFIXES[dtype.kind]}({name}, NEAREST, {self._vector_address(node)})"
        else:
            read = f"{'vload_half' if dtype == F16 else 'vload'}{node.lanes}({self._vector_address(node)}, {name})"
        return read if is_float(dtype) else f"convert_{self.type_name(node.dtype, node.lanes)}({read})"

    def _vector_address(self, node: Element) -> str:
        number = self.index(node.index // node.lanes)
        return f"(int2)({number}, {self.index(node.row)})" if node.buffer.is_image else f"(size_t)({number})"

    def assignment(self, place: Place, value: str) -> str:
        if not isinstance(place, Element) or (place.lanes == 1 and not _in_halves(place.buffer)):
            return super().assignment(place, value)
        name, dtype = self.names[place.buffer], place.buffer.stored_dtype
        if place.lanes == 1:
            assert not place.buffer.is_image, "an image is written by texel"
            return f"vstore_half_rte({value}, (size_t)({self.index(place.index)}), {name})"
        if place.buffer.is_image:
            value = f"convert_uint4({value})" if dtype.kind == "u" else value
            return f"write_image{_IMAGE_SUFFIXES[dtype.kind]}({name}, {self._vector_address(place)}, {value})"
        value = value if is_float(dtype) else f"convert_{self.type_name(dtype, place.lanes)}({value})"
        function = f"vstore_half{place.lanes}_rte" if dtype == F16 else f"vstore{place.lanes}"
        return f"{function}({value}, {self._vector_address(place)}, {name})"

    def pack(self, node: Pack, elements: list[str]) -> str:
        listed = elements[0] if len(set(elements)) == 1 else ", ".join(elements)
        return f"({self.type_name(node.dtype, node.lanes)})({listed})"

    def lane(self, node: Lane, vector: str) -> str:
        source, result = self.type_name(dtype_of(node.vector)), self.type_name(node.dtype)
        if node.lane.terms:
            picked = f"lane_{self.helper_type(dtype_of(node.vector))}({vector}, {self.index(node.lane)})"
        else:
            lane = node.lane.offset
            picked = f"{vector}.{'xyzw'[lane]}" if lane < 4 else f"{vector}.s{lane:x}"
        return picked if source == result else f"({result}){picked}"

    def application(self, node: Apply, operands: list[str]) -> str:
        op = node.op
        if op in _IDS:
            return f"(int)get_{op.text}(0)"
        if op in _WITHOUT_TYPE_SUFFIX:
            return f"{op.text}({', '.join(operands)})"
        if op is Op.MULTIPLY_ADD:
            vector = self.type_name(node.dtype, node.lanes)
            first = operands[0] if lanes_of(node.operands[0]) > 1 else f"({vector})({operands[0]})"
            return f"{'mad' if is_float(node.dtype) else 'mad24'}({first}, {operands[1]}, {operands[2]})"
        if op is Op.SUBTRACT and node.lanes > 1:
            return f"({operands[0]} - {operands[1]})"
        if op is Op.CONVERT and is_float(node.dtype):
            widened = operands[0] if is_float(dtype_of(node.operands[0])) else f"(float){operands[0]}"
            return f"nearest_half({widened})" if node.dtype == F16 else widened
        return super().application(node, operands)

    def float_bitcast(self, source: DType, result: DType, x: str) -> str:
        if F16 not in (source, result):
            return f"as_{self.type_name(result)}({x})"
        return f"half_from_bits((ushort){x})" if result == F16 else f"({self.type_name(result)})half_bits({x})"

    def helper_type(self, dtype: DType) -> str:
        return short_name(F32 if is_float(dtype) else dtype)

    def parameter(self, buffer: Buffer, written: bool) -> str:
        if buffer.is_image:
            return f"{'write' if written else 'read'}_only image2d_t {self.names[buffer]}"
        element = "half" if buffer.stored_dtype == F16 else self.type_name(buffer.type.dtype)
        return f"global {'' if written else 'const '}{element} *restrict {self.names[buffer]}"


_IMAGE_SUFFIXES = {"f": "f", "i": "i", "u": "ui"}


def _in_halves(buffer: Buffer) -> bool:
    return buffer.stored_dtype == F16 and buffer.space != "local"


def arguments_of(step: Step) -> dict[Buffer, bool]:
    return {buffer: written for buffer, written in step.buffers.items() if buffer.space != "local"}


def _after_the_name(step: Step) -> str:
    printer = OpenClPrinter(step)
    parameters = [
        f"    /* {describe_buffer(x)} */ {printer.parameter(x, written)}" for x, written in arguments_of(step).items()
    ]
    shared = [
        f"    local {printer.type_name(x.type.dtype)} {x.name}[{x.type.size}];"
        for x in step.buffers
        if x.space == "local"
    ]
    return "\n".join(["(", ",\n".join(parameters) + ") {", *shared, *printer.block(step.body, "    "), "}", ""])


@dataclass
class KernelFile:
    """Steps with the same code share a kernel, which is named after the first."""

    steps: dict[str, list[Step]] = field(default_factory=dict)  # By the kernel's text.
    names: dict[str, str] = field(default_factory=dict)  # The kernel of each step.

    @classmethod
    def of(cls, program: Program) -> "KernelFile":
        file = cls()
        for step in program.steps:
            (sharing := file.steps.setdefault(_after_the_name(step), [])).append(step)
            file.names[step.name] = sharing[0].name
        return file

    def text(self) -> str:
        parts = ["/* Generated by Lowerdeck. */", pasted(FIXED_CODE, "scalar.cl")]
        for text, steps in self.steps.items():
            parts += [f"/* {describe_origins(step.origins) or 'A copy'} */" for step in steps]
            parts.append(f"kernel void {steps[0].name}{text}")
        return "\n".join(parts)
