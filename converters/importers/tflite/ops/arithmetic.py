"""Imports elementwise arithmetic, comparisons and conversions."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from converters.formats.tflite.tensors import Grid
from converters.importers.operands import floor_divide, floor_remainder, on_sizes
from converters.importers.tflite.fixed_point import rounding_shift
from converters.importers.tflite.grids import centered, dequantized, quantized, saturated, scaled
from converters.importers.tflite.node import Node, any_op, quantized_op, real_op
from converters.importers.tflite.ops.common import activated
from converters.ir import Value, constant, ops
from converters.ir.types import I8, I16, I32, U8, is_float, require

Refinement = Callable[[Value, Grid, int, float], Value]

_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "EQUAL": ops.equal,
    "NOT_EQUAL": lambda a, b: ~ops.equal(a, b),
    "GREATER": ops.greater,
    "GREATER_EQUAL": ops.greater_equal,
    "LESS": lambda a, b: a < b,
    "LESS_EQUAL": lambda a, b: a <= b,
}
_UNARY: dict[str, Callable[[Value], Value]] = {
    **{prim.name.upper(): prim for prim in (ops.abs_, ops.ceil, ops.cos, ops.exp, ops.floor, ops.log)},
    **{prim.name.upper(): prim for prim in (ops.rsqrt, ops.sin, ops.sqrt)},
    "LOGICAL_NOT": ops.not_,
    "ROUND": ops.round_even,
    "SIGN": ops.sign,
    "SQUARE": lambda x: x * x,
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    **_COMPARISONS,
    "ATAN2": ops.atan2,
    "BITWISE_XOR": ops.xor,
    "LOGICAL_AND": ops.and_,
    "LOGICAL_OR": ops.or_,
    "POW": lambda a, b: ops.power(a, b) if is_float(a.dtype) else ops.integer_power(a, b),
    "RIGHT_SHIFT": lambda a, b: a >> ops.clip(b, 0, ops.width_of(a.dtype) - 1),
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) * (a - b),
    "STABLEHLO_ADD": ops.add,
    "STABLEHLO_MULTIPLY": ops.multiply,
}
_WITH_ACTIVATION = {"ADD": ops.add, "SUB": ops.subtract, "MUL": ops.multiply, "DIV": ops.divide}


@real_op(*_UNARY)
def unary(x: Value, *, node: Node) -> Value:
    return _UNARY[node.name](x)


@real_op(*_BINARY)
def binary(a: Value, b: Value, *, node: Node) -> Value:
    return _BINARY[node.name](a, b)


@real_op(*_WITH_ACTIVATION)
def activated_binary(
    a: Value, b: Value, *, fused_activation_function: int = 0, pot_scale_int16: bool = True, node: Node
) -> Value:
    return activated(_WITH_ACTIVATION[node.name](a, b), fused_activation_function)


@real_op("ADD_N")
def add_n(first: Value, *others: Value) -> Value:
    return reduce(ops.add, others, first)


@any_op("MAXIMUM", "MINIMUM", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM")
def extreme(a: Value, b: Value, *, node: Node) -> Value:
    return ops.maximum(a, b) if node.name.endswith("MAXIMUM") else ops.minimum(a, b)


@any_op("NEG")
def negate(x: Value) -> Value:
    """Ignores the scale, as LiteRT's kernel does. So do FLOOR_MOD and FLOOR_DIV."""
    return -x


