"""Values and graphs.

A value is also the op that makes it. An op with several results makes a tuple, whose parts `get_result` reads.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple

from converters.diagnostics import Diagnostic, NodeError
from converters.ir.symbols import (
    Dim,
    Size,
    guard_greater,
    guard_max,
    guard_min,
)
from converters.ir.types import Array, DType, Scalar, Shape, StaticShape, TensorType, require

if TYPE_CHECKING:
    from converters.ir.builder import AnyPrimitive

# Filled as primitives are defined. Value's operators find them here, since they are defined on top of Value.
PRIMITIVES: dict[str, AnyPrimitive] = {}


class Role(Enum):
    """Tells what a source node is for. The importer sets it, since shared code knows no format's operator names."""

    COMPUTE = auto()
    QUANTIZE = auto()
    DEQUANTIZE = auto()


class Origin(NamedTuple):
    """A node of the source model."""

    node: str
    op: str
    role: Role = Role.COMPUTE

    def blame(self, refusal: NodeError) -> Diagnostic:
        return refusal.at(self.node, self.op)


def _operator(name: str, swapped: bool = False) -> Callable[[Value, Value | Scalar | Size], Value]:
    def apply(self: Value, other: Value | Scalar | Size) -> Value:
        return PRIMITIVES[name](other, self) if swapped else PRIMITIVES[name](self, other)

    return apply


