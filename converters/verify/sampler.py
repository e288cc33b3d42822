"""Chooses the samples, and gets the reference's results for them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from converters.engines.isolation import EngineError, EngineTimeout, EngineUnavailable, time_limit
from converters.engines.reference import Arrays, Reference
from converters.importers.bound_model import BoundModel
from converters.ir import Array
from converters.ir.types import ceil_divide, is_float
from converters.verify.coverage import MOST_ITERATIONS, MOST_SECONDS, Coverage, EndlessLoop
from converters.verify.evidence import constant_outputs, why_uninformative
from converters.verify.judge import work_in
from converters.verify.seeded import Seeder
from converters.verify.sizes import with_lengths

OWN_INPUTS = "Pass real sample inputs (--inputs, or the upload field `inputs`)."
SECOND_REFERENCE_SECONDS = 10  # Second runtimes are plain interpreters, and can take minutes for one operator.

_SECONDS_FOR_SEEDED = 1.5  # By the engine's estimate. A slower model still gets the least number.
_SECONDS_FOR_GIVEN = 600
_SECONDS_FOR_CALIBRATION = 10  # Such samples come by the hundred, and were not sent to be checked.
_MOST_FOR_CALIBRATION = 100
_SEEDED = range(2, 13)
_SEARCHED = range(6, 33)  # Candidates for reaching a branch.
_WORK_FOR_SEARCH = 1e10
_MOST_ENDLESS = 4


@dataclass(frozen=True)
class ReferenceResults:
    """The samples that the source's runtime took, and its results for each."""

    reference: Reference
    samples: Sequence[Arrays]
    expected: Sequence[Arrays]
    added: int = 0  # How many of the last samples were seeded to complete the given ones.


def _column(results: Sequence[Arrays], name: str) -> list[Array]:
    return [np.asarray(one[name]) for one in results]


def _nonfinite_flags(results: Arrays) -> tuple[bool, bool]:
    floats = [x for x in map(np.asarray, results.values()) if is_float(x.dtype)]
    return any(np.isnan(x).any() for x in floats), any(np.isinf(x).any() for x in floats)


