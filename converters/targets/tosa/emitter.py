"""Translates each op of a legal graph to TOSA. The MLIR text and the flatbuffer are both written from the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from converters.formats.mlir import writer as mlir
from converters.formats.mlir.writer import Ref
from converters.ir import AnyPrimitive, Array, DType, Graph, StaticShape, TensorType, Value, ops
from converters.ir.builder import ByPrimitive
from converters.ir.types import BOOL, F32, I8, I32, I64, Scalar, is_float, signless
from converters.targets.tosa import native
from converters.targets.tosa.resizing import border


@dataclass(frozen=True)
class Attribute:
    text: str  # For MLIR.
    value: Any  # For the flatbuffer. A pair of strings names an enum and its member.

    def __str__(self) -> str:
        return self.text


def _ints(values: Sequence[int], element: str = "i64") -> Attribute:
    return Attribute(mlir.int_array(values, element), list(values))


def _axis(axis: int) -> Attribute:
    return Attribute(f"{axis} : i32", axis)


def flag(value: bool) -> Attribute:
    return Attribute(str(value).lower(), value)


def _accumulator(dtype: DType) -> Attribute:
    if dtype == I64:
        return Attribute("i48", ("DType", "INT48"))
    return Attribute("f32", ("DType", "FP32")) if is_float(dtype) else Attribute("i32", ("DType", "INT32"))


_PROPAGATE_NAN = Attribute("#tosa.nan_mode<PROPAGATE>", ("NanPropagationMode", "PROPAGATE"))


def type_text(type: TensorType) -> str:
    """Returns the MLIR type. An int64 that survives legalization stands for int48."""
    return mlir.shaped(type.shape, "i48" if type.dtype == I64 else mlir.element_type(signless(type.dtype)))


def _stored_type(x: Value) -> str:
    return type_text(x.type)


def _is_folded_into_its_reader(op: Value) -> bool:
    """An NPU can do that only if there is one reader, so such an op is written again for each."""
    return (native.widens(op) and op.prim is ops.rescale) or native.has_wide_sums(op)


class TosaModule(mlir.ModuleOp):
    def __init__(self) -> None:
        super().__init__("tosa.tensor_name", "tosa.tensor_name")
        self.results: dict[Value, list[Ref]] = {}  # The results of multi-result ops.
        self.types: dict[Ref, TensorType] = {}  # Tensors only, not shape values.
        self.refs: dict[Value, Ref] = {}
        self.depths: dict[Value, int] = {}  # The longest chain of ops that leads to each.
        self._small_constants: dict[tuple[str, bytes], Ref] = {}

    def emit_graph(self, graph: Graph) -> None:
        for op in graph.ops:
            if not op.is_constant:
                self.origins = op.origins
                self.depths[op] = 1 + max(self.depths.get(x, 0) for x in op.operands)
                if graph.has_one_use(op) or not _is_folded_into_its_reader(op):
                    self.refs[op] = EMITTERS[op.prim](self, op, **op.attrs)

    def emit_region(self, graph: Graph, handed_on: Sequence[Value] = ()) -> mlir.Region:
        """Emits a region that yields its outputs and then `handed_on`. Regions are isolated, so each gets its own copy
        of its constants.
        """
        outer = self.refs, self._small_constants
        with self.region([_stored_type(x) for x in graph.inputs.values()]) as region:
            self.refs, self._small_constants = dict(zip(graph.inputs.values(), region.arguments, strict=True)), {}
            self.emit_graph(graph)
            # Each result must come from an operator of its own.
            results = [self.op("identity", [x], x.type) for x in (*graph.outputs.values(), *handed_on)]
            self.add_several("tosa.yield", results, [])
        self.refs, self._small_constants = outer
        return region

    def op(self, name: str, operands: Sequence[Value | Ref], type: TensorType, **attributes: Any) -> Ref:
        """Adds an operator. Attributes must be given in the order of the flatbuffer schema."""
        stored = TensorType(signless(type.dtype), type.static_shape)
        refs = [self.ref(x) if isinstance(x, Value) else x for x in operands]
        result = self.add(f"tosa.{name}", refs, type_text(stored), **attributes)
        self.types[result] = stored
        return result

    def ref(self, value: Value) -> Ref:
        if value not in self.refs and not value.is_constant:
            return EMITTERS[value.prim](self, value, **value.attrs)
        if value not in self.refs:
            self.refs[value] = self.constant(value.array)
        return self.refs[value]

    def constant(self, array: Array) -> Ref:
        array = array.view(signless(array.dtype))
        type = TensorType(array.dtype, array.shape)
        return self.op("const", [], type, values=mlir.Dense(array, type_text(type)))

    def single(self, number: Scalar, dtype: DType) -> Ref:
        """Returns a constant of shape [1], which is how TOSA takes zero points, shifts and pad values."""
        array = np.asarray([number], dtype)
        key = (dtype.str, array.tobytes())
        if key not in self._small_constants:
            self._small_constants[key] = self.constant(array)
        return self._small_constants[key]

    def shape(self, sizes: Sequence[int]) -> Ref:
        array = np.asarray(sizes, np.int64)
        key = ("shape", array.tobytes())
        if key not in self._small_constants:
            values = mlir.Dense(array, mlir.shaped([len(sizes)], "index"))
            self._small_constants[key] = self.add("tosa.const_shape", [], f"!tosa.shape<{len(sizes)}>", values=values)
        return self._small_constants[key]


EMITTERS = ByPrimitive[Ref]()  # Each takes the module, the op, and the op's attributes.
emits = EMITTERS.register


def build_module(graph: Graph) -> TosaModule:
    out = TosaModule()
    for name, value in graph.inputs.items():
        stored = TensorType(signless(value.dtype), value.static_shape)
        out.refs[value] = out.add_input(name, mlir.tensor_type(stored))
        out.types[out.refs[value]] = stored
    out.emit_graph(graph)
    for name, value in graph.outputs.items():
        result = out.ref(value)
        # In the flatbuffer a tensor has one name, and an output must come from an operator.
        if value.is_constant or result in (*out.inputs.values(), *out.outputs.values()):
            result = out.op("identity", [result], value.type)
        out.outputs[name] = result
    return out


_SAME_NAME = [
    *(ops.abs_, ops.ceil, ops.cos, ops.equal, ops.erf, ops.exp, ops.floor, ops.greater),
    *(ops.greater_equal, ops.log, ops.reciprocal, ops.rsqrt, ops.select, ops.sigmoid, ops.sin, ops.tanh),
]
_PLAIN: dict[AnyPrimitive, str] = {prim: prim.name for prim in _SAME_NAME} | {
    ops.convert: "cast",
    ops.count_leading_zeros: "clz",
    ops.divide: "intdiv",
    ops.shift_left: "logical_left_shift",
    ops.subtract: "sub",
    native.tosa_gather: "gather",
    native.tosa_pow: "pow",
}


@emits(*_PLAIN)
def _plain(out: TosaModule, op: Value, **_: Any) -> Ref:
    return out.op(_PLAIN[op.prim], op.operands, op.type)


@emits(ops.add)
def _add(out: TosaModule, op: Value) -> Ref:
    """Puts a residual's skip connection first. Vela then schedules the long branch before it, and fits its default SRAM
    more often.
    """
    return out.op("add", sorted(op.operands, key=lambda x: out.depths.get(x, 0)), op.type)


@emits(ops.while_)
def _while(out: TosaModule, op: Value, regions: Sequence[Graph]) -> Ref:
    """Emits a loop. TOSA has no captures, so they become extra loop-carried values."""
    condition, body = regions
    _, captures = ops.state_and_captures(list(body.inputs.values()), body)
    first = [out.ref(x) for x in op.operands]
    written = [out.emit_region(condition), out.emit_region(body, handed_on=captures)]
    out.results[op] = out.add_several("tosa.while_loop", first, [x.type for x in first], written)
    return out.results[op][0]


@emits(ops.if_)
def _if(out: TosaModule, op: Value, regions: Sequence[Graph]) -> Ref:
    operands = [out.ref(x) for x in op.operands]
    types = [_stored_type(x) for x in regions[0].outputs.values()]
    out.results[op] = out.add_several("tosa.cond_if", operands, types, [out.emit_region(x) for x in regions])
    return out.results[op][0]


@emits(ops.get_result)
def _get_result(out: TosaModule, op: Value, number: int) -> Ref:
    return out.results[op.operands[0]][number]


@emits(ops.multiply_shift)
def _multiply_shift(out: TosaModule, op: Value, shift: int) -> Ref:
    return out.op("mul", [*op.operands, out.single(shift, I8)], op.type)


@emits(ops.bitcast, ops.stored_constant)
def _same_tensor(out: TosaModule, op: Value, **_: DType) -> Ref:
    return out.ref(op.operands[0])


@emits(ops.rounding_shift)
def _rounding_shift(out: TosaModule, op: Value) -> Ref:
    return out.op("arithmetic_right_shift", op.operands, op.type, round=flag(True))


@emits(native.tosa_resize)
def _resize(out: TosaModule, op: Value, samplings: Sequence[ops.Sampling], sizes: StaticShape, is_linear: bool) -> Ref:
    (x,), mode = op.operands, "BILINEAR" if is_linear else "NEAREST_NEIGHBOR"
    scale = [number for one in samplings for number in (one.unit, one.step)]
    borders = [border(*axis) for axis in zip(samplings, x.static_shape[1:3], sizes, strict=True)]
    shapes = map(out.shape, (scale, [one.start for one in samplings], borders))
    attribute = Attribute(f"#tosa.resize_mode<{mode}>", ("ResizeMode", mode.removesuffix("_NEIGHBOR")))
    return out.op("resize", [x, *shapes], op.type, mode=attribute)


@emits(ops.flip_sign)
def _flip_sign(out: TosaModule, op: Value) -> Ref:
    """TOSA's own way between uint8 and int8 is a rescale, whose unsigned side has the zero point 128."""
    sides = (op.operands[0].dtype, op.dtype)
    factors = out.single(2**30, I32), out.single(30, I8)
    zeros = (out.single(-128 if dtype.kind == "u" else 0, I8) for dtype in sides)
    return out.op(
        "rescale", [*op.operands, *factors, *zeros], op.type, **_rescale_attributes(True, False, False, sides)
    )


