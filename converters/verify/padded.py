"""Verifies an artifact whose sizes are known only at run time: at the least, the greatest and odd ones."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from converters.diagnostics import Code, ConversionError, Diagnostic, warning
from converters.engines.bundle import Bundle, from_artifact
from converters.engines.engine import Run
from converters.engines.isolation import EngineError
from converters.engines.padding import by_name, failed_check, padded_inputs
from converters.engines.reference import Arrays
from converters.importers.dimensions import with_totals
from converters.ir import Array, Graph
from converters.ir.interpreter import interpret
from converters.ir.types import is_integer
from converters.passes.padding.interface import OpenGraph
from converters.report import Padding
from converters.targets.compiler import Sample
from converters.verify.findings import not_verified
from converters.verify.seeded import Seeder
from converters.verify.verification import Check, Verdict

Sizes = dict[str, int]

_SHARES = 3 / 4, 9 / 16  # Of a tier's capacity. The second helps to reach each tier of a size that data decides.
_MOST_STEPS = 64  # From a size to the next that the constraints allow.


@dataclass(frozen=True)
class _Watched(Bundle):
    """Sets the output `checks` aside, which the source has nothing to compare with."""

    whole: Bundle | None = None
    runs: list[tuple[Arrays, Array]] = field(default_factory=list)  # Each sample, with its checks.

    def run_all(self, samples: Sequence[Arrays], for_verdict: bool = False) -> tuple[list[dict[str, Array]], Run]:
        assert self.whole and self.padding
        results, run = self.whole.run_all(samples, for_verdict)
        self.runs.extend((x, outputs.pop(self.padding.checks)) for x, outputs in zip(samples, results, strict=True))
        return results, run


def _sizes_to_run(opened: OpenGraph, padding: Padding) -> Iterator[Sizes]:
    """Each tier is code of its own, so each gets a size."""
    ranges = {name: limits for name, limits in opened.symbols.ranges.items() if name not in opened.measures}
    constraints = [x for x in opened.symbols.constraints if opened.measures.keys().isdisjoint(x.slack.names)]
    greatest = {name: most for name, (_, most) in ranges.items()}

    def allowed(start: Sizes, step: int) -> Iterator[Sizes]:
        for distance in range(_MOST_STEPS):
            sizes = {name: int(np.clip(size + distance * step, *ranges[name])) for name, size in start.items()}
            sizes = with_totals(sizes, greatest)
            if all(constraint.holds_at(sizes) for constraint in constraints):
                yield sizes
                return

    for tier in [tier for tier in padding.tiers if tier.keys() <= ranges.keys()] or [greatest]:
        for share in _SHARES if any(tier.keys() & opened.measures.keys() for tier in padding.tiers) else _SHARES[:1]:
            yield from allowed({name: int(size * share) | 1 for name, size in (greatest | tier).items()}, -1)
    yield from allowed({name: least for name, (least, _) in ranges.items()}, 1)
    yield from allowed(greatest, -1)


def _resized(sample: Arrays, bundle: Bundle, padding: Padding, sizes: Sizes, were: Mapping[str, int]) -> Arrays:
    """Each open axis is cut or repeated. A small integer input that stated a size states the new one."""
    arrays = {name: x for name, x in sample.items() if name != padding.sizes}
    for info in (info for info in bundle.inputs if info.name in arrays):
        for axis, name in enumerate(info.padded_shape or ()):
            if isinstance(name, str):
                arrays[info.name] = np.take(arrays[info.name], np.arange(sizes[name]) % max(were[name], 1), axis)
        if is_integer(arrays[info.name].dtype) and len(info.shape) <= 1 and "len" in info.name.lower():
            for name in (name for name, size in were.items() if (sample[info.name] == size).all()):
                arrays[info.name] = np.full_like(arrays[info.name], sizes[name])
    return padded_inputs(arrays, bundle.inputs, padding)


def _further_samples(check: Check, opened: OpenGraph, padding: Padding, most: int | None = None) -> list[Arrays]:
    """From the user's first sample if there is one, since seeded values seldom make sense to such a model."""
    assert padding.sizes
    seeder, samples, seen = Seeder(check.imported, check.seed), list[Arrays](), list[Sizes]()
    for sizes in islice(_sizes_to_run(opened, padding), most):
        if sizes in seen:
            continue
        if check.samples:
            model, were = check.samples[0], by_name(padding.input_dimensions, check.samples[0][padding.sizes])
        else:
            model, were = seeder.sample(len(seen)), {x.name: x.most for x in padding.input_dimensions}
        seen.append(sizes)
        wanted = {size.label: size.at(sizes) for size in opened.input_sizes}
        samples.append(_resized(model, check.bundle, padding, wanted, were))
    with suppress(EngineError):
        check.source.references[0].run_all([*(check.samples or ()), *samples])
        return samples
    return [sample for sample in samples if _runs_on_the_source(check, sample)] or ([] if check.samples else samples)