@dataclass
class Sampler:
    model: BoundModel
    given: Sequence[Arrays] | None
    seed: int
    seconds_per_sample: float
    are_for_calibration: bool = False
    # With open dimensions, several samplers share the seeded samples out. Only the first looks for branches.
    turn: int = 0
    turns: int = 1

    def __post_init__(self) -> None:
        self.graph = self.model.graph
        self.coverage, self._seeder = Coverage(self.graph), Seeder(self.graph, self.seed)

    def _sample(self, number: int, gentle: bool = False) -> Arrays:
        """Returns a seeded sample. In every other one, small integer inputs hold sequence lengths."""
        sample = self._seeder.sample(0 if gentle else number * self.turns + self.turn, gentle)
        return self.model.rounded(
            sample if number % 2 else with_lengths(sample, self.model, self._seeder.unconstrained)
        )

    def results(self) -> ReferenceResults:
        """Runs the samples on the model's own runtime, or a second if that lacks a kernel. Raises EngineUnavailable."""
        if self.given is None:
            samples = self._seeded()
        else:
            seconds = _SECONDS_FOR_CALIBRATION if self.are_for_calibration else _SECONDS_FOR_GIVEN
            count = max(int(seconds / (self.seconds_per_sample + 1e-3)), 1)
            count = min(count, _MOST_FOR_CALIBRATION) if self.are_for_calibration else count
            samples = [self.model.rounded(sample) for sample in self.given[:count]]
        first, *others = self.model.references
        is_risky = self.given is None and self.coverage.has_open_ended_loops
        try:
            with time_limit(3 * MOST_SECONDS if is_risky else None):
                return self._results_of(first, samples)
        except EngineUnavailable as refusal:
            for second in others if "NOT_IMPLEMENTED" in refusal.reason else ():
                with suppress(EngineUnavailable), time_limit(SECOND_REFERENCE_SECONDS):
                    if not second.faults:
                        return self._results_of(second, samples[: _SEEDED[0]] if self.given is None else samples)
            raise

    def completed(self, known: ReferenceResults) -> ReferenceResults:
        """Adds seeded samples that reach a branch which the given ones miss, or vary an output that they don't."""
        missing = set(self.coverage.places) - self.coverage.reached_by_any(known.samples)
        flat = [x for x in self.graph.outputs if "constant" in (why_uninformative(_column(known.expected, x)) or "")]
        flat = sorted(set(flat) - set(constant_outputs(self.graph))) if flat else flat
        endless = 0
        for number in range(self._searched if missing else self._seeder.count if flat else 0):
            if not (missing or flat) or endless == _MOST_ENDLESS:
                break
            sample = self._sample(number)
            given = known.samples[0]  # Some of its inputs stay in every other candidate, since a branch may need both.
            is_kept = np.random.default_rng(number).random(len(given)) < number % 2 / 2
            sample = {**sample, **dict(compress(given.items(), is_kept))}
            try:
                reached = self.coverage.reached_by(sample) & missing
            except EndlessLoop:
                endless += 1
                continue
            if not (reached or flat):
                continue
            with suppress(EngineError):
                expected = [*known.expected, self.model.rounded(known.reference.run(sample))]
                still_flat = [name for name in flat if why_uninformative(_column(expected, name))]
                if (reached or still_flat != flat) and _nonfinite_flags(expected[-1]) <= _nonfinite_flags(expected[0]):
                    known = replace(known, samples=[*known.samples, sample], expected=expected, added=known.added + 1)
                    missing, flat = missing - reached, still_flat
        return known

    @property
    def _searched(self) -> int:
        return int(np.clip(_WORK_FOR_SEARCH / (work_in(self.coverage.deciding) + 1), _SEARCHED[0], _SEARCHED[-1]))

    def _seeded(self) -> list[Arrays]:
        """Returns as many seeded samples as time allows, and adds any that reach untested branches."""
        affordable = np.clip(_SECONDS_FOR_SEEDED / (self.seconds_per_sample + 1e-3), _SEEDED[0], _SEEDED[-1])
        wanted = ceil_divide(min(int(affordable), self._seeder.count), self.turns)
        chosen: list[Arrays] = []
        endless: list[EndlessLoop] = []
        missing = set() if self.turn else set(self.coverage.places)
        for number in range(wanted + self._searched):
            if (len(chosen) >= wanted and not missing) or len(endless) == _MOST_ENDLESS:
                break
            sample = self._sample(number)
            try:
                reached = self.coverage.reached_by(sample)
            except EndlessLoop as loop:
                endless.append(loop)
                continue
            if len(chosen) < wanted or reached & missing:
                chosen.append(sample)
                missing -= reached
        if not chosen:
            loop_name = "".join(f' "{origin.node}"' for origin in endless[0].args[0].origins[:1])
            reason = f"on seeded inputs the loop{loop_name} runs over {MOST_ITERATIONS:,} times or {MOST_SECONDS} s."
            raise EngineUnavailable(reason, f"{OWN_INPUTS} Or give what ends the loop in the option `fixed_inputs`.")
        return chosen

    def _results_of(self, reference: Reference, samples: Sequence[Arrays]) -> ReferenceResults:
        """Runs the samples, and drops seeded ones that the runtime rejects or that give NaN where others don't."""
        try:
            runs = self._runs(reference, samples)
        except EngineError as failure:
            if self.given is not None or isinstance(failure, EngineTimeout) or not (runs := self._gentle(reference)):
                raise self._unavailable(reference, failure) from None
        else:
            if self.given is None and all(_nonfinite_flags(results)[0] for _, results in runs):
                runs += self._gentle(reference)
        if self.given is None:
            least = min(_nonfinite_flags(results) for _, results in runs)
            runs = [run for run in runs if _nonfinite_flags(run[1]) == least]
        return ReferenceResults(reference, [x for x, _ in runs], [self.model.rounded(results) for _, results in runs])

    def _runs(self, reference: Reference, samples: Sequence[Arrays]) -> list[tuple[Arrays, Arrays]]:
        try:
            return list(zip(samples, reference.run_all(samples), strict=True))
        except EngineError as failure:
            if self.given is not None or len(samples) == 1 or isinstance(failure, EngineTimeout):
                raise
            runs: list[tuple[Arrays, Arrays]] = []
            for sample in () if "NOT_IMPLEMENTED" in str(failure) else samples:
                with suppress(EngineError):
                    runs.append((sample, reference.run(sample)))
            if not runs:
                raise
            return runs

    def _gentle(self, reference: Reference) -> list[tuple[Arrays, Arrays]]:
        sample = self._sample(0, gentle=True)
        with suppress(EngineError, EndlessLoop):
            self.coverage.reached_by(sample)
            return [(sample, reference.run(sample))]
        return []

    def _unavailable(self, reference: Reference, failure: EngineError) -> EngineUnavailable:
        hint = "Check the artifact yourself with `lowerdeck run`."
        if self.given is None:
            hint += f" If the inputs are at fault: {OWN_INPUTS}"
        return EngineUnavailable(f"{reference.name} can't run the source model: {failure}", hint)
