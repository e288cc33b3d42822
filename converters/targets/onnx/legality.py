"""Decides which ops have a form in ONNX, at types for which ONNX Runtime has kernels, and rewrites the rest."""

import numpy as np

from converters.ir import AnyPrimitive, DType, Trait, Value, ops
from converters.ir.builder import DIMENSIONS, uniform_value
from converters.ir.symbols import is_symbolic
from converters.ir.types import BOOL, F32, I32, I64, U32, U64, is_float, is_integer
from converters.passes.legalize import Legality
from converters.targets.onnx.native_node import onnx_node

ELEMENTWISE_NAMES: dict[AnyPrimitive, str] = {
    ops.abs_: "Abs",
    ops.add: "Add",
    ops.ceil: "Ceil",
    ops.cos: "Cos",
    ops.divide: "Div",
    ops.equal: "Equal",
    ops.erf: "Erf",
    ops.exp: "Exp",
    ops.floor: "Floor",
    ops.greater: "Greater",
    ops.greater_equal: "GreaterOrEqual",
    ops.log: "Log",
    ops.maximum: "Max",
    ops.minimum: "Min",
    ops.multiply: "Mul",
    ops.negate: "Neg",
    ops.power: "Pow",
    ops.prelu: "PRelu",
    ops.reciprocal: "Reciprocal",
    ops.round_even: "Round",
    ops.select: "Where",
    ops.sigmoid: "Sigmoid",
    ops.sin: "Sin",
    ops.sqrt: "Sqrt",
    ops.subtract: "Sub",
    ops.tanh: "Tanh",
}
LOGIC_NAMES: dict[AnyPrimitive, str] = {ops.and_: "And", ops.or_: "Or", ops.xor: "Xor", ops.not_: "Not"}

_AT_ANY_TYPE = {
    *(
        ops.broadcast,
        ops.concat,
        ops.gather,
        ops.reshape,
        ops.resize_nearest,
        ops.reverse,
        ops.slice_,
        ops.transpose,
        ops.convert,
    ),
    *(ops.while_, ops.if_, ops.quantize, ops.dequantize, ops.open_iota, ops.wrap_index, DIMENSIONS, *LOGIC_NAMES),
    onnx_node,
}
_AT_WIDE_TYPES = {
    *(ops.argmax, ops.argsort, ops.clamp, ops.matmul, ops.pad, ops.reduce, ops.remainder, ops.scatter),
    *ELEMENTWISE_NAMES,
}
_NOT_OF_UINT64: set[AnyPrimitive] = {ops.argmax, ops.argsort, ops.negate, ops.reduce, ops.select}
_OF_FLOATS = {ops.conv, ops.gelu, ops.layer_norm, ops.mean, ops.rms_norm, ops.rsqrt}


def _data_type(op: Value) -> DType:
    return op.dtype if op.prim is ops.select else op.operands[0].dtype


def _is_plain_pool(op: Value) -> bool:
    window = op.attrs["window"]
    is_plain = op.attrs.get("kind", "max") == "max" and window.rank <= 3 and max(window.dilations) == 1
    return bool(is_plain and window.pads_below_kernel)


def _is_plain_conv_transpose(op: Value) -> bool:
    window = op.attrs["window"]
    pads = zip(window.pads, window.strides, strict=True)
    return op.attrs["groups"] == 1 and all(before >= 0 and -after < stride for (before, after), stride in pads)


def linear_convention(op: Value) -> str | None:
    """Returns the `coordinate_transformation_mode` with which a linear Resize has this op's taps, if there is one."""

    def matches(convention: str, length: int, taps: ops.Taps) -> bool:
        index = np.arange(size := taps.indices.shape[1])
        at = {
            "half_pixel": (index + 0.5) * length / size - 0.5,
            "asymmetric": index * length / size,
            "align_corners": index * (length - 1) / max(size - 1, 1),
        }[convention]
        center = (taps.indices * taps.weights).sum(0)
        return len(taps.indices) == 2 and np.allclose(center, np.clip(at, 0, length - 1), atol=1e-4)

    if op.rank != 4 or not any(set(op.attrs["axes"]) <= plane for plane in ({1, 2}, {2, 3})):
        return None
    axes = [(op.operands[0].shape[axis], taps) for axis, taps in zip(op.attrs["axes"], op.attrs["taps"], strict=True)]
    conventions = "half_pixel", "asymmetric", "align_corners"
    return next((one for one in conventions if all(matches(one, *axis) for axis in axes)), None)


def _has_plain_blocks(op: Value) -> bool:
    """True if ONNX Runtime's MatMulNBits or GatherBlockQuantized takes the matrix with no zero points."""
    if (bits := op.attrs["bits"]) is None or op.attrs.get("epsilon") is not None:
        return False
    packed, scales, zeros = ops.matrix_of(op)
    is_stored = packed.is_constant and scales.is_constant and scales.dtype == F32
    return is_stored and uniform_value(zeros) == 2 ** (bits - 1) and packed.static_shape[2].bit_count() == 1