def _rescale_attributes(scale32: bool, twice: bool, per_channel: bool, sides: Sequence[DType]) -> dict[str, Attribute]:
    rounding = "DOUBLE_ROUND" if twice else "SINGLE_ROUND"
    return {
        "scale32": flag(scale32),
        "rounding_mode": Attribute(f"#tosa.rounding_mode<{rounding}>", ("RoundingMode", rounding)),
        "per_channel": flag(per_channel),
        "input_unsigned": flag(sides[0].kind == "u"),
        "output_unsigned": flag(sides[1].kind == "u"),
    }


@emits(ops.not_, ops.and_, ops.or_, ops.xor)
def _logic(out: TosaModule, op: Value) -> Ref:
    return out.op(f"{'logical' if op.dtype == BOOL else 'bitwise'}_{op.prim.name}", op.operands, op.type)


@emits(ops.shift_right)
def _shift_right(out: TosaModule, op: Value) -> Ref:
    if op.dtype == I32:
        return out.op("arithmetic_right_shift", op.operands, op.type, round=flag(False))
    return out.op("logical_right_shift", op.operands, op.type)


@emits(ops.maximum, ops.minimum)
def _extreme(out: TosaModule, op: Value) -> Ref:
    return out.op(op.prim.name, op.operands, op.type, nan_mode=_PROPAGATE_NAN)


