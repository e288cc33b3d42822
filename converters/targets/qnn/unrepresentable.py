"""Explains a failed verification by values that the HTP can't hold."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from converters.diagnostics import Diagnostic
from converters.ir import Array, Graph, Value, constant, ops
from converters.ir.types import F64, I32, converted, highest, is_float, is_integer
from converters.targets.unrepresentable import blame_first

_WRAPPING = (ops.add, ops.subtract, ops.multiply, ops.shift_left)
_EXACT_IN_HALF = 2048


def _why(graph: Graph, op: Value, operands: list[Array], result: Array) -> str | None:
    if not result.size:
        return None
    given = [x for value, x in zip(op.operands, operands, strict=True) if not value.operands and not value.is_constant]
    delivered = [result] if graph.is_output(op) else []
    if any(is_float(x.dtype) and not np.isfinite(x).all() for x in (*given, *delivered)):
        return "it meets an infinity or a NaN, which the HTP does not have"
    if not is_integer(op.dtype):
        return None
    if any(is_integer(x.dtype) and converted(x, I32) is None for x in (*given, result)):
        return f"it needs more than the HTP's int32 for its {op.dtype}"
    if op.prim in _WRAPPING:
        a, b = (x.astype(F64) for x in operands)
        exact = a * 2**b if op.prim is ops.shift_left else op.with_operands(constant(a), constant(b)).array
        return "its integers wrap around, where the HTP's saturate" if np.abs(exact).max() > highest(I32) else None
    rounds = op.prim is ops.convert or (op.prim is ops.quantize and not op.operands[1].is_constant)
    if rounds and is_float(operands[0].dtype) and np.abs(result.astype(F64)).max() > _EXACT_IN_HALF:
        return f"it casts a float over {_EXACT_IN_HALF} to an integer, and float16 skips whole numbers from there on"
    return None


def first_unrepresentable(graph: Graph, inputs: Mapping[str, Array]) -> Diagnostic | None:
    with np.errstate(all="ignore"):
        return blame_first(graph, inputs, partial(_why, graph), "Avoid such values, or use backend=c.")
