"""Writes each op of a legal graph as StableHLO."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from converters.formats.mlir import writer as mlir
from converters.formats.mlir.writer import Ref, int_array, tensor_type
from converters.ir import AnyPrimitive, Array, DType, Graph, Shape, TensorType, Value, ops
from converters.ir.builder import ByPrimitive, building, parameter, primitive
from converters.ir.regions import numbered_graph
from converters.ir.symbols import (
    Dim,
    static,
)
from converters.ir.types import I32, Scalar, compact, is_float

# Without this, GPUs and TPUs multiply float32 in fewer bits than the verified result had.
_FULL_PRECISION = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"


@primitive(lambda x: x)
def unfolded(x: Value) -> TensorType:
    """Hides packed weights from constant folding, ours and a consumer's, so that they stay packed."""
    return x.type


unfolded.worth_folding = lambda _: False


class Emitter:
    def __init__(self) -> None:
        self.module = mlir.ModuleOp("jax.arg_info", "jax.result_info")
        self.refs: dict[Value, Ref] = {}
        self.results: dict[Value, list[Ref]] = {}  # The results of ops that have several.

    def build(self, graph: Graph) -> mlir.ModuleOp:
        for name, value in graph.inputs.items():
            self.refs[value] = self.module.add_input(name, tensor_type(value.type))
        self.begin(graph)
        self._emit_all(graph)
        self.module.outputs = {name: self.ref(value) for name, value in graph.outputs.items()}
        return self.module

    def begin(self, graph: Graph) -> None:
        """Emits whatever must precede the first op. Subclasses override it."""

    def _emit_all(self, graph: Graph) -> None:
        for op in graph.ops:
            if not op.is_constant:
                self.module.origins = op.origins or self.module.origins
                self.emit(op)

    def region(self, graph: Graph, captures: Sequence[Value] = ()) -> mlir.Region:
        """Emits a region. The graph's last inputs stand for `captures`, which StableHLO reads from the outer scope."""
        captured, inputs = [self.ref(x) for x in captures], list(graph.inputs.values())
        outer = self.refs
        with self.module.region([tensor_type(x.type) for x in inputs[: len(inputs) - len(captures)]]) as region:
            self.refs = dict(zip(inputs, [*region.arguments, *captured], strict=True))
            self._emit_all(graph)
            self.module.add_several("stablehlo.return", [self.ref(x) for x in graph.outputs.values()], [])
        self.refs = outer
        return region

    def scalar_region(self, function: Callable[..., Value], *dtypes: DType) -> mlir.Region:
        arguments = [parameter(TensorType(dtype, ())) for dtype in dtypes]
        with building():
            return self.region(numbered_graph(arguments, [function(*arguments)]))

    def emit(self, op: Value) -> None:
        self.refs[op] = EMITTERS[op.prim](self, op, **op.attrs)

    def op(self, name: str, operands: Sequence[Value | Ref], type: TensorType | str, **attributes: Any) -> Ref:
        refs = [self.ref(x) if isinstance(x, Value) else x for x in operands]
        text = type if isinstance(type, str) else tensor_type(type)
        return self.module.add(f"stablehlo.{name}", refs, text, **attributes)

    def ref(self, value: Value) -> Ref:
        """Returns a value's SSA name. A constant is written at its first use, since some users need another form."""
        if value not in self.refs:
            self.refs[value] = self.constant(value.array)
        return self.refs[value]

    def constant(self, array: Array) -> Ref:
        distinct = compact(array)
        stored = distinct if distinct.size > 1 else array
        type = tensor_type(TensorType(array.dtype, stored.shape))
        written = self.op("constant", [], type, value=mlir.Dense(stored, type))
        return written if stored.shape == array.shape else self.broadcast(written, array.dtype, array.shape)

    def scalar(self, number: Scalar, dtype: DType) -> Ref:
        return self.constant(np.asarray(number, dtype))

    def broadcast(self, x: Value | Ref, dtype: DType, shape: Shape, axes: Sequence[int] | None = None) -> Ref:
        dimensions = int_array(range(len(shape)) if axes is None else axes)
        return self.op("broadcast_in_dim", [x], TensorType(dtype, shape), broadcast_dimensions=dimensions)

    def expanded(self, x: Value, shape: Shape) -> Ref:
        if x.shape == shape:
            return self.ref(x)
        return (
            self.constant(np.broadcast_to(x.array, tuple(map(static, shape))))
            if x.is_constant
            else self.broadcast(x, x.dtype, shape)
        )

    def sliced(self, x: Value | Ref, type: TensorType, starts: Shape, limits: Shape, strides: Shape) -> Ref:
        bounds = {"start_indices": starts, "limit_indices": limits, "strides": strides}
        return self.op(
            "slice", [x], type, **{name: int_array([*map(static, values)]) for name, values in bounds.items()}
        )

    def elementwise(self, name: str, op: Value, **attributes: Any) -> Ref:
        return self.op(name, [self.expanded(x, op.shape) for x in op.operands], op.type, **attributes)

    def reduction(self, name: str, op: Value, type: TensorType, **attributes: Any) -> Ref:
        kind = op.attrs["kind"]
        region = self.scalar_region(ops.combiner_of(kind, op.dtype), op.dtype, op.dtype)
        initial = self.scalar(ops.identity_of(kind, op.dtype), op.dtype)
        return self.op(name, [op.operands[0], initial], type, regions=[region], **attributes)


