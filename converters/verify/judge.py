"""Compares all outputs of one run with the reference's, and looks for the cause where they differ."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Protocol

import numpy as np

from converters.engines.reference import Arrays
from converters.ir import Array, Graph, Value
from converters.ir.types import F16, is_float
from converters.loops.fusion import work_of
from converters.report import Explanation, OutputError, Tolerance
from converters.verify.comparison import Leeway, allowed_errors, compare
from converters.verify.figures import Sums, class_axis, top1_agreement
from converters.verify.output_layout import OutputLayout, output_layouts
from converters.verify.perturbation import Perturbation

_ROUNDS = range(3, 9)  # Rounds of perturbed runs before a difference is called a fault. Smaller models get more.
_WORK_FOR_ROUNDS = 1e10
_HOPELESS_RATIO = 20  # Further runs refine the size of the noise, and never multiply it by this.


@dataclass(frozen=True)
class Trial:
    """One sample, with the reference's results and the artifact's."""

    inputs: Arrays
    expected: Arrays
    actual: Arrays


class Noise(Protocol):
    """The rounding noise of one call's outputs."""

    @property
    def has_boundaries(self) -> bool: ...

    def leeways(self, rounds: int) -> Iterator[tuple[dict[str, Leeway], bool]]: ...


def all_pass(outputs: Sequence[OutputError]) -> bool:
    return all(output.passed for output in outputs)


def badness(output: OutputError) -> tuple[bool, bool, float]:
    return (
        not output.passed,
        output.explained_by is not None,
        np.inf if output.error_ratio is None else output.error_ratio,
    )


def work_in(graph: Graph) -> int:
    return sum(map(work_of, graph.all_ops))


