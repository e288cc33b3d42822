"""Rebuilds ops at their capacities."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

import numpy as np

from converters.ir import Graph, StaticShape, Trait, Value, constant, ops
from converters.ir.builder import ByPrimitive, building, credited_to, current_builder, uniform_value
from converters.ir.graph import in_order
from converters.ir.rewrite import rebuilt
from converters.ir.symbols import Atom, Dim, Least, NeedsStaticShape, Ranges, Size, most_of
from converters.ir.types import F32, I32, Scalar, Shape, TupleType

PADDING_RULES = ByPrimitive[Value | None]()  # Each takes the padder, the op and its attributes. None decomposes it.


def _sizes_in(things: Iterable[object]) -> Iterable[Size]:
    for x in things:
        if isinstance(x, Size):
            yield x
        elif type(x) is tuple:
            yield from _sizes_in(x)


def open_names(op: Value) -> set[str]:
    """Returns the symbols in the op's shapes, attributes and regions."""
    types = op.type.parts if isinstance(op.type, TupleType) else [op.type]
    sizes = _sizes_in([*(x.shape for x in (*types, *op.operands)), *op.attrs.values()])
    inner = (open_names(x) for region in op.regions for x in region.ops)
    return {name for size in sizes for name in size.names}.union(*inner)


def fitted(x: Value, shape: Sequence[int], filler: Scalar = 0) -> Value:
    """Pads or crops the end of each axis to reach `shape`."""
    return ops.pad_or_crop(x, [(0, want - have) for want, have in zip(shape, x.static_shape, strict=True)], filler)


def _dequantize_behind(x: Value) -> Value | None:
    """Returns the dequantize with one scale whose elements `x` only rearranges."""
    while Trait.MOVEMENT in x.prim.traits:
        x = x.operands[0]
    grid = ops.Quantization.of(x) if x.prim is ops.dequantize else None
    return x if grid and grid.per_tensor else None


