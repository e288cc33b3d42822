"""Decides whether a comparison that found no fault showed enough to call the artifact verified."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from converters.ir import Array, Graph
from converters.ir.graph import in_order
from converters.ir.types import F64, is_float
from converters.passes.value_ranges import value_ranges
from converters.report import OutputError
from converters.verify.figures import differences, snr_db
from converters.verify.judge import Trial
from converters.verify.scenario import Subject
from converters.verify.seeded import Seeder

LEAST_DB = 15  # Above rounding noise. With less, a fault as large as a fifth of the signal would pass.


def _nonfinite_kind(array: Array) -> str | None:
    if not is_float(array.dtype) or not array.size:
        return None
    if np.isnan(array).all():
        return "NaN"
    if np.isfinite(array).mean() < 0.5 and np.isnan(array).any():
        return "mostly NaN"
    return None if np.isfinite(array).any() else "infinite"


def why_uninformative(expected: Sequence[Array], resolution: float = 0) -> str | None:
    """Describes an output on which a wrong artifact could well agree, given its values on all samples.

    An engine can't tell numbers below its `resolution` from zero.
    """
    kinds = list(map(_nonfinite_kind, expected))
    numbers = [x for x, kind in zip(expected, kinds, strict=True) if kind is None and x.size]
    if not numbers:
        return next(filter(None, kinds), None)
    first = numbers[0].flat[0]
    if max(x.size for x in numbers) > 1 and all((x == first).all() for x in numbers):
        return f"constant ({first})"
    if resolution and is_float(numbers[0].dtype) and 0 < max(np.abs(x).max() for x in numbers) < resolution:
        return f"below {resolution:.2g}, the smallest normal float16,"
    return None


def constant_outputs(graph: Graph) -> Iterator[str]:
    """Yields the outputs that the graph itself makes the same for every input."""
    ranges, inputs = value_ranges(graph), set(graph.inputs.values())
    for name, x in graph.outputs.items():
        if ranges[x].low == ranges[x].high or inputs.isdisjoint(in_order([x])):
            yield name


def margin_db(output: OutputError, trial: Trial) -> float:
    """Returns how far above the rounding noise one sample's comparison of an output was."""
    if output.explained_by is None:
        return np.inf
    expected = np.asarray(trial.expected[output.name])
    agreement = snr_db(expected.astype(F64), differences(trial.actual[output.name], expected))
    return min(np.inf if x is None else x for x in (output.noise_db, agreement))


def uninformative_outputs(
    compared: Sequence[tuple[Subject, Trial, Sequence[OutputError]]], are_given: bool, layers_vouch: bool
) -> dict[str, str]:
    """Returns each output whose comparison showed too little, with the reason."""
    subjects, trials, results = zip(*compared, strict=True)
    judge, padding, reasons = subjects[0].judge, subjects[0].model.padding, {}
    is_telling = [are_given or not Seeder.is_extreme(trial.inputs, trials[0].inputs) for trial in trials]
    for of_samples in zip(*results, strict=True):
        name, pairs = of_samples[0].name, zip(of_samples, trials, strict=True)
        margin = max(margin_db(*pair) for pair in compress(pairs, is_telling))
        if kind := why_uninformative([np.asarray(trial.expected[name]) for trial in trials], judge.tolerance.absolute):
            reasons[name] = f"is {kind} on both sides, so comparing it showed nothing"
        elif margin < LEAST_DB and not layers_vouch:
            reasons[name] = f"is only {margin:g} dB above its own rounding noise, which could hide a fault"
    if not reasons:
        return {}
    constant = set.intersection(*(set(constant_outputs(subject.model.graph)) for subject in set(subjects)))
    exempt = {*constant, padding and padding.output_sizes}
    # The ranges that prove an output constant say nothing of NaN.
    return {name: why for name, why in reasons.items() if name not in exempt or "NaN" in why}