@emits(ops.multiply)
def _multiply(out: TosaModule, op: Value) -> Ref:
    return out.op("mul", [*op.operands, out.single(0, I8)], op.type)


@emits(ops.negate)
def _negate(out: TosaModule, op: Value) -> Ref:
    zero = out.single(0, op.dtype)
    return out.op("negate", [*op.operands, zero, zero], op.type)


@emits(ops.clamp)
def _clamp(out: TosaModule, op: Value, low: Scalar, high: Scalar) -> Ref:
    def bound(number: Scalar) -> Attribute:
        text = f"{mlir.number(number, op.dtype)} : {mlir.element_type(op.dtype)}"
        return Attribute(text, list(np.asarray(number, op.dtype).tobytes().ljust(8, b"\0")))

    return out.op("clamp", op.operands, op.type, min_val=bound(low), max_val=bound(high), nan_mode=_PROPAGATE_NAN)


@emits(ops.rescale)
def _rescale(out: TosaModule, op: Value, dtype: DType, zeros: StaticShape, twice: bool, nearly: bool) -> Ref:
    x, *factors = op.operands
    per_channel = any(factor.static_size > 1 for factor in factors)
    vectors = [
        out.constant(np.broadcast_to(f.array.reshape(-1), op.static_shape[-1] if per_channel else 1)) for f in factors
    ]
    return out.op(
        "rescale",
        [x, *vectors, out.single(zeros[0], x.dtype), out.single(zeros[1], dtype)],
        op.type,
        **_rescale_attributes(factors[0].dtype == I32, twice, per_channel, (x.dtype, dtype)),
    )


@emits(ops.table, ops.interpolated_table)
def _table(out: TosaModule, op: Value, entries: ops.Entries) -> Ref:
    return out.op("table", [*op.operands, out.constant(entries.array)], op.type)


@emits(ops.reshape)
def _reshape(out: TosaModule, op: Value, shape: StaticShape) -> Ref:
    return out.op("reshape", [*op.operands, out.shape(shape)], op.type)


@emits(ops.transpose)
def _transpose(out: TosaModule, op: Value, perm: StaticShape) -> Ref:
    return out.op("transpose", op.operands, op.type, perms=_ints(perm, "i32"))


