"""Seeded inputs that are valid for a model: indices in range, masks that mask, roots of positive numbers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from converters.ir import Array, Graph, Trait, Value, ops
from converters.ir.builder import uniform_value
from converters.ir.types import BOOL, highest, is_float, lowest

_SEED = 20260
_NEEDS_POSITIVE = {ops.log, ops.sqrt, ops.rsqrt, ops.power}


@dataclass
class _Needs:
    """What the ops that read an input ask of it."""

    below: int | None = None
    positive: bool = False
    nonzero: bool = False
    distinct: bool = False
    mask: bool = False
    grid: ops.Quantization | None = None


def _readers(graph: Graph, start: Value) -> Iterator[tuple[Value, Value, float]]:
    """Each op that sees the input's values, as which operand, and with how much added on the way."""
    pending, seen = [(graph, start, 0.0)], {start}
    while pending:
        holder, read, offset = pending.pop()
        for inner, user, value in holder.uses(read):
            yield user, value, offset
            added = 0.0
            if user.prim is ops.add and not is_float(user.dtype):
                added = max((float(x.array.max()) for x in user.operands if x.is_constant), default=0)
            elif user.prim is ops.select:
                if user.operands[0] is value:
                    continue
            elif user.prim not in (ops.convert, ops.concat, ops.pad, ops.clamp) and not (
                Trait.MOVEMENT in user.prim.traits and user.operands[0] is value
            ):
                continue
            if user not in seen:
                seen.add(user)
                pending.append((inner, user, offset + added))


def _needs(graph: Graph, name: str, start: Value) -> _Needs:
    needs = _Needs(mask=bool(re.search(r"mask(?!ed)", name, re.IGNORECASE)))
    for user, value, offset in _readers(graph, start):
        if user.prim is ops.wrap_index:
            room = max(int(user.attrs["length"] - offset), 1)
            needs.below = min(needs.below or room, room)
        if user.prim in (ops.gather, ops.scatter) and user.operands[1] is value:
            room = max(int(user.operands[0].shape[user.attrs.get("axis", 0)] - offset), 1)
            needs.below, needs.distinct = min(needs.below or room, room), user.prim is ops.scatter
        if user.prim in _NEEDS_POSITIVE and user.operands[0] is value:
            needs.positive = True
        if user.prim is ops.convert and user.dtype.kind == "u":
            needs.positive = True
        if user.prim in (ops.divide, ops.remainder) and user.operands[1] is value:
            needs.nonzero = True
        if user.prim in (ops.quantize, ops.dequantize) and user.operands[0] is value:
            needs.grid = needs.grid or ops.Quantization.of(user)
        is_complemented = user.prim is ops.subtract and uniform_value(user.operands[0]) == 1
        if not is_float(start.dtype) and (is_complemented or (user.prim is ops.convert and user.dtype == BOOL)):
            needs.mask = True
    return needs


def _mask(value: Value) -> Array:
    """Ones, then some zeros, as after padding a text. Never a row of only zeros, which makes softmax NaN."""
    length = value.static_shape[-1] if value.rank else 1
    return np.broadcast_to(np.arange(length) < max(length * 3 // 4, 1), value.static_shape or (1,)).reshape(
        value.static_shape
    )


def _sample(value: Value, needs: _Needs, random: np.random.Generator, gentle: bool) -> Array:
    shape, dtype = value.static_shape, value.dtype
    if needs.mask:
        return _mask(value)
    if dtype == BOOL:
        return np.asarray(random.random(shape) < 0.5)
    if (grid := needs.grid) and grid.per_tensor and is_float(dtype):
        # Bell-shaped over the calibrated range, which is 8 standard deviations wide.
        stored = random.normal((grid.low + grid.high) / 2, (grid.high - grid.low) / 8, shape)
        return np.asarray((stored - grid.zero) * grid.scale)
    if is_float(dtype) and needs.below is None:
        if gentle:
            return random.uniform(0.1, 0.9, shape)
        return random.uniform(0.1, 4, shape) if needs.positive else random.standard_normal(shape)
    if needs.distinct and needs.below and shape and shape[-1] <= needs.below:
        return random.permuted(np.broadcast_to(np.arange(needs.below), (*shape[:-1], needs.below)), axis=-1)[
            ..., : shape[-1]
        ]
    if needs.below is not None:
        low, high = 0, min(needs.below - 1, 1 if gentle else highest(dtype))
    elif (dtype.itemsize == 1 or needs.grid) and not gentle:
        low, high = int(lowest(dtype)), highest(dtype)
    else:
        low, high = (0, 1) if gentle else (0 if needs.positive or dtype.kind == "u" else -20, 20)
    numbers = random.integers(low, int(high), shape, endpoint=True)
    return np.where(numbers == 0, 1, numbers) if needs.nonzero else numbers


def seeded_inputs(graph: Graph, gentle: bool = False) -> dict[str, Array]:
    """`gentle` keeps floats within (0, 1) and integers within {0, 1}, for models that reject the usual ones."""
    random = np.random.default_rng(_SEED)
    return {
        name: np.array(_sample(value, _needs(graph, name, value), random, gentle), value.dtype, order="C")
        for name, value in graph.inputs.items()
    }
