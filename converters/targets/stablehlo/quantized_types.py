"""Implements `quantized_types=true`, which keeps quantized ops whole, on tensors of !quant.uniform types.

Between ops that have no quantized form, such as a max pool, `bitcast_convert` exposes the stored integers.
"""

from dataclasses import replace

import numpy as np

from converters.formats.mlir import writer as mlir
from converters.formats.mlir.writer import Ref, int_array
from converters.ir import Array, DType, Shape, TensorType, Value, ops
from converters.ir.ops import Quantization
from converters.ir.types import F32, I32, highest, lowest
from converters.passes.quantized_lowering.products import accumulation
from converters.targets.stablehlo.emitter import ELEMENTWISE_NAMES, Emitter, conv_attributes, dot_numbers


def _only_op(op: Value) -> Value | None:
    """Returns the body of a quantized op if that is a single elementwise op."""
    body = op.attrs["body"].ops
    return body[0] if len(body) == 1 and body[0].prim in ELEMENTWISE_NAMES else None


def _operator_for(op: Value) -> str | None:
    kind, grids = op.attrs["kind"], [*op.attrs["inputs"], op.attrs["output"]]
    if any(grid.scale.dtype != F32 for grid in grids):
        return None
    if kind == "unary" and not op.attrs["body"].ops:
        return "uniform_quantize"
    if kind in ("add", "subtract", "multiply", "unary"):
        has_one_width = len({grid.dtype for grid in grids}) == 1  # The specification wants one storage type.
        return ELEMENTWISE_NAMES[inner.prim] if has_one_width and (inner := _only_op(op)) is not None else None
    if kind not in ("conv", "matmul") or (kind == "conv" and op.rank != 4):
        return None
    # The specification wants a zero point of 0 for weights; other layers keep their dequantize and quantize.
    if accumulation(op).form.weight_zero.any() or not op.operands[1].is_constant:
        return None
    return "convolution" if kind == "conv" else "dot_general"


def quantized_form(op: Value) -> tuple[str, Value] | None:
    if op.prim is not ops.quantized or (name := _operator_for(op)) is None:
        return None
    output = op.attrs["output"]
    whole_range = replace(output, low=lowest(op.dtype), high=highest(op.dtype))
    return f"stablehlo.{name}", output.clamp(op.with_operands(*op.operands, output=whole_range))


def has_quantized_type(op: Value) -> bool:
    if op.prim is ops.quantized:
        return True
    grid = Quantization.of(op)
    if grid is None or grid.scale.dtype != F32 or op.operands[0].shape != op.shape:
        return False
    # StableHLO's own lowering handles scales only along the last axis.
    return grid.per_tensor or (op.prim is ops.dequantize and _axis(grid.scale, grid.zero) == op.rank - 1)


def _axis(scale: Array, zero: Array) -> int | None:
    axes = [axis for axis, size in enumerate(np.broadcast_shapes(scale.shape, zero.shape)) if size > 1]
    return axes[0] if len(axes) == 1 else None


def _element(scale: Array, zero: Array, axis: int | None = None) -> str:
    pairs = [f"{float(s):.9e}:{z}" for s, z in np.broadcast(scale.astype(F32), zero)]
    storage = f"{mlir.element_type(zero.dtype)}:f32"
    return (
        f"!quant.uniform<{storage}, {pairs[0]}>"
        if axis is None
        else f"!quant.uniform<{storage}:{axis}, {{{','.join(pairs)}}}>"
    )


def _element_of(grid: Quantization) -> str:
    return _element(grid.scale, grid.zero, _axis(grid.scale, grid.zero))


