"""Chooses the sizes at which a model with open dimensions is run, and fits samples to them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from converters.diagnostics import Code, ConversionError, error
from converters.engines.reference import Arrays
from converters.importers.bound_model import BoundModel
from converters.importers.dimensions import with_totals
from converters.ir import Array, Module
from converters.ir.symbols import LARGEST, Constraint, Size, is_symbolic, size_at
from converters.ir.types import highest, is_integer
from converters.passes.padding.binding import Sizes, sizes_in_shapes

_SHARES = 3 / 4, 9 / 16  # Shares of a tier's capacity. The second helps to reach the tiers of a data-dependent size.
_MOST_STEPS = 64  # How far to search for a size that the constraints allow.


def input_ranges(module: Module) -> dict[str, tuple[int, int]]:
    """Returns the least and the greatest value of each dimension that the caller chooses."""
    return {name: limits for name, limits in module.symbols.ranges.items() if name not in module.measures}


def broken_constraint(module: Module, sizes: Sizes) -> Constraint | None:
    known = (one for one in module.symbols.constraints if module.measures.keys().isdisjoint(one.slack.names))
    return next((one for one in known if not one.holds_at(sizes)), None)


def sizes_of(module: Module, sample: Arrays) -> Sizes:
    """Returns the value of each symbol in a sample. Raises ConversionError if the model does not take its shapes."""
    sizes = sizes_in_shapes(module.main.inputs, {name: x.shape for name, x in sample.items()})
    for name, size in sizes.items():
        least, most = module.symbols.declared[name]
        if not least <= size <= most:
            hint = 'For more, convert the model with a higher bound in "max_dims".'
            raise ConversionError(
                error(Code.INVALID_INPUTS, f"{name} is {size}, and must be from {least} to {most}.", hint)
            )
    for name, x in module.main.inputs.items() if sizes else ():
        if (shape := tuple(size_at(size, sizes) for size in x.shape)) != sample[name].shape:
            message = f'Input "{name}" has shape {list(sample[name].shape)}, and the other inputs imply {list(shape)}.'
            raise ConversionError(error(Code.INVALID_INPUTS, message, "Make them agree."))
    if broken := broken_constraint(module, sizes):
        message = f"The artifact needs that {broken}, which these inputs break."
        raise ConversionError(error(Code.INVALID_INPUTS, message, "The report's `constraints` lists what it needs."))
    return sizes


def _allowed(module: Module, start: Sizes, step: int) -> Iterator[Sizes]:
    """Yields the first sizes from `start` on that meet the constraints, if there are any."""
    ranges = input_ranges(module)
    for distance in range(_MOST_STEPS):
        sizes = {name: int(np.clip(size + distance * step, *ranges[name])) for name, size in start.items()}
        sizes = with_totals(sizes, {name: most for name, (_, most) in ranges.items()})
        if not broken_constraint(module, sizes):
            yield sizes
            return


def _bounded_sizes(module: Module, tiers: Sequence[Sizes]) -> Iterator[Sizes]:
    """Yields an odd size for each tier, since each is separate code, and then the least and the greatest sizes."""
    ranges = input_ranges(module)
    greatest = {name: most for name, (_, most) in ranges.items()}
    own = [tier for tier in tiers if tier.keys() <= ranges.keys()]
    for tier in own or [greatest]:
        for share in _SHARES if len(own) < len(tiers) else _SHARES[:1]:
            yield from _allowed(module, {name: int(size * share) | 1 for name, size in (greatest | tier).items()}, -1)
    yield from _allowed(module, {name: least for name, (least, _) in ranges.items()}, 1)
    yield from _allowed(module, greatest, -1)


def _unbounded_sizes(module: Module) -> Iterator[Sizes]:
    """Yields the examples, the least sizes, where special cases lurk, odd sizes that all differ, and any bounds."""
    examples, ranges = module.symbols.examples, module.symbols.ranges
    least = [{name: max(ranges[name][0], n if x > 8 else 1) for name, x in examples.items()} for n in range(1, 65)]
    empty = [{name: ranges[name][0] and x for name, x in sizes.items()} for sizes in least]  # As a new KV cache is.
    odd = [{name: x + 1 + 2 * n * spread for n, (name, x) in enumerate(examples.items())} for spread in (1, 0)]
    scaled = [{name: x * up // down or 1 for name, x in examples.items()} for up, down in ((3, 2), (2, 1), (1, 2))]
    nudged = [{name: max(x + step, 1) for name, x in examples.items()} for step in (-1, 1)]
    single = [examples | {name: x + 1} for name, x in examples.items()]
    bounded = [examples | {name: most for name, (_, most) in ranges.items() if most < LARGEST}]
    seen: list[Sizes] = []
    for candidates in ([examples], empty + least, itertools.chain(odd, scaled, nudged, single), bounded):
        fitting = (with_totals(x, {}) for x in candidates)
        if found := next((x for x in fitting if x not in seen and not broken_constraint(module, x)), None):
            seen.append(found)
            yield found


def sizes_to_run(module: Module, tiers: Sequence[Sizes] = ()) -> list[Sizes]:
    """Returns the sizes to verify at. A model with static inputs gets a single empty choice."""
    is_bounded = all(module.symbols.declared[name][1] < LARGEST for name in input_ranges(module))
    found = _bounded_sizes(module, tiers) if is_bounded else _unbounded_sizes(module)
    return list({tuple(sizes.items()): sizes for sizes in found}.values())


def with_batch_of_one(module: Module, sizes: Sizes) -> Sizes | None:
    """Returns the sizes with a batch size of 1, the only one at which ONNX Runtime's attention continues a prompt."""
    leading = {x.shape[0].label for x in module.main.inputs.values() if x.shape and isinstance(x.shape[0], Size)}
    alone = sizes | dict.fromkeys(leading & sizes.keys(), 1)
    return alone if alone != sizes and not broken_constraint(module, alone) else None


