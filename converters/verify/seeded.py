"""Seeded inputs that are valid for a model: indices in range, masks that mask, roots of positive numbers."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from converters.ir import Array, Graph, StaticShape, Trait, Value, ops
from converters.ir.builder import uniform_value
from converters.ir.types import BOOL, F16, I32, converted, highest, is_float, lowest

SEED = 20260
_NEEDS_POSITIVE = {ops.log, ops.sqrt, ops.rsqrt, ops.power}
_COMPARISONS = (ops.equal, ops.greater, ops.greater_equal)
_READ_STORED = (ops.rescale, ops.conv, ops.conv_transpose, ops.table, ops.interpolated_table, ops.integer_average_pool)
_FEW = 4  # An input with no more elements is a setting, such as a sample rate.
_IMAGE_SIDE = 32


class _Style(NamedTuple):
    factor: float  # Scales floats. The second style reuses the first's numbers, so each element gets both signs.
    grid_factor: float  # Scales a float that is quantized, where extremes would only saturate or vanish.
    is_positive: bool = False
    mask_share: float = 3 / 4


_STYLES = [
    _Style(1, 1),
    _Style(-4, -2, mask_share=1),
    _Style(1, 1, is_positive=True, mask_share=1 / 2),
    _Style(100, 4),
    _Style(-1e-3, 1 / 4),
]
_LARGEST_HALF_FACTOR = 16


@dataclass
class _Needs:
    """The constraints that the ops which read an input put on its values."""

    below: int | None = None
    positive: bool = False
    nonzero: bool = False
    distinct: bool = False
    mask: bool = False
    grid: ops.Quantization | None = None
    is_stored: bool = False  # The input is quantized, with an unknown scale.
    settings: list[float | None] = field(default_factory=list)  # Values to try, where None is an ordinary one.


def _readers(graph: Graph, start: Value) -> Iterator[tuple[Value, Value, float]]:
    """Yields each op that reads the input's values, with the operand and the offset that was added on the way."""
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
            elif user.prim not in (ops.convert, ops.concat, ops.pad, ops.clamp, ops.flip_sign) and not (
                Trait.MOVEMENT in user.prim.traits and user.operands[0] is value
            ):
                continue
            if user not in seen:
                seen.add(user)
                pending.append((inner, user, offset + added))


def _comparisons(graph: Graph, start: Value) -> Iterator[tuple[Value, float]]:
    """Yields each comparison of the input, or of a statistic of it, with a constant."""
    pending, seen = [(graph, start)], {start}
    while pending:
        holder, read = pending.pop()
        for inner, user, value in holder.uses(read):
            if user.prim in _COMPARISONS:
                for other in (x for x in user.operands if x.is_constant and x.static_size <= _FEW):
                    yield from ((user, x) for x in other.array.ravel().tolist() if abs(x) < highest(I32))
            elif (
                user not in seen
                and user.operands[0] is value
                and (Trait.MOVEMENT in user.prim.traits or user.prim in (ops.convert, ops.abs_, ops.mean, ops.reduce))
            ):
                seen.add(user)
                pending.append((inner, user))


def _settings(graph: Graph, start: Value, needs: _Needs) -> list[float | None]:
    """Returns values to try for an input. Constants that it is tested against come first: they name the usual cases."""
    equal, near = [], []
    for comparison, constant in _comparisons(graph, start):
        if comparison.prim is ops.equal:
            equal.append(constant)
        else:
            step = max(abs(constant), 1) / 8 if is_float(start.dtype) else 1
            near += [constant + step, constant - step, constant]

    def is_valid(x: float) -> bool:
        if (needs.nonzero and x == 0) or (needs.positive and x <= 0) or (needs.below and not 0 <= x < needs.below):
            return False
        return converted(np.asarray(x), start.dtype) is not None

    equal, near = (list(filter(is_valid, dict.fromkeys(numbers))) for numbers in (equal, near))
    return [*equal, None, None, *near] if equal or near else []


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
        if user.prim in _READ_STORED and user.operands[0] is value and start.dtype.itemsize <= 2:
            needs.is_stored = not is_float(start.dtype)
        is_complemented = user.prim is ops.subtract and uniform_value(user.operands[0]) == 1
        if not is_float(start.dtype) and (is_complemented or (user.prim is ops.convert and user.dtype == BOOL)):
            needs.mask = True
    if not needs.mask and start.dtype != BOOL:
        needs.settings = _settings(graph, start, needs)
    return needs


def is_mask(graph: Graph, name: str) -> bool:
    """True if an input is named as a mask of ones and zeros, or is read as one."""
    x = graph.inputs[name]
    subtractions = (user.operands for user, *_ in _readers(graph, x) if user.prim is ops.subtract)
    return _needs(graph, name, x).mask or any(1 in map(uniform_value, operands) for operands in subtractions)


def _mask(shape: StaticShape, share: float) -> Array:
    """Returns a padding mask of ones and then zeros. No row is all zeros, which would make softmax NaN."""
    length = shape[-1] if shape else 1
    return np.broadcast_to(np.arange(length) < max(int(length * share), 1), shape or (1,)).reshape(shape)


