"""Rules that compute one output element of each primitive. Composite ops are decomposed before they get here."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Protocol

from converters.ir import DType, StaticShape, Value, ops
from converters.ir.builder import ByPrimitive
from converters.ir.types import F32, I32, I64, Scalar, highest, lowest
from converters.loops.buffers import Buffer
from converters.loops.expressions import (
    Expression,
    Lane,
    Local,
    Number,
    apply,
    bitcast,
    convert,
)
from converters.loops.index import ZERO, Index, Position, broadcast_position, flatten, unflatten
from converters.loops.nest import Nest
from converters.loops.operations import OP_OF_PRIMITIVE, Op, combiner
from converters.loops.statements import Axis


class Reader(Protocol):
    @property
    def nest(self) -> Nest: ...

    @property
    def buffers(self) -> Mapping[Value, Buffer]: ...

    def read(self, value: Value, position: Position) -> Expression:
        """Loads the element if the value has a buffer, and otherwise computes it in place."""


ELEMENT_RULES = ByPrimitive[Expression]()  # A rule takes the reader, the op, the position and the op's attributes.
_rule = ELEMENT_RULES.register


@_rule(*(prim for prim in OP_OF_PRIMITIVE if prim not in (ops.convert, ops.bitcast)))
def _elementwise(reader: Reader, op: Value, position: Position) -> Expression:
    operands = [reader.read(x, broadcast_position(position, x.static_shape)) for x in op.operands]
    return reader.nest.define(apply(OP_OF_PRIMITIVE[op.prim], *operands))


@_rule(ops.convert)
def _convert(reader: Reader, op: Value, position: Position, dtype: DType, nearest: bool) -> Expression:
    x = reader.read(op.operands[0], position)
    return reader.nest.define(convert(apply(Op.ROUND_EVEN, x) if nearest else x, dtype))


@_rule(ops.bitcast)
def _bitcast(reader: Reader, op: Value, position: Position, dtype: DType) -> Expression:
    return reader.nest.define(bitcast(reader.read(op.operands[0], position), dtype))


@_rule(ops.clamp)
def _clamp(reader: Reader, op: Value, position: Position, low: Scalar, high: Scalar) -> Expression:
    return reader.nest.define(clamped(reader.read(op.operands[0], position), low, high, op.dtype))


def clamped(x: Expression, low: Scalar, high: Scalar, dtype: DType) -> Expression:
    x = apply(Op.MAXIMUM, x, Number(low, dtype)) if low > lowest(dtype) else x
    return apply(Op.MINIMUM, x, Number(high, dtype)) if high < highest(dtype) else x


@_rule(ops.quantize)
def _quantize(reader: Reader, op: Value, position: Position, ties_away: bool) -> Expression:
    """Quantizes in fewer operations than the decomposition, because every element of a float input comes here."""
    assert not ties_away, "settle_ties has run"
    x, scale, zero = (reader.read(x, broadcast_position(position, x.static_shape)) for x in op.operands)
    stored = apply(Op.ADD, apply(Op.STEPS, apply(Op.DIVIDE, x, scale)), convert(zero, I32))
    stored = apply(Op.MINIMUM, apply(Op.MAXIMUM, stored, Number(lowest(op.dtype), I32)), Number(highest(op.dtype), I32))
    return reader.nest.define(convert(stored, op.dtype))


@_rule(ops.reshape)
def _reshape(reader: Reader, op: Value, position: Position, shape: StaticShape) -> Expression:
    return reader.read(op.operands[0], unflatten(flatten(position, shape), op.operands[0].static_shape))


@_rule(ops.transpose)
def _transpose(reader: Reader, op: Value, position: Position, perm: StaticShape) -> Expression:
    return reader.read(op.operands[0], [position[axis] for axis in ops.inverse(perm)])


@_rule(ops.broadcast)
def _broadcast(reader: Reader, op: Value, position: Position, shape: StaticShape) -> Expression:
    return reader.read(op.operands[0], broadcast_position(position, op.operands[0].static_shape))


@_rule(ops.slice_)
def _slice(
    reader: Reader, op: Value, position: Position, starts: StaticShape, sizes: StaticShape, strides: StaticShape
) -> Expression:
    return reader.read(
        op.operands[0], [i * stride + start for i, start, stride in zip(position, starts, strides, strict=True)]
    )


@_rule(ops.reverse)
def _reverse(reader: Reader, op: Value, position: Position, axes: StaticShape) -> Expression:
    return reader.read(
        op.operands[0], [i * -1 + op.static_shape[axis] - 1 if axis in axes else i for axis, i in enumerate(position)]
    )


def _fill_from(reader: Reader, result: Local, part: Value, position: Position, starts: Sequence[int]) -> None:
    """Assigns the element of `part` to `result` if the position lies inside `part`, which is placed at `starts`."""
    spans = [
        (i, range(start, start + size)) for i, start, size in zip(position, starts, part.static_shape, strict=True)
    ]
    with reader.nest.within(*spans):
        inner = broadcast_position([i - start for i, start in zip(position, starts, strict=True)], part.static_shape)
        reader.nest.assign(result, reader.read(part, inner))


@_rule(ops.pad)
def _pad(reader: Reader, op: Value, position: Position, pads: Sequence[Sequence[int]], value: Scalar) -> Expression:
    result = reader.nest.define(Number(value, op.dtype), mutable=True)
    _fill_from(reader, result, op.operands[0], position, [before for before, _ in pads])
    return result


@_rule(ops.concat)
def _concat(reader: Reader, op: Value, position: Position, axis: int) -> Expression:
    result, start = reader.nest.define(Number(0, op.dtype), mutable=True), 0
    for part in op.operands:
        _fill_from(reader, result, part, position, ops.replaced([0] * op.rank, axis, start))
        start += part.static_shape[axis]
    return result


def _clamped(reader: Reader, indices: Value, position: Position, length: int) -> Index:
    if length == 1:
        return ZERO
    wide = I32 if indices.dtype.itemsize < 4 or indices.dtype == I32 else I64
    wanted = convert(reader.read(indices, position), wide)
    inside = apply(Op.MINIMUM, apply(Op.MAXIMUM, wanted, Number(0, wide)), Number(length - 1, wide))
    return reader.nest.index(convert(inside, I32), length)


@_rule(ops.gather)
def _gather(reader: Reader, op: Value, position: Position, axis: int) -> Expression:
    x, indices = op.operands
    end = axis + indices.rank
    taken = _clamped(reader, indices, position[axis:end], x.static_shape[axis])
    return reader.read(x, [*position[:axis], taken, *position[end:]])


@_rule(ops.block_rows)
def _block_rows(reader: Reader, op: Value, position: Position, bits: int, dtype: DType) -> Expression:
    indices, packed, scales, zeros = op.operands
    row = _clamped(reader, indices, position[:-1], packed.static_shape[0])
    byte, field = divmod(position[-1], 8 // bits)
    block, within = divmod(byte, packed.static_shape[2])
    shifted = apply(Op.SHIFT_RIGHT, convert(reader.read(packed, [row, block, within]), I32), field * bits)
    stored, zero = apply(Op.AND, shifted, Number((1 << bits) - 1, I32)), convert(reader.read(zeros, [row, block]), I32)
    steps = convert(apply(Op.SUBTRACT, stored, zero), F32)
    return reader.nest.define(convert(apply(Op.MULTIPLY, steps, reader.read(scales, [row, block])), dtype))


def start_total(nest: Nest, kind: ops.ReduceKind, dtype: DType, lanes: int = 1) -> Local:
    return nest.define(Number(ops.identity_of(kind, dtype), dtype, lanes), "total", mutable=True)


def accumulate(nest: Nest, total: Local | Lane, kind: ops.ReduceKind, term: Expression) -> None:
    nest.assign(total, apply(combiner(kind, total.dtype), total, term))


@_rule(ops.reduce)
def _reduce(reader: Reader, op: Value, position: Position, kind: ops.ReduceKind, axes: StaticShape) -> Expression:
    (x,), nest = op.operands, reader.nest
    total = start_total(nest, kind, op.dtype)
    with nest.loops(Axis.REDUCTION, [x.static_shape[axis] for axis in axes], "r") as reduced:
        along = dict(zip(axes, reduced, strict=True))
        accumulate(nest, total, kind, reader.read(x, [along.get(axis, i) for axis, i in enumerate(position)]))
    return total


@contextmanager
def window_taps(
    nest: Nest, window: ops.Window, outputs: Position, space: StaticShape
) -> Iterator[tuple[list[Index], list[Index]]]:
    """Loops over the window's taps that fall inside the input, so that no padded copy is needed.

    Yields the tap indices and their input coordinates, for as many of the window's axes as `outputs` has.
    """
    taps, places = [], []
    with ExitStack() as stack:
        for axis, (output, size, gap) in enumerate(zip(outputs, window.sizes, window.dilations, strict=False)):
            origin = output * window.strides[axis] - window.pads[axis][0]
            first, end = ((origin * -1 + edge + gap - 1) // gap for edge in (0, space[axis]))
            start = None if first.high <= 0 else apply(Op.MAXIMUM, first, ZERO)
            stop = None if end.low >= size else apply(Op.MINIMUM, end, ZERO + size)
            taps.append(stack.enter_context(nest.loop(Axis.REDUCTION, size, "k", start, stop)))
            places.append(origin + taps[-1] * gap)
        yield taps, places


@_rule(ops.pool)
def _pool(reader: Reader, op: Value, position: Position, kind: ops.ReduceKind, window: ops.Window) -> Expression:
    (x,), nest = op.operands, reader.nest
    total = start_total(nest, kind, op.dtype)
    with window_taps(nest, window, position[1:-1], x.static_shape[1:-1]) as (_, places):
        accumulate(nest, total, kind, reader.read(x, [position[0], *places, position[-1]]))
    return total


def _add_product(nest: Nest, total: Local, factors: Sequence[Expression], zeros: StaticShape) -> None:
    terms = [convert(factor, total.dtype) for factor in factors]
    centered = [
        apply(Op.SUBTRACT, term, Number(zero, I32)) if zero else term for term, zero in zip(terms, zeros, strict=True)
    ]
    accumulate(nest, total, "sum", apply(Op.MULTIPLY, *centered))


@_rule(ops.conv)
def _conv(
    reader: Reader, op: Value, position: Position, window: ops.Window, groups: int, zeros: StaticShape
) -> Expression:
    (x, weight, bias), nest, channel = op.operands, reader.nest, position[-1]
    first_input = channel // (weight.static_shape[0] // groups) * weight.static_shape[-1]
    total = nest.define(reader.read(bias, [channel]), "total", mutable=True)
    with (
        window_taps(nest, window, position[1:-1], x.static_shape[1:-1]) as (taps, places),
        nest.loop(Axis.REDUCTION, weight.static_shape[-1], "c") as c,
    ):
        factors = reader.read(x, [position[0], *places, first_input + c]), reader.read(weight, [channel, *taps, c])
        _add_product(nest, total, factors, zeros)
    return total


@_rule(ops.matmul)
def _matmul(reader: Reader, op: Value, position: Position, zeros: StaticShape) -> Expression:
    (a, b), nest = op.operands, reader.nest
    total = nest.define(Number(0, op.dtype), "total", mutable=True)
    with nest.loop(Axis.REDUCTION, a.static_shape[-1], "k") as k:
        factors = reader.read(a, [*position[:-1], k]), reader.read(b, [*position[: b.rank - 2], k, position[-1]])
        _add_product(nest, total, factors, zeros)
    return total
