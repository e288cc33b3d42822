"""Matrix products and convolutions.

On 8-bit operands they subtract a zero point from each (`zeros`) and accumulate in int32. A convolution of int16 with
int8 weights accumulates in int64.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from converters.ir.builder import AnyPrimitive, primitive, uniform_value
from converters.ir.graph import Value
from converters.ir.ops.movement import Ints, broadcast_to, common_shape, full, pad_or_crop, reverse, spread
from converters.ir.ops.reductions import sum_
from converters.ir.ops.windows import Window
from converters.ir.symbols import (
    Dim,
    guard_equal,
    guard_greater,
    guard_same_shape,
    product_of,
)
from converters.ir.types import F16, F32, F64, I8, I16, I32, I64, Array, DType, TensorType, is_integer, require


def is_byte(dtype: DType) -> bool:
    return is_integer(dtype) and dtype.itemsize == 1


def is_product_of_bytes(op: Value) -> bool:
    return op.prim in (conv, matmul) and is_byte(op.operands[0].dtype)


def is_wide_convolution(op: Value) -> bool:
    return op.prim in (conv, conv_transpose) and (op.operands[0].dtype, op.operands[1].dtype) == (I16, I8)


def is_integer_product(op: Value) -> bool:
    """True if the op is a convolution or matmul of 8-bit or 16×8-bit integers."""
    is_transposed = op.prim is conv_transpose and is_byte(op.operands[0].dtype)
    return is_product_of_bytes(op) or is_transposed or is_wide_convolution(op)


def multiply_adds(op: Value) -> Dim | None:
    """Returns the op's number of multiply-adds, or None unless it is a convolution or a matrix product."""
    if op.prim is matmul or op.prim.name in ("project", "project_by_expert"):
        return op.size * op.operands[0].shape[-1]
    return op.size * product_of(op.operands[1].shape[1:]) if op.prim in (conv, conv_transpose) else None


def _accumulator(a: Value, b: Value, zeros: Ints) -> DType:
    if is_byte(a.dtype) and is_byte(b.dtype):
        return I32
    require(a.dtype == b.dtype, f"operand types differ: {a.dtype} and {b.dtype}")
    require(not any(zeros), f"{a.dtype} operands have no zero points")
    return a.dtype


def _widened(x: Array, zero: int) -> Array:
    """Widens an operand for NumPy. Float64 holds sums of 8-bit products exactly, and has a fast matmul."""
    if is_byte(x.dtype):
        return np.asarray(x.astype(F64) - zero)
    return x.astype(F32) if x.dtype == F16 else x


def centered(x: Value, zero: int) -> Value:
    return x.astype(I32) - zero if is_byte(x.dtype) else x


@primitive(lambda a, b, zeros: _widened(a, zeros[0]) @ _widened(b, zeros[1]))
def matmul(a: Value, b: Value, *, zeros: Ints = (0, 0)) -> TensorType:
    """Multiplies [*batch, m, k] by [*batch, k, n], or by one [k, n] matrix for the whole batch."""
    fits = min(a.rank, b.rank) >= 2 and guard_equal(a.shape[-1], b.shape[-2])
    fits = fits and (b.rank == 2 or guard_same_shape(a.shape[:-2], b.shape[:-2]))
    require(fits, f"can't multiply matrices {list(a.shape)} and {list(b.shape)}")
    return TensorType(_accumulator(a, b, zeros), (*a.shape[:-1], b.shape[-1]))


@matmul.decomposition
def _matmul_by_products(a: Value, b: Value, *, zeros: Ints) -> Value:
    rows = centered(a, zeros[0]).reshape((*a.shape, 1))
    columns = centered(b, zeros[1]).reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    return sum_(rows * columns, [a.rank - 1]).reshape((*a.shape[:-1], b.shape[-1]))


def batched_matmul(a: Value, b: Value, zeros: Ints = (0, 0)) -> Value:
    """Multiplies as NumPy's `matmul` does: vectors are promoted, and batch axes broadcast."""
    require(a.rank and b.rank, "can't multiply a scalar as a matrix")
    left, right = (
        a.reshape((1, *a.shape)) if a.rank == 1 else a,
        b.reshape((*b.shape, 1)) if b.rank == 1 else b,
    )
    batch = common_shape(left.shape[:-2], right.shape[:-2])
    if all(size == 1 for size in right.shape[:-2]):
        right = right.reshape(right.shape[-2:])
    else:
        right = broadcast_to(right, (*batch, *right.shape[-2:]))
    product = matmul(broadcast_to(left, (*batch, *left.shape[-2:])), right, zeros=zeros)
    return product.reshape((*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ())))


