"""The scenario for a model without state: samples, at several sizes if it has open dimensions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from converters.diagnostics import Code, Diagnostic, warning
from converters.engines.bundle import EntryCall
from converters.engines.isolation import EngineError, EngineUnavailable
from converters.engines.reference import Arrays
from converters.importers.bound_model import BoundModel
from converters.ir.interpreter import interpret
from converters.ir.module import MAIN
from converters.passes.padding.binding import Sizes
from converters.verify import findings
from converters.verify.judge import Trial, all_pass, work_in
from converters.verify.sampler import Sampler
from converters.verify.scenario import Check, CheckedCall, Scenario, Subject
from converters.verify.sizes import input_ranges, resized, sizes_of, sizes_to_run, with_batch_of_one


def _work_of_a_call(check: Check, model: BoundModel) -> int:
    """A padded artifact without tiers does the work of its greatest sizes in every call."""
    if (padding := check.bundle.manifest.padding) and not padding.tiers:
        greatest = max(sizes_to_run(check.module), key=lambda sizes: sum(sizes.values()), default=model.sizes)
        model = model if greatest == model.sizes else BoundModel(check.source, check.module, greatest)
    return work_in(model.graph)


def _calls_at(check: Check, sizes: Sizes, given: Sequence[Arrays] | None, turn: int, turns: int) -> list[CheckedCall]:
    """Returns the calls at one size, on seeded samples if none are given. Raises EngineUnavailable if none runs."""
    model = BoundModel(check.source, check.module, sizes)
    seconds = check.bundle.engine.seconds_per_sample(_work_of_a_call(check, model))
    sampler = Sampler(model, given, check.seed, seconds, check.samples_calibrated, turn, turns)
    known = sampler.results()
    if given and check.adds_samples and not turn:
        known = sampler.completed(known)
    subject = Subject(model, check.judge_for(model.graph), known.reference)
    first_added = 0 if turn else len(known.samples) - known.added if given else 1
    where = " at " + ", ".join(f"{name}={size}" for name, size in sizes.items()) if sizes else ""
    return [
        CheckedCall(EntryCall(MAIN, sample), expected, subject, sample, number >= first_added, where)
        for number, (sample, expected) in enumerate(zip(known.samples, known.expected, strict=True))
    ]


def _attempts(check: Check, sizes: Sizes, is_first: bool) -> Iterator[tuple[Sizes, Sequence[Arrays] | None]]:
    """Yields ways to get samples of about these sizes. The user's make more sense to a model than seeded ones."""
    if check.samples and is_first:
        yield sizes, check.samples
        return
    if check.samples:
        yield sizes, [resized(check.samples[0], check.module, sizes)]
    yield sizes, None
    if alone := with_batch_of_one(check.module, sizes):
        yield alone, None


def sample_scenario(check: Check) -> Scenario:
    """Builds the scenario. Raises EngineUnavailable if the source rejects the user's samples, or all seeded ones."""
    module, given, padding = check.module, check.samples, check.bundle.manifest.padding
    tiers = padding.tiers if padding else []
    all_sizes = sizes_to_run(module, tiers) if check.adds_samples or not given else []
    if given:
        first = sizes_of(module, given[0])
        all_sizes = [first, *(sizes for sizes in all_sizes if sizes != first)]
    calls, refusals = list[CheckedCall](), list[EngineUnavailable]()
    for sizes in all_sizes:
        for attempt in _attempts(check, sizes, is_first=not calls):
            try:
                calls += _calls_at(check, *attempt, len({call.subject for call in calls}), len(all_sizes))
                break
            except EngineUnavailable as refusal:
                if given and not calls:
                    raise
                refusals.append(refusal)
    if not calls:
        raise refusals[0] if refusals else EngineUnavailable("no sizes meet the model's constraints.", "Bind them.")
    scenario = Scenario(calls, bool(given), partial(_public_call, check, calls[0].subject) if given else None)
    if given and (used := sum(not call.is_added for call in calls)) < len(given) and not check.samples_calibrated:
        scenario.notes.append(findings.samples_left_out(used, len(given)))
    if padding or not check.adds_samples:
        scenario.gaps = partial(_tiers_not_run, tiers if check.adds_samples else [])
    elif input_ranges(module) and len(all_sizes) == 1:
        message = "The constraints on the open dimensions left no second size to verify at."
        scenario.notes.append(warning(Code.VERIFICATION_INCONCLUSIVE, message, "Bind them, or drop `dynamic`."))
    elif refusals and len({call.subject for call in calls}) == 1 < len(all_sizes):
        scenario.gaps = lambda _: [findings.not_verified(f"at a second size, {refusals[0].reason}", refusals[0].hint)]
    return scenario


def _public_call(check: Check, subject: Subject) -> CheckedCall | None:
    """Returns a seeded call for the bundle's sample, unless the model is so unstable on it that a device could fail."""
    with suppress(EngineError):
        known = Sampler(subject.model, None, check.seed, math.inf).results()
        sample, expected = known.samples[0], known.expected[0]
        if all_pass(subject.judge.with_leeway(Trial(sample, expected, interpret(subject.model.graph, sample)))):
            return CheckedCall(EntryCall(MAIN, sample), expected, subject, sample)
    return None


def _tiers_not_run(tiers: Sequence[Sizes], runs: Sequence[Mapping[str, int]]) -> list[Diagnostic]:
    def taken(sizes: Mapping[str, int], like: Sizes) -> Sizes | None:
        siblings = (tier for tier in tiers if tier.keys() == like.keys())
        return next((tier for tier in siblings if all(sizes[name] <= most for name, most in tier.items())), None)

    if not (left := [tier for tier in tiers if not any(taken(sizes, tier) == tier for sizes in runs)]):
        return []
    listed = "; ".join(", ".join(f"{name} up to {most}" for name, most in tier.items()) for tier in left)
    hint = 'Add a sample of that size, or lower "max_dims".'
    return [findings.not_verified(f"no sample ran the code for {listed}", hint)]
