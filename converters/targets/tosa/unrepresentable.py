"""Explains a failed verification by values that TOSA can't hold or tell apart."""

from collections.abc import Mapping

import numpy as np

from converters.diagnostics import Diagnostic
from converters.ir import Array, Graph, Value, constant, ops
from converters.ir.types import F64, I32, I64, U64, converted, highest, lowest
from converters.passes.narrow_types import TO_32_BITS
from converters.targets.unrepresentable import blame_first

_MUST_NOT_WRAP = (ops.add, ops.subtract, ops.negate, ops.abs_, ops.reduce, ops.matmul)


def _why(op: Value, operands: list[Array], result: Array) -> str | None:
    if op.dtype in (I64, U64) and op.operands and not ops.is_wide_convolution(op):
        is_long_shift = op.prim in (ops.shift_left, ops.shift_right) and operands[1].max() >= 32
        if is_long_shift or converted(result, TO_32_BITS[op.dtype]) is None:
            return f"it needs more than 32 bits of {op.dtype}"
    if op.dtype == I32 and op.prim in _MUST_NOT_WRAP and op.operands[0].dtype == I32:
        real = op.with_operands(*(constant(x.astype(F64)) for x in operands)).array
        if real.min() < lowest(I32) or real.max() > highest(I32):
            return "its int32 result wraps around, which TOSA leaves unpredictable"
    if op.prim in (ops.sign_bit, ops.top_in_total_order) and (np.isnan(operands[0]) & np.signbit(operands[0])).any():
        return "it depends on the sign of a NaN, which TOSA can't see"
    return None


def first_unrepresentable(graph: Graph, inputs: Mapping[str, Array]) -> Diagnostic | None:
    """Blames the first op whose value TOSA can't represent. `graph` must still have its 64-bit types."""
    if not any(op.dtype in (I32, I64, U64) or op.prim is ops.sign_bit for op in graph.all_ops):
        return None
    return blame_first(graph, inputs, _why, "Avoid such values, or use another target.")
