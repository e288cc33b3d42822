"""Matrix products, convolutions and pools, brought to the few forms that TOSA has."""

from dataclasses import replace

from converters.ir import Value, ops
from converters.ir.types import I8, I16, is_float, lowest
from converters.passes import fewer_axes, zero_points
from converters.targets.tosa import native
from converters.targets.tosa.legality import LEGALITY, leftover, within_level

LEGALITY.rule(ops.conv, ops.conv_transpose, ops.matmul)(zero_points.with_signed_operands)
LEGALITY.rule(ops.matmul)(fewer_axes.matmul_of_rank_3)


def _has_native_type(op: Value) -> bool:
    return op.operands[0].dtype in (I8, I16) or is_float(op.dtype)


def _is_native_pool(op: Value) -> bool:
    window = op.attrs["window"]
    is_plain = max(window.dilations) == 1 and op.attrs.get("kind", "max") == "max"
    return is_plain and _has_native_type(op) and within_level(window)


@LEGALITY.rule(ops.conv, ops.conv_transpose, ops.pool, ops.average_pool)
def _one_dimension_as_two(op: Value) -> Value | None:
    if op.rank != 3 or (len(op.operands) == 1 and not _is_native_pool(op)):
        return None
    operands = [x.reshape((x.shape[0], 1, *x.shape[1:])) if x.rank == 3 else x for x in op.operands]
    return op.with_operands(*operands, window=op.attrs["window"].with_unit_axes(1, 0)).reshape(op.shape)


@LEGALITY.rule(ops.pool, ops.average_pool)
def _pool_first_axis_apart(op: Value) -> Value | None:
    """Splits off the first spatial axis. Both max and average pooling are separable."""
    (x,), window = op.operands, op.attrs["window"]
    if window.rank <= 2 or not _is_native_pool(op):
        return None
    planes = op.with_operands(x.reshape((-1, *x.shape[2:])), window=window.only(*range(1, window.rank)))
    return op.with_operands(planes.reshape((*x.shape[:2], -1)), window=window.only(0)).reshape(op.shape)


@LEGALITY.rule(ops.pool)
def _pad_before_pool(op: Value) -> Value | None:
    (x,), window = op.operands, op.attrs["window"]
    if not _is_native_pool(op) or window.pads_below_kernel:
        return None
    return op.with_operands(ops.pad_for(x, window, lowest(x.dtype)), window=window.unpadded())


@LEGALITY.rule(ops.conv, ops.pool, ops.average_pool, ops.integer_average_pool)
def _trim_leftover(op: Value) -> Value | None:
    """Trims what lies past the last window, from the padding first and then from the input."""
    x, *rest = op.operands
    if not any(spare := leftover(op)) or (not rest and not _is_native_pool(op)):
        return None
    window = op.attrs["window"]
    ends = [after - extra for (_, after), extra in zip(window.pads, spare, strict=True)]
    if any(size + end <= 0 for size, end in zip(x.shape[1:-1], ends, strict=True)):  # Windows only see padding.
        if not rest:
            return None
        return op.with_operands(ops.pad_for(x, window, op.attrs["zeros"][0]), *rest, window=window.unpadded())
    x = ops.pad_or_crop(x, [(0, 0), *((0, min(end, 0)) for end in ends), (0, 0)], 0)
    pads = tuple((before, max(end, 0)) for (before, _), end in zip(window.pads, ends, strict=True))
    return op.with_operands(x, *rest, window=replace(window, pads=pads))


@LEGALITY.rule(ops.conv)
def _grouped_conv(op: Value) -> Value | None:
    (x, weight, bias), window, groups = op.operands, op.attrs["window"], op.attrs["groups"]
    if groups == 1:
        return None
    if window.rank == 2 and groups == x.shape[-1] and op.dtype != I16:
        filters = ops.move_axis(weight, 0, -1).reshape((*window.sizes, groups, -1))
        return native.tosa_depthwise(x, filters, bias, window=window, zeros=op.attrs["zeros"])
    inputs, outputs = weight.shape[-1], weight.shape[0] // groups
    parts = []
    for group in range(groups):
        mine = slice(group * outputs, (group + 1) * outputs)
        parts.append(
            op.with_operands(x[..., group * inputs : (group + 1) * inputs], weight[mine], bias[mine], groups=1)
        )
    return ops.concat(*parts, axis=op.rank - 1)


@LEGALITY.rule(ops.conv)
def _conv_of_wide_integers(op: Value) -> Value | None:
    """Computes a convolution of wide integers as one matmul per kernel position."""
    (x, weight, bias), window, groups = op.operands, op.attrs["window"], op.attrs["groups"]
    if is_float(op.dtype) or ops.is_byte(weight.dtype):
        return None
    filters, total = weight.reshape((groups, weight.shape[0] // groups, -1, weight.shape[-1])), bias
    for number, tap in enumerate(window.taps(ops.pad_for(x, window, 0))):
        rows = tap.reshape((-1, groups, weight.shape[-1])).transpose((1, 0, 2))
        columns = filters[:, :, number : number + 1].reshape((groups, -1, weight.shape[-1])).transpose((0, 2, 1))
        total = total + ops.matmul(rows, columns).transpose((1, 0, 2)).reshape((*tap.shape[:-1], -1))
    return total
