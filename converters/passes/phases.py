"""Rewrites a transposed convolution as a plain one that multiplies no inserted zeros: its sub-pixel form.

The outputs at each offset within a stride, a *phase*, meet only their own taps. So each phase is a small plain
convolution of the input as it is, and all of them together are one with more filters.
"""

from dataclasses import dataclass, replace

import numpy as np

from converters.ir import Array, StaticShape, Value, constant, ops
from converters.ir.types import ceil_divide


@dataclass(frozen=True)
class Phases:
    filters: Value  # In the order [group][phase][channel], which keeps each group's together.
    window: ops.Window
    channels: Array  # The output channel of each filter.
    _groups: int
    _strides: StaticShape
    _starts: StaticShape
    _shape: StaticShape

    @classmethod
    def of(cls, op: Value, window: ops.Window, groups: int, weight_zero: Value) -> "Phases":
        """Splits `op`, whose first operands are the input and the weights. The zero point may be per channel."""
        (x, weights, *_), rank, strides = op.operands, window.rank, window.strides
        taps = [ceil_divide(extent, stride) for extent, stride in zip(window.extents, strides, strict=True)]

        # For each phase and tap, the filter's element; or the one past its end, which holds the zero point.
        zero = weight_zero.reshape((-1, *[1] * (rank + 1)))
        pads, starts = [], []
        for axis, (count, stride) in enumerate(zip(taps, strides, strict=True)):
            size, gap, cropped = window.sizes[axis], window.dilations[axis], window.pads[axis][0]
            reach = (count - 1 - np.arange(count)) * stride + np.arange(stride)[:, None]
            chosen = np.where((reach % gap == 0) & (reach // gap < size), reach // gap, size).reshape(-1)
            filler = ops.broadcast_to(zero, ops.replaced(weights.shape, axis + 1, 1))
            weights = ops.gather(ops.concat(weights, filler, axis=axis + 1), constant(chosen), axis=axis + 1)
            first, last = cropped // stride, (cropped + op.static_shape[axis + 1] - 1) // stride
            pads.append((max(count - 1 - first, 0), max(last + 1 - x.static_shape[axis + 1], 0)))
            starts.append(cropped - (count - 1 - pads[-1][0]) * stride)

        phase_axes, tap_axes, depth = range(2, 2 + 2 * rank, 2), range(3, 2 + 2 * rank, 2), weights.shape[-1]
        by_phase = weights.reshape((groups, -1, *np.ravel([strides, taps], "F").tolist(), depth))
        filters = by_phase.transpose((0, *phase_axes, 1, *tap_axes, 2 + 2 * rank)).reshape((-1, *taps, depth))
        channels = np.arange(op.static_shape[-1]).reshape(groups, 1, -1).repeat(np.prod(strides), 1).reshape(-1)
        plain = replace(ops.Window.plain(tuple(taps)), pads=tuple(pads))
        return cls(filters, plain, channels, groups, strides, tuple(starts), op.static_shape)

    def by_filter(self, by_channel: Value) -> Value:
        return ops.gather(by_channel, constant(self.channels), axis=0)

    def interleaved(self, phases: Value) -> Value:
        """Interleaves the plain convolution's result into that of the transposed one."""
        (batch, *space, _), rank = phases.static_shape, self.window.rank
        apart = phases.reshape((batch, *space, self._groups, *self._strides, -1))
        side_by_side = [axis for spatial in range(1, rank + 1) for axis in (spatial, spatial + rank + 1)]
        whole = apart.transpose((0, *side_by_side, rank + 1, 2 * rank + 2))
        whole = whole.reshape((batch, *np.multiply(space, self._strides).tolist(), self._shape[-1]))
        return ops.slice_(whole, starts=(0, *self._starts, 0), sizes=self._shape, strides=(1,) * whole.rank)