@any_op("FLOOR_MOD")
def floor_mod(a: Value, b: Value) -> Value:
    if (sizes := on_sizes(floor_remainder, a, b)) is not None:
        return sizes
    rest = ops.remainder(a, b)
    return ops.select(~ops.equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


@any_op("FLOOR_DIV")
def floor_div(a: Value, b: Value) -> Value:
    if is_float(a.dtype):
        return ops.floor(a / b)
    if (sizes := on_sizes(floor_divide, a, b)) is not None:
        return sizes
    rounds_up = ~ops.equal(ops.remainder(a, b), 0) & ((a < 0) ^ (b < 0))
    return a / b - rounds_up.astype(a.dtype)


@any_op("CAST")
def cast(x: Value, *, in_data_type: int = 0, out_data_type: int = 0, node: Node) -> Value:
    return x.astype(node.stated.dtype)


@any_op("BITCAST")
def bitcast(x: Value, *, node: Node) -> Value:
    return ops.bitcast(x, dtype=node.stated.dtype)


@any_op("DEQUANTIZE")
def dequantize(x: Value, *, node: Node) -> Value:
    return x.astype(node.stated.dtype) if is_float(x.dtype) else dequantized(x, node.grid())


@any_op("QUANTIZE")
def quantize(x: Value, *, node: Node) -> Value:
    if is_float(x.dtype):
        return quantized(x, node.output)
    given, wanted = node.grid().as_signed(), node.output.as_signed()
    x = ops.flip_sign(x) if x.dtype == U8 else x
    if (given.dtype, given.scale, given.zero) != (wanted.dtype, wanted.scale, wanted.zero):
        x = scaled(x, given.scale / wanted.scale, given.zero, wanted)
    return ops.flip_sign(x) if node.stated.dtype == U8 else x


@real_op("FAKE_QUANT")
def fake_quant(x: Value, *, min: float = 0, max: float = 0, num_bits: int = 0) -> Value:
    require(min < max and 2 <= num_bits <= 16, "its range or its number of bits is invalid")
    last = 2**num_bits - 1
    scale = (np.float32(max) - np.float32(min)) / last
    zero = np.clip(np.floor(-np.float32(min) / scale + 0.5), 0, last)
    low, high = float(-zero * scale), float((last - zero) * scale)
    return ops.round_half_away((ops.clip(x, low, high) - low) * float(1 / scale)) * float(scale) + low


def _finer(x: Value, grid: Grid, bits: int, ratio: float) -> Value:
    """Returns (x − zero) × 2^bits × ratio. Only a ratio of 1/2 needs no rounding, and can go into the first rescale."""
    if ratio == 0.5:
        return scaled(x, 2.0 ** (bits - 1), grid.zero)
    if x.dtype == I16:  # TOSA's rescale can't shift all 16 bits that far.
        return scaled(centered(x, grid) * (1 << bits), ratio)
    return scaled(scaled(x, 2.0**bits, grid.zero), ratio)


def _finer_at_once(x: Value, grid: Grid, bits: int, ratio: float) -> Value:
    """Computes `_finer` with one rescale. The last bit may differ."""
    return scaled(x, 2.0**bits * ratio, grid.zero)


def _on_a_common_grid(
    a: Value, b: Value, node: Node, bits: int, finer: Refinement = _finer
) -> tuple[Value, Value, float]:
    """Rescales both operands to one scale. Returns them, and that scale."""
    grids = node.grid(0), node.grid(1)
    coarse = 2 * max(grid.scale for grid in grids)
    a, b = (finer(x, grid, bits, grid.scale / coarse) for x, grid in zip((a, b), grids, strict=True))
    return a, b, coarse / 2**bits


def _sum_on_a_common_grid(a: Value, b: Value, node: Node, finer: Refinement) -> Value:
    # Operands of one scale lose nothing with fewer bits, and only so does an Ethos-U55 add them in one operation.
    is_alike = finer is _finer_at_once and node.grid(0).scale == node.grid(1).scale
    a, b, step = _on_a_common_grid(a, b, node, 15 if a.dtype == I16 or is_alike else 20, finer)
    return scaled(_WITH_ACTIVATION[node.name](a, b), step / node.output.scale, onto=node.output)


# An NPU folds one rescale of each operand into an operation, but not two. Often one is exact for every pair of bytes.
_REFINEMENTS = _finer, _finer_at_once


def _largest_difference(exact: Callable[..., Value], quick: Callable[..., Value]) -> int:
    left, right = (constant(x, I8) for x in np.mgrid[-128:128, -128:128])
    return int(np.abs(exact(left, right).array.astype(I32) - quick(left, right).array).max())


def _power_of_two(scale: float) -> int | None:
    exponent = math.log2(scale)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


@quantized_op("ADD", "SUB")
def integer_sum(
    a: Value, b: Value, *, fused_activation_function: int = 0, pot_scale_int16: bool = True, node: Node
) -> Value:
    combine, output = _WITH_ACTIVATION[node.name], node.output
    powers = [_power_of_two(grid.scale) for grid in (node.grid(0), node.grid(1), output)]
    if a.dtype == I16 and pot_scale_int16 and None not in powers:
        first, second, last = (power or 0 for power in powers)
        require(max(first, second) <= last, "its output scale is smaller than an input's scale")
        terms = rounding_shift(a.astype(I32), last - first), rounding_shift(b.astype(I32), last - second)
        return activated(saturated(combine(*terms), output), fused_activation_function, output)
    a, b = node.as_stored(a, b), node.as_stored(b, a)
    exact, quick = (partial(_sum_on_a_common_grid, node=node, finer=finer) for finer in _REFINEMENTS)
    is_alike = not _largest_difference(exact, quick) if a.dtype == I8 else node.grid(0).scale == node.grid(1).scale
    total = quick(a, b) if is_alike else node.with_quick_form(exact(a, b), quick, a, b)
    return activated(total, fused_activation_function, output)


@quantized_op("MUL")
def integer_product(a: Value, b: Value, *, fused_activation_function: int = 0, node: Node) -> Value:
    ratio = node.grid(0).scale * node.grid(1).scale / node.output.scale
    a, b = node.as_stored(a, b), node.as_stored(b, a)
    result = scaled(centered(a, node.grid(0)) * centered(b, node.grid(1)), ratio, onto=node.output)
    return activated(result, fused_activation_function, node.output)


@quantized_op("SQUARED_DIFFERENCE")
def integer_squared_difference(a: Value, b: Value, *, node: Node) -> Value:
    def formula(a: Value, b: Value, finer: Refinement) -> Value:
        a, b, step = _on_a_common_grid(a, b, node, 7 if a.dtype == I8 else 0, finer)
        return scaled((a - b) * (a - b), step * step / node.output.scale, onto=node.output)

    a, b, exact, quick = node.as_stored(a, b), node.as_stored(b, a), *(partial(formula, finer=x) for x in _REFINEMENTS)
    if a.dtype != I8 or (difference := _largest_difference(exact, quick)) > 1:
        return exact(a, b)
    return node.with_quick_form(exact(a, b), quick, a, b) if difference else quick(a, b)


@quantized_op(*_COMPARISONS)
def integer_comparison(a: Value, b: Value, *, node: Node) -> Value:
    """Compares both sides as real numbers with 8 fraction bits. LiteRT orders int16 by the stored integers alone."""
    if a.dtype == I16 and node.name not in ("EQUAL", "NOT_EQUAL"):
        return _COMPARISONS[node.name](a, b)
    a, b = (_finer(x, grid, 8, grid.scale) for x, grid in ((a, node.grid(0)), (b, node.grid(1))))
    return _COMPARISONS[node.name](a, b)
