"""Chooses the samples, and gets the reference's results for them."""

from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from converters.engines.isolation import EngineError, EngineTimeout, EngineUnavailable, time_limit
from converters.engines.reference import Arrays, Reference
from converters.importers.source import Source
from converters.ir import Array, Graph
from converters.ir.types import as_bfloat16, is_float
from converters.verify.coverage import MOST_ITERATIONS, MOST_SECONDS, Coverage, EndlessLoop
from converters.verify.evidence import constant_outputs, why_uninformative
from converters.verify.judge import work_in
from converters.verify.seeded import Seeder

OWN_INPUTS = "Pass real sample inputs (--inputs, or the upload field `inputs`)."
SECOND_REFERENCE_SECONDS = 10  # They are plain interpreters, and can take minutes over one small operator.

_SECONDS_FOR_SEEDED = 1.5  # By the engine's estimate. A slower model still gets the least number.
_SECONDS_FOR_GIVEN = 600
_SECONDS_FOR_CALIBRATION = 10  # Such samples come by the hundred, and were not sent to be checked.
_SEEDED = range(2, 13)
_SEARCHED = range(6, 33)  # Candidates for reaching a branch.
_WORK_FOR_SEARCH = 1e10
_MOST_ENDLESS = 4


@dataclass(frozen=True)
class Truth:
    """The samples that the source's runtime took, and its results for each."""

    reference: Reference
    samples: Sequence[Arrays]
    expected: Sequence[Arrays]
    added: int = 0  # How many of the last samples were seeded to complete the given ones.


def rounded_edges(arrays: Arrays, source: Source) -> dict[str, Array]:
    return {name: as_bfloat16(x) if name in source.bfloat16_edges else x for name, x in arrays.items()}


def _column(results: Sequence[Arrays], name: str) -> list[Array]:
    return [np.asarray(one[name]) for one in results]


def _trouble(results: Arrays) -> tuple[bool, bool]:
    floats = [x for x in map(np.asarray, results.values()) if is_float(x.dtype)]
    return any(np.isnan(x).any() for x in floats), any(np.isinf(x).any() for x in floats)


@dataclass
class Sampler:
    source: Source
    graph: Graph
    given: Sequence[Arrays] | None
    seed: int
    seconds_per_sample: float
    are_for_calibration: bool = False
    kept_inputs: Container[str] = ()  # Those that an added sample takes from the first given one.

    def __post_init__(self) -> None:
        self.coverage, self._seeder = Coverage(self.graph), Seeder(self.graph, self.seed)

    def truth(self) -> Truth:
        """From the model's own runtime, or if that lacks a kernel, a second one. Raises EngineUnavailable."""
        if self.given is None:
            samples = self._seeded()
        else:
            seconds = _SECONDS_FOR_CALIBRATION if self.are_for_calibration else _SECONDS_FOR_GIVEN
            count = max(int(seconds / (self.seconds_per_sample + 1e-3)), 1)
            samples = [rounded_edges(sample, self.source) for sample in self.given[:count]]
        first, *others = self.source.references
        is_risky = self.given is None and self.coverage.has_open_ended_loops
        try:
            with time_limit(3 * MOST_SECONDS if is_risky else None):
                return self._truth_of(first, samples)
        except EngineUnavailable as refusal:
            for second in others if "NOT_IMPLEMENTED" in refusal.reason else ():
                with suppress(EngineUnavailable), time_limit(SECOND_REFERENCE_SECONDS):
                    if not second.faults:
                        return self._truth_of(second, samples[: _SEEDED[0]] if self.given is None else samples)
            raise

    def completed(self, truth: Truth) -> Truth:
        """Adds seeded samples that reach a branch which the given ones miss, or vary an output that they don't."""
        missing = set(self.coverage.places) - self.coverage.reached_by_any(truth.samples)
        flat = [x for x in self.graph.outputs if "constant" in (why_uninformative(_column(truth.expected, x)) or "")]
        flat = sorted(set(flat) - set(constant_outputs(self.graph))) if flat else flat
        for number in range(self._searched if missing else self._seeder.count if flat else 0):
            if not (missing or flat):
                break
            sample = rounded_edges(self._seeder.sample(number), self.source)
            given = truth.samples[0]  # Some of its inputs stay in every other candidate, since a branch may need both.
            is_kept = np.random.default_rng(number).random(len(given)) < number % 2 / 2
            sample |= {
                name: given[name] for name, kept in zip(given, is_kept, strict=True) if kept or name in self.kept_inputs
            }
            with suppress(EngineError, EndlessLoop):
                if not ((reached := self.coverage.reached_by(sample) & missing) or flat):
                    continue
                expected = [*truth.expected, rounded_edges(truth.reference.run(sample), self.source)]
                still_flat = [name for name in flat if why_uninformative(_column(expected, name))]
                if (reached or still_flat != flat) and _trouble(expected[-1]) <= _trouble(expected[0]):
                    truth = replace(truth, samples=[*truth.samples, sample], expected=expected, added=truth.added + 1)
                    missing, flat = missing - reached, still_flat
        return truth

    @property
    def _searched(self) -> int:
        return int(np.clip(_WORK_FOR_SEARCH / (work_in(self.coverage.deciding) + 1), _SEARCHED[0], _SEARCHED[-1]))

    def _seeded(self) -> list[Arrays]:
        """As many as the time allows, and then those of a few more that run a further branch."""
        affordable = np.clip(_SECONDS_FOR_SEEDED / (self.seconds_per_sample + 1e-3), _SEEDED[0], _SEEDED[-1])
        wanted = min(int(affordable), self._seeder.count)
        chosen: list[Arrays] = []
        endless: list[EndlessLoop] = []
        missing = set(self.coverage.places)
        for number in range(wanted + self._searched):
            if (len(chosen) >= wanted and not missing) or len(endless) == _MOST_ENDLESS:
                break
            sample = rounded_edges(self._seeder.sample(number), self.source)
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

    def _truth_of(self, reference: Reference, samples: Sequence[Arrays]) -> Truth:
        """Seeded samples that it rejects, or that make NaN where others don't, are left out."""
        try:
            runs = self._runs(reference, samples)
        except EngineError as failure:
            if self.given is not None or isinstance(failure, EngineTimeout) or not (runs := self._gentle(reference)):
                raise self._unavailable(reference, failure) from None
        else:
            if self.given is None and all(_trouble(results)[0] for _, results in runs):
                runs += self._gentle(reference)
        if self.given is None:
            least = min(_trouble(results) for _, results in runs)
            runs = [run for run in runs if _trouble(run[1]) == least]
        return Truth(reference, [x for x, _ in runs], [rounded_edges(results, self.source) for _, results in runs])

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
        sample = rounded_edges(self._seeder.sample(0, gentle=True), self.source)
        with suppress(EngineError, EndlessLoop):
            self.coverage.reached_by(sample)
            return [(sample, reference.run(sample))]
        return []

    def _unavailable(self, reference: Reference, failure: EngineError) -> EngineUnavailable:
        hint = "Check the artifact yourself with `lowerdeck run`."
        if self.given is None:
            hint += f" If the inputs are at fault: {OWN_INPUTS}"
        return EngineUnavailable(f"{reference.name} can't run the source model: {failure}", hint)