def _conv(x: Array, weight: Array, bias: Array, window: Window, groups: int, zeros: Ints) -> ArrayLike:
    padded = np.pad(_widened(x, zeros[0]), window.tensor_pads)
    filters = _widened(weight, zeros[1]).reshape(groups, len(weight) // groups, -1, weight.shape[-1])
    total = np.zeros((), padded.dtype)
    for index, tap in enumerate(window.taps(padded)):
        rows = tap.reshape(-1, groups, weight.shape[-1]).swapaxes(0, 1)
        total = total + rows @ np.ascontiguousarray(filters[:, :, index].swapaxes(1, 2))
    result: Array = total.swapaxes(0, 1).reshape(*tap.shape[:-1], -1) + bias
    return result


def _conv_dtype(x: Value, weight: Value, bias: Value, window: Window, groups: int, zeros: Ints) -> DType:
    require(x.rank == weight.rank == window.rank + 2, "the input, the weights and the kernel differ in rank")
    has_kernel = guard_same_shape(weight.shape[1:-1], window.sizes)
    require(has_kernel, f"the weights do not have the kernel's shape {list(window.sizes)}")
    fits = groups > 0 and x.shape[-1] == weight.shape[-1] * groups and weight.shape[0] % groups == 0
    filters = f"{weight.shape[0]} filters of {weight.shape[-1]} channels"
    require(fits, f"an input of {x.shape[-1]} channels does not fit {filters} in {groups} group(s)")
    dtype = I64 if (x.dtype, weight.dtype) == (I16, I8) and not any(zeros) else _accumulator(x, weight, zeros)
    require(bias.type == TensorType(dtype, weight.shape[:1]), f"a bias of {bias.type} does not fit {filters}")
    return dtype


@primitive(_conv)
def conv(x: Value, weight: Value, bias: Value, *, window: Window, groups: int, zeros: Ints = (0, 0)) -> TensorType:
    """Computes a convolution, with weights of shape [output channels, *kernel, input channels of one group]."""
    dtype = _conv_dtype(x, weight, bias, window, groups, zeros)
    return TensorType(dtype, (x.shape[0], *window.output_space(x.shape[1:-1]), weight.shape[0]))


@primitive()
def conv_transpose(
    x: Value, weight: Value, bias: Value, *, window: Window, groups: int, zeros: Ints = (0, 0)
) -> TensorType:
    """Computes a transposed convolution. Positive pads crop the output, and negative ones extend it."""
    dtype = _conv_dtype(x, weight, bias, window, groups, zeros)
    axes = zip(x.shape[1:-1], window.strides, window.extents, window.pads, strict=True)
    space = [(size - 1) * stride + extent - sum(pair) for size, stride, extent, pair in axes]
    require(all(guard_greater(size, 0) for size in space), "the pads leave no output")
    return TensorType(dtype, (x.shape[0], *space, weight.shape[0]))


def transposed_pads(window: Window) -> list[tuple[int, int]]:
    """Returns the padding of the plain convolution that is equivalent to a transposed one."""
    return [(n - 1 - before, n - 1 - after) for n, (before, after) in zip(window.extents, window.pads, strict=True)]


@conv_transpose.decomposition
def _conv_of_spread_input(x: Value, weight: Value, bias: Value, *, window: Window, groups: int, zeros: Ints) -> Value:
    x = spread(x, (1, *window.strides, 1), zeros[0])
    x = pad_or_crop(x, [(0, 0), *transposed_pads(window), (0, 0)], zeros[0])
    flipped = reverse(weight, axes=range(1, weight.rank - 1))
    dense = replace(window.unpadded(), strides=(1,) * window.rank)
    return conv(x, flipped, bias, window=dense, groups=groups, zeros=zeros)


def _with_zero_points(
    product: Callable[..., Value], x: Value, weight: Value, a: Value, b: Value, ones: Sequence[Value], *bias: Value
) -> Value:
    """Computes Σ (x − a)(w − b) for zero points that vary, or are known only at run time.

    The product is bilinear, so such a zero point comes out as a multiple of a product with ones.
    """
    known = uniform_value(a), uniform_value(b)
    inner = [int(zero or 0) for zero in known]
    total = product(x, weight, inner, *bias)
    if known[0] is None:
        total -= a.astype(I32) * product(ones[0], weight, (0, inner[1]))
    if known[1] is None:
        sums = product(x, ones[1], (inner[0], 0))
        if known[0] is None:
            sums -= a.astype(I32) * product(*ones, (0, 0))
        total -= b.astype(I32) * sums
    return total


def integer_matmul(x: Value, weight: Value, x_zero: Value, weight_zero: Value) -> Value:
    """Multiplies 8-bit matrices, with up to one zero point per row of `x` and one per column of `weight`."""
    ones = full((1, x.shape[-1]), 1, I8), full((x.shape[-1], 1), 1, I8)
    return _with_zero_points(batched_matmul, x, weight, x_zero, weight_zero, ones)


def integer_conv(
    prim: AnyPrimitive,
    x: Value,
    weight: Value,
    bias: Value,
    x_zero: Value,
    weight_zero: Value,
    *,
    window: Window,
    groups: int,
    **_: Ints,
) -> Value:
    def product(image: Value, filters: Value, zeros: Ints, added: Value | None = None) -> Value:
        added = full(filters.shape[:1], 0, I32) if added is None else added
        return prim(image, filters, added, window=window, groups=groups, zeros=zeros)

    ones = full((1, *x.shape[1:]), 1, I8), full((1 if groups == 1 else weight.shape[0], *weight.shape[1:]), 1, I8)
    return _with_zero_points(product, x, weight, x_zero, weight_zero, ones, bias)