def _runs_on_the_source(check: Check, sample: Arrays) -> bool:
    with suppress(EngineError):
        check.source.references[0].run(sample)
        return True
    return False


def _sizes_of(sample: Arrays, checks: Array, padding: Padding) -> Sizes:
    given = by_name(padding.input_dimensions, sample[padding.sizes]) if padding.sizes else {}
    return given | by_name(padding.measured, checks)


def _tiers_not_run(padding: Padding, runs: Sequence[Sizes]) -> list[Diagnostic]:
    def taken(sizes: Sizes, like: Sizes) -> Sizes | None:
        siblings = (tier for tier in padding.tiers if tier.keys() == like.keys())
        return next((tier for tier in siblings if all(sizes[name] <= most for name, most in tier.items())), None)

    left = [tier for tier in padding.tiers if not any(taken(sizes, tier) == tier for sizes in runs)]
    if not left:
        return []
    listed = "; ".join(", ".join(f"{name} up to {most}" for name, most in tier.items()) for tier in left)
    return [not_verified(f"no sample ran the code for {listed}", 'Add a sample of that size, or lower "max_dims".')]


def _with_checks(sample: Sample | None, graph: Graph, bundle: Bundle) -> Sample | None:
    """Adds the output `checks`, of which the source knows nothing. A sample that fails them is of no use."""
    if sample is None or bundle.padding is None:
        return None
    name, pairs = bundle.padding.checks, zip(bundle.inputs, sample.inputs, strict=True)
    inputs = {info.name: from_artifact(info, x).astype(graph.inputs[info.name].dtype) for info, x in pairs}
    if failed_check(
        bundle.padding, checks := interpret(Graph(graph.inputs, {name: graph.outputs[name]}), inputs)[name]
    ):
        return None
    return Sample(sample.inputs, [*sample.expected, checks], [*sample.allowed, np.zeros(checks.shape)])


def verify_padded(check: Check, opened: OpenGraph) -> Verdict:
    """A sample of the user's that overflows is an error. One of ours is left out, with a warning."""
    whole, graph, given = check.bundle, check.imported, check.samples or ()
    padding = whole.padding
    assert padding
    watched = _Watched(whole.engine, whole.inputs, whole.outputs[:-1], whole.nbytes, padding, whole=whole)
    compared = Graph(graph.inputs, {name: x for name, x in graph.outputs.items() if name != padding.checks})
    further = _further_samples(check, opened, padding) if padding.sizes else []
    public = _further_samples(replace(check, samples=None), opened, padding, most=1) if given and further else further
    samples, public_sample = [*given, *further] or None, next(iter(public), None)
    check = replace(check, bundle=watched, imported=compared, samples=samples, public_sample=public_sample)
    verdict = check.run()

    failures = [failed_check(padding, checks) for _, checks in watched.runs]
    if first := next(filter(None, failures), None):
        if any(failures[: len(given)]) or all(failures):
            raise ConversionError(first)
        fitting = [sample for (sample, _), failure in zip(watched.runs, failures, strict=True) if not failure]
        watched.runs.clear()
        verdict = replace(check, samples=fitting).run()
        message = f"{len(failures) - len(fitting)} of our samples were left out: {first.message}"
        verdict.diagnostics.append(warning(Code.VERIFICATION_INCONCLUSIVE, message, first.hint))

    result = verdict.verification
    result.inputs, result.added_samples = ("given", max(result.samples - len(given), 0)) if given else ("seeded", 0)
    result.sizes = [_sizes_of(sample, checks, padding) for sample, checks in watched.runs]
    verdict.doubt(_tiers_not_run(padding, result.sizes))
    if make_sample := verdict.make_sample:
        verdict.make_sample = lambda: _with_checks(make_sample(), graph, whole)
    return verdict