EMITTERS = ByPrimitive[Ref]()  # A rule takes the emitter, the op and the op's attributes.
emits = EMITTERS.register

_SAME_NAME = [
    *(ops.abs_, ops.add, ops.and_, ops.ceil, ops.convert, ops.divide, ops.floor, ops.log, ops.maximum),
    *(ops.minimum, ops.multiply, ops.negate, ops.not_, ops.or_, ops.power, ops.remainder, ops.rsqrt),
    *(ops.select, ops.shift_left, ops.sqrt, ops.subtract, ops.tanh, ops.xor),
]
ELEMENTWISE_NAMES: dict[AnyPrimitive, str] = {prim: prim.name for prim in _SAME_NAME} | {
    ops.bitcast: "bitcast_convert",
    ops.cos: "cosine",
    ops.exp: "exponential",
    ops.expm1: "exponential_minus_one",
    ops.log1p: "log_plus_one",
    ops.round_even: "round_nearest_even",
    ops.sigmoid: "logistic",
    ops.sin: "sine",
}
_COMPARISONS: dict[AnyPrimitive, str] = {ops.equal: "EQ", ops.greater: "GT", ops.greater_equal: "GE"}


@emits(*ELEMENTWISE_NAMES)
def _elementwise(out: Emitter, op: Value, **_: Any) -> Ref:
    return out.elementwise(ELEMENTWISE_NAMES[op.prim], op)


@emits(*_COMPARISONS)
def _compare(out: Emitter, op: Value) -> Ref:
    direction = f"#stablehlo<comparison_direction {_COMPARISONS[op.prim]}>"
    return out.elementwise("compare", op, comparison_direction=direction)


@emits(ops.shift_right)
def _shift_right(out: Emitter, op: Value) -> Ref:
    return out.elementwise("shift_right_logical" if op.dtype.kind == "u" else "shift_right_arithmetic", op)


@emits(ops.reciprocal)
def _reciprocal(out: Emitter, op: Value) -> Ref:
    return out.op("divide", [out.expanded(ops.full((1,) * op.rank, 1, op.dtype), op.shape), *op.operands], op.type)


@emits(ops.clamp)
def _clamp(out: Emitter, op: Value, low: Scalar, high: Scalar) -> Ref:
    return out.op("clamp", [out.scalar(low, op.dtype), *op.operands, out.scalar(high, op.dtype)], op.type)


@emits(unfolded)
def _unfolded(out: Emitter, op: Value) -> Ref:
    return out.op("optimization_barrier", op.operands, op.type)


@emits(ops.reshape)
def _reshape(out: Emitter, op: Value, shape: Shape) -> Ref:
    return out.op("reshape", op.operands, op.type)


@emits(ops.transpose)
def _transpose(out: Emitter, op: Value, perm: ops.Ints) -> Ref:
    return out.op("transpose", op.operands, op.type, permutation=int_array(perm))


