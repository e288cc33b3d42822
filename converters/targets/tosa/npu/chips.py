"""What each Ethos-U runs of TOSA, by Vela's list of supported operators, and the rewrites for the rest."""

import math
from dataclasses import dataclass, replace
from functools import partial

import converters.targets.tosa.rules  # noqa: F401  (The stricter legalities start from its rewrites.)
from converters.ir import Value, ops
from converters.ir.builder import uniform_value
from converters.ir.types import BOOL, I8, I16, I32, U32, is_float
from converters.passes import fewer_axes
from converters.passes.legalize import Legality
from converters.passes.quantized_lowering.fixed_point import saturated
from converters.targets.tosa import native
from converters.targets.tosa.legality import LEGALITY, MAX_OPERANDS, why_illegal
from converters.targets.tosa.npu.gathers import without_gather
from converters.targets.tosa.resizing import on_image, samplings_of

USUAL_ACCELERATOR = "ethos-u85-256"  # Without the option `accelerator`, the cost is estimated for this one.
LARGEST_STRIDE = 3
_MOST_CLASSES = 127  # Of an argmax on the U55.
_ENLARGEMENTS_OF_U55 = [[ops.Sampling(2 * factor, 2, 1 - factor)] * 2 for factor in (2, 4, 8)]  # It doubles pixels.
_MISSING_ON_U55: dict[object, str] = {
    **dict.fromkeys((ops.and_, ops.or_, ops.xor, ops.not_), "a bitwise or logical operator"),
    **dict.fromkeys((ops.while_, ops.if_), "a loop or a conditional"),
    ops.divide: "an integer division",
    ops.shift_right: "a shift that rounds down",
    native.tosa_wide_matmul: "a product of two 16-bit tensors",
    native.tosa_gather: "a gather whose indices depend on the data",
}


def native_stride(stride: int) -> int:
    """Returns the largest factor of a stride that an NPU takes in one operation."""
    return max(step for step in range(1, LARGEST_STRIDE + 1) if stride % step == 0)


def _copies_in_a_row(op: Value) -> int:
    """Returns the number of copies, for a broadcast from [rows, 1, columns] that one concat can make."""
    (x,) = op.operands
    repeats_rows = op.rank == 3 and x.shape[::2] == op.shape[::2] and x.dtype not in (BOOL, I16)
    return op.static_shape[1] if repeats_rows and op.static_shape[1] <= MAX_OPERANDS else 0


def _has_one_channel(op: Value) -> bool:
    is_copy = op.prim in (ops.slice_, ops.concat, ops.pad) and op.rank > 1
    return is_copy and all(x.shape[-1] == 1 for x in (op, *op.operands))


def _why_illegal_on_u85(op: Value) -> str | None:
    """Vela would repeat an operation for each index of the axes before the last three, so those are merged."""
    if op.prim is ops.broadcast and _copies_in_a_row(op):
        return "it repeats an axis that would be one pixel wide"
    if _has_one_channel(op):
        return "it would move one channel at a time"
    is_batched = math.prod(op.static_shape[:-3]) > 1 if op.prim in (ops.slice_, ops.concat) else False
    return why_illegal(op, takes_int16=True) or ("it has more than three long axes" if is_batched else None)


def _why_illegal_on_u55(op: Value) -> str | None:
    if op.prim in _MISSING_ON_U55:
        return f"{_MISSING_ON_U55[op.prim]} does not exist"
    if any(x.dtype == BOOL for x in (op, *op.operands)):
        return "a boolean tensor does not exist"
    if reason := _why_illegal_on_u85(op):
        return reason
    if op.prim is ops.reduce and op.attrs["kind"] != "sum" and op.dtype == I32:
        return "a maximum or a minimum over int32 does not exist"
    if op.prim is ops.reverse and (op.dtype.itemsize > 2 or op.rank != 3 or op.attrs["axes"] != (1,)):
        return "this form of reverse does not exist"
    if op.prim is native.tosa_argmax and op.operands[0].static_shape[op.attrs["axis"]] > _MOST_CLASSES:
        return f"an argmax over more than {_MOST_CLASSES} classes does not exist"
    if op.prim is native.tosa_argmax and (op.operands[0].rank, op.attrs["axis"]) != (3, 2):
        return "this form of argmax does not exist"
    return None


_ON_U85 = LEGALITY.stricter(_why_illegal_on_u85)
_ON_U85.rule(ops.concat)(lambda op: fewer_axes.concat_around_axis(op) if op.rank > 3 else None)


@_ON_U85.rule(ops.concat, ops.pad, ops.slice_, first=True)
def _without_last_axis(op: Value) -> Value | None:
    if not _has_one_channel(op):
        return None
    shorter = {name: op.attrs[name][:-1] for name in op.attrs.keys() & {"starts", "sizes", "strides", "pads"}}
    return op.with_operands(*(x.reshape(x.shape[:-1]) for x in op.operands), **shorter).reshape(op.shape)


@_ON_U85.rule(ops.broadcast, first=True)
def _repeat_by_concat(op: Value) -> Value | None:
    if not (copies := _copies_in_a_row(op)):
        return None
    rows, _, columns = op.static_shape
    width = math.gcd(columns, 16) if rows == 1 else columns
    return ops.concat(*[op.operands[0].reshape((-1, width))] * copies, axis=int(rows > 1)).reshape(op.shape)


