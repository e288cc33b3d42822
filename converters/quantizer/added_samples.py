"""Adds calibration samples: with padding if none has any, and at the other sizes that the artifact will take.

A mean or a maximum over one token has another range than over all of them. Without such samples it would be clipped,
and the measured loss would not show it.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from converters.engines.isolation import EngineError
from converters.engines.reference import Arrays, Reference
from converters.ir import Array, Graph, Module
from converters.ir.symbols import LARGEST
from converters.ir.types import BOOL, is_float
from converters.quantizer.masks import is_added_to_logits
from converters.verify.seeded import is_mask
from converters.verify.sizes import broken_constraint, input_ranges, resized, sizes_of, sizes_to_run

Sample = TypeVar("Sample")

_KEPT_SHARES = 0, 1 / 2, 0, 1 / 8  # One token gives the widest ranges.
_ADDITIVE_PADDING = -1e4
_GROWTH = 4  # An open dimension that has no bound is also calibrated at this multiple of the samples' size.


def _padding_value(graph: Graph, name: str, samples: Sequence[Arrays]) -> float | None:
    """Returns the value that marks padding, if the input is a mask that no sample pads."""
    x, first = graph.inputs[name], samples[0][name].flat[0] if samples[0][name].size > 1 else None
    if first is None or any((one[name] != first).any() for one in samples):
        return None
    if x.dtype == BOOL:
        return float(not first)
    if first == 0 and is_float(x.dtype) and is_added_to_logits(graph, x):
        return _ADDITIVE_PADDING
    return 0 if first == 1 and is_mask(graph, name) else None


def _padded(mask: Array, value: float, share: float) -> Array:
    axis = max(axis for axis, length in enumerate(mask.shape) if length > 1)
    padded = mask.copy()
    np.moveaxis(padded, axis, 0)[max(int(mask.shape[axis] * share), 1) :] = value
    return padded


def with_padded_copies(graph: Graph, samples: Sequence[Arrays], every_sample: Sequence[Arrays]) -> list[Arrays]:
    """Follows each sample with a padded copy, if a mask is constant over `every_sample`."""
    values = {name: _padding_value(graph, name, every_sample) for name in graph.inputs}
    masks, result = {name: value for name, value in values.items() if value is not None}, list[Arrays]()
    for number, sample in enumerate(samples):
        result.append(sample)
        if masks:
            share = _KEPT_SHARES[number % len(_KEPT_SHARES)]
            result.append({**sample, **{name: _padded(sample[name], value, share) for name, value in masks.items()}})
    return result


def at_other_sizes(module: Module, samples: Sequence[Arrays], reference: Reference) -> list[Arrays]:
    """Returns the samples cut or repeated to the least, the greatest and an odd size, where the source runs."""
    if not (samples and (ranges := input_ranges(module))):
        return []
    own, found = sizes_of(module, samples[0]), list[Arrays]()
    grown = {name: size * (_GROWTH if ranges[name][1] >= LARGEST else 1) for name, size in own.items()}
    for sizes in (*sizes_to_run(module), grown):
        if sizes != own and not broken_constraint(module, sizes):
            with suppress(EngineError):
                reference.run_all(copies := [resized(sample, module, sizes) for sample in samples])
                found += copies
    return found


def split(samples: Sequence[Sample], count: int) -> tuple[list[Sample], list[Sample]]:
    """Returns the samples to calibrate on, and `count` others. Those are drawn at random, as files are often sorted."""
    held_out = set(np.random.default_rng(0).permutation(len(samples))[:count].tolist())
    return [x for n, x in enumerate(samples) if n not in held_out], [samples[n] for n in sorted(held_out)]
