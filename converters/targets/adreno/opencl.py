"""Prints kernels.cl."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from converters.ir import DType
from converters.ir.types import BOOL, F16, F32, I32, is_float, short_name
from converters.loops.buffers import Buffer
from converters.loops.c_printer import CPrinter
from converters.loops.expressions import Apply, Element, Expression, Lane, Number, Pack, Place, dtype_of, lanes_of
from converters.loops.index import ZERO
from converters.loops.operations import Op
from converters.loops.printer import describe_buffer, describe_origins
from converters.loops.program import Program, Step
from converters.loops.statements import Assign, Define, Loop, Statement, walk
from converters.targets.adreno.storage import LANES
from converters.targets.c_bundle import pasted

FIXED_CODE = Path(__file__).with_name("c")

_MOST_IN_A_GROUP, _LARGEST_GROUP = 8, 1 << 16  # The most kernels, and characters of source, per OpenCL program.
_MOST_UNROLLED_PRODUCTS = 64  # No compiler unrolls a loop whose body has more.
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_ON_TILES = {Op.TILE_OF_NIBBLES, Op.TILE_OF_BYTES, Op.TILE_OF_ROWS, Op.ADD_TILE_PRODUCTS, Op.ADD_DOT}
_WITHOUT_TYPE_SUFFIX = {Op.WORD_OF_LANES, Op.CEIL_LOG2, Op.BITONIC_LOW, Op.BITONIC_HIGH, *_ON_TILES}
_IDS = {Op.GLOBAL_ID, Op.GROUP_ID, Op.LOCAL_ID}


class OpenClPrinter(CPrinter):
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
        if dtype == F16 and lanes > 1:
            return f"half{lanes}"
        name = "uchar" if dtype == BOOL else "float" if is_float(dtype) else _INTEGERS[dtype.itemsize]
        scalar = f"u{name}" if dtype.kind == "u" else name
        return scalar if lanes == 1 else f"{scalar}{lanes}"

    def definition(self, node: Define) -> str:
        return (
            f"{'' if node.mutable else 'const '}{self.type_name(node.local.dtype, node.local.lanes)} {node.local.name}"
        )

    def loop(self, node: Loop, start: str, stop: str) -> str:
        is_small_tile = node.is_whole and 0 < sum(map(_is_vector_product, node.body)) <= _MOST_UNROLLED_PRODUCTS
        return super().loop(node, start, f"not_unrolled({stop})" if is_small_tile else stop)

    def barrier(self) -> str:
        return f"barrier(CLK_{'GLOBAL' if self._has_global_scratch else 'LOCAL'}_MEM_FENCE)"

    def number(self, node: Number) -> str:
        scalar = super().number(node)
        return scalar if node.lanes == 1 else f"({self.type_name(node.dtype, node.lanes)})({scalar})"

    def element(self, node: Element) -> str:
        name = self.names[node.buffer]
        if node.lanes == 1:
            assert not node.buffer.is_image, "an image is read by texel"
            index = self.index(node.index)
            return f"vload_half((size_t)({index}), {name})" if _in_halves(node.buffer) else f"{name}[{index}]"
        return self._texel(node)

    def _texel(self, node: Element, sampler: str = "") -> str:
        name, dtype, address = self.names[node.buffer], node.buffer.stored_dtype, self._vector_address(node)
        if node.buffer.is_image:
            suffix = "h" if node.dtype == F16 else _IMAGE_SUFFIXES[dtype.kind]
            read = f"read_image{suffix}({name}, {sampler}{address})"
        else:
            read = f"{'vload_half' if dtype == F16 != node.dtype else 'vload'}{node.lanes}({address}, {name})"
        return read if is_float(dtype) or dtype == I32 else f"convert_{self.type_name(node.dtype, node.lanes)}({read})"

    def expression(self, node: Expression) -> str:
        if isinstance(node, Apply) and node.op in (Op.TEXEL_OR_ZEROS, Op.LOAD_WORDS):
            (first,) = node.operands
            assert isinstance(first, Element)
            if node.op is Op.TEXEL_OR_ZEROS:
                return self._texel(first, "ZERO_BORDER, ")
            return self._words(first)
        return super().expression(node)

    def _words(self, first: Element) -> str:
        name, count = self.names[first.buffer], first.lanes // LANES
        number, misalignment = divmod(first.index, first.lanes)
        if count == LANES and misalignment == ZERO:  # A compiler splits a load that it doesn't know to be aligned.
            return f"((global const int4 *){name})[(uint)({self.index(number)})]"
        return f"load_words{count}((global const int *){name} + (uint)({self.index(first.index // LANES)}))"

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
            value = f"nearest_halves({value})" if dtype == F16 else value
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
        if op is Op.LOCAL_SIZE:
            return "group_size()"
        if op in _WITHOUT_TYPE_SUFFIX:
            return f"{op.text}({', '.join(operands)})"
        if op is Op.MULTIPLY_ADD:
            vector = self.type_name(node.dtype, node.lanes)
            first = operands[0] if lanes_of(node.operands[0]) > 1 else f"({vector})({operands[0]})"
            return f"{'mad' if is_float(node.dtype) else 'mad24'}({first}, {operands[1]}, {operands[2]})"
        if op is Op.DOT_BYTES:
            return f"dot_bytes{'' if node.lanes == 1 else node.lanes}({', '.join(operands)})"
        if op is Op.SUBTRACT and node.lanes > 1:
            return f"({operands[0]} - {operands[1]})"
        if op is Op.ADD and node.lanes > 1 and not is_float(node.dtype):
            return f"add_i32x4({', '.join(operands)})"
        if op is Op.CONVERT and node.lanes > 1:
            return f"convert_{self.type_name(node.dtype, node.lanes)}({operands[0]})"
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


def _is_vector_product(statement: Statement) -> bool:
    value = statement.value if isinstance(statement, Assign) else None
    return isinstance(value, Apply) and value.op in (Op.MULTIPLY_ADD, Op.DOT_BYTES) and value.lanes > 1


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


def selecting(kernels: range) -> str:
    """Returns the build options that select this range of the kernels in kernels.cl."""
    return f"-DFIRST_KERNEL={kernels.start} -DEND_KERNEL={kernels.stop}"


@dataclass
class KernelFile:
    """The contents of kernels.cl. Steps with the same code share a kernel, which is named after the first."""

    steps: dict[str, list[Step]] = field(default_factory=dict)  # Keyed by the kernel's text.
    names: dict[str, str] = field(default_factory=dict)  # Maps a step's name to its kernel's.

    @classmethod
    def of(cls, program: Program) -> "KernelFile":
        file = cls()
        for step in program.steps:
            (sharing := file.steps.setdefault(_after_the_name(step), [])).append(step)
            file.names[step.name] = sharing[0].name
        return file

    @cached_property
    def _assigned_operations(self) -> set[tuple[Op, DType, bool]]:
        """The operations that the kernels assign, each with its type and whether that is a vector."""
        statements = (statement for steps in self.steps.values() for statement in walk(steps[0].body))
        values = (statement.value for statement in statements if isinstance(statement, Assign))
        return {(x.op, x.dtype, x.lanes > 1) for x in values if isinstance(x, Apply)}

    @property
    def computes_halves(self) -> bool:
        return (Op.MULTIPLY_ADD, F16, True) in self._assigned_operations

    @property
    def takes_dot_products(self) -> bool:
        return (Op.DOT_BYTES, I32, True) in self._assigned_operations

    def groups(self) -> list[range]:
        """Splits the kernels into separate programs, since 6xx drivers run out of memory on a large one."""
        groups, first, size = [], 0, 0
        for number, text in enumerate(self.steps):
            if number > first and (number - first == _MOST_IN_A_GROUP or size + len(text) > _LARGEST_GROUP):
                groups.append(range(first, number))
                first, size = number, 0
            size += len(text)
        return [*groups, range(first, len(self.steps))] if self.steps else []

    @cached_property
    def heading(self) -> str:
        """The file's first line, whose hash lets the host code recognise another model's kernels."""
        return f"/* Generated by Lowerdeck. Kernels {hashlib.sha256(''.join(self.steps).encode()).hexdigest()[:16]}. */"

    def text(self) -> str:
        has_tiles = any(op in _ON_TILES for op, *_ in self._assigned_operations)
        files = {"scalar.cl": True, "words.cl": self.takes_dot_products or has_tiles, "tiles.cl": has_tiles}
        helpers = pasted(FIXED_CODE, *(name for name, is_needed in files.items() if is_needed))
        parts = [self.heading, *(["#define HAS_HALVES 1"] if self.computes_halves else []), helpers]
        for number, (text, steps) in enumerate(self.steps.items()):
            parts.append(f"#if IS_BUILT({number})")
            parts += [f"/* {describe_origins(step.origins) or 'A copy'} */" for step in steps]
            parts.append(f"kernel void {steps[0].name}{text}#endif\n")
        return "\n".join(parts)