@emits(ops.broadcast)
def _broadcast(out: Emitter, op: Value, shape: Shape) -> Ref:
    return out.broadcast(op.operands[0], op.dtype, shape)


@emits(ops.slice_)
def _slice(out: Emitter, op: Value, starts: Shape, sizes: Shape, strides: Shape) -> Ref:
    return _sliced(out, op.operands[0], op.type, starts, strides)


def _sliced(out: Emitter, x: Value | Ref, type: TensorType, starts: Sequence[Dim], strides: Sequence[Dim]) -> Ref:
    limits = [start + (size - 1) * stride + 1 for start, size, stride in zip(starts, type.shape, strides, strict=True)]
    return out.sliced(x, type, tuple(starts), tuple(limits), tuple(strides))


@emits(ops.reverse)
def _reverse(out: Emitter, op: Value, axes: ops.Ints) -> Ref:
    return out.op("reverse", op.operands, op.type, dimensions=int_array(axes))


@emits(ops.pad)
def _pad(out: Emitter, op: Value, pads: ops.Pads, value: Scalar) -> Ref:
    low, high = zip(*pads, strict=True)
    return out.op(
        "pad",
        [*op.operands, out.scalar(value, op.dtype)],
        op.type,
        edge_padding_low=int_array(low),
        edge_padding_high=int_array(high),
        interior_padding=int_array([0] * op.rank),
    )


@emits(ops.concat)
def _concat(out: Emitter, op: Value, axis: int) -> Ref:
    return out.op("concatenate", op.operands, op.type, dimension=f"{axis} : i64")


def gather_numbers(op: Value) -> str:
    axis, depth = op.attrs["axis"], op.operands[1].rank
    return (
        f"#stablehlo.gather<offset_dims = {[*range(axis), *range(axis + depth, op.rank)]}, "
        f"collapsed_slice_dims = [{axis}], start_index_map = [{axis}], index_vector_dim = {depth}>"
    )


@emits(ops.gather)
def _gather(out: Emitter, op: Value, axis: int) -> Ref:
    sizes = int_array([*map(static, ops.replaced(op.operands[0].shape, axis, 1))])
    return out.op("gather", op.operands, op.type, dimension_numbers=gather_numbers(op), slice_sizes=sizes)


@emits(ops.scatter)
def _scatter(out: Emitter, op: Value, kind: ops.ReduceKind | None) -> Ref:
    numbers = (
        "#stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0], "
        "scatter_dims_to_operand_dims = [0], index_vector_dim = 1>"
    )
    region = out.scalar_region(ops.combiner_of(kind, op.dtype) if kind else lambda _, new: new, op.dtype, op.dtype)
    return out.op("scatter", op.operands, op.type, regions=[region], scatter_dimension_numbers=numbers)


@emits(ops.while_)
def _while(out: Emitter, op: Value, regions: Sequence[Graph]) -> Ref:
    state, captures = ops.state_and_captures(op.operands, regions[1])
    first = [out.ref(x) for x in state]
    written = [out.region(region, captures) for region in regions]
    out.results[op] = out.module.add_several("stablehlo.while", first, [x.type for x in first], written)
    return out.results[op][0]


@emits(ops.if_)
def _if(out: Emitter, op: Value, regions: Sequence[Graph]) -> Ref:
    condition, *captures = op.operands
    types = [tensor_type(x.type) for x in regions[0].outputs.values()]
    written = [out.region(region, captures) for region in regions]
    out.results[op] = out.module.add_several("stablehlo.if", [out.ref(condition)], types, written)
    return out.results[op][0]


@emits(ops.get_result)
def _get_result(out: Emitter, op: Value, number: int) -> Ref:
    return out.results[op.operands[0]][number]


@emits(ops.reduce)
def _reduce(out: Emitter, op: Value, kind: str, axes: ops.Ints) -> Ref:
    squeezed = TensorType(op.dtype, tuple(size for axis, size in enumerate(op.shape) if axis not in axes))
    return out.op("reshape", [out.reduction("reduce", op, squeezed, dimensions=int_array(axes))], op.type)