def has_form(op: Value) -> bool:
    if op.prim in _AT_ANY_TYPE:
        return True
    if not op.operands:
        return False
    if op.prim in (ops.project, ops.block_rows):
        return op.dtype == F32 and _has_plain_blocks(op)
    dtype = _data_type(op)
    if op.prim in _AT_WIDE_TYPES:
        return dtype in (F32, I32, I64) or (dtype == U64 and op.prim not in _NOT_OF_UINT64)
    if op.prim in (ops.shift_left, ops.shift_right):
        return dtype == U64
    if op.prim is ops.cumulative:
        return op.attrs["kind"] == "sum" and dtype in (F32, I32, I64)
    if dtype != F32:
        return False
    if op.prim in (ops.pool, ops.average_pool):
        return _is_plain_pool(op)
    if op.prim is ops.grid_sample:
        image, points = op.operands
        is_undefined = op.attrs["padding"] == "reflection" and 1 in image.shape[1:-1]  # It may divide by zero.
        return points.dtype == F32 and not is_undefined and op.rank in ((4,) if op.attrs["mode"] == "cubic" else (4, 5))
    if op.prim is ops.conv_transpose:
        return _is_plain_conv_transpose(op)
    if op.prim is ops.resize:
        return not is_symbolic(op.shape[1:]) and linear_convention(op) is not None
    return len(op.attrs["axes"]) == 1 if op.prim is ops.softmax else op.prim in _OF_FLOATS


LEGALITY = Legality("ONNX", lambda op: None if has_form(op) else f"this form of {op.prim} does not exist")


@LEGALITY.rule(ops.project_by_expert)
def _all_experts_at_once(op: Value) -> Value | None:
    """Keeps the weights packed, in one MatMulNBits. ONNX has no product with a chosen matrix, so it computes all."""
    if not _has_plain_blocks(op):
        return None
    x, _, chosen, *matrix = op.operands
    return ops.chosen_results(ops.projection(x, matrix, op.attrs["bits"]), chosen, op.attrs["experts"])


@LEGALITY.rule(ops.bitcast)
def _bitcast_of_integers(op: Value) -> Value | None:
    (x,) = op.operands
    return x.astype(op.dtype) if is_integer(x.dtype) and is_integer(op.dtype) else None


@LEGALITY.rule(ops.shift_left, ops.shift_right)
def _shift_as_unsigned(op: Value) -> Value:
    x, amount = op.operands

    def shifted(bits: Value) -> Value:
        return op.with_operands(bits.astype(U64), amount.astype(U64)).astype(op.dtype)

    if op.prim is ops.shift_right and x.dtype.kind == "i":
        return ops.select(x < 0, ~shifted(~x), shifted(x))
    return shifted(x)


@LEGALITY.rule(ops.sign_bit)
def _sign_without_bits(op: Value) -> Value:
    return ops.sign_without_bits(*op.operands)


@LEGALITY.rule(ops.top_in_total_order)
def _top_by_value(op: Value) -> Value:
    return ops.argsort(*op.operands, axis=op.rank - 1, descending=True, count=op.attrs["count"])


@LEGALITY.rule(*_NOT_OF_UINT64)
def _uint64_as_signed(op: Value) -> Value | None:
    """Computes in int64. Flipping the top bit keeps an order; selections, sums and products need only the bits."""
    if _data_type(op) != U64:
        return None
    is_order = op.prim in (ops.argmax, ops.argsort) or op.attrs.get("kind") in ("max", "min")
    signed = ops.flip_sign if is_order else ops.as_signed
    result = op.with_operands(*(signed(x) if x.dtype == U64 else x for x in op.operands))
    return result if op.dtype != U64 else ops.flip_sign(result) if is_order else ops.as_unsigned(result)


@LEGALITY.rule()
def _in_a_wider_type(op: Value) -> Value | None:
    dtype = _data_type(op)
    if is_float(dtype) or dtype in (I32, I64, U64) or op.prim not in (*_AT_WIDE_TYPES, ops.cumulative):
        return None
    wide = I64 if dtype == U32 else I32
    operands = [x.astype(wide) if x.dtype == dtype else x for x in op.operands]
    if op.prim is ops.select and dtype == BOOL:
        operands[0] = op.operands[0]
    if op.prim is ops.pad:
        return op.with_operands(*operands, value=int(op.attrs["value"])).astype(dtype)
    if Trait.ELEMENTWISE in op.prim.traits or op.dtype == dtype:
        return op.with_operands(*operands).astype(op.dtype)
    return op.with_operands(*operands)
