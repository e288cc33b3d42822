"""Locates the heads of attention in memory, and groups small ones so that their queries fill a vector's lanes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from converters.ir import Array, Value, constant, ops
from converters.ir.builder import building
from converters.ir.rewrite import substituted
from converters.ir.types import I32, ceil_divide, ceil_log2, rounded_up
from converters.targets.hexagon.kernels.projection import LANES
from converters.targets.hexagon.kernels.record import VECTOR, Buffers

WIDEST = 128
_VIEWS = (ops.reshape, ops.transpose, ops.slice_, ops.broadcast)


@dataclass(frozen=True)
class _Tokens:
    """A tensor [*batch, tokens, channels] as a strided view of a stored one. Its channels are contiguous."""

    stored: Value
    start: int
    strides: Sequence[int]  # In elements, for the batch axes and the tokens.
    count: int
    channels: int

    @classmethod
    def at(cls, stored: Value, places: Array) -> "_Tokens | None":
        """`places` has the index in `stored` of each element."""
        start, ends = int(places.flat[0]), np.minimum(np.eye(places.ndim, dtype=int), np.array(places.shape) - 1)
        strides = [int(places[tuple(end)]) - start for end in ends[:-1]]
        indices = np.indices(places.shape, sparse=True)
        expected = start + sum(stride * x for stride, x in zip([*strides, 1], indices, strict=True))
        return cls(stored, start, strides, *places.shape[-2:]) if np.array_equal(places, expected) else None

    @classmethod
    def of(cls, x: Value, batch: Sequence[int]) -> "_Tokens":
        """Looks through as many views as strides can express."""

        def behind(stored: Value) -> _Tokens | None:
            with building():
                numbered = constant(np.arange(stored.static_size, dtype=I32).reshape(stored.static_shape))
                (places,) = substituted([x], {stored: numbered})
            shape = (*batch, *x.static_shape[-2:])
            return cls.at(stored, np.broadcast_to(places.array, shape)) if places.is_constant else None

        chain = [x]
        while chain[-1].prim in _VIEWS:
            chain.append(chain[-1].operands[0])
        return next(filter(None, map(behind, reversed(chain))))

    def grouped(self, axis: int, size: int) -> "_Tokens":
        return replace(self, strides=ops.replaced(self.strides, axis, self.strides[axis] * size))

    def continues_along(self, axis: int) -> bool:
        """True if the next sequence along a batch axis follows the last token of this one."""
        return self.count == 1 or self.strides[axis] == self.count * self.strides[-1]

    def joined(self, axis: int, size: int) -> "_Tokens":
        strides = [*self.grouped(axis, size).strides[:-1], self.strides[axis] // self.count]
        return replace(self, strides=strides, count=self.count * size)


def _largest_divisor(number: int, most: int) -> int:
    return max((size for size in range(1, most + 1) if number % size == 0), default=1)


@dataclass(frozen=True)
class HeadLayout:
    """The operands of the kernel, which is called at each position of `batch`."""

    batch: Sequence[int]
    queries: _Tokens
    keys: _Tokens
    values: _Tokens
    out: _Tokens
    heads: int = 1  # The neighbouring heads that one call computes.

    @classmethod
    def of(cls, queries: Value, keys: Value, values: Value, mix: Value, result: Value) -> "HeadLayout":
        """`keys` has the tokens last, and `result` is `mix` or a transpose of it."""
        batch, places = mix.static_shape[:-2], np.arange(result.static_size).reshape(result.static_shape)
        out = _Tokens.at(result, places if result is mix else places.transpose(ops.inverse(result.attrs["perm"])))
        assert out
        read = [_Tokens.of(x, batch) for x in (queries, ops.move_axis(keys, -1, -2), values)]
        return cls(batch, read[0], read[1], read[2], out)

    @property
    def views(self) -> dict[str, _Tokens]:
        return {"queries": self.queries, "keys": self.keys, "values": self.values, "out": self.out}

    def with_lanes_filled(self) -> tuple["HeadLayout", Array | None]:
        """Groups short sequences or heads with few queries. Joined sequences need a mask, which is returned too."""
        views, shape = self.views.values(), (self.queries.count, self.keys.count)
        for axis, length in enumerate(self.batch):
            size = _largest_divisor(length, LANES // max(shape))
            if size > 1 and all(view.continues_along(axis) for view in views):
                queries, keys, values, out = (view.joined(axis, size) for view in views)
                allowed = np.kron(np.eye(size, dtype=bool), np.ones(shape, bool))
                batch = ops.replaced(self.batch, axis, length // size)
                return HeadLayout(batch, queries, keys, values, out), allowed[(None,) * len(batch)]

        axis, widest = len(self.batch) - 1, max(view.channels for view in views)
        if axis < 0 or self.queries.channels % 4 or any(view.strides[axis] != view.channels for view in views):
            return self, None
        size = _largest_divisor(self.batch[axis], min(LANES // self.queries.count, WIDEST // widest))
        queries, keys, values, out = (view.grouped(axis, size) for view in views)
        return HeadLayout([*self.batch[:-1], self.batch[axis] // size], queries, keys, values, out, size), None

    def _padded(self, view: _Tokens) -> int:
        return max(1 << ceil_log2(self.heads * view.channels), 8)

    @property
    def scratch_bytes(self) -> int:
        """Adds up the parts that c/heads.h lays out."""
        depth, width, count = self._padded(self.keys), self._padded(self.values), self.keys.count
        for_a_key = depth * (2 * self.keys.stored.dtype.itemsize + 3) + width * 2 * self.values.stored.dtype.itemsize
        for_a_tile = 6 * rounded_up(count, 8) // 4 + max(depth, width)
        return (ceil_divide(count, LANES) * for_a_key // 4 + for_a_tile + 1) * VECTOR

    def fields(self, buffers: Buffers) -> dict[str, int]:
        found = {"queries": self.queries.count, "keys": self.keys.count, "heads": self.heads}
        for name, view in (("depth", self.keys), ("width", self.values)):
            found |= {name: self.heads * view.channels, f"padded_{name}": self._padded(view)}
        for name, (key, view) in zip(("query", "key", "value", "out"), self.views.items(), strict=True):
            item, is_aligned = view.stored.dtype.itemsize, buffers[key].space in ("weights", "workspace")
            grain = math.gcd(8, *(n * item for n in (view.start, *view.strides, view.channels))) if is_aligned else 1
            found |= {f"{name}.item": item, f"{name}.pitch": view.strides[-1] * item}
            found[f"{name}.grain"] = grain if grain >= 4 else 1
        return found