class QuantizedEmitter(Emitter):
    def __init__(self) -> None:
        super().__init__()
        # Maps a value with a quantized type to its SSA name and that type.
        self._typed: dict[Value, tuple[Ref, str]] = {}

    def ref(self, value: Value) -> Ref:
        if value not in self.refs and value in self._typed:
            self.refs[value] = self.op("bitcast_convert", [self._typed[value][0]], value.type)
        return super().ref(value)

    def typed(self, value: Value, element: str, shape: Shape | None = None) -> Ref:
        if value.is_constant:
            ref = self.typed_constant(value.array, element)
        elif value in self._typed and self._typed[value][1] == element:
            ref = self._typed[value][0]
        else:
            ref = self.op("bitcast_convert", [value], mlir.shaped(value.shape, element))
        if shape in (None, value.shape):
            return ref
        assert shape is not None
        return self.op(
            "broadcast_in_dim", [ref], mlir.shaped(shape, element), broadcast_dimensions=int_array(range(len(shape)))
        )

    def typed_constant(self, array: Array, element: str) -> Ref:
        stored = mlir.Dense(array, mlir.tensor_type(TensorType(array.dtype, array.shape)))
        return self.op("constant", [], mlir.shaped(array.shape, element), value=stored)

    def emit(self, op: Value) -> None:
        grid = op.attrs["output"] if op.prim is ops.quantized else Quantization.of(op)
        if op.prim is ops.dequantize and grid:
            self.refs[op] = self.op("uniform_dequantize", [self.typed(op.operands[0], _element_of(grid))], op.type)
        elif grid:
            element = _element_of(grid)
            self._typed[op] = self._quantized(op, mlir.shaped(op.shape, element)), element
        elif op.prim in (ops.reshape, ops.transpose) and op.operands[0] in self._typed:
            ref, element = self._typed[op.operands[0]]
            attributes = {"permutation": int_array(op.attrs["perm"])} if op.prim is ops.transpose else {}
            self._typed[op] = self.op(op.prim.name, [ref], mlir.shaped(op.shape, element), **attributes), element
        else:
            super().emit(op)

    def _quantized(self, op: Value, type: str) -> Ref:
        if op.prim is ops.quantize:
            return self.op("uniform_quantize", op.operands[:1], type)
        if op.attrs["kind"] in ("conv", "matmul"):
            return self.op("uniform_quantize", [self._sums(op)], type)
        pairs = zip(op.operands, op.attrs["inputs"], strict=True)
        refs = dict(
            zip(
                op.attrs["body"].inputs.values(),
                (self.typed(x, _element_of(grid), op.shape) for x, grid in pairs),
                strict=True,
            )
        )
        inner = _only_op(op)
        return self.op(str(_operator_for(op)), [refs[x] for x in (refs if inner is None else inner.operands)], type)

    def _sums(self, op: Value) -> Ref:
        """Emits the int32 accumulator with its bias. Its scale is the input's scale times the weights'."""
        (x, weight, _), (x_grid, _), sums = op.operands, op.attrs["inputs"], accumulation(op)
        unit = (sums.ratio * float(op.attrs["output"].scale)).astype(F32)
        per_axis = bool((unit != unit[0]).any())
        weight_scale = (sums.ratio * float(op.attrs["output"].scale) / float(x_grid.scale)).astype(F32)

        def element(scale: Array, dtype: DType, axis: int) -> str:
            return _element(scale if per_axis else scale[0], np.zeros((), dtype), axis if per_axis else None)

        form = sums.form
        filters = np.moveaxis(sums.weights.array, form.channel_axis, -1)
        operands = [
            self.typed(x, _element_of(x_grid)),
            self.typed_constant(filters, element(weight_scale, weight.dtype, weight.rank - 1)),
        ]
        type = mlir.shaped(op.shape, element(unit, I32, op.rank - 1))
        if form.kind == "conv":
            total = self.op("convolution", operands, type, **conv_attributes(form.window, form.groups, False, False))
        else:
            total = self.op("dot_general", operands, type, dot_dimension_numbers=dot_numbers(x, weight))
        if not sums.bias.any():
            return total
        bias = self.typed_constant(sums.bias, element(unit, I32, 0))
        return self.op(
            "add",
            [total, self.op("broadcast_in_dim", [bias], type, broadcast_dimensions=int_array([op.rank - 1]))],
            type,
        )
