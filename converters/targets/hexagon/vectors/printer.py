"""Prints a vectorized loop nest as C, using the helpers of c/lanes.h."""

from collections.abc import Iterator, Sequence

import numpy as np

from converters.ir import DType
from converters.ir.types import BOOL, I8, I16, I32, U8, U32, highest, is_float, lowest, short_name
from converters.loops.expressions import (
    Apply,
    Element,
    Expression,
    Gather,
    Local,
    Number,
    Numbers,
    Total,
    dtype_of,
    lanes_of,
    with_parts,
)
from converters.loops.operations import Op
from converters.loops.printer import INDENT
from converters.loops.statements import Assign, Define, Loop, Statement, expressions_in, walk
from converters.targets.hexagon.kernels.record import VECTOR
from converters.targets.hexagon.printer import HexagonPrinter
from converters.targets.hexagon.vectors.registers import (
    WORD,
    ByteWindow,
    gather_strategy,
    lane_bytes,
    vectors_for,
    windows_of_pattern,
    windows_of_run,
)

_COMPARING = (Op.EQUAL, Op.GREATER, Op.GREATER_EQUAL, Op.MAXIMUM, Op.MINIMUM)
_READING_ALL_BITS = (*_COMPARING, Op.ABS, Op.DIVIDE, Op.REMAINDER, Op.SHIFT_RIGHT)
_MOST_PIPELINED = 5
_SPLATS = {1: "HVX(lvsplatb)", 2: "HVX(lvsplath)", WORD: "WORDS"}


def vector_lines(body: Sequence[Statement], indent: str) -> Iterator[str]:
    for number, nest in enumerate(body):
        yield from _NestPrinter(nest, number).lines(indent)


def _literal(data: bytes) -> str:
    words = np.frombuffer(data.ljust(VECTOR, b"\0"), "<i4")
    return f"((vector){{{', '.join(map(str, words))}}})"


def _locals_in(x: Expression) -> set[str]:
    return {part.name for part in with_parts(x) if isinstance(part, Local)}


def _stored_name(dtype: DType) -> str:
    return short_name(U8 if dtype == BOOL else dtype)


