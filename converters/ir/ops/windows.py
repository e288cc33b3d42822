"""Sliding windows and pools. Tensors are channels-last, [batch, *space, channels], as every target prefers."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce as fold
from typing import Any, Self, TypeVar

import numpy as np

from converters.ir.builder import constant, primitive
from converters.ir.graph import Value
from converters.ir.ops.elementwise import in_float32
from converters.ir.ops.movement import full, pad
from converters.ir.ops.reductions import ReduceKind, combiner_of, identity_of
from converters.ir.symbols import (
    guard_at_least,
    is_symbolic,
    static,
)
from converters.ir.types import Array, Scalar, Shape, StaticShape, TensorType, is_float, require

Tensor = TypeVar("Tensor", Value, Array)


@dataclass(frozen=True)
class Window:
    sizes: StaticShape
    strides: StaticShape
    dilations: StaticShape
    pads: tuple[tuple[int, int], ...]

    def __post_init__(self) -> None:
        lengths = {len(self.sizes), len(self.strides), len(self.dilations), len(self.pads)}
        require(len(lengths) == 1, "kernel, strides, dilations and pads differ in length")
        require(
            min((*self.sizes, *self.strides, *self.dilations)) > 0,
            "kernel, strides and dilations must be positive",
        )

    def __str__(self) -> str:
        parts = {"size": self.sizes, "stride": self.strides, "dilation": self.dilations}
        text = [f"{name} {'x'.join(map(str, values))}" for name, values in parts.items()]
        return f"({', '.join(text)}, pad {'x'.join(f'{before}_{after}' for before, after in self.pads)})"

    @classmethod
    def plain(cls, sizes: StaticShape) -> Self:
        return cls(sizes, (1,) * len(sizes), (1,) * len(sizes), ((0, 0),) * len(sizes))

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def extents(self) -> StaticShape:
        """The size of the dilated window."""
        return tuple((size - 1) * step + 1 for size, step in zip(self.sizes, self.dilations, strict=True))

    @property
    def tensor_pads(self) -> tuple[tuple[int, int], ...]:
        return ((0, 0), *self.pads, (0, 0))

    @property
    def pads_below_kernel(self) -> bool:
        return all(max(pads) < size for pads, size in zip(self.pads, self.sizes, strict=True))

    def unpadded(self) -> Self:
        return replace(self, pads=((0, 0),) * self.rank)

    def only(self, *axes: int) -> "Window":
        """Returns the window along some of its axes."""
        parts = (self.sizes, self.strides, self.dilations)
        sizes, strides, dilations = (tuple(part[axis] for axis in axes) for part in parts)
        return Window(sizes, strides, dilations, tuple(self.pads[axis] for axis in axes))

    def with_unit_axes(self, before: int, after: int) -> "Window":
        parts = (self.sizes, self.strides, self.dilations)
        sizes, strides, dilations = ((1,) * before + part + (1,) * after for part in parts)
        return Window(sizes, strides, dilations, ((0, 0),) * before + self.pads + ((0, 0),) * after)

    def output_space(self, space: Shape) -> Shape:
        require(len(space) == self.rank, f"a {self.rank}-D window on {len(space)} spatial axes")
        require(all(min(pair) >= 0 for pair in self.pads), "pads are negative")
        slack = [n + sum(pair) - extent for n, pair, extent in zip(space, self.pads, self.extents, strict=True)]
        require(
            all(guard_at_least(room, 0) for room in slack),
            f"the window {list(self.extents)} is larger than the padded input {list(space)}",
        )
        return tuple(room // stride + 1 for room, stride in zip(slack, self.strides, strict=True))

    def taps(self, padded: Tensor) -> Iterator[Tensor]:
        """Yields, for each kernel position in row-major order, the input elements that the outputs read there."""
        outputs = self.unpadded().output_space(padded.shape[1:-1])
        for position in itertools.product(*map(range, self.sizes)):
            spans = zip(position, self.dilations, self.strides, outputs, strict=True)
            space: list[slice] = [slice(at * gap, at * gap + (n - 1) * step + 1, step) for at, gap, step, n in spans]
            index: Any = (slice(None), *space, slice(None))
            yield padded[index]

    def can_miss(self, space: Shape) -> bool:
        """True if some output's window may lie wholly in the padding."""
        reaches = all(max(pair) < extent for pair, extent in zip(self.pads, self.extents, strict=True))
        return not (reaches and max(self.dilations) == 1) and not self.counts(space).all()

    def counts(self, space: Shape) -> Array:
        """Returns the number of input elements in each output's window, as [1, *outputs, 1]."""
        total = np.ones((), np.int32)
        for axis, outputs in enumerate(map(static, self.output_space(space))):
            starts = np.arange(outputs) * self.strides[axis] - self.pads[axis][0]
            seen = starts[:, None] + np.arange(self.sizes[axis]) * self.dilations[axis]
            total = np.multiply.outer(total, ((seen >= 0) & (seen < static(space[axis]))).sum(1, np.int32))
        return total[None, ..., None]


def pad_for(x: Value, window: Window, value: Scalar) -> Value:
    return pad(x, pads=window.tensor_pads, value=value)


def _pooled_type(x: Value, window: Window) -> TensorType:
    return TensorType(x.dtype, (x.shape[0], *window.output_space(x.shape[1:-1]), x.shape[-1]))


@primitive()
def pool(x: Value, *, kind: ReduceKind, window: Window) -> TensorType:
    """Reduces each window. Padding takes no part."""
    return _pooled_type(x, window)


@pool.simplifier
def _pool_of_single_elements(x: Value, *, kind: ReduceKind, window: Window) -> Value | None:
    if max(window.sizes) > 1:
        return None
    return next(window.taps(pad_for(x, window, identity_of(kind, x.dtype))))


@pool.decomposition
def _pool_by_slices(x: Value, *, kind: ReduceKind, window: Window) -> Value:
    """Pools one axis at a time, so that a 5×5 window costs 5 + 5 slices instead of 25."""
    for axis in range(window.rank):
        line = window.only(axis).with_unit_axes(axis, window.rank - axis - 1)
        x = fold(combiner_of(kind, x.dtype), line.taps(pad_for(x, line, identity_of(kind, x.dtype))))
    return x


@primitive()
def average_pool(x: Value, *, window: Window) -> TensorType:
    """Averages each window, without counting the padding. To count it, pad first."""
    require(is_float(x.dtype), f"average_pool does not take {x.dtype}")
    return _pooled_type(x, window)


@average_pool.decomposition
def _average_by_sum(x: Value, *, window: Window) -> Value:
    if is_symbolic(x.shape[1:-1]):
        ones = full((1, *x.shape[1:-1], 1), 1, x.dtype)
        return in_float32(
            lambda x, ones: pool(x, kind="sum", window=window) / pool(ones, kind="sum", window=window), x, ones
        )
    counts = np.maximum(window.counts(x.shape[1:-1]), 1)
    divisor = counts.max() if counts.min() == counts.max() else counts
    return in_float32(lambda x: pool(x, kind="sum", window=window) / constant(divisor, x.dtype), x)