class Padder:
    def __init__(self, ranges: Ranges, counts: Mapping[str, Value], outer: "Padder | None" = None) -> None:
        """Takes in `counts` the unpadded value that holds each symbol's size. Reuses what `outer` has padded."""
        self.ranges, self._counts, self._outer = ranges, counts, outer
        self.padded: dict[Value, Value] = {}

    def capacity(self, dim: Dim) -> int:
        return max(most_of(dim, self.ranges), 1) if isinstance(dim, Size) else dim

    def capacities(self, shape: Shape) -> StaticShape:
        return tuple(map(self.capacity, shape))

    def extent(self, dim: Dim) -> Value:
        """Returns a dimension's run-time size as an int32 scalar. Symbols are clamped, so indices stay in bounds."""
        if not isinstance(dim, Size):
            return constant(dim, I32)
        terms = [reduce(operator.mul, map(self._atom, term), constant(n, I32)) for term, n in dim.terms.items()]
        return reduce(operator.add, terms)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, str):
            return ops.clip(self(self._counts[atom]), *self.ranges[atom])
        first, second = map(self.extent, atom.parts)
        return ops.minimum(first, second) if isinstance(atom, Least) else first / ops.maximum(second, 1)

    def places(self, shape: Shape, axis: int) -> Value:
        return ops.iota(self.capacities(shape), axis)

    def masked(self, old: Value, axes: Iterable[int], filler: Scalar) -> Value:
        """Returns the padded value, with `filler` beyond the extents of these axes."""
        open_axes = [axis for axis in axes if isinstance(old.shape[axis], Size)]
        if not open_axes or (filler == 0 and old.prim is ops.softmax and set(open_axes) <= set(old.attrs["axes"])):
            return self(old)
        if old.prim is ops.transpose and self._has(old.operands[0]):
            perm = old.attrs["perm"]
            with credited_to(old):
                return self.masked(old.operands[0], [perm[axis] for axis in open_axes], filler).transpose(perm)
        inside = self._inside(old.shape, open_axes)
        new = self(old)
        is_quantized = filler == 0 and (new.prim is ops.dequantize or _dequantize_behind(old) is not None)
        return self._zero_unless(inside, old) if is_quantized else ops.select(inside, new, filler)

    def _zero_unless(self, condition: Value, old: Value) -> Value:
        """Selects among a quantized tensor's integers, so that its dequantize stays beside its user, to be fused."""
        new, source = self(old), _dequantize_behind(old)
        with credited_to(old if source is None else source):
            if source is not None and new.prim is not ops.dequantize and (grid := ops.Quantization.of(source)):
                new = grid.dequantize(grid.quantize(new))  # The earlier dequantize moves up to this pair, and cancels.
            stored, scale, zero = new.operands
            return new.with_operands(ops.select(condition, stored, zero), scale, zero)

    def masked_logits(self, old: Value, axes: Sequence[int]) -> Value:
        """Masks the padding before a softmax. Quantized scores keep a single mask, as their integer form needs."""
        open_axes = [axis for axis in axes if isinstance(old.shape[axis], Size)]
        if open_axes and old.dtype == F32 and _dequantize_behind(old) is not None:
            return self.masked(old, axes, float(np.finfo(F32).min))
        is_masked = old.prim is ops.select and -math.inf < (uniform_value(old.operands[2]) or 0) < -1e30
        if not (open_axes and is_masked and _dequantize_behind(old.operands[1]) is not None):
            return self.masked(old, axes, -math.inf)
        condition, scores, lowest = old.operands
        inside = self._inside(old.shape, open_axes)
        allowed = inside & self(condition)
        has_allowed = ops.max_(allowed, axes)  # In a fully masked row, all real elements get equal weight.
        return ops.select(allowed | (inside & ~has_allowed), self._zero_unless(has_allowed, scores), self(lowest))

    def zeroed(self, old: Value, zero: Value | Scalar = 0) -> Value:
        """Fills the padding of every open axis with `zero`. Unlike `masked`, it looks at no op behind the value."""
        open_axes = [axis for axis, size in enumerate(old.shape) if isinstance(size, Size)]
        with credited_to(old):
            return ops.select(self._inside(old.shape, open_axes), self(old), zero) if open_axes else self(old)

    def _inside(self, shape: Shape, axes: Sequence[int]) -> Value:
        return reduce(operator.and_, (self.places(shape, axis) < self.extent(shape[axis]) for axis in axes))

    def same_op(self, op: Value, *operands: Value) -> Value:
        return op.with_operands(*operands, *map(self, op.operands[len(operands) :]))

    def region(self, region: Graph, arguments: Sequence[Value]) -> list[Value]:
        inner = Padder(self.ranges, self._counts, self)
        inner.padded |= zip(region.inputs.values(), arguments, strict=True)
        return list(map(inner, region.outputs.values()))

    def _known(self, old: Value) -> Value | None:
        if old in self.padded:
            return self.padded[old]
        found = None if self._outer is None else self._outer._known(old)
        return found if found is None or isinstance(old.type, TupleType) else fitted(found, self.capacities(old.shape))

    def _has(self, old: Value) -> bool:
        return old in self.padded or (self._outer is not None and self._outer._has(old))

    def __call__(self, old: Value) -> Value:
        """Returns the padded form of a value, and builds it if need be. Raises NeedsStaticShape."""
        for op in in_order([old], stop=self._has):
            if not self._has(op):
                with credited_to(op):
                    self.padded[op] = self._pad(op)
        new = self._known(old)
        assert new is not None
        return new

    def _pad(self, op: Value) -> Value:
        if not (names := open_names(op)):
            return rebuilt(op, list(map(self, op.operands)))
        for name in sorted(names):  # Build the counts now, so that they don't end up inside one of the op's regions.
            self(self._counts[name])
        try:
            rule = PADDING_RULES.get(op.prim)
            new = rule(self, op, **op.attrs) if rule else None
            new = self(_decomposed(op)) if new is None else new
        except NeedsStaticShape as refusal:
            refusal.origin = refusal.origin or next(iter(op.origins), None)
            raise
        return new if isinstance(op.type, TupleType) else fitted(new, self.capacities(op.shape))


def _decomposed(op: Value) -> Value:
    if op.prim.decompose is None:
        raise NeedsStaticShape(next(iter(_sizes_in(x.shape for x in (op, *op.operands)))))
    origins = current_builder().origins
    with building() as builder:
        builder.origins = origins
        return op.prim.decompose(*op.operands, **op.attrs)
