"""Lowers a quantized bilinear resize: to the U85's own operation, and for the U55 to convolutions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from converters.ir import Value, constant, ops
from converters.ir.ops import Quantization
from converters.ir.types import I8, I16, I32, I64, ceil_log2, highest, lowest
from converters.passes import decline_unless
from converters.passes.quantized_lowering.fixed_point import (
    in_int16,
    multiplier_and_shift,
    on_other_grid,
    requantized,
    rescaled_to,
    shifted_right,
)
from converters.targets.tosa.native import tosa_resize
from converters.targets.tosa.npu.chips import Chip
from converters.targets.tosa.resizing import on_image, samplings_of


def _blended_rows(x: Value, sampling: ops.Sampling, size: int) -> Value:
    """Interpolates along the last axis of an int16 tensor, as a dense layer."""
    taps, weights = ops.Taps.linear(sampling, size, x.static_shape[-1]), np.zeros((size, x.static_shape[-1]), I8)
    np.add.at(weights, (np.arange(size), taps.indices), taps.weights.astype(I8))
    image, filters = x.reshape((1, -1, *x.shape[-2:])), constant(weights[:, None, None])
    return ops.conv(image, filters, ops.full((size,), 0, I64), window=ops.Window.plain((1, 1)), groups=1)


@dataclass(frozen=True)
class _Resize:
    """Each public method is one way to compute it, and takes the image and the new height and width."""

    samplings: Sequence[ops.Sampling]
    grid: Quantization
    output: Quantization

    @property
    def _weight(self) -> int:
        """The sum of one output's weights."""
        return math.prod(one.unit for one in self.samplings)

    def _ratio(self, grid: Quantization) -> float:
        return float(grid.scale) / float(self.output.scale) / self._weight

    def natively(self, image: Value, sizes: ops.Ints) -> Value:
        """The NPU can only shift its sums. The scale changes before that, unless it would clip the pixels."""
        grid, output, bits = self.grid, self.output, ceil_log2(self._weight)
        ends = (np.array([lowest(grid.dtype), highest(grid.dtype)]) - int(grid.zero)) * float(grid.scale / output.scale)
        clips = ends[0] + int(output.zero) < output.low - 0.75 or ends[1] + int(output.zero) > output.high + 0.75
        if self._weight == 2**bits and not clips and (grid.dtype == I8 or not grid.zero):
            rescaled = on_other_grid(image, grid, output)
            return shifted_right(
                tosa_resize(rescaled, samplings=self.samplings, sizes=sizes, is_linear=True), bits, output.dtype
            )
        image, grid = in_int16(image, grid)
        return self._from_wide_sums(
            tosa_resize(image, samplings=self.samplings, sizes=sizes, is_linear=True), bits, self._ratio(grid)
        )

    def _from_wide_sums(self, sums: Value, bits: int, ratio: float) -> Value:
        """The sums are int16 values times at most 2^bits, and `ratio` turns them into output steps."""
        decline_unless(ratio * 2**bits < 2**10, "its output's scale is far smaller than its input's")
        if ratio * 2**bits > 1:
            return requantized(shifted_right(sums, bits - 12, I32), ratio * 2 ** (bits - 12), 2**27, self.output)
        multiplier, shift = map(constant, multiplier_and_shift(ratio * 2**bits))
        return rescaled_to(self.output, shifted_right(sums, bits, I16), multiplier, shift)

    def has_few_phases(self, image: Value, sizes: ops.Ints) -> bool:
        axes = list(zip(self.samplings, image.static_shape[1:3], sizes, strict=True))
        repeats = all(size * one.step == length * one.unit and size % length == 0 for one, length, size in axes)
        stays_near = all(-one.unit <= one.start <= 0 for one in self.samplings)
        return repeats and stays_near and image.dtype == I8 and self._weight <= highest(I8)

    def by_phases(self, image: Value, sizes: ops.Ints) -> Value:
        """With a whole factor, the outputs of each place between the inputs are one 2×2 depthwise convolution."""
        (batch, height, width, channels), window = image.static_shape, ops.Window.plain((2, 2))
        for axis in (1, 2):
            image = ops.concat(
                ops.along(image, axis, slice(1)), image, ops.along(image, axis, slice(-1, None)), axis=axis
            )
        rows, columns = (
            [divmod(one.start + phase * one.step, one.unit) for phase in range(one.unit // one.step)]
            for one in self.samplings
        )

        def phase(row: tuple[int, int], column: tuple[int, int]) -> Value:
            down, across = ([one.unit - n, n] for one, n in zip(self.samplings, (row[1], column[1]), strict=True))
            weights = constant(np.broadcast_to(np.outer(down, across).astype(I8)[..., None], (channels, 2, 2, 1)))
            seen = image[:, row[0] + 1 : row[0] + height + 2, column[0] + 1 : column[0] + width + 2]
            bias, zeros = ops.full((channels,), 0, I32), (int(self.grid.zero), 0)
            sums = ops.conv(seen, weights, bias, window=window, groups=channels, zeros=zeros)
            return requantized(sums, self._ratio(self.grid), self._weight * self.grid.reach, self.output)

        blocks = ops.concat(*(phase(row, column) for row in rows for column in columns), axis=3)
        return (
            blocks.reshape((batch * height, width, len(rows), -1)).transpose((0, 2, 1, 3)).reshape((batch, *sizes, -1))
        )

    def by_convolutions(self, image: Value, sizes: ops.Ints) -> Value:
        if self.has_few_phases(image, sizes):
            return self.by_phases(image, sizes)
        (image, grid), (rows, columns) = in_int16(image, self.grid), self.samplings
        ratio = self._ratio(grid) * 2 ** ceil_log2(rows.unit)  # After the first axis, whose sums are rounded to int16.
        decline_unless(max(rows.unit, columns.unit) <= highest(I8), "its weights need more than 7 bits")
        decline_unless(ratio * columns.unit <= 1.5, "its output's scale is smaller than its input's")
        tall = shifted_right(_blended_rows(image.transpose((0, 3, 2, 1)), rows, sizes[0]), ceil_log2(rows.unit), I16)
        sums = _blended_rows(tall.transpose((0, 1, 3, 2)), columns, sizes[1])
        if self.output.dtype == I8:
            multiplier, shift = multiplier_and_shift(ratio)
            wide = rescaled_to(self.output, sums, constant(multiplier >> 16, I16), constant(shift - 16, I8))
        else:
            wide = requantized(shifted_right(sums, 0, I32), ratio, columns.unit * 2**15, self.output)
        return wide.reshape((image.shape[0], image.shape[3], *sizes)).transpose((0, 2, 3, 1))


def bilinear_resize(op: Value, chip: Chip) -> Value:
    """Vela 5.2 can't place TOSA's bilinear resize on a U55, since it does not fold the rescale into it there."""
    (x,), (grid,), attrs = op.operands, op.attrs["inputs"], ops.core_attributes(op)
    samplings = samplings_of(x, **attrs)
    decline_unless(samplings and all(len(taps.weights) == 2 for taps in attrs["taps"]), "it is not bilinear")
    resize = _Resize(samplings or [], grid, op.attrs["output"])
    return on_image(x, attrs["axes"], op.static_shape, resize.by_convolutions if chip.is_u55 else resize.natively)
