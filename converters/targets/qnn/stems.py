"""Gives a network's first convolution more channels and no stride.

The HTP stores an image in tiles of 32 channels. An RGB image fills a tenth of them, and a strided convolution first
copies all of those tiles.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from converters.ir import Graph, Trait, Value, ops
from converters.ir.graph import in_order
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import ceil_divide
from converters.passes.quantized_lowering.sink import is_known
from converters.targets.qnn.convolutions import with_zeros

_MOST_CHANNELS = 64  # After the pixels of a stride have become channels.


def _is_stem(op: Value) -> bool:
    """True for a strided convolution of one shallow image that came in channels first.

    The compiler has good kernels of its own for an image that comes in channels last, and for patches.
    """
    if op.prim is not ops.conv or op.rank != 4 or op.attrs["groups"] != 1 or not is_known(op.operands[1]):
        return False
    (batch, *space, channels), window = op.operands[0].static_shape, op.attrs["window"]
    is_shallow = batch == 1 and channels <= 4 and channels * math.prod(window.strides) <= _MOST_CHANNELS
    axes = zip(space, window.sizes, window.strides, strict=True)
    overlaps = all(size > stride > 1 and length % stride == 0 for length, size, stride in axes)
    before = in_order(op.operands[:1], stop=lambda x: Trait.ELEMENTWISE not in x.prim.traits)
    is_channels_first = any(x.prim is ops.transpose for x in before)
    return is_shallow and overlaps and max(window.dilations) == 1 and is_channels_first


def _in_blocks(op: Value, x: Value, weights: Value, bias: Value) -> Value:
    (_, height, width, channels), window = x.static_shape, op.attrs["window"]
    (down, across), rows, columns = window.strides, height // window.strides[0], width // window.strides[1]
    # Of the equal ways to write this space-to-depth, the schedule favours the one on channels-first data.
    blocks = ops.move_axis(x, 3, 1).reshape((channels * rows, down, columns, across)).transpose((1, 3, 0, 2))
    image = ops.move_axis(blocks.reshape((1, -1, rows, columns)), 1, 3)

    taps, zeros, pads = [], [], []
    for size, stride, (before, _), length, outputs in zip(
        window.sizes, window.strides, window.pads, (rows, columns), op.static_shape[1:3], strict=True
    ):
        lead = -before % stride
        taps.append(count := ceil_divide(lead + size, stride))
        zeros.append((lead, count * stride - lead - size))
        pads.append((first := ceil_divide(before, stride), max(outputs + count - 1 - first - length, 0)))

    def by_block(filters: Value) -> Value:
        whole = ops.pad(filters, pads=[(0, 0), *zeros, (0, 0)], value=0)
        split = whole.reshape((-1, taps[0], down, taps[1], across, channels)).transpose((0, 1, 3, 2, 4, 5))
        return split.reshape((-1, *taps, down * across * channels))

    plain = replace(ops.Window.plain(tuple(taps)), pads=tuple(pads))
    return op.with_operands(image, with_zeros(weights, by_block), bias, window=plain)


def deepen_stems(graph: Graph) -> Graph:
    """Moves the pixels of each stride into the channels, and the filters' taps with them.

    conv(%0: [1,224,224,3], size 3×3, stride 2×2)    →    conv(space_to_depth(%0): [1,112,112,12], size 2×2)
    """

    def deepen(op: Value, new: Mapping[Value, Value]) -> Value | None:
        deep = _in_blocks(op, *(new[x] for x in op.operands)) if _is_stem(op) else None
        return deep if deep is not None and deep.shape == op.shape else None

    return rewrite_graph(graph, deepen)