class _NestPrinter(HexagonPrinter):
    def __init__(self, nest: Statement, number: int) -> None:
        expressions = expressions_in([nest])
        self._nest, self._size = nest, lane_bytes(expressions)
        self._changing = {x.local.name for x in walk([nest]) if isinstance(x, Define) and x.mutable}
        tables = dict.fromkeys(
            (x.first, x.span) for x in expressions if isinstance(x, Gather) and gather_strategy(x) == "table"
        )
        self._tables = {table: f"table{number}_{place}" for place, table in enumerate(tables)}
        numbers = dict.fromkeys(x for x in expressions if isinstance(x, Numbers))
        self._numbers = {x: f"numbers{number}_{place}" for place, x in enumerate(numbers)}
        self._used_numbers: dict[Numbers, None] = {}
        self._loaded: set[str] = set()  # These arrays keep the element width that they have in memory.
        self._values: dict[str, Expression] = {}  # What each local holds, as far as that is known.

    def lines(self, indent: str) -> Iterator[str]:
        lines = list(self.block([self._nest], indent))
        for (first, span), name in self._tables.items():
            yield f"{indent}lookup_table {name};"
            yield f"{indent}prepare_table(&{name}, &{self.element(first)}, {span}, {first.dtype.itemsize});"
        for x in self._used_numbers:
            data = np.array(x.values, "<i4").tobytes()
            vectors = (_literal(data[at : at + VECTOR]) for at in range(0, len(data), VECTOR))
            yield f"{indent}const vector {self._numbers[x]}[] = {{{', '.join(vectors)}}};"
        yield from lines

    def block(self, statements: Sequence[Statement], indent: str) -> Iterator[str]:
        for node in statements:
            self._remember(node)
            match node:
                case Define(local, Element() | Gather() as load) if load.lanes > 1:
                    self._loaded.add(local.name)
                    lines = self._load(local.name, load)
                case Define(local, value) if local.lanes > 1:
                    lines = [self._array(local.name, local.lanes, value)]
                case Assign(Local() as local, value) if local.lanes > 1:
                    lines = [self._each(local.name, local.lanes, value)]
                case Assign(Element() as place, value) if place.lanes > 1:
                    lines = ["{", *(INDENT + line for line in self._store(place, value)), "}"]
                case _:
                    yield from super().block([node], indent)
                    continue
            yield from (indent + line for line in lines)

    def _remember(self, node: Statement) -> None:
        """Records the locals that never change. The printer sees through those."""
        if isinstance(node, Define) and not node.mutable and not self._changing & _locals_in(node.value):
            self._values[node.local.name] = node.value

    def _behind(self, x: Expression) -> Expression:
        """Returns the operation that a local stands for."""
        while isinstance(x, Local) and isinstance(known := self._values.get(x.name), Apply | Local):
            x = known
        return x

    def _as_limited(self, x: Expression) -> tuple[Expression, int, int] | None:
        """Matches words that are clamped and then narrowed to a signed type, which a saturating pack does at once."""
        match self._behind(x):
            case Apply(Op.CONVERT, (wide,), dtype) if dtype in (I8, I16) and dtype_of(wide) == I32:
                match self._behind(wide):
                    case Apply(Op.MINIMUM, (Apply(Op.MAXIMUM, (words, Number(low))), Number(high))):
                        return (words, int(low), int(high)) if lowest(dtype) <= low <= high <= highest(dtype) else None
        return None

    def loop(self, node: Loop, start: str, stop: str) -> str:
        """Turns off software pipelining for long bodies, where it takes seconds and gains nothing."""
        is_long = sum(isinstance(inner, Define) for inner in walk(node.body)) > _MOST_PIPELINED
        is_innermost = not any(isinstance(inner, Loop) for inner in walk(node.body))
        return ("AS_WRITTEN " if is_long and is_innermost else "") + super().loop(node, start, stop)

    def expression(self, node: Expression) -> str:
        if not isinstance(node, Total):
            return super().expression(node)
        function, size = self._function(node.op, node.dtype), node.vector.lanes * self._size
        total = f"total_of_lanes({function}, {node.vector.name}, {size}, {self._size}, {self._vector(node.identity)})"
        return f"float_of_bits((uint32_t){total})" if is_float(node.dtype) else f"({self.type_name(node.dtype)}){total}"

    def _each(self, name: str, lanes: int, value: Expression) -> str:
        return f"EACH{vectors_for(lanes, self._size)}({name}[q] = {self._vector(value)})"

    def _array(self, name: str, lanes: int, value: Expression) -> str:
        return f"VECTORS({name}, {vectors_for(lanes, self._size)}) {self._each(name, lanes, value)}"

    def _address(self, first: Element, window: ByteWindow) -> str:
        return f"&{first.buffer.name}[{self.index(first.index + window.start // first.dtype.itemsize)}]"

    def _window(self, first: Element, window: ByteWindow) -> str:
        address = self._address(first, window)
        if window.is_aligned(first):
            return f"load_aligned({address})"
        return f"load({address})" if window.may_load_whole(first) else f"load_first({address}, {window.count})"

    def _picked(self, first: Element, windows: Sequence[ByteWindow]) -> str:
        if not windows[0].places:
            return self._window(first, windows[0])
        text = "WORDS(0)"
        for window in windows:
            text = f"pick_bytes({text}, {self._window(first, window)}, {_literal(window.places)}, {window.count})"
        return text

    def _load(self, name: str, x: Element | Gather) -> list[str]:
        item = x.dtype.itemsize
        if isinstance(x, Element):
            vectors = [self._window(x, window) for window in windows_of_run(x)]
        elif isinstance(x.offsets, Numbers) and gather_strategy(x) == "pattern":
            vectors = [self._picked(x.first, windows) for windows in windows_of_pattern(x.offsets, item)]
        else:
            return self._gather(name, x)
        return [f"const vector {name}[] = {{{', '.join(vectors)}}};"]

    def _gather(self, name: str, x: Gather) -> list[str]:
        item, offsets, count = x.dtype.itemsize, f"{name}_offsets", vectors_for(x.lanes, WORD)
        if gather_strategy(x) == "table":
            call = f"look_up({name}, &{self._tables[x.first, x.span]}, {offsets}, {count}, {x.span}, {item});"
        else:
            call = f"gather_{item}({name}, &{self.element(x.first)}, {offsets}, {x.lanes});"
        each = f"EACH{count}({offsets}[q] = {self._vector(x.offsets)})"
        return [f"vector {name}[{item}], {offsets}[{count}]; {each}", call]

    def _store(self, place: Element, value: Expression) -> Iterator[str]:
        limited = self._as_limited(value)
        yield self._array("result", place.lanes, limited[0] if limited else value)
        count = vectors_for(place.lanes, self._size)
        how, limits = ("limited", f", {limited[1]}, {limited[2]}") if limited else ("low", "")
        for number, window in enumerate(windows_of_run(place)):
            if place.dtype.itemsize == self._size:
                stored = f"result[{number}]"
            elif place.dtype.itemsize == 1:
                stored = f"{how}_bytes(result, {count}{limits})"
            else:
                stored = f"{how}_halves(result + {2 * number}, {count - 2 * number}{limits})"
            address = self._address(place, window)
            if window.count < VECTOR:
                function = "store_inside" if window.lies_in_one_vector(place) else "store_first"
                yield f"{function}({address}, {stored}, {window.count});"
            else:
                yield f"{'store_aligned' if window.is_aligned(place) else 'store'}({address}, {stored});"

    def _vector(self, x: Expression) -> str:
        """Prints the `q`-th vector of a value."""
        if lanes_of(x) == 1:
            return f"{'splat_float' if is_float(dtype_of(x)) else _SPLATS[self._size]}({self.expression(x)})"
        if isinstance(x, Numbers):
            self._used_numbers[x] = None
            return f"{self._numbers[x]}[q]"
        if isinstance(x, Local):
            is_narrower = x.name in self._loaded and x.dtype.itemsize < self._size
            return f"words_of_{_stored_name(x.dtype)}({x.name}, q)" if is_narrower else f"{x.name}[q]"
        assert isinstance(x, Apply)
        return self._applied(x)

    def _extended(self, x: Expression) -> str:
        """Prints a value with narrow integers sign- or zero-extended to the lane width."""
        dtype = dtype_of(x)
        is_known = lanes_of(x) == 1 or (isinstance(x, Local) and x.name in self._loaded)
        if is_known or self._as_limited(x) or dtype == BOOL or dtype.itemsize == self._size:
            return self._vector(x)
        return f"extend_{short_name(dtype)}({self._vector(x)})"

    def _function(self, op: Op, dtype: DType) -> str:
        if is_float(dtype) and op is not Op.SELECT:
            return f"{op.text}_floats"
        if self._size < WORD and op in (Op.MAXIMUM, Op.MINIMUM):
            return f"{op.text}_of_{_stored_name(dtype)}"
        is_unsigned = dtype == U32 and op in (*_COMPARING, Op.SHIFT_RIGHT) and op is not Op.EQUAL
        return f"{op.text}_{'unsigned' if is_unsigned else 'words'}"

    def _applied(self, x: Apply) -> str:
        source = dtype_of(x.operands[-1])
        if x.op is Op.BITCAST:
            return self._vector(x.operands[0])
        if x.op is Op.CONVERT:
            return _converted(self._extended(x.operands[0]), source, x.dtype)
        if x.op is Op.SHORT_PRODUCT:
            match self._behind(x.operands[1]):
                case Apply(Op.CONVERT, (Local() as stored,)) if stored.name in self._loaded and stored.dtype == I16:
                    return f"upper_product({self._vector(x.operands[0])}, upper_halves_of_i16({stored.name}, q))"
        operands = list(map(self._extended if x.op in _READING_ALL_BITS else self._vector, x.operands))
        if x.op is Op.NOT and source == BOOL:
            return f"xor_words({operands[0]}, WORDS(1))"
        if x.op in (Op.SHIFT_LEFT, Op.SHIFT_RIGHT):
            amount, most = x.operands[1], 8 * source.itemsize - 1
            if not (isinstance(amount, Number) and 0 <= amount.value <= most):
                operands[1] = f"and_words({operands[1]}, WORDS({most}))"
        return f"{self._function(x.op, source)}({', '.join(operands)})"


def _converted(x: str, source: DType, result: DType) -> str:
    if result == BOOL:
        return f"truth_of_words({f'abs_floats({x})' if is_float(source) else x})"
    if is_float(result):
        return f"floats_of_words({x})"
    if not is_float(source):
        return x
    if result == I32:
        return f"words_of_floats({x})"
    return f"minimum_words(maximum_words(words_of_floats({x}), WORDS({lowest(result)})), WORDS({highest(result)}))"
