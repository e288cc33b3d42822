"""Functions that no target has, written in ones that all have. The formulas stay accurate near zero."""

import math
from collections.abc import Callable

import numpy as np

from converters.importers.onnx.registry import onnx_op
from converters.ir import Value, ops


def _formula(name: str) -> Callable[[Callable[[Value], Value]], Callable[[Value], Value]]:
    def register(formula: Callable[[Value], Value]) -> Callable[[Value], Value]:
        onnx_op(name)(lambda x: ops.in_float32(formula, x))
        return formula

    return register


def _with_sign_of(x: Value, magnitude: Value) -> Value:
    return ops.select(x < 0, -magnitude, magnitude)


@_formula("Tan")
def tan(x: Value) -> Value:
    return ops.sin(x) / ops.cos(x)


@_formula("Atan")
def atan(x: Value) -> Value:
    """Identities bring the argument within tan(π/8), where the Taylor series converges quickly."""
    size = abs(x)
    unit = ops.select(size > 1, 1 / size, size)
    is_far = unit > math.tan(math.pi / 8)
    small = ops.select(is_far, (unit - 1) / (unit + 1), unit)
    terms = 20 if x.dtype == np.float64 else 9
    angle = small * ops.polynomial(small * small, [(-1) ** n / (2 * n + 1) for n in range(terms)])
    angle = ops.select(is_far, angle + math.pi / 4, angle)
    return _with_sign_of(x, ops.select(size > 1, math.pi / 2 - angle, angle))


@_formula("Asin")
def asin(x: Value) -> Value:
    return atan(x * ops.rsqrt((1 - x) * (1 + x)))


@_formula("Acos")
def acos(x: Value) -> Value:
    return 2 * atan(ops.sqrt((1 - x) / (1 + x)))


@_formula("Sinh")
def sinh(x: Value) -> Value:
    return ops.select(abs(x) < 1, (ops.expm1(x) - ops.expm1(-x)) * 0.5, cosh(x) * ops.tanh(x))


@_formula("Cosh")
def cosh(x: Value) -> Value:
    return ops.exp(x - math.log(2)) + ops.exp(-x - math.log(2))


@_formula("Asinh")
def asinh(x: Value) -> Value:
    size = abs(x)
    moderate = ops.log1p(size + size * size / (1 + ops.sqrt(1 + size * size)))
    return _with_sign_of(x, ops.select(size > 1e9, ops.log(size) + math.log(2), moderate))


@_formula("Acosh")
def acosh(x: Value) -> Value:
    moderate = ops.log1p(x - 1 + ops.sqrt(x - 1) * ops.sqrt(x + 1))
    return ops.select(x > 1e9, ops.log(x) + math.log(2), moderate)


@_formula("Atanh")
def atanh(x: Value) -> Value:
    return (ops.log1p(x) - ops.log1p(-x)) * 0.5
