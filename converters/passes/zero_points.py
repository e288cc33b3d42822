"""Takes the zero points out of 8-bit products, for engines that multiply bytes as they are.

Σ (x − a)(w − b) = Σ xw − a Σ w − b Σ x + n a b. With constant weights and b = 0, that only changes the bias.
"""

from collections.abc import Sequence

from converters.ir import DType, Value, constant, ops
from converters.ir.symbols import product_of
from converters.ir.types import I8, I32


def sum_of_bytes(x: Value, axes: Sequence[int]) -> Value:
    """Sums bytes in int32. Constants are summed directly, since folding a conversion would copy the weights."""
    if x.is_constant:
        return constant(x.array.sum(tuple(axes), I32, keepdims=True))
    return ops.sum_(x.astype(I32), axes)


def with_sign(x: Value, zero: int, dtype: DType) -> tuple[Value, int]:
    """Converts bytes and their zero point between int8 and uint8, and keeps their difference."""
    if x.dtype == dtype:
        return x, zero
    return ops.flip_sign(x), zero + (-128 if dtype == I8 else 128)


def with_signed_operands(op: Value) -> Value | None:
    x, weight, *bias = op.operands
    if not ops.is_byte(x.dtype) or x.dtype == weight.dtype == I8:
        return None
    (x, a), (weight, b) = (with_sign(v, zero, I8) for v, zero in zip((x, weight), op.attrs["zeros"], strict=True))
    return op.with_operands(x, weight, *bias, zeros=(a, b))


def matmul_without_zero_points(op: Value) -> Value | None:
    (x, weight), (a, b) = op.operands, op.attrs["zeros"]
    if a == b == 0:
        return None
    total = ops.matmul(x, weight)
    if a:
        total -= a * (sum_of_bytes(weight, [weight.rank - 2]) - b * x.shape[-1])
    return total - b * sum_of_bytes(x, [x.rank - 1]) if b else total


def conv_without_zero_points(op: Value) -> Value | None:
    x, weight, bias = op.operands
    a, b = map(int, op.attrs["zeros"])
    if a == b == 0:
        return None
    window, groups = op.attrs["window"], op.attrs["groups"]
    if a:
        x, window = ops.pad_for(x, window, a), window.unpadded()
        bias -= a * (sum_of_bytes(weight, range(1, weight.rank)) - b * product_of(weight.shape[1:])).reshape((-1,))
    total = ops.conv(x, weight, bias, window=window, groups=groups)
    if not b:
        return total
    ones = ops.full((groups, *weight.shape[1:]), 1, weight.dtype)
    sums = ops.conv(x, ones, ops.full((groups,), 0, I32), window=window, groups=groups)
    return (total.reshape((sums.size, -1)) - b * sums.reshape((-1, 1))).reshape(op.shape)
