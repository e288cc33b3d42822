"""A layer's filters for the convolution kernel, widened with zeros where that fills more of its lanes."""

import math
from dataclasses import dataclass, replace

import numpy as np

from converters.ir import Array, Value, constant, ops
from converters.ir.types import I8, ceil_divide
from converters.passes.quantized_lowering.layers import LayerForm
from converters.targets.hexagon.kernels.image import Image
from converters.targets.hexagon.kernels.record import defined_in

LANES = defined_in("conv.h", "CONV_LANES")
_MOST_FOLDED = 32


@dataclass(frozen=True)
class Filters:
    image: Image
    weights: Value  # [sets, outputs, kernel y, kernel x, inputs]. There is one set, or one per group or per image.
    bias: Value  # Covers the output channels of all groups, as do the arrays of `form`.
    form: LayerForm

    @classmethod
    def of(cls, op: Value) -> "Filters":
        (x, weights, bias), form = op.operands, op.attrs["form"]
        if form.kind == "matmul":
            depth, outputs = weights.static_shape[-2:]
            weights = weights.reshape((-1, depth, 1, 1, outputs)).transpose((0, 4, 2, 3, 1))
            return cls(_in_rows(x, weights.static_shape[0]), weights, bias, form)
        image = Image.of(x, form.window)
        weights = weights.reshape((form.groups, -1, *image.window.sizes, weights.shape[-1]))
        return cls(_in_rows(x, 1) if image.window == ops.Window.plain((1, 1)) else image, weights, bias, form)

    def with_full_lanes(self) -> "Filters":
        if not self.weights.is_constant:
            return self
        merged = self._with_groups_merged()
        return merged._with_pixels_folded() if merged.weights.shape[0] == 1 else merged

    def zero_weights(self, *shape: int) -> Array:
        """Returns filters of shape [sets, outputs, *shape] that are filled with the weights' zero point."""
        by_group = self.form.weight_zero.astype(I8).reshape(self.form.groups, -1, 1, 1, 1)
        return np.broadcast_to(by_group, (*self.weights.static_shape[:2], *shape))

    def _with_groups_merged(self) -> "Filters":
        """Merges adjacent groups into one with block-diagonal filters, where that takes fewer packets."""
        groups, (_, outputs, *kernel, inputs) = self.form.groups, self.weights.static_shape

        def cost(count: int) -> float:
            return _packets_per_window(math.prod(kernel), count * inputs, count * outputs, count < groups) / count

        count = min((count for count in range(1, groups + 1) if groups % count == 0), key=cost)
        if count == 1:
            return self
        merged = self.zero_weights(*kernel, count * inputs).copy()
        for place in range(count):
            merged[place::count, ..., place * inputs : (place + 1) * inputs] = self.weights.array[place::count]
        weights = constant(merged.reshape(groups // count, count * outputs, *kernel, -1))
        return replace(self, weights=weights, form=replace(self.form, groups=groups // count))

    def _with_pixels_folded(self) -> "Filters":
        """Folds adjacent output pixels into the channels of one, with a window that covers all of theirs."""
        image, window = self.image, self.image.window
        (_, outputs, rows, columns, inputs), stride = self.weights.static_shape, window.strides[1]

        def cost(count: int) -> float:
            width = image.seen_by(count, 1) if count > 1 else columns
            return _packets_per_window(rows * width, inputs, count * outputs, False) / count

        count = min((count for count in range(1, _MOST_FOLDED + 1) if image.outputs[1] % count == 0), key=cost)
        if count == 1:
            return self
        width = image.seen_by(count, 1)
        folded = self.zero_weights(rows, width, inputs).repeat(count, 0)
        for pixel in range(count):
            taps = slice(pixel * stride, pixel * stride + window.extents[1], window.dilations[1])
            folded[pixel, :, :, taps] = self.weights.array[0]
        wider = ops.Window((rows, width), (window.strides[0], count * stride), (window.dilations[0], 1), window.pads)
        channels = np.tile(np.arange(outputs), count)
        return Filters(
            Image(image.shape, wider),
            constant(folded.reshape(1, -1, rows, width, inputs)),
            ops.gather(self.bias, constant(channels), axis=0),
            self.form.of_channels(channels),
        )


def _in_rows(x: Value, count: int) -> Image:
    """Views `x` as `count` images of one row.

    A 1×1 window ignores the pixels' order, and a long row fills the tiles.
    """
    depth = x.static_shape[-1]
    return Image((count, 1, x.static_size // (count * depth), depth), ops.Window.plain((1, 1)))


def _packets_per_window(taps: int, inputs: int, outputs: int, is_one_group: bool) -> float:
    """Estimates a window's packets: the products, the rescaling of each accumulator, the window sum and the stores."""
    vectors = ceil_divide(outputs, LANES)
    products = taps * ceil_divide(inputs, 4) * max(vectors / 2, 0.6)
    return products + 3 * vectors + 5 + (2 if outputs % LANES else 0) + (8 if is_one_group else 0)
