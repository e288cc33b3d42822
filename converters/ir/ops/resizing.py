"""Resizing as whole layers: nearest neighbour, and interpolation by weighted taps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce as fold
from typing import NamedTuple

import numpy as np

from converters.ir.builder import Trait, constant, primitive
from converters.ir.graph import Value
from converters.ir.ops.elementwise import add, in_float32
from converters.ir.ops.movement import Ints, gather, replaced
from converters.ir.symbols import static
from converters.ir.types import I8, I32, Array, Shape, TensorType, is_float, require

_FINEST_UNIT = 2048  # No accelerator divides a pixel more finely.


class Sampling(NamedTuple):
    """Evenly spaced outputs: output i lies at (start + i × step) / unit, counted in input pixels."""

    unit: int
    step: int
    start: int

    def times(self, factor: int) -> "Sampling":
        return Sampling(*(part * factor for part in self))


@dataclass(frozen=True, eq=False)
class Taps:
    """Interpolation along one axis: output i is the sum over t of weights[t, i] × input[indices[t, i]]."""

    indices: Array
    weights: Array

    def __str__(self) -> str:
        return f"({len(self.indices)} taps, {self.size} outputs)"

    @classmethod
    def nearest(cls, indices: Array) -> "Taps":
        return cls(indices[None].astype(I32), np.ones((1, len(indices)), I32))

    @classmethod
    def linear(cls, sampling: Sampling, size: int, length: int) -> "Taps":
        """Returns integer weights that add up to the sampling's unit."""
        below, fraction = np.divmod(sampling.start + np.arange(size) * sampling.step, sampling.unit)
        indices = np.clip([below, below + 1], 0, length - 1).astype(I32)
        return cls(indices, np.array([sampling.unit - fraction, fraction]))

    @property
    def size(self) -> int:
        return int(self.indices.shape[1])

    def sampling(self, length: int) -> Sampling | None:
        """Returns the evenly spaced places at which linear interpolation, or the nearest pixel, gives these taps."""
        if len(self.indices) > 2 or self.weights.min() < 0 or np.ptp(self.indices, axis=0).max() > 1:
            return None
        centers = (self.indices * self.weights).sum(0) / self.weights.sum(0)
        noise = length * 2.0**-21 * is_float(self.weights.dtype)  # Runtimes compute coordinates in float32.
        for step, start in self._candidates(centers, length):
            if step <= 0 or (unit := math.lcm(step.denominator, start.denominator)) > _FINEST_UNIT:
                continue
            found = Sampling(unit, int(step * unit), int(start * unit))
            places = found.start + np.arange(self.size) * found.step
            places = (2 * places + unit) // (2 * unit) if len(self.indices) == 1 else places / unit
            if np.abs(np.clip(places, 0, length - 1) - centers).max() <= noise + 1e-9:
                return found
        return None

    def _candidates(self, centers: Array, length: int) -> Iterator[tuple[Fraction, Fraction]]:
        """Yields steps and starts: those of the usual conventions, and then those that fit the taps off the edges."""
        for step in (Fraction(length, self.size), Fraction(length - 1, max(self.size - 1, 1))):
            for start in ((step - 1) / 2, Fraction(0), Fraction(-1, 2)):
                yield step, start
                yield step, start - Fraction(1, 2 * math.lcm(step.denominator, start.denominator))  # Ties go down.
        if len(inner := np.flatnonzero((centers > 0) & (centers < length - 1))) > 1:
            first, last = int(inner[0]), int(inner[-1])
            step = Fraction((centers[last] - centers[first]) / (last - first)).limit_denominator(_FINEST_UNIT)
            yield step, Fraction(centers[first] - first * step).limit_denominator(_FINEST_UNIT)


def _resized_shape(x: Value, axes: Ints, taps: Sequence[Taps]) -> Shape:
    require(all(0 <= axis < x.rank for axis in axes), f"axes {list(axes)} are out of range for rank {x.rank}")
    sizes = {axis: axis_taps.size for axis, axis_taps in zip(axes, taps, strict=True)}
    return tuple(sizes.get(axis, size) for axis, size in enumerate(x.shape))


@primitive()
def resize(x: Value, *, axes: Ints, taps: Sequence[Taps]) -> TensorType:
    """Interpolates one axis at a time. int8 takes integer weights, and gives the exact sums in int32."""
    require(is_float(x.dtype) or x.dtype == I8, f"resize does not take {x.dtype}")
    return TensorType(I32 if x.dtype == I8 else x.dtype, _resized_shape(x, axes, taps))


def apply_taps(x: Value, axis: int, taps: Taps) -> Value:
    shape = replaced([1] * x.rank, axis, -1)
    terms = [
        gather(x, constant(indices), axis=axis) * constant(weights.reshape(shape), x.dtype)
        for indices, weights in zip(taps.indices, taps.weights, strict=True)
    ]
    return fold(add, terms)


@resize.decomposition
def _resize(x: Value, *, axes: Ints, taps: Sequence[Taps]) -> Value:
    def formula(x: Value) -> Value:
        for axis, axis_taps in zip(axes, taps, strict=True):
            x = apply_taps(x, axis, axis_taps)
        return x

    return in_float32(formula, x) if is_float(x.dtype) else formula(x.astype(I32))


def _take_nearest(x: Array, axes: Ints, taps: Sequence[Taps]) -> Array:
    for axis, axis_taps in zip(axes, taps, strict=True):
        x = x.take(axis_taps.indices[0], axis)
    return x


@primitive(_take_nearest, Trait.MOVEMENT)
def resize_nearest(x: Value, *, axes: Ints, taps: Sequence[Taps]) -> TensorType:
    """Each output is one input, so it takes any type, and leaves quantized values as they are."""
    return TensorType(x.dtype, _resized_shape(x, axes, taps))


@resize_nearest.simplifier
def _merge_nearest(x: Value, *, axes: Ints, taps: Sequence[Taps]) -> Value | None:
    if all(np.array_equal(one.indices[0], range(static(x.shape[axis]))) for axis, one in zip(axes, taps, strict=True)):
        return x
    if x.prim is resize_nearest and set(axes).isdisjoint(x.attrs["axes"]):
        return resize_nearest(*x.operands, axes=[*x.attrs["axes"], *axes], taps=[*x.attrs["taps"], *taps])
    return None


@resize_nearest.decomposition
def _nearest_by_gathers(x: Value, *, axes: Ints, taps: Sequence[Taps]) -> Value:
    for axis, axis_taps in zip(axes, taps, strict=True):
        x = gather(x, constant(axis_taps.indices[0]), axis=axis)
    return x
