"""Imports matrix products, convolutions and triangular systems."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from converters.importers.builders.windows import PaddedWindow
from converters.importers.mlir.walker import MlirNode
from converters.importers.stablehlo.ops.movement import Ints, pads_of
from converters.importers.stablehlo.ops.table import stablehlo_op
from converters.ir import Array, DType, Value, ops
from converters.ir.symbols import Dim, guard_number, is_symbolic, product_of
from converters.ir.types import BOOL, I32, is_float, is_integer


def _factors(a: Value, b: Value, result: DType) -> tuple[Value, Value]:
    """Converts both factors to the accumulator's type. Bytes stay bytes, since their products accumulate in int32."""
    if ops.is_byte(a.dtype) and ops.is_byte(b.dtype) and is_integer(result) and result.itemsize <= 4:
        return a, b
    working = I32 if result == BOOL else result
    if is_float(a.dtype) and is_float(result):
        working = max(a.dtype, result, key=lambda dtype: dtype.itemsize)
    return a.astype(working), b.astype(working)


@stablehlo_op("dot_general")
def dot_general(
    a: Value,
    b: Value,
    *,
    dot_dimension_numbers: Mapping[str, Ints],
    precision_config: Any = None,
    algorithm: Any = None,
    node: MlirNode,
) -> Value:
    def turned(x: Value, side: str) -> tuple[list[int], list[int], list[int]]:
        batch, summed = (
            list(dot_dimension_numbers.get(f"{side}_{r}_dimensions", [])) for r in ("batching", "contracting")
        )
        return batch, [axis for axis in range(x.rank) if axis not in (*batch, *summed)], summed

    def size(x: Value, axes: Ints) -> Dim:
        return product_of(x.shape[axis] for axis in axes)

    a, b = _factors(a, b, node.dtype)
    (a_batch, rows, a_summed), (b_batch, columns, b_summed) = turned(a, "lhs"), turned(b, "rhs")
    batch, depth = [a.shape[axis] for axis in a_batch], size(a, a_summed)
    # If one matrix serves all rows, their axes can stay apart, which saves a reshape on each side.
    outer = [*batch, size(a, rows)] if batch or not rows else [a.shape[axis] for axis in rows]
    left = ops.reshape(a.transpose([*a_batch, *rows, *a_summed]), shape=(*outer, depth))
    right = ops.reshape(b.transpose([*b_batch, *b_summed, *columns]), shape=(*batch, depth, size(b, columns)))
    shape = (*batch, *(a.shape[axis] for axis in rows), *(b.shape[axis] for axis in columns))
    return ops.reshape(ops.matmul(left, right), shape=shape).astype(node.dtype)


def _orders(dimension_numbers: str) -> list[list[int]]:
    """Returns the transposes to the core IR's layout for the input, the kernel and the output."""
    layouts = [text.replace(" ", "").split(",") for text in re.findall(r"\[([^]]*)\]", dimension_numbers)]
    space = [str(axis) for axis in range(len(layouts[0]) - 2)]
    ends = zip(layouts, (("b", "f"), ("o", "i"), ("b", "f")), strict=True)
    return [[layout.index(name) for name in (first, *space, last)] for layout, (first, last) in ends]


@stablehlo_op("convolution", "dynamic_conv")
def convolution(
    x: Value,
    kernel: Value,
    padding_operand: Value | None = None,
    *,
    dimension_numbers: str,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    window_strides: Ints | None = None,
    padding: Array | None = None,
    lhs_dilation: Ints | None = None,
    rhs_dilation: Ints | None = None,
    window_reversal: Sequence[bool] | None = None,
    precision_config: Any = None,
    node: MlirNode,
) -> Value:
    if 0 in (*(node.type.shape or ()), kernel.size):
        return ops.full(node.shape, 0, node.dtype)
    input_order, kernel_order, output_order = _orders(dimension_numbers)
    x, kernel = _factors(x.transpose(input_order), kernel.transpose(kernel_order), node.dtype)
    kernel = ops.reverse(kernel, axes=[axis + 1 for axis, flips in enumerate(window_reversal or ()) if flips])
    if batch_group_count > 1:  # Each part of the batch meets its own filters, as a group of channels would.
        parts = ops.move_axis(x.reshape((batch_group_count, -1, *x.shape[1:])), 0, -2)
        x = parts.reshape((*parts.shape[:-2], -1))
    groups, rank = feature_group_count * batch_group_count, x.rank - 2
    strides, spread, dilations = (tuple(given or (1,) * rank) for given in (window_strides, lhs_dilation, rhs_dilation))
    pads = pads_of(padding if padding_operand is None else padding_operand, rank)
    bias = ops.full(kernel.shape[:1], 0, I32 if ops.is_byte(x.dtype) else x.dtype)
    sizes = tuple(map(guard_number, kernel.shape[1:-1]))
    if rank == 0:
        x, kernel = (v.reshape((v.shape[0], 1, v.shape[1])) for v in (x, kernel))
        result = ops.conv(x, kernel, bias, window=ops.Window.plain((1,)), groups=groups).reshape((x.shape[0], -1))
    elif max(spread) > 1 and max(strides) == 1 and x.size != 0 and not is_symbolic(pads):
        window = PaddedWindow.of(ops.Window(sizes, spread, dilations, ((0, 0),) * rank), pads).window
        window = replace(window, pads=tuple(ops.transposed_pads(window)))
        result = ops.conv_transpose(x, ops.reverse(kernel, axes=range(1, rank + 1)), bias, window=window, groups=groups)
    else:
        x, zeros = ops.spread(x, (1, *spread, 1), 0), ((0, 0),) * rank
        if any(isinstance(amount, int) and amount < 0 for pair in pads for amount in pair):
            x, pads = ops.pad_or_crop(x, [(0, 0), *pads, (0, 0)], 0), zeros
        sliding = PaddedWindow.of(ops.Window(sizes, strides, dilations, zeros), pads)
        result = ops.conv(sliding.padded(x, 0), kernel, bias, window=sliding.window, groups=groups)
    return result.astype(node.dtype).transpose(ops.inverse(output_order))


@stablehlo_op("triangular_solve")
def triangular_solve(
    a: Value, b: Value, *, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str
) -> Value:
    """Solves by substitution, unrolled row by row."""

    def solve(a: Value, b: Value) -> Value:
        solved: dict[int, Value] = {}
        for row in sorted(range(a.shape[-1]), reverse=not lower):
            here = slice(row, row + 1)
            solved[row] = b[..., here, :] if unit_diagonal else b[..., here, :] / a[..., here, here]
            b = b - a[..., here] * solved[row]
        return ops.concat(*(solved[row] for row in sorted(solved)), axis=b.rank - 2)

    if (transpose_a != "NO_TRANSPOSE") == left_side:
        a, lower = ops.move_axis(a, -1, -2), not lower
    if left_side:
        return ops.in_float32(solve, a, b)
    return ops.move_axis(ops.in_float32(solve, a, ops.move_axis(b, -1, -2)), -1, -2)
