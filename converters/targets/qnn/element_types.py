"""Converts a graph to the HTP's types: float32 (computed as float16), int32, bool and quantized tensors."""

from collections.abc import Mapping

import numpy as np

from converters.diagnostics import Code
from converters.ir import DType, Graph, Value, constant, ops, parameter
from converters.ir.builder import OPAQUE, building, credited_to
from converters.ir.rewrite import inline_region, rewrite_graph
from converters.ir.types import F16, F32, F64, I32, I64, U32, U64, is_float, is_integer, lowest
from converters.passes import PassContext
from converters.passes.narrow_types import narrow_types, without_half_rounding
from converters.passes.quantized_lowering.sink import keeps_values
from converters.targets.onnx.native_node import onnx_node
from converters.targets.qnn.integers import floor_remainder

_INSIDE = {F16: F32, F64: F32, I64: I32, U32: I32, U64: I32}
_AT_EDGES = {F64: F32, U64: U32}  # ONNX Runtime's QNN provider converts the others itself.
_STAYS_IN_RANGE = (ops.maximum, ops.minimum, ops.clamp, ops.select, ops.shift_right, ops.remainder, ops.concat, ops.pad)
_LEFT_NARROW = {
    *(ops.quantize, ops.dequantize, OPAQUE, ops.get_result, onnx_node),
    ops.resize,  # It takes no int32, and is decomposed later.
    *(ops.conv, ops.conv_transpose, ops.rescale, ops.integer_average_pool, ops.interpolated_table),  # To be refused.
}


def narrow_inside(graph: Graph, context: PassContext) -> Graph:
    """Computes in float32 and int32. Inputs and outputs keep their types where QNN can convert those.

    %1: i64 = add(%in0, 7)    →    %1: i64 = i64(add(i32(%in0), 7))
    """
    if graph.has_regions or not any(x.dtype in _INSIDE for x in (*graph.inputs.values(), *graph.ops)):
        return without_half_rounding(graph)
    outer = narrow_types(graph, context, _AT_EDGES, "QNN")
    inner = without_half_rounding(narrow_types(outer, found := PassContext(), _INSIDE, "QNN"))
    context.diagnostics += [one for one in found.diagnostics if one.code != Code.NARROWED_TYPE]
    inputs = {name: parameter(x.type) for name, x in outer.inputs.items()}
    with building():
        results = inline_region(inner, [x.astype(_INSIDE.get(x.dtype, x.dtype)) for x in inputs.values()])
        outputs = {
            name: _converted(x, old.dtype) for (name, old), x in zip(outer.outputs.items(), results, strict=True)
        }
    return Graph(inputs, outputs)


def _converted(x: Value, dtype: DType) -> Value:
    with credited_to(x):
        return x.astype(dtype)


def is_narrow(dtype: DType) -> bool:
    return is_integer(dtype) and dtype.itemsize <= 2


def _wrapped(x: Value, dtype: DType) -> Value:
    low = int(lowest(dtype))
    return floor_remainder(x - low, 256**dtype.itemsize) + low


def _in_int32(op: Value, operands: list[Value]) -> Value:
    source = op.operands[0].dtype
    if op.prim is ops.flip_sign:
        return operands[0] + int(lowest(op.dtype) - lowest(source))
    if op.prim is ops.table:
        return ops.gather(constant(op.attrs["entries"].array, I32), operands[0] - int(lowest(source)), axis=0)
    if op.prim is ops.matmul:
        return ops.matmul(*(x - zero for x, zero in zip(operands, op.attrs["zeros"], strict=True)))
    if op.prim in (ops.shift_left, ops.shift_right):
        operands[1] = floor_remainder(operands[1], ops.width_of(op.dtype))
    result = op.with_operands(*operands, **({"dtype": I32} if is_narrow(op.dtype) and "dtype" in op.attrs else {}))
    if op.prim is ops.convert:
        fits = is_float(source) or np.can_cast(source, op.dtype)
    else:
        fits = keeps_values(op) or op.prim in _STAYS_IN_RANGE
    return _wrapped(result, op.dtype) if is_narrow(op.dtype) and not fits else result


def widen_integers(graph: Graph) -> Graph:
    """Computes plain, unquantized integers of 8 and 16 bits in int32, and wraps the results as their type would.

    %1: u8 = add(%a, %b)    →    %1: u8 = u8((i32(%a) + i32(%b)) mod 256)
    """
    widened: dict[Value, Value] = {}

    def widen(op: Value, new: Mapping[Value, Value]) -> Value | None:
        dtypes = [x.dtype for x in (op, *op.operands)]
        if not op.operands or op.regions or op.prim in _LEFT_NARROW or not any(map(is_narrow, dtypes)):
            return None
        if op.prim is ops.bitcast and any(map(is_float, dtypes)):
            return None
        operands = [
            widened[x] if x in widened else new[x].astype(I32) if is_narrow(x.dtype) else new[x] for x in op.operands
        ]
        result = _in_int32(op, operands)
        if is_narrow(op.dtype):
            widened[op] = result
        return result.astype(op.dtype)

    return rewrite_graph(graph, widen)
