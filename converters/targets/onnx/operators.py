"""Writes each op of a graph in native form as ONNX nodes. An emitter takes the nodes, the op and its input names."""

import math

import numpy as np

from converters.ir import Value, ops
from converters.ir.builder import DIMENSIONS, ByPrimitive
from converters.ir.symbols import Size, is_symbolic
from converters.ir.types import BOOL, I32, I64, highest, lowest
from converters.targets.onnx.legality import ELEMENTWISE_NAMES, LOGIC_NAMES
from converters.targets.onnx.native_node import onnx_node
from converters.targets.onnx.nodes import Nodes

EMITTERS = ByPrimitive[str]()
emits = EMITTERS.register

_REDUCTIONS = {"sum": "ReduceSum", "product": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}


@emits(onnx_node)
def _native(out: Nodes, op: Value, *inputs: str) -> str:
    return out.add(op.attrs["op_type"], *inputs, **dict(op.attrs["attributes"]))


@emits(*ELEMENTWISE_NAMES)
def _elementwise(out: Nodes, op: Value, *inputs: str) -> str:
    return out.add(ELEMENTWISE_NAMES[op.prim], *inputs)


@emits(*LOGIC_NAMES)
def _logic(out: Nodes, op: Value, *inputs: str) -> str:
    return out.add(LOGIC_NAMES[op.prim] if op.dtype == BOOL else f"Bitwise{LOGIC_NAMES[op.prim]}", *inputs)


@emits(ops.shift_left, ops.shift_right)
def _shift(out: Nodes, op: Value, x: str, amount: str) -> str:
    return out.add("BitShift", x, amount, direction="LEFT" if op.prim is ops.shift_left else "RIGHT")


@emits(ops.remainder)
def _remainder(out: Nodes, op: Value, a: str, b: str) -> str:
    return out.add("Mod", a, b, fmod=1)


@emits(ops.rsqrt)
def _rsqrt(out: Nodes, op: Value, x: str) -> str:
    return out.add("Reciprocal", out.add("Sqrt", x))


@emits(ops.gelu)
def _gelu(out: Nodes, op: Value, x: str) -> str:
    return out.add("Gelu", x, approximate="tanh" if op.attrs["approximate"] else "none")


@emits(ops.clamp)
def _clamp(out: Nodes, op: Value, x: str) -> str:
    low, high = op.attrs["low"], op.attrs["high"]
    if (low, high) == (0, math.inf):
        return out.add("Relu", x)
    return out.add("Clip", x, out.constant(low, op.dtype), out.constant(high, op.dtype))


@emits(ops.convert)
def _convert(out: Nodes, op: Value, x: str) -> str:
    return out.cast(out.add("Round", x) if op.attrs["nearest"] else x, op.dtype)


def _grid_operands(out: Nodes, op: Value) -> tuple[list[str], dict[str, int]]:
    """Returns the scale and zero point of a quantize or a dequantize, and their `axis` attribute if per channel."""
    scale, zero = np.broadcast_arrays(*(x.array for x in op.operands[1:]))
    if scale.size == 1:
        return [out.constant(x.reshape(())) for x in (scale, zero)], {}
    return [out.constant(x.reshape(-1)) for x in (scale, zero)], {"axis": int(np.argmax(scale.shape))}


@emits(ops.quantize, ops.dequantize)
def _quantize_or_dequantize(out: Nodes, op: Value, x: str) -> str:
    operands, attributes = _grid_operands(out, op)
    return out.add("QuantizeLinear" if op.prim is ops.quantize else "DequantizeLinear", x, *operands, **attributes)


@emits(ops.matmul)
def _matmul(out: Nodes, op: Value, a: str, b: str) -> str:
    return out.add("MatMul", a, b)


@emits(ops.softmax)
def _softmax(out: Nodes, op: Value, x: str) -> str:
    return out.add("Softmax", x, axis=op.attrs["axes"][0])


@emits(ops.reduce, ops.mean)
def _reduce(out: Nodes, op: Value, x: str) -> str:
    op_type = "ReduceMean" if op.prim is ops.mean else _REDUCTIONS[op.attrs["kind"]]
    return out.add(op_type, x, out.vector(op.attrs["axes"]), noop_with_empty_axes=1)


@emits(ops.cumulative)
def _cumulative_sum(out: Nodes, op: Value, x: str) -> str:
    return out.add("CumSum", x, out.constant(op.attrs["axis"], I64))


@emits(ops.argmax)
def _argmax(out: Nodes, op: Value, x: str) -> str:
    return out.cast(out.add("ArgMax", x, axis=op.attrs["axis"]), I32)


@emits(ops.argsort)
def _argsort(out: Nodes, op: Value, x: str) -> str:
    attributes = {"axis": op.attrs["axis"], "largest": int(op.attrs["descending"])}
    return out.cast(out.several("TopK", [x, out.size(op.attrs["count"])], 2, **attributes)[1], I32)


@emits(ops.reshape)
def _reshape(out: Nodes, op: Value, x: str) -> str:
    has_one_open = sum(isinstance(size, Size) for size in op.shape) == 1
    shape = [-1 if has_one_open and isinstance(size, Size) else size for size in op.shape]
    may_be_empty = {"allowzero": 1} if is_symbolic(shape) else {}
    return out.add("Reshape", x, out.vector(shape), **may_be_empty)


@emits(ops.transpose)
def _transpose(out: Nodes, op: Value, x: str) -> str:
    return out.add("Transpose", x, perm=op.attrs["perm"])


@emits(ops.broadcast)
def _broadcast(out: Nodes, op: Value, x: str) -> str:
    pairs = zip(op.operands[0].shape, op.shape, strict=True)
    return out.add("Expand", x, out.vector([1 if before == after else after for before, after in pairs]))


@emits(ops.slice_)
def _slice(out: Nodes, op: Value, x: str) -> str:
    axes = [axis for axis in range(op.rank) if op.shape[axis] != op.operands[0].shape[axis]]
    starts, sizes, strides = ([op.attrs[name][axis] for axis in axes] for name in ("starts", "sizes", "strides"))
    ends = [start + (size - 1) * stride + 1 for start, size, stride in zip(starts, sizes, strides, strict=True)]
    return out.add("Slice", x, *map(out.vector, (starts, ends, axes, strides)))


@emits(ops.reverse)
def _reverse(out: Nodes, op: Value, x: str) -> str:
    axes = op.attrs["axes"]
    last, before_first = [-1] * len(axes), [int(lowest(I64))] * len(axes)
    return out.add("Slice", x, *map(out.vector, (last, before_first, axes, last)))


@emits(ops.pad)
def _pad(out: Nodes, op: Value, x: str) -> str:
    pads = [pair[side] for side in (0, 1) for pair in op.attrs["pads"]]
    value = min(max(op.attrs["value"], lowest(op.dtype)), highest(op.dtype))
    return out.add("Pad", x, out.vector(pads), out.constant(value, op.dtype))


@emits(ops.concat)
def _concat(out: Nodes, op: Value, *parts: str) -> str:
    return out.add("Concat", *parts, axis=op.attrs["axis"])


@emits(DIMENSIONS)
def _dimensions(out: Nodes, op: Value) -> str:
    return out.add("Reshape", out.cast(out.vector(op.attrs["sizes"]), op.dtype), out.vector(op.shape))


@emits(ops.open_iota)
def _iota(out: Nodes, op: Value) -> str:
    length = out.add("Reshape", out.size(op.attrs["length"]), out.vector(()))
    return out.cast(out.add("Range", out.constant(0, I64), length, out.constant(1, I64)), op.dtype)