@emits(ops.broadcast)
def _tile(out: TosaModule, op: Value, shape: StaticShape) -> Ref:
    multiples = [want // have for want, have in zip(shape, op.operands[0].static_shape, strict=True)]
    return out.op("tile", [*op.operands, out.shape(multiples)], op.type)


@emits(ops.slice_)
def _slice(out: TosaModule, op: Value, starts: StaticShape, sizes: StaticShape, strides: StaticShape) -> Ref:
    return out.op("slice", [*op.operands, out.shape(starts), out.shape(sizes)], op.type)


@emits(ops.reverse)
def _reverse(out: TosaModule, op: Value, axes: StaticShape) -> Ref:
    return out.op("reverse", op.operands, op.type, axis=_axis(*axes))


def _flat(pads: Sequence[Sequence[int]]) -> list[int]:
    return [amount for pair in pads for amount in pair]


@emits(ops.pad)
def _pad(out: TosaModule, op: Value, pads: Sequence[Sequence[int]], value: Scalar) -> Ref:
    return out.op("pad", [*op.operands, out.shape(_flat(pads)), out.single(value, op.dtype)], op.type)


@emits(ops.concat)
def _concat(out: TosaModule, op: Value, axis: int) -> Ref:
    return out.op("concat", op.operands, op.type, axis=_axis(axis))


@emits(ops.reduce)
def _reduce(out: TosaModule, op: Value, kind: str, axes: StaticShape) -> Ref:
    if op.dtype == BOOL:
        return out.op("reduce_any" if kind == "max" else "reduce_all", op.operands, op.type, axis=_axis(*axes))
    nan_mode = {"nan_mode": _PROPAGATE_NAN} if kind in ("max", "min") else {}
    return out.op(f"reduce_{kind}", op.operands, op.type, axis=_axis(*axes), **nan_mode)


@emits(native.tosa_argmax)
def _argmax(out: TosaModule, op: Value, axis: int) -> Ref:
    return out.op("argmax", op.operands, op.type, axis=_axis(axis), nan_mode=_PROPAGATE_NAN)


def _pool_window(window: ops.Window) -> dict[str, Attribute]:
    return {"kernel": _ints(window.sizes), "stride": _ints(window.strides), "pad": _ints(_flat(window.pads))}


@emits(ops.pool)
def _max_pool(out: TosaModule, op: Value, kind: str, window: ops.Window) -> Ref:
    return out.op("max_pool2d", op.operands, op.type, **_pool_window(window), nan_mode=_PROPAGATE_NAN)


@emits(ops.average_pool, ops.integer_average_pool)
def _average_pool(out: TosaModule, op: Value, window: ops.Window, zeros: StaticShape = (0, 0)) -> Ref:
    return out.op(
        "avg_pool2d",
        [*op.operands, *(out.single(zero, op.dtype) for zero in zeros)],
        op.type,
        **_pool_window(window),
        acc_type=_accumulator(op.dtype),
    )


def _with_zero_points(out: TosaModule, op: Value, zeros: StaticShape) -> list[Value | Ref]:
    return [*op.operands, *(out.single(zero, x.dtype) for zero, x in zip(zeros, op.operands, strict=False))]


@emits(ops.matmul)
def _matmul(out: TosaModule, op: Value, zeros: StaticShape) -> Ref:
    operands = _with_zero_points(out, op, zeros)
    if op.dtype.itemsize == 4:
        return out.op("matmul", operands, op.type)
    return out.op("cast", [out.op("matmul", operands, TensorType(F32, op.shape))], op.type)  # Sums in float32.


@emits(native.tosa_wide_matmul)
def _wide_matmul(out: TosaModule, op: Value) -> Ref:
    return out.op("matmul", _with_zero_points(out, op, (0, 0)), op.type)


@emits(ops.conv, native.tosa_depthwise)
def _conv(out: TosaModule, op: Value, window: ops.Window, zeros: StaticShape, groups: int = 1) -> Ref:
    return out.op(
        f"conv{window.rank}d" if op.prim is ops.conv else "depthwise_conv2d",
        _with_zero_points(out, op, zeros),
        op.type,
        pad=_ints(_flat(window.pads)),
        stride=_ints(window.strides),
        dilation=_ints(window.dilations),
        local_bound=flag(False),
        acc_type=_accumulator(op.dtype),
    )


@emits(ops.conv_transpose)
def _conv_transpose(out: TosaModule, op: Value, window: ops.Window, zeros: StaticShape, groups: int) -> Ref:
    return out.op(
        "transpose_conv2d",
        _with_zero_points(out, op, zeros),
        op.type,
        out_pad=_ints([-amount for amount in _flat(window.pads)]),
        stride=_ints(window.strides),
        local_bound=flag(False),
        acc_type=_accumulator(op.dtype),
    )
