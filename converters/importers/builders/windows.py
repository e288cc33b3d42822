"""Builds sliding windows over channels-last tensors, with padding that may depend on an open dimension."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from converters.ir import Shape, Value, constant, ops
from converters.ir.symbols import Dim, Size, guard_at_least, guard_max, is_symbolic, proved_at_least, sum_of
from converters.ir.types import BOOL, F32, I32, Scalar

Pair = tuple[Dim, Dim]  # The padding before and after one axis.


def padded(x: Value, filler: Value, pads: Sequence[Pair], steps: Sequence[int] | None = None) -> Value:
    """Pads or crops as `ops.padded` does, by amounts that may be formulas.

    Each amount must keep its sign at every size, so that the result's size stays a simple formula.
    """
    steps = steps or [1] * x.rank
    if not is_symbolic(pads):
        return ops.padded(x, filler, pads, steps)
    if not filler.is_constant:
        is_own = padded(ops.full(x.shape, True, BOOL), constant(False), pads, steps)
        return ops.select(is_own, padded(x, constant(0, x.dtype), pads, steps), filler)
    added = [[0 if proved_at_least(0, n) or not guard_at_least(n, 0) else n for n in pair] for pair in pads]
    x = ops.pad(ops.spread(x, steps, number := filler.array.item()), pads=added, value=number)
    starts = [more[0] - pair[0] for more, pair in zip(added, pads, strict=True)]
    sizes = [n - sum_of(more) + sum_of(pair) for n, more, pair in zip(x.shape, added, pads, strict=True)]
    return ops.slice_(x, starts=starts, sizes=sizes, strides=[1] * x.rank)


@dataclass(frozen=True)
class PaddedWindow:
    """A window with its padding. `ops.Window` holds only numbers, so padding that is a formula becomes a `pad` op."""

    window: ops.Window
    open_pads: tuple[Pair, ...]  # It is (0, 0) on each axis whose padding is in `window`.

    @classmethod
    def of(cls, window: ops.Window, pads: Sequence[Pair] | None = None) -> "PaddedWindow":
        """Wraps a window. `pads` replaces its own padding."""
        pads = window.pads if pads is None else pads
        numbers = tuple((0, 0) if is_symbolic(pair) else (int(pair[0]), int(pair[1])) for pair in pads)
        return cls(replace(window, pads=numbers), tuple(pair if is_symbolic(pair) else (0, 0) for pair in pads))

    @property
    def pads(self) -> list[Pair]:
        return [(a + c, b + d) for (a, b), (c, d) in zip(self.window.pads, self.open_pads, strict=True)]

    def padded(self, x: Value, filler: Scalar | Value) -> Value:
        """Returns the input that `window` slides over."""
        if not is_symbolic(self.open_pads):
            return x
        filler = filler if isinstance(filler, Value) else constant(filler, x.dtype)
        return padded(x, filler, [(0, 0), *self.open_pads, (0, 0)])

    def pool(self, x: Value, kind: ops.ReduceKind) -> Value:
        return ops.pool(self.padded(x, ops.identity_of(kind, x.dtype)), kind=kind, window=self.window)

    def counts(self, space: Shape) -> Value:
        """Returns how many input elements each window covers, as int32 [1, *outputs, 1]."""
        if not is_symbolic(space):
            return constant(self.window.counts(space))
        return self.pool(ops.full((1, *space, 1), 1, I32), "sum")

    def average(self, x: Value) -> Value:
        """Averages each window. Padding is not counted."""
        if not is_symbolic(self.open_pads):
            return ops.average_pool(x, window=self.window)
        ones = ops.full((1, *x.shape[1:-1], 1), 1, F32)
        return ops.in_float32(lambda x, ones: self.pool(x, "sum") / self.pool(ones, "sum"), x, ones)


def split_padding(total: int, extra_at_end: bool) -> tuple[int, int]:
    return (total // 2, total - total // 2) if extra_at_end else (total - total // 2, total // 2)


def _same_pads(size: Dim, stride: int, extent: int, extra_at_end: bool) -> Pair:
    last_start = (size - 1) // stride * stride
    total = last_start + extent - size  # This ranges from extent − stride to extent − 1.
    if not isinstance(total, Size):
        return split_padding(max(total, 0), extra_at_end)
    least, most = (split_padding(max(n, 0), extra_at_end)[0] for n in (extent - stride, extent - 1))
    if least == most:  # Padding that no window reaches changes nothing, so the largest amount serves every size.
        return most, extent - 1 - most
    before = (guard_max(total, 0) + (0 if extra_at_end else 1)) // 2
    return before, total + max(stride - extent, 0) - before


def same_padding(window: ops.Window, space: Shape, extra_at_end: bool = True) -> PaddedWindow:
    """Pads so that each axis has ⌈size / stride⌉ outputs. `extra_at_end` places the last element of an odd total."""
    axes = zip(space, window.strides, window.extents, strict=True)
    return PaddedWindow.of(window, [_same_pads(*axis, extra_at_end) for axis in axes])