@_ON_U85.rule(ops.slice_, first=True)
def _strides_by_pooling(op: Value) -> Value | None:
    """An average over single pixels takes every second or third one."""
    (x,), strides = op.operands, op.attrs["strides"]
    steps = [native_stride(stride) for stride in (1, 1, *strides)[-3:-1]]
    if x.dtype not in (I8, I16) or math.prod(op.static_shape[:-3]) > 1 or max(steps) == 1 or strides[-1] > 1:
        return None
    spans = [(size - 1) * stride + 1 for size, stride in zip(op.static_shape, strides, strict=True)]
    dense = op.with_operands(x, sizes=spans, strides=[1] * x.rank).reshape((1, 1, 1, *spans)[-4:])
    pooled = ops.integer_average_pool(
        dense, window=replace(ops.Window.plain((1, 1)), strides=tuple(steps)), zeros=(0, 0)
    )
    rows, columns = (stride // step for stride, step in zip((1, 1, *strides)[-3:-1], steps, strict=True))
    return pooled[:, ::rows, ::columns].reshape(op.shape)


_ON_U55 = _ON_U85.stricter(_why_illegal_on_u55, "an Ethos-U55 or U65")


def _resize_int16(op: Value) -> Value | None:
    (x,), samplings = op.operands, samplings_of(op.operands[0], **op.attrs)
    if samplings is None or x.dtype != I16:
        return None
    whole = partial(native.tosa_resize, samplings=samplings, is_linear=False)
    return on_image(x, op.attrs["axes"], op.static_shape, lambda image, sizes: whole(image, sizes=sizes))


_ON_U85.rule(ops.resize_nearest)(_resize_int16)
_ON_U85.rule(ops.gather, first=True)(partial(without_gather, keeps_irregular=True))
_ON_U55.rule(ops.gather, first=True)(partial(without_gather, keeps_irregular=False))


@_ON_U55.rule(ops.resize, ops.resize_nearest, first=True)
def _resize_by_parts(op: Value) -> Value | None:
    samplings = samplings_of(op.operands[0], **op.attrs)
    if op.prim is ops.resize_nearest and samplings in _ENLARGEMENTS_OF_U55:
        return _resize_int16(op)
    assert op.prim.decompose
    return op.prim.decompose(*op.operands, **op.attrs)


@_ON_U55.rule(ops.shift_right)
def _shift_by_rounding(op: Value) -> Value | None:
    """Takes half a step off first. Each sign is shifted apart, so that this can't overflow."""
    if op.dtype == U32 or op.dtype.itemsize != 4:
        return None
    x, amount = op.operands
    is_shifted = ops.minimum(amount, 1)
    half = is_shifted << (amount - is_shifted)
    parts = ops.maximum(x, 0) - half, ops.minimum(x, 0) + half
    return ops.rounding_shift(parts[0], amount) + ops.rounding_shift(parts[1], amount) - is_shifted


@_ON_U55.rule(ops.and_)
def _low_bits_by_shifts(op: Value) -> Value | None:
    x, mask = op.operands
    number = uniform_value(mask)
    if op.dtype != I32 or number is None or number < 0 or (bits := int(number).bit_length()) != int(number).bit_count():
        return None
    return x - ((x >> bits) << bits)


@_ON_U55.rule(ops.flip_sign)
def _flip_by_adding(op: Value) -> Value | None:
    if op.dtype.itemsize != 2:
        return None
    bits = ops.as_signed(op.operands[0]).astype(I32)
    return ops.bitcast(saturated(bits - 2**15 - ops.clip(bits, -1, 0) * 2**16, I16), dtype=op.dtype)


@_ON_U55.rule(ops.not_)
def _not_by_subtraction(op: Value) -> Value | None:
    return -1 - op.operands[0] if op.dtype == I32 else None


@_ON_U55.rule(ops.reverse)
def _reverse_as_width(op: Value) -> Value | None:
    (x,), (axis, *others) = op.operands, op.attrs["axes"]
    if others or is_float(x.dtype):
        return None
    if x.dtype.itemsize > 2:
        return ops.concat(
            *(ops.along(x, axis, slice(n, n + 1)) for n in reversed(range(x.static_shape[axis]))), axis=axis
        )
    return ops.reverse(ops.around_axis(x, axis), axes=[1]).reshape(op.shape)


@_ON_U55.rule(native.tosa_argmax)
def _argmax_over_channels(op: Value) -> Value | None:
    (x,), axis = op.operands, op.attrs["axis"]
    if x.dtype != I8 or x.static_shape[axis] > _MOST_CLASSES:
        return None
    return native.tosa_argmax(ops.move_axis(x, axis, -1).reshape((1, -1, x.shape[axis])), axis=2).reshape(op.shape)


@dataclass(frozen=True)
class Chip:
    name: str

    @property
    def is_u55(self) -> bool:
        """True for a U55 or a U65, which run the same operators."""
        return "u85" not in self.name

    @property
    def multiply_adds_per_cycle(self) -> int:
        return int(self.name.rpartition("-")[2])

    @property
    def legality(self) -> Legality:
        return _ON_U55 if self.is_u55 else _ON_U85