def _may_hold_lengths(x: Array) -> bool:
    return is_integer(x.dtype) and x.ndim <= 1 and x.size > 0


def resized(sample: Arrays, module: Module, sizes: Mapping[str, int]) -> Arrays:
    """Cuts or repeats each open axis. A vector of lengths whose longest was an open size follows that size."""
    before, arrays = sizes_of(module, sample), {}
    for name, value in module.main.inputs.items():
        x = sample[name]
        for axis, size in ((axis, size) for axis, size in enumerate(value.shape) if isinstance(size, Size)):
            places = np.arange(size.at(sizes))
            x = x.take(places % x.shape[axis], axis) if x.shape[axis] else np.insert(x, places * 0, 0, axis)
        own = {key for size in value.shape if isinstance(size, Size) for key in size.names}
        for key in before.keys() - own if _may_hold_lengths(x) else ():
            if sample[name].max() == before[key] > 1:
                x = np.where(x == before[key], sizes[key], np.minimum(x, sizes[key])).astype(x.dtype)
        arrays[name] = x
    return arrays


def with_lengths(sample: Arrays, model: BoundModel, free_inputs: Iterable[str]) -> Arrays:
    """Turns the seeded vectors of integers among `free_inputs` into lengths along the innermost open axis."""
    inputs = model.module.main.inputs
    widest = max((x for x in inputs.values() if is_symbolic(x.shape)), key=lambda x: x.rank, default=None)
    if widest is None:
        return sample
    size = [size for size in widest.shape if isinstance(size, Size)][-1]
    longest, arrays = max(size.at(model.sizes), 1), dict(sample)
    for name in (name for name in free_inputs if name != model.module.seed and size not in inputs[name].shape):
        if _may_hold_lengths(x := sample[name]) and longest <= highest(x.dtype):
            arrays[name] = np.array(np.abs(x) % longest + 1, x.dtype)
            arrays[name].flat[0] = longest
    return arrays
