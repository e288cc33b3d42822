"""Ops that stay whole until a target says that it can't take them. Each has one default decomposition."""

import math
from collections.abc import Sequence

from converters.ir.builder import constant, primitive
from converters.ir.graph import Value
from converters.ir.ops.elementwise import (
    FLOATS,
    INTEGERS,
    clip,
    elementwise_op,
    equal,
    erf,
    exp,
    in_float32,
    log,
    rsqrt,
    select,
    tanh,
)
from converters.ir.ops.movement import Ints
from converters.ir.ops.reductions import max_, mean, sum_
from converters.ir.symbols import (
    Dim,
)
from converters.ir.types import F64, TensorType, is_float, require

gelu = elementwise_op("gelu", None, FLOATS)
log1p = elementwise_op("log1p", None, FLOATS)
expm1 = elementwise_op("expm1", None, FLOATS)
wrap_index = elementwise_op("wrap_index", None, INTEGERS)
prelu = elementwise_op("prelu", None, FLOATS, 2)
prelu.decomposition(lambda x, slope: select(x < 0, slope * x, x))


@gelu.decomposition
def _gelu(x: Value, *, approximate: bool) -> Value:
    def formula(x: Value) -> Value:
        if approximate:
            return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))

    return in_float32(formula, x)


def _series_range(x: Value) -> float:
    """Returns the magnitude up to which three Taylor terms beat the direct formula, which cancels near zero."""
    return 1e-4 if x.dtype == F64 else 2e-2


def log1p_by_series(x: Value, series_range: float) -> Value:
    return select(abs(x) < series_range, x * (1 + x * (x / 3 - 0.5)), log(1 + x))


def expm1_by_series(x: Value, series_range: float) -> Value:
    return select(abs(x) < series_range, x * (1 + x * (x / 6 + 0.5)), exp(x) - 1)


@log1p.decomposition
def _log1p(x: Value) -> Value:
    return in_float32(lambda x: log1p_by_series(x, _series_range(x)), x)


@expm1.decomposition
def _expm1(x: Value) -> Value:
    return in_float32(lambda x: expm1_by_series(x, _series_range(x)), x)


@wrap_index.decomposition
def _wrap_index(index: Value, *, length: Dim) -> Value:
    """A negative index counts from the end."""
    return index + select(index < 0, constant(length, index.dtype), 0)


def _normalized_type(x: Value, axes: Ints) -> TensorType:
    require(is_float(x.dtype), f"a float input is needed, got {x.dtype}")
    require(all(0 <= axis < x.rank for axis in axes), f"axes {list(axes)} are out of range for rank {x.rank}")
    return x.type


@primitive()
def softmax(x: Value, *, axes: Ints) -> TensorType:
    return _normalized_type(x, axes)


@softmax.decomposition
def _softmax(x: Value, *, axes: Ints) -> Value:
    def formula(x: Value) -> Value:
        weights = exp(x - max_(x, axes))
        return weights / sum_(weights, axes)

    return in_float32(formula, x)


@primitive()
def layer_norm(x: Value, *, axes: Ints, epsilon: float) -> TensorType:
    """Normalizes to mean 0 and variance 1. Scale and bias are separate ops."""
    return _normalized_type(x, axes)


@layer_norm.decomposition
def _layer_norm(x: Value, *, axes: Ints, epsilon: float) -> Value:
    def formula(x: Value) -> Value:
        deviation = x - mean(x, axes=axes)
        return deviation * rsqrt(mean(deviation * deviation, axes=axes) + epsilon)

    return in_float32(formula, x)


@primitive()
def rms_norm(x: Value, *, axes: Ints, epsilon: float) -> TensorType:
    """Normalizes to a mean square of 1."""
    return _normalized_type(x, axes)


@rms_norm.decomposition
def _rms_norm(x: Value, *, axes: Ints, epsilon: float) -> Value:
    return in_float32(lambda x: x * rsqrt(mean(x * x, axes=axes) + epsilon), x)


# A minimax fit of erf(x) / x as a quotient of polynomials in x², within 2.5e-8 of it up to 4, where erf rounds to 1.
_ERF_ABOVE = [1.12837914, 0.193545295, 0.0531017797, 0.00388335525, 0.000284566374, 1.98678324e-06]
_ERF_BELOW = [1.0, 0.504857607, 0.115350099, 0.0152072729, 0.00118557431, 3.74202093e-05]


@erf.decomposition
def _erf_by_polynomials(x: Value) -> Value:
    def formula(x: Value) -> Value:
        near = clip(x, -4, 4)
        ratio = polynomial(near * near, _ERF_ABOVE) / polynomial(near * near, _ERF_BELOW)
        return clip(select(equal(near, x), near * ratio, near), -1, 1)  # Exactly ±1 far out, or GELU would leak.

    return in_float32(formula, x)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial by Horner's rule. Coefficients start at the constant term."""
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]
