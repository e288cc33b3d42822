"""Pools."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from converters.importers.onnx.ops.windows import (
    OptionalInts,
    channels_first,
    channels_last,
    end_pads_of_ceil_mode,
    rounded_up,
    window_over,
)
from converters.importers.onnx.registry import NodeInfo, onnx_op
from converters.ir import Value, constant, ops
from converters.ir.symbols import (
    guard_max,
    guard_min,
    static,
)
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
    window = window_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    window = rounded_up(x, window) if ceil_mode else window
    image = channels_last(x)
    peaks = ops.pool(image, kind="max", window=window)
    indices = [_peak_indices(image, peaks, window, storage_order)] if node.wants(1) else []
    if is_float(x.dtype) and window.can_miss(x.shape[2:]):
        # A dilated window can miss the input. The standard is silent; ONNX Runtime gives the lowest number.
        peaks = ops.select(constant(window.counts(x.shape[2:]) == 0), float(np.finfo(x.dtype).min), peaks)
    return [channels_first(result) for result in (peaks, *indices)]


def _peak_indices(image: Value, peaks: Value, window: ops.Window, storage_order: int) -> Value:
    """The place in the flattened channels-first input of each window's first largest element."""
    batch, *space, channels = image.static_shape
    area = math.prod(space)
    places = np.arange(area, dtype=I32).reshape((1, *space, 1), order="F" if storage_order else "C")
    padded_places = np.pad(places, window.tensor_pads, constant_values=-1)
    taps = zip(window.taps(ops.pad_for(image, window, lowest(image.dtype))), window.taps(padded_places), strict=True)
    found = ops.full(peaks.shape, -1, I32)
    for values, tap_places in reversed(list(taps)):
        is_peak = ops.equal(values, peaks) | ops.is_nan(values) if is_float(image.dtype) else ops.equal(values, peaks)
        found = ops.select(is_peak & constant(tap_places >= 0), constant(tap_places), found)
    planes = np.arange(batch * channels).reshape(batch, *[1] * len(space), channels) * area
    return found.astype(I64) + constant(planes, I64)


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
    stated = window_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    image = channels_last(x)
    if not count_include_pad:
        return channels_first(ops.average_pool(image, window=rounded_up(x, stated) if ceil_mode else stated))
    # Stated padding counts, so it becomes part of the image. What ceil_mode adds never counts.
    ends = end_pads_of_ceil_mode(x, stated) if ceil_mode else [after for _, after in stated.pads]
    pairs = list(zip(stated.pads, ends, strict=True))
    counted = [(before, guard_min(after, end)) for (before, after), end in pairs]
    window = replace(stated, pads=tuple((0, static(guard_max(end - after, 0))) for (_, after), end in pairs))
    return channels_first(ops.average_pool(ops.pad(image, pads=[(0, 0), *counted, (0, 0)], value=0), window=window))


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
    window = window_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    window = rounded_up(x, window) if ceil_mode else window

    def formula(image: Value) -> Value:
        return ops.power(ops.pool(ops.power(abs(image), p), kind="sum", window=window), 1 / p)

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
