"""Rewrites the integer convolutions that an NPU lacks, or runs one output pixel at a time. All results stay exact.

A convolution's rescale is free only if it follows at once, so each rewrite builds both before it moves the result.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from converters.ir import Array, Graph, Value, constant, ops
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.symbols import static
from converters.ir.types import I8, I16, rounded_up
from converters.targets.tosa.npu.chips import LARGEST_STRIDE, Chip, native_stride

_LARGEST_DILATION, _CHANNELS_AT_ONCE = 2, 16
_CYCLES_TO_REARRANGE = 5  # For each element, into a mosaic and back.


@dataclass(frozen=True)
class _Layer:
    """A convolution with constant weights, and what turns its sums into narrow results."""

    x: Value
    weights: Array  # As [outputs, *kernel, the inputs of a group].
    bias: Array
    window: ops.Window
    groups: int
    zeros: tuple[int, int]
    channels: Array  # For each output, the channel of the original convolution whose scale it has.
    finish: Callable[[Value, Array], Value]
    takes_any_stride: bool  # Whether Vela can split a long stride by itself.

    def padded(self, pads: ops.Pads) -> Value:
        return ops.pad_or_crop(self.x, [(0, 0), *pads, (0, 0)], self.zeros[0])

    def kernel_in_whole_strides(self) -> Array:
        pads = [(0, -size % stride) for size, stride in zip(self.window.sizes, self.window.strides, strict=True)]
        return np.pad(self.weights, [(0, 0), *pads, (0, 0)], constant_values=self.zeros[1])

    def lowered(self) -> Value:
        window, is_depthwise = self.window, 1 < self.groups == self.x.shape[-1]
        if window.rank == 1:
            flat = replace(
                self, x=ops.stack([self.x], 1), weights=self.weights[:, None], window=window.with_unit_axes(1, 0)
            )
            return (result := flat.lowered()).reshape((result.shape[0], *result.shape[2:]))
        if self.groups > 1 and not is_depthwise:
            return _by_groups(self)
        if window.rank == 3:
            return _without_depth(self, is_depthwise)
        if max(window.dilations) > _LARGEST_DILATION:
            filled = _with_gaps_filled(self)
            return _on_mosaic(self) if _is_mosaic_cheaper(self, filled) else filled.lowered()
        if max(window.strides) > LARGEST_STRIDE and max(window.dilations) == 1 and self.groups == 1:
            return _on_patches(self)
        if max(window.strides) > LARGEST_STRIDE and not self.takes_any_stride:
            steps = tuple(map(native_stride, window.strides))
            rows, columns = (stride // step for stride, step in zip(window.strides, steps, strict=True))
            return replace(self, window=replace(window, strides=steps)).lowered()[:, ::rows, ::columns]
        operands = self.x, constant(self.weights), constant(self.bias)
        return self.finish(ops.conv(*operands, window=window, groups=self.groups, zeros=self.zeros), self.channels)


def _by_groups(layer: _Layer) -> Value:
    """Small groups share a convolution, with zeros between them, until that fills the NPU's width."""
    outputs, inputs = len(layer.weights) // layer.groups, layer.weights.shape[-1]
    together, parts = max(_CHANNELS_AT_ONCE // outputs, 1), []
    for first in range(0, layer.groups, together):
        count = min(together, layer.groups - first)
        own = slice(first * outputs, (first + count) * outputs)
        weights = np.full((count * outputs, *layer.window.sizes, count * inputs), layer.zeros[1], I8)
        for n, filters in enumerate(np.split(layer.weights[own], count)):
            weights[n * outputs : (n + 1) * outputs, ..., n * inputs : (n + 1) * inputs] = filters
        x = layer.x[..., first * inputs : (first + count) * inputs]
        parts.append(replace(layer, x=x, weights=weights, bias=layer.bias[own], groups=1, channels=layer.channels[own]))
    return ops.concat(*(part.lowered() for part in parts), axis=layer.x.rank - 1)


def _without_depth(layer: _Layer, is_depthwise: bool) -> Value:
    """Makes a 3-D convolution 2-D. The frames under the kernel become more channels, or if depthwise, more rows."""
    window, (batch, frames, height, width, channels) = layer.window, layer.x.static_shape
    shape, plane = (batch, *window.output_space((frames, height, width)), -1), window.only(1, 2)
    if plane == ops.Window.plain((1, 1)):
        x, flat = layer.x.reshape((batch, frames, -1, channels)), window.only(0, 1)
        return replace(layer, x=x, weights=layer.weights[:, :, 0], window=flat).lowered().reshape(shape)
    padded, line = layer.padded([window.pads[0], (0, 0), (0, 0)]), window.only(0).with_unit_axes(0, 2)
    taps, depth = [tap.reshape((-1, height, width, channels)) for tap in line.taps(padded)], window.sizes[0]
    if not is_depthwise or depth == 1:
        weights = np.moveaxis(layer.weights, 1, 3).reshape(len(layer.weights), *plane.sizes, -1)
        return replace(layer, x=ops.concat(*taps, axis=3), weights=weights, window=plane).lowered().reshape(shape)
    spread = np.full((len(layer.weights), plane.extents[0], depth, plane.sizes[1], 1), layer.zeros[1], I8)
    spread[:, :: plane.dilations[0]] = layer.weights.swapaxes(1, 2)
    tall = ops.Window(
        (plane.extents[0] * depth, plane.sizes[1]),
        (plane.strides[0] * depth, plane.strides[1]),
        (1, plane.dilations[1]),
        ((plane.pads[0][0] * depth, plane.pads[0][1] * depth), plane.pads[1]),
    )
    x, weights = (
        ops.concat(*taps, axis=2).reshape((-1, height * depth, width, channels)),
        spread.reshape(-1, *tall.sizes, 1),
    )
    return replace(layer, x=x, weights=weights, window=tall).lowered().reshape(shape)


def _on_patches(layer: _Layer) -> Value:
    """Moves each patch of one stride into the channels, after which the stride is 1."""
    window, (batch, *space, channels) = layer.window, layer.x.static_shape
    (tall, wide), sizes = window.strides, [-(-n // s) for n, s in zip(window.sizes, window.strides, strict=True)]
    rows, columns = (n + size - 1 for n, size in zip(window.output_space(tuple(space)), sizes, strict=True))
    axes = zip(window.pads, space, (rows * tall, columns * wide), strict=True)
    x = layer.padded([(before, wanted - before - length) for (before, _), length, wanted in axes])
    weights = layer.kernel_in_whole_strides()
    x = x.reshape((batch * rows, tall, columns, -1)).transpose((0, 2, 1, 3)).reshape((batch, rows, columns, -1))
    weights = weights.reshape(-1, sizes[0], tall, sizes[1], wide * channels).swapaxes(2, 3)
    plain = ops.Window.plain(tuple(sizes))
    return replace(layer, x=x, weights=weights.reshape(len(weights), *sizes, -1), window=plain).lowered()


def _with_gaps_filled(layer: _Layer) -> _Layer:
    """Puts zeros between the kernel's weights, until the NPU has the dilation that is left."""
    window = layer.window
    kept = tuple(math.gcd(dilation, _LARGEST_DILATION) for dilation in window.dilations)
    tall, wide = (dilation // own for dilation, own in zip(window.dilations, kept, strict=True))
    sizes = (window.sizes[0] - 1) * tall + 1, (window.sizes[1] - 1) * wide + 1
    weights = np.full((len(layer.weights), *sizes, layer.weights.shape[-1]), layer.zeros[1], I8)
    weights[:, ::tall, ::wide] = layer.weights
    return replace(layer, weights=weights, window=replace(window, sizes=sizes, dilations=kept))


def _is_mosaic_cheaper(layer: _Layer, filled: _Layer) -> bool:
    def cycles_per_output(layer: _Layer) -> float:
        return math.prod(layer.window.sizes) * max(layer.weights.shape[-1], _CHANNELS_AT_ONCE) / 256

    spans = zip(layer.x.static_shape[1:3], layer.window.pads, strict=True)
    growth = math.prod(1 + max(pads) / length for length, pads in spans)
    on_mosaic = growth * (cycles_per_output(layer) + _CYCLES_TO_REARRANGE)
    return max(layer.window.strides) == 1 and on_mosaic < cycles_per_output(filled)


def _on_mosaic(layer: _Layer) -> Value:
    """Pixels that lie one dilation apart become tiles of a mosaic, on which the kernel has no gaps.

    The padding before each tile also serves as the padding after the one before it.
    """
    window, (batch, *space, channels) = layer.window, layer.x.static_shape
    outputs, (tall, wide) = list(map(static, window.output_space(tuple(space)))), window.dilations
    lengths = [
        rounded_up(max(length + before, length + after, size), dilation)
        for length, (before, after), size, dilation in zip(space, window.pads, outputs, window.dilations, strict=True)
    ]
    x = layer.padded(
        [(before, n - before - length) for (before, _), length, n in zip(window.pads, space, lengths, strict=True)]
    )
    rows, columns, swapped = lengths[0] // tall, lengths[1] // wide, (0, 2, 1, 4, 3, 5)
    mosaic = x.reshape((batch, rows, tall, columns, wide, channels)).transpose(swapped).reshape(x.shape)
    dense = replace(window, dilations=(1, 1), pads=tuple((0, size - 1) for size in window.sizes))
    tiles = replace(layer, x=mosaic, window=dense).lowered().reshape((batch, tall, rows, wide, columns, -1))
    return tiles.transpose(swapped).reshape((batch, *lengths, -1))[:, : outputs[0], : outputs[1]]


def _transposed(layer: _Layer, shape: ops.Ints) -> Value:
    """One plain convolution computes the outputs between two inputs as channels, which then move to their places."""
    window, rank, outputs = layer.window, layer.window.rank, len(layer.weights)
    sizes = [-(-size // stride) for size, stride in zip(window.sizes, window.strides, strict=True)]
    weights = layer.kernel_in_whole_strides()
    weights = weights.reshape(outputs, *itertools.chain(*zip(sizes, window.strides, strict=True)), -1)
    taps, phases = range(1, 2 * rank, 2), range(2, 2 * rank + 1, 2)
    weights = np.flip(weights, tuple(taps)).transpose(*phases, 0, *taps, -1).reshape(-1, *sizes, weights.shape[-1])

    pads, crops = [], []
    for (before, _), stride, size, length, wanted in zip(
        window.pads, window.strides, sizes, layer.x.static_shape[1:-1], shape[1:-1], strict=True
    ):
        first, end = before // stride, -(-(before + wanted) // stride)  # The inputs whose outputs are kept.
        pads.append((size - 1 - first, end - length))
        crops.append(slice(before % stride, before % stride + wanted))
    x = layer.padded([(min(before, 0), min(after, 0)) for before, after in pads])
    plain = replace(
        ops.Window.plain(tuple(sizes)), pads=tuple((max(before, 0), max(after, 0)) for before, after in pads)
    )
    bias, channels = (np.tile(one, math.prod(window.strides)) for one in (layer.bias, layer.channels))
    blocks = replace(layer, x=x, weights=weights, bias=bias, window=plain, channels=channels).lowered()
    batch, *space = blocks.static_shape[:-1]
    order = 0, *itertools.chain(*((1 + axis, 1 + rank + axis) for axis in range(rank))), 2 * rank + 1
    whole = batch, *(n * stride for n, stride in zip(space, window.strides, strict=True)), outputs
    return (
        blocks.reshape((batch, *space, *window.strides, outputs)).transpose(order).reshape(whole)[(slice(None), *crops)]
    )


def _rewritten(last: Value, rescale: Value, sums: Value, new: Mapping[Value, Value], chip: Chip) -> Value | None:
    x, weights, bias = (new[operand] for operand in sums.operands)
    window, groups, outputs = sums.attrs["window"], sums.attrs["groups"], sums.static_shape[-1]
    factors = [new[factor] for factor in rescale.operands[1:]]
    is_known = (
        all(one.is_constant for one in (weights, bias, *factors)) and x.dtype in (I8, I16) and weights.dtype == I8
    )
    if not is_known or any(factor.size not in (1, factor.shape[-1]) for factor in factors) or window.rank > 3:
        return None

    def finish(sums: Value, channels: Array) -> Value:
        own = (constant(one.array.reshape(-1)[channels]) if one.size > 1 else one.reshape(()) for one in factors)
        result = rescale.with_operands(sums, *own)
        return result if last is rescale else last.with_operands(result)

    absorb(sums, rescale)
    if sums.prim is ops.conv and x.prim is ops.pad and x.attrs["value"] == sums.attrs["zeros"][0]:
        batch, *space, channels = x.attrs["pads"]
        pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(window.pads, space, strict=True))
        if batch == channels == (0, 0) and replace(window, pads=pads).pads_below_kernel:
            x, window = x.operands[0], replace(window, pads=pads)
    layer = _Layer(
        x, weights.array, bias.array, window, groups, sums.attrs["zeros"], np.arange(outputs), finish, not chip.is_u55
    )
    if sums.prim is ops.conv:
        return layer.lowered()
    is_plain = groups == 1 and max(window.dilations) == 1 and window.pads_below_kernel
    return _transposed(layer, sums.static_shape) if is_plain and window.rank <= 2 else None


def rewrite_convolutions(graph: Graph, chip: Chip) -> Graph:
    """Before and after, for the patches of a vision transformer:

    rescale(conv(%0: [1,224,224,3], size 16x16, stride 16x16))    →    rescale(conv(%0 as [1,14,14,768], size 1x1))
    """

    def rewrite(op: Value, new: Mapping[Value, Value]) -> Value | None:
        rescale = op.operands[0] if op.prim is ops.clamp and graph.has_one_use(op.operands[0]) else op
        if rescale.prim is not ops.rescale or (sums := rescale.operands[0]).prim not in (ops.conv, ops.conv_transpose):
            return None
        return _rewritten(op, rescale, sums, new, chip) if graph.has_one_use(sums) and sums.shape == op.shape else None

    return rewrite_graph(graph, rewrite)
