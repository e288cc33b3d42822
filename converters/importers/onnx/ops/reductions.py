"""Imports reductions, and cumulative sums and products."""

from collections.abc import Callable, Sequence

from converters.importers.onnx.registry import onnx_op
from converters.importers.operands import axes_in, axis_in, either, known_number
from converters.ir import Value, ops
from converters.ir.types import F32, F64, I64, is_float

Reduction = Callable[[Value, list[int]], Value]


def _without_axes(reduced: Value, axes: Sequence[int], keepdims: int) -> Value:
    return reduced if keepdims else reduced.reshape([n for axis, n in enumerate(reduced.shape) if axis not in axes])


def _register(name: str, reduction: Reduction) -> None:
    @onnx_op(name)
    def reduce(
        x: Value,
        axes_input: Value | None = None,
        *,
        axes: Sequence[int] | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        given = either(axes_input, axes, "axes") or []
        reduced = sorted(set(axes_in(given, x.rank))) if given or noop_with_empty_axes else list(range(x.rank))
        return _without_axes(reduction(x, reduced), reduced, keepdims)


def _through_float(reduction: Reduction) -> Reduction:
    return lambda x, axes: reduction(x.astype(F32 if x.dtype.itemsize <= 4 else F64), axes).astype(x.dtype)


def _log_sum_exp(x: Value, axes: list[int]) -> Value:
    peak = ops.max_(x, axes)
    shift = ops.select(abs(peak) < float("inf"), peak, 0)
    # The minimum changes no value. It keeps a compiler from fusing a product that makes x into the subtraction.
    return ops.log(ops.sum_(ops.exp(ops.minimum(x, peak) - shift), axes)) + shift


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes: ops.sum_(abs(x), axes),
    "ReduceL2": _through_float(lambda x, axes: ops.sqrt(ops.sum_(x * x, axes))),
    "ReduceLogSum": _through_float(lambda x, axes: ops.log(ops.sum_(x, axes))),
    "ReduceLogSumExp": _through_float(_log_sum_exp),
    "ReduceMax": ops.max_,
    "ReduceMean": lambda x, axes: ops.mean(x, axes=axes),
    "ReduceMin": lambda x, axes: ops.reduce(x, kind="min", axes=axes),
    "ReduceProd": lambda x, axes: ops.reduce(x, kind="product", axes=axes),
    "ReduceSum": ops.sum_,
    "ReduceSumSquare": lambda x, axes: ops.sum_(x * x, axes),
}
for _name, _reduction in _REDUCTIONS.items():
    _register(_name, _reduction)


@onnx_op("ArgMax")
def arg_max(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    axis = axis_in(axis, x.rank)
    if select_last_index:
        index = x.shape[axis] - 1 - ops.argmax(ops.reverse(x, axes=[axis]), axis=axis)
    else:
        index = ops.argmax(x, axis=axis)
    return _without_axes(index.astype(I64), [axis], keepdims)


@onnx_op("ArgMin")
def arg_min(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    flipped = -x if is_float(x.dtype) else ~x  # Unlike negation, this reverses the order of every integer.
    return arg_max(flipped, axis=axis, keepdims=keepdims, select_last_index=select_last_index)


def _register_running(name: str, kind: ops.ReduceKind) -> None:
    @onnx_op(name)
    def running_total(x: Value, axis_input: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        axis = axis_in(known_number(axis_input, "axis"), x.rank)
        flipped = [axis] if reverse else []
        x = ops.reverse(x, axes=flipped)
        if exclusive:
            x = ops.along(ops.pad_axis(x, axis, 1, 0, ops.identity_of(kind, x.dtype)), axis, slice(-1))
        return ops.reverse(ops.cumulative(x, kind=kind, axis=axis), axes=flipped)


_register_running("CumSum", "sum")
_register_running("CumProd", "product")