@dataclass(frozen=True)
class Judge:
    graph: Graph  # The source's graph at the trial's sizes.
    tolerance: Tolerance
    in_half: bool = False  # The engine holds every float in float16.
    float_noise: bool = True  # False where the user has said how large a float's error may be.
    curve_error: Callable[[Value], float] | None = None  # The approximation error of the engine's hardware.

    @cached_property
    def layouts(self) -> dict[str, OutputLayout]:
        return output_layouts(self.graph)

    @property
    def is_quantized(self) -> bool:
        return any(layout.steps is not None for layout in self.layouts.values())

    @property
    def uses_half(self) -> bool:
        return self.in_half or any(op.dtype == F16 for op in self.graph.all_ops)

    @property
    def is_noisy(self) -> bool:
        return self.is_quantized or self.uses_half

    def _compare(self, trial: Trial, name: str, leeway: Leeway | None = None) -> OutputError:
        expected = np.asarray(trial.expected[name])
        fits = expected.shape == self.graph.outputs[name].shape
        layout = self.layouts[name] if fits else OutputLayout()
        return compare(name, trial.actual[name], expected, self.tolerance, layout, leeway if fits else None)

    def _allows_float_noise(self, name: str) -> bool:
        """The user's tolerance replaces float noise, except in a quantized output, to which it does not apply."""
        steps = self.layouts[name].steps
        return self.float_noise or (steps is not None and bool(steps.all()))

    def takes_float_noise(self, graph: Graph) -> bool:
        return all(map(self._allows_float_noise, graph.outputs))

    def perturbation(self, graph: Graph, inputs: Arrays, float_noise: bool) -> Perturbation:
        return Perturbation(graph, inputs, self.tolerance, self.in_half, float_noise, self.curve_error)

    def noise(self, graph: Graph, inputs: Arrays) -> Noise:
        return self.perturbation(graph, inputs, self.takes_float_noise(graph))

    def by_tolerance(self, trial: Trial) -> list[OutputError]:
        """Compares by the tolerance alone."""
        return [self._compare(trial, name) for name in trial.actual]

    def with_leeway(self, trial: Trial, plain: Sequence[OutputError] | None = None) -> list[OutputError]:
        """Compares failing outputs again, with an allowance for the model's own measured rounding noise."""
        results = {output.name: output for output in plain or self.by_tolerance(trial)}
        failing = [name for name, output in results.items() if not output.passed]
        if all(trial.actual[x].shape == np.shape(trial.expected[x]) for x in failing):
            for _, names in groupby(sorted(failing, key=self._allows_float_noise), self._allows_float_noise):
                results |= self._compare_with_leeway(trial, list(names))
        return list(results.values())

    def _compare_with_leeway(self, trial: Trial, failing: Sequence[str]) -> dict[str, OutputError]:
        results: dict[str, OutputError] = {}
        graph = Graph(self.graph.inputs, {name: self.graph.outputs[name] for name in failing})
        rounds = int(np.clip(_WORK_FOR_ROUNDS / (work_in(graph) + 1), _ROUNDS[0], _ROUNDS[-1]))
        perturbation = self.noise(graph, trial.inputs)
        for step, (leeways, is_shifted) in enumerate(perturbation.leeways(rounds)):
            for name in failing:
                results[name] = output = self._compare(trial, name, leeways[name])
                if output.passed:
                    output.explained_by = self._explanation(name, is_shifted)
            if not (failing := [name for name in failing if not results[name].passed]):
                break
            is_hopeless = all((results[name].error_ratio or 0) > _HOPELESS_RATIO for name in failing)
            if step and is_hopeless and not perturbation.has_boundaries:
                break
        return results

    def _explanation(self, name: str, is_shifted: bool) -> Explanation:
        if self.layouts[name].steps is not None:
            return "quantization"
        if is_shifted or not is_float(self.graph.outputs[name].dtype):
            return "boundary"
        return "precision" if self.uses_half else "rounding"

    def allowed(self, inputs: Arrays, expected: Arrays, with_leeway: bool) -> dict[str, Array]:
        """Returns the error that each element may have, for a check on a device, which can't measure the leeway."""
        leeways: Mapping[str, Leeway] = {}
        for wider, _ in self.noise(self.graph, inputs).leeways(1) if with_leeway else ():
            leeways = wider
        allowed = {}
        for name, layout in self.layouts.items():
            leeway = leeways.get(name)
            allowed[name] = allowed_errors(np.asarray(expected[name]), self.tolerance, layout, leeway)
            if leeway:
                with np.errstate(invalid="ignore"):
                    spread = np.where(leeway.unstable, np.inf, np.nan_to_num(leeway.high - leeway.low))
                allowed[name] = np.maximum(allowed[name], spread)
        return allowed

    def summary(self, trials: Sequence[Trial], results: Sequence[Sequence[OutputError]]) -> list[OutputError]:
        """Returns each output's worst sample, with figures over all samples."""
        outputs = []
        for of_samples in zip(*results, strict=True):
            number, worst = max(enumerate(of_samples), key=lambda pair: badness(pair[1]))
            outputs.append(self._with_figures(worst.model_copy(update={"sample": number}), trials))
        return outputs

    def comparable(self, trial: Trial, name: str) -> tuple[Array, Array]:
        """Returns one output of the artifact and of the reference, in the form in which they are compared."""
        return trial.actual[name], np.asarray(trial.expected[name])

    def class_axis(self, name: str) -> int | None:
        return class_axis(name, self.graph.outputs[name])

    def _with_figures(self, output: OutputError, trials: Sequence[Trial]) -> OutputError:
        pairs = [self.comparable(trial, output.name) for trial in trials]
        if any(got.shape != want.shape for got, want in pairs):
            return output
        if is_float(pairs[0][1].dtype) or output.step:
            sums = Sums.of(pairs)
            output.snr_db, output.cosine = sums.snr_db, sums.cosine
        if (axis := self.class_axis(output.name)) is not None and (filled := [x for x in pairs if x[1].size]):
            rows = [want.size // want.shape[axis] for _, want in filled]
            shares = [top1_agreement(got, want, axis) for got, want in filled]
            output.top1_agreement = round(float(np.average(shares, weights=rows)), 6)
        return output