def _span(size: Dim, part: slice) -> tuple[Dim, Dim, Dim, bool]:
    """Resolves `range(size)[part]`, for symbolic sizes too, into the lowest index, the count, the stride, and whether
    the order is reversed.
    """
    step = 1 if part.step is None else part.step
    require(step != 0, "a slice's step is zero")
    is_backward = guard_greater(0, step)
    low, high = (-1, size - 1) if is_backward else (0, size)

    def position(given: Dim | None, otherwise: Dim) -> Dim:
        if given is None:
            return otherwise
        return guard_max(given + size, low) if guard_greater(0, given) else guard_min(given, high)

    if is_backward:
        first, stride = position(part.start, high), -step
        distance = first - position(part.stop, low)
    else:
        first, stride = position(part.start, low), step
        distance = position(part.stop, high) - first
    count = guard_max((distance + stride - 1) // stride, 0)
    if count in (0, 1):
        return first if count else 0, count, 1, False
    return first - (count - 1) * stride if is_backward else first, count, stride, is_backward


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Value:
    prim: AnyPrimitive
    operands: tuple[Value, ...]
    attrs: Mapping[str, Any]
    type: TensorType
    origins: tuple[Origin, ...]

    __array_ufunc__ = None  # Makes NumPy scalars defer to the operators below.

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __gt__, __lt__ = _operator("greater"), _operator("greater", swapped=True)
    __ge__, __le__ = _operator("greater_equal"), _operator("greater_equal", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")

    def __neg__(self) -> Value:
        return PRIMITIVES["negate"](self)

    def __abs__(self) -> Value:
        return PRIMITIVES["abs"](self)

    def __invert__(self) -> Value:
        return PRIMITIVES["not"](self)

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth value; use select, or compare with None")

    def __repr__(self) -> str:
        return f"<{self.prim.name} {self.type}>"

    def __getitem__(self, index: slice | EllipsisType | tuple[slice | EllipsisType, ...]) -> Value:
        """Slices as NumPy does, negative steps included."""
        given = list(index) if isinstance(index, tuple) else [index]
        if ... not in given:
            given.append(...)
        slices: list[slice] = []
        for part in given:
            slices += [part] if isinstance(part, slice) else [slice(None)] * (self.rank - len(given) + 1)
        spans = [_span(size, part) for size, part in zip(self.shape, slices, strict=True)]
        starts, sizes, strides = ([span[field] for span in spans] for field in range(3))
        sliced = PRIMITIVES["slice"](self, starts=starts, sizes=sizes, strides=strides)
        backward = [axis for axis, (*_, is_backward) in enumerate(spans) if is_backward]
        return PRIMITIVES["reverse"](sliced, axes=backward)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> Dim:
        return self.type.size

    @property
    def static_shape(self) -> StaticShape:
        return self.type.static_shape

    @property
    def static_size(self) -> int:
        return self.type.static_size

    @property
    def is_constant(self) -> bool:
        return self.prim.name == "constant"

    @property
    def array(self) -> Array:
        """The data of a constant."""
        data: Array = self.attrs["data"]
        return data

    @property
    def regions(self) -> tuple[Graph, ...]:
        """The graphs that a loop or a conditional runs. Their inputs stand for the op's last operands."""
        regions: tuple[Graph, ...] = self.attrs.get("regions", ())
        return regions

    def reshape(self, shape: Sequence[Dim]) -> Value:
        """Reshapes as NumPy does. One dimension may be -1."""
        known = TensorType(self.dtype, tuple(size for size in shape if size != -1)).size
        divisor = known if isinstance(known, Size) else max(known, 1)
        resolved = [self.size // divisor if size == -1 else size for size in shape]
        return PRIMITIVES["reshape"](self, shape=resolved)

    def transpose(self, perm: Sequence[int]) -> Value:
        return PRIMITIVES["transpose"](self, perm=perm)

    def astype(self, dtype: DType) -> Value:
        return PRIMITIVES["convert"](self, dtype=dtype)

    def with_operands(self, *operands: Value, **changed: Any) -> Value:
        """Builds the same op on other operands, with some attributes changed."""
        return self.prim(*operands, **{**self.attrs, **changed})


def in_order(roots: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """Lists all that the roots depend on in topological order, without recursion. `stop` marks the leaves."""
    order: list[Value] = []
    seen: set[Value] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            order.append(value)
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            if not stop(value):
                stack.extend((operand, False) for operand in reversed(value.operands))
    return order


class Use(NamedTuple):
    graph: Graph  # The graph or region that holds the user.
    user: Value
    operand: Value


@dataclass(frozen=True, eq=False)
class Graph:
    """A dataflow graph. Its ops are whatever its outputs depend on, so it never holds dead code."""

    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]

    @cached_property
    def ops(self) -> list[Value]:
        """All values but the inputs, in topological order."""
        return [value for value in in_order(self.outputs.values()) if value.prim.name != "parameter"]

    @cached_property
    def all_ops(self) -> list[Value]:
        """The ops, including those in regions. Each region comes before the op that holds it."""
        found: list[Value] = []
        for op in self.ops:
            for region in op.regions:
                found += region.all_ops
            found.append(op)
        return found

    @property
    def has_regions(self) -> bool:
        return any(op.regions for op in self.ops)

    @cached_property
    def users(self) -> Mapping[Value, list[Value]]:
        users: dict[Value, list[Value]] = {value: [] for value in (*self.inputs.values(), *self.ops)}
        for op in self.ops:
            for operand in dict.fromkeys(op.operands):
                users[operand].append(op)
        return users

    def uses(self, value: Value) -> Iterator[Use]:
        """Yields the uses of a value, and follows it into the regions of loops and conditionals."""
        for user in self.users[value]:
            yield Use(self, user, value)
            for region in user.regions:
                for operand, inner in zip(reversed(user.operands), reversed([*region.inputs.values()]), strict=False):
                    if operand is value:
                        yield from region.uses(inner)

    @cached_property
    def _output_values(self) -> frozenset[Value]:
        return frozenset(self.outputs.values())

    def is_output(self, value: Value) -> bool:
        return value in self._output_values

    def has_one_use(self, value: Value) -> bool:
        return len(self.users[value]) + self.is_output(value) == 1

    def op_counts(self) -> dict[str, int]:
        return dict(sorted(Counter(op.prim.name for op in self.all_ops).items()))