@emits(ops.argsort)
def _argsort(out: Emitter, op: Value, axis: int, descending: bool, count: int) -> Ref:
    (x,) = op.operands
    positions = TensorType(I32, x.shape)

    def precedes(a: Value, b: Value, *_: Value) -> Value:
        return ops.is_larger(a, b) if descending else ops.is_larger(b, a)

    _, order = out.module.add_several(
        "stablehlo.sort",
        [out.ref(x), out.op("iota", [], positions, iota_dimension=f"{axis} : i64")],
        [tensor_type(x.type), tensor_type(positions)],
        regions=[out.scalar_region(precedes, x.dtype, x.dtype, I32, I32)],
        dimension=f"{axis} : i64",
        is_stable="true",
    )
    return _sliced(out, order, op.type, [0] * op.rank, [1] * op.rank)


def _padding(pads: ops.Pads) -> mlir.Dense:
    return mlir.Dense(np.array(pads, np.int64), f"tensor<{len(pads)}x2xi64>")


@emits(ops.pool)
def _pool(out: Emitter, op: Value, kind: str, window: ops.Window) -> Ref:
    whole = window.with_unit_axes(1, 1)
    return out.reduction(
        "reduce_window",
        op,
        op.type,
        window_dimensions=int_array(whole.sizes),
        window_strides=int_array(whole.strides),
        window_dilations=int_array(whole.dilations),
        padding=_padding(whole.pads),
    )


def _precision(op: Value) -> dict[str, Any]:
    return {"precision_config": _FULL_PRECISION} if is_float(op.dtype) else {}


def dot_numbers(a: Value, b: Value) -> str:
    batch = list(range(b.rank - 2))
    return (
        f"#stablehlo.dot<lhs_batching_dimensions = {batch}, rhs_batching_dimensions = {batch}, "
        f"lhs_contracting_dimensions = [{a.rank - 1}], rhs_contracting_dimensions = [{b.rank - 2}]>"
    )


@emits(ops.matmul)
def _matmul(out: Emitter, op: Value, zeros: Shape) -> Ref:
    numbers = dot_numbers(*op.operands)
    return out.op("dot_general", op.operands, op.type, dot_dimension_numbers=numbers, **_precision(op))


def conv_attributes(window: ops.Window, groups: int, transposed: bool, filters_first: bool) -> dict[str, Any]:
    space = ", ".join(map(str, range(window.rank)))
    kernel = f"[o, {space}, i]" if filters_first else f"[{space}, i, o]"
    return {
        "dimension_numbers": f"#stablehlo.conv<[b, {space}, f]x{kernel}->[b, {space}, f]>",
        "lhs_dilation" if transposed else "window_strides": int_array(window.strides),
        "rhs_dilation": int_array(window.dilations),
        "padding": _padding(ops.transposed_pads(window) if transposed else window.pads),
        "feature_group_count": f"{groups} : i64",
        "batch_group_count": "1 : i64",
    }


@emits(ops.conv, ops.conv_transpose)
def _conv(out: Emitter, op: Value, window: ops.Window, groups: int, zeros: Shape) -> Ref:
    x, weight, bias = op.operands
    transposed, space = op.prim is ops.conv_transpose, tuple(range(1, weight.rank - 1))
    if weight.is_constant:  # [*kernel, inputs, outputs] is the layout that consumers run without a transpose.
        kernel = out.constant(np.moveaxis(np.flip(weight.array, space if transposed else ()), 0, -1))
    elif transposed:
        kernel = out.op("reverse", [weight], weight.type, dimensions=int_array(space))
    else:
        kernel = out.ref(weight)
    if ops.is_wide_convolution(op):  # Both operands must have one type.
        shape = (*weight.shape[1:], weight.shape[0]) if weight.is_constant else weight.shape
        kernel = out.op("convert", [kernel], TensorType(x.dtype, shape))
    attributes = conv_attributes(window, groups, transposed, filters_first=not weight.is_constant)
    result = out.op("convolution", [x, kernel], op.type, **attributes, **_precision(op))
    if bias.is_constant and not bias.array.any():
        return result
    return out.op("add", [result, out.broadcast(bias, op.dtype, op.shape, [op.rank - 1])], op.type)
