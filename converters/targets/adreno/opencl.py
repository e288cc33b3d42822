"""Prints kernels.cl."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from converters.ir import DType
from converters.ir.types import BOOL, F16, F32, is_float, short_name
from converters.loops.index import Index
from converters.loops.nest import dtype_of, lanes_of
from converters.loops.nodes import Apply, Buffer, Define, Element, Local, Program, Step, Texel
from converters.loops.printer import CPrinter, describe_buffer, describe_origins
from converters.targets.c_bundle import pasted

FIXED_CODE = Path(__file__).with_name("c")

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_AS_NAMED = {"ceil_log2", "bitonic_low", "bitonic_high"}
_IDS = {"global_id", "group_id", "local_id", "local_size"}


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
            self.names[buffer] = (
                "result" if buffer is step.result else buffer.name if written else f"{stem}{counts[stem]}"
            )
            counts[stem] += not written

    def type_name(self, dtype: DType, lanes: int = 1) -> str:
        name = "uchar" if dtype == BOOL else "float" if is_float(dtype) else _INTEGERS[dtype.itemsize]
        return "u" * (dtype.kind == "u") + name + str(lanes) * (lanes > 1)

    def definition(self, node: Define) -> str:
        return (
            f"{'' if node.mutable else 'const '}{self.type_name(node.local.dtype, node.local.lanes)} {node.local.name}"
        )

    def barrier(self) -> str:
        return f"barrier(CLK_{'GLOBAL' if self._has_global_scratch else 'LOCAL'}_MEM_FENCE)"

    def element(self, node: Element) -> str:
        name, index = self.names[node.buffer], self.index(node.index)
        return f"vload_half((size_t)({index}), {name})" if _in_halves(node.buffer) else f"{name}[{index}]"

    def _address(self, node: Texel) -> str:
        coordinates = ", ".join(map(self.index, node.coordinates))
        return f"(int2)({coordinates})" if node.buffer.is_image else f"(size_t)({coordinates})"

    def texel(self, node: Texel) -> str:
        name, address, dtype = self.names[node.buffer], self._address(node), node.buffer.stored_dtype
        if node.buffer.is_image:
            read = f"read_image{_IMAGE_SUFFIXES[dtype.kind]}({name}, NEAREST, {address})"
        else:
            read = f"vload{'_half' * (dtype == F16)}4({address}, {name})"
        return read if is_float(dtype) else f"convert_int4({read})"

    def assignment(self, place: Local | Element | Texel, value: str) -> str:
        if isinstance(place, Local) or (isinstance(place, Element) and not _in_halves(place.buffer)):
            return super().assignment(place, value)
        name, dtype = self.names[place.buffer], place.buffer.stored_dtype
        if isinstance(place, Element):
            return f"vstore_half_rte({value}, (size_t)({self.index(place.index)}), {name})"
        if place.buffer.is_image:
            value = f"convert_uint4({value})" if dtype.kind == "u" else value
            return f"write_image{_IMAGE_SUFFIXES[dtype.kind]}({name}, {self._address(place)}, {value})"
        value = value if is_float(dtype) else f"convert_{self.type_name(dtype, 4)}({value})"
        return f"{'vstore_half4_rte' if dtype == F16 else 'vstore4'}({value}, {self._address(place)}, {name})"

    def application(self, node: Apply, operands: list[str]) -> str:
        name, vector = node.name, self.type_name(node.dtype, node.lanes)
        if name in _IDS:
            return f"(int)get_{name}(0)"
        if name in _AS_NAMED:
            return f"{name}({', '.join(operands)})"
        if name == "pack":
            return f"({vector})({', '.join(operands[:1] if len(set(operands)) == 1 else operands)})"
        if name == "lane":
            lane, source = node.operands
            assert isinstance(lane, Index)
            picked = f"lane_{short_name(dtype_of(source))}({operands[1]}, {operands[0]})"
            picked = picked if lane.terms else f"{operands[1]}.{'xyzw'[lane.offset]}"
            return picked if self.type_name(dtype_of(source)) == vector else f"({vector}){picked}"
        if name == "choose":
            return "".join(f"{operands[0]} == {n} ? {x} : " for n, x in enumerate(operands[1:-1])) + operands[-1]
        if name == "multiply_add":
            first = operands[0] if lanes_of(node.operands[0]) > 1 else f"({vector})({operands[0]})"
            return f"{'mad' if is_float(node.dtype) else 'mad24'}({first}, {operands[1]}, {operands[2]})"
        if name == "subtract" and node.lanes > 1:
            return f"({operands[0]} - {operands[1]})"
        return self._scalar_application(node, operands)

    def _scalar_application(self, node: Apply, operands: list[str]) -> str:
        source = dtype_of(node.operands[-1])
        if node.name == "convert" and is_float(node.dtype):
            widened = operands[0] if is_float(source) else f"(float){operands[0]}"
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
