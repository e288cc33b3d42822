"""Imports the trigonometric and hyperbolic functions that no target has."""

from collections.abc import Callable

from converters.importers.onnx.registry import onnx_op
from converters.ir import Value, ops


def _register(formula: Callable[[Value], Value]) -> None:
    onnx_op(formula.__name__.capitalize())(lambda x: ops.in_float32(formula, x))


for _formula in (ops.tan, ops.atan, ops.asin, ops.acos, ops.sinh, ops.cosh, ops.asinh, ops.acosh, ops.atanh):
    _register(_formula)