def _normal(shape: StaticShape, random: np.random.Generator) -> Array:
    """Draws normal noise. Images get patches of all sizes, since white noise would average out in the early layers."""
    noise = random.standard_normal(shape, np.float32)
    sides = [axis for axis in np.argsort(shape)[-2:] if shape[axis] >= _IMAGE_SIDE]
    if len(shape) < 4 or len(sides) < 2:
        return np.asarray(noise)
    for patch in (3, 10, 30):
        coarse = [-(-size // patch) if axis in sides else size for axis, size in enumerate(shape)]
        patches = random.standard_normal(coarse, np.float32)
        for axis in sides:
            patches = patches.take(np.arange(shape[axis]) // patch, axis)
        noise += patches
    return np.asarray(noise / 2)


def _floats(value: Value, needs: _Needs, style: _Style, random: np.random.Generator, gentle: bool) -> Array:
    shape = value.static_shape
    if (grid := needs.grid) and grid.per_tensor:
        # Bell-shaped over the calibrated range, which is 8 standard deviations wide.
        stored = (grid.low + grid.high) / 2 + _normal(shape, random) * style.grid_factor * (grid.high - grid.low) / 8
        return np.asarray((stored - grid.zero) * grid.scale)
    if gentle:
        return random.uniform(0.1, 0.9, shape)
    factor = min(style.factor, _LARGEST_HALF_FACTOR) if value.dtype == F16 else style.factor
    if needs.positive:
        return random.uniform(0.1, 4, shape) * abs(factor)
    if style.is_positive:
        return np.asarray(1 / (1 + np.exp(-2 * _normal(shape, random))))
    return _normal(shape, random) * factor


def _integers(value: Value, needs: _Needs, style: _Style, random: np.random.Generator, gentle: bool) -> Array:
    shape, dtype = value.static_shape, value.dtype
    if needs.distinct and needs.below and shape and shape[-1] <= needs.below:
        indices = np.broadcast_to(np.arange(needs.below), (*shape[:-1], needs.below))
        return random.permuted(indices, axis=-1)[..., : shape[-1]]
    if needs.is_stored and needs.below is None and style.grid_factor > 0:
        least, most = lowest(dtype), highest(dtype)
        bell = (least + most) / 2 + _normal(shape, random) * style.grid_factor * (most - least) / 8
        return np.asarray(np.clip(np.rint(bell), least, most))
    if needs.below is not None:
        low, high = 0, min(needs.below - 1, 1 if gentle else highest(dtype))
    elif gentle:
        low, high = 0, 1
    elif dtype.itemsize == 1 or needs.grid or needs.is_stored:
        low, high = int(lowest(dtype)), highest(dtype)
    else:  # Larger ones would overflow in products, which no target defines.
        high = 20 if abs(style.factor) >= 1 else 2
        low = 0 if needs.positive or style.is_positive or dtype.kind == "u" else -high
    numbers: Array = random.integers(low, int(high), shape, endpoint=True)
    if style.factor < 0:
        numbers = low + int(high) - numbers
    return np.where(numbers == 0, 1, numbers) if needs.nonzero else numbers


def _ordinary(value: Value, needs: _Needs, style: _Style, random: np.random.Generator, gentle: bool) -> Array:
    if needs.mask:
        if value.size == 1:  # A flag.
            return np.full(value.static_shape, style.factor > 0)
        return _mask(value.static_shape, style.mask_share)
    if value.dtype == BOOL:
        return np.asarray((random.random(value.static_shape) < 0.5) ^ (style.factor < 0))
    if is_float(value.dtype) and needs.below is None:
        return _floats(value, needs, style, random, gentle)
    return _integers(value, needs, style, random, gentle)


class Seeder:
    """Generates samples. The first differ in sign and magnitude, and later ones combine the compared constants."""

    def __init__(self, graph: Graph, seed: int = SEED) -> None:
        self._graph, self._seed = graph, seed
        self._needs = {name: _needs(graph, name, value) for name, value in graph.inputs.items()}

    @property
    def count(self) -> int:
        """The number of samples that it takes to use every style, and every constant of each setting."""
        settings = [len(self._needs[name].settings) for name, x in self._graph.inputs.items() if x.static_size <= _FEW]
        return max([len(_STYLES), *settings]) if self._needs else 1

    @property
    def unconstrained(self) -> list[str]:
        """The inputs whose readers ask nothing of their values."""
        return [name for name, needs in self._needs.items() if needs == _Needs()]

    @staticmethod
    def is_extreme(sample: Mapping[str, Array], ordinary: Mapping[str, Array]) -> bool:
        """True if the floats of a seeded sample are of another order of magnitude than those of the first."""
        floats = [name for name, x in sample.items() if is_float(x.dtype) and x.size]
        sizes = [max((float(np.abs(one[name]).max()) for name in floats), default=0) for one in (sample, ordinary)]
        return not sizes[1] / 5 <= sizes[0] <= sizes[1] * 2

    def sample(self, number: int, gentle: bool = False) -> dict[str, Array]:
        """Returns one sample. `gentle` keeps floats within (0, 1) and integers within {0, 1}, for fussy models."""
        sample = {}
        for position, (name, value) in enumerate(self._graph.inputs.items()):
            random = np.random.default_rng([self._seed, position, 0 if number == 1 else number])
            needs = self._needs[name]
            array = _ordinary(value, needs, _STYLES[number % len(_STYLES)], random, gentle)
            if needs.settings and not needs.distinct:
                array = self._with_setting(np.asarray(array), needs.settings, number, random)
            sample[name] = np.array(array, value.dtype, order="C")
        return sample

    def _with_setting(
        self, array: Array, settings: list[float | None], number: int, random: np.random.Generator
    ) -> Array:
        is_search = number >= self.count
        if array.size <= _FEW or is_search:
            setting = settings[random.integers(len(settings)) if is_search else number % len(settings)]
            return array if setting is None else np.full(array.shape, setting)
        if number == 0:
            return array
        constants = random.choice([x for x in settings if x is not None], array.shape)
        return np.where(random.random(array.shape) < 1 / 8, constants, array)


def seeded_inputs(graph: Graph, gentle: bool = False) -> dict[str, Array]:
    return Seeder(graph).sample(0, gentle)
