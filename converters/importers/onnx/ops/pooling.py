"""Imports pools."""

from collections.abc import Sequence

import numpy as np

from converters.importers.builders.windows import PaddedWindow
from converters.importers.onnx.ops.windows import OptionalInts, channels_first, channels_last, window_over
from converters.importers.onnx.registry import NodeInfo, onnx_op
from converters.ir import Shape, Value, ops
from converters.ir.symbols import guard_min, is_symbolic, product_of
from converters.ir.types import I32, I64, is_float, lowest, require


@onnx_op("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: OptionalInts = None,
    pads: OptionalInts = None,
    storage_order: int = 0,
    strides: OptionalInts = None,
    node: NodeInfo,
) -> list[Value]:
    sliding, image = window_over(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode), channels_last(x)
    peaks = sliding.pool(image, "max")
    indices = [_peak_indices(image, peaks, sliding, storage_order)] if node.wants(1) else []
    if is_float(x.dtype) and _can_miss(sliding.window, x.shape[2:]):
        # A dilated window can miss the input. The standard is silent; ONNX Runtime gives the lowest number.
        peaks = ops.select(ops.equal(sliding.counts(x.shape[2:]), 0), float(np.finfo(x.dtype).min), peaks)
    return [channels_first(result) for result in (peaks, *indices)]


def _can_miss(window: ops.Window, space: Shape) -> bool:
    """True if a window may cover nothing but padding."""
    return max(window.dilations) > 1 or not window.pads_below_kernel if is_symbolic(space) else window.can_miss(space)


def _peak_indices(image: Value, peaks: Value, sliding: PaddedWindow, storage_order: int) -> Value:
    """Returns the index, in the flattened channels-first input, of each window's first largest element."""
    axes = range(1, image.rank - 1)[:: -1 if storage_order else 1]
    space = [image.shape[axis] for axis in axes]
    places = ops.flat_index([ops.iota(image.shape, axis) for axis in axes], space)
    values, places = (
        ops.pad_for(sliding.padded(x, filler), sliding.window, filler)
        for x, filler in ((image, lowest(image.dtype)), (places, -1))
    )
    found = ops.full(peaks.shape, -1, I32)
    for seen, place in reversed(list(zip(sliding.window.taps(values), sliding.window.taps(places), strict=True))):
        is_peak = ops.equal(seen, peaks) | ops.is_nan(seen) if is_float(image.dtype) else ops.equal(seen, peaks)
        found = ops.select(is_peak & (place >= 0), place, found)
    planes = ops.iota(image.shape, 0, I64) * image.shape[-1] + ops.iota(image.shape, image.rank - 1, I64)
    return found.astype(I64) + planes * product_of(space)


@onnx_op("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: OptionalInts = None,
    pads: OptionalInts = None,
    strides: OptionalInts = None,
) -> Value:
    sliding, image = window_over(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode), channels_last(x)
    if not count_include_pad:
        return channels_first(sliding.average(image))
    # Stated padding counts, so it becomes part of the image. What ceil_mode adds never counts.
    stated = window_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    pairs = list(zip(stated.pads, sliding.pads, strict=True))
    counted = [(before, guard_min(after, end)) for (before, after), (_, end) in pairs]
    uncounted = [(0, end - guard_min(after, end)) for (_, after), (_, end) in pairs]
    image = ops.pad(image, pads=[(0, 0), *counted, (0, 0)], value=0)
    return channels_first(PaddedWindow.of(sliding.window, uncounted).average(image))


@onnx_op("LpPool")
def lp_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: OptionalInts = None,
    p: int = 2,
    pads: OptionalInts = None,
    strides: OptionalInts = None,
) -> Value:
    require(p > 0, "p is not positive")
    sliding = window_over(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)

    def formula(image: Value) -> Value:
        return ops.power(sliding.pool(ops.power(abs(image), p), "sum"), 1 / p)

    return channels_first(ops.in_float32(formula, channels_last(x)))


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.mean(x, axes=range(2, x.rank))


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return ops.max_(x, range(2, x.rank))


@onnx_op("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return ops.in_float32(lambda x: ops.power(ops.sum_(ops.power(abs(x), p), range(2, x.rank)), 1 / p), x)
