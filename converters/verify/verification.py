"""Runs a bundle and its source on the same inputs, and gives the verdict."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from converters.diagnostics import Code, Diagnostic, error, warning
from converters.engines.bundle import Bundle, to_artifact
from converters.engines.isolation import EngineError, EngineUnavailable
from converters.engines.reference import Reference
from converters.importers.source import Source
from converters.ir import Array, Graph
from converters.ir.symbols import (
    example_of,
)
from converters.ir.types import BF16, as_bfloat16
from converters.report import OutputError, Tolerance, Verification
from converters.targets.compiler import Compiler, Sample
from converters.verify.comparison import (
    allowed_errors,
    compare,
    default_tolerance,
    in_half_precision,
    why_uninformative,
)
from converters.verify.rounding import Rounding
from converters.verify.seeded import seeded_inputs

Arrays = Mapping[str, Array]

_SECOND_OPINION_ELEMENTS = 2_000_000  # Second references are plain Python, too slow for larger models.
_SIDE_BY_SIDE_BYTES = 1 << 31  # Of all artifacts together.
_NOISY_DB = 15
_OWN_INPUTS = "Pass real sample inputs (--inputs, or the upload field `inputs`)."


class _Truth(NamedTuple):
    reference: Reference
    inputs: Arrays
    expected: Arrays
    rounding: Rounding


@dataclass
class Verdict:
    verification: Verification
    inputs: Arrays | None  # Those that were used.
    diagnostics: list[Diagnostic] = field(default_factory=list)  # With an error if the artifact is wrong.
    packets: Sequence[int] = ()
    make_sample: Callable[[], Sample] | None = None  # Costly for a quantized model, and few targets ask for it.


@dataclass(frozen=True)
class Check:
    bundle: Bundle
    compiler: Compiler[Any]
    source: Source
    imported: Graph
    samples: Arrays | None  # The user's.

    def run(self) -> Verdict:
        source, tolerance = self.source, self._tolerance()
        inputs_kind: Literal["given", "seeded"] = "seeded" if self.samples is None else "given"
        result = Verification(reference=source.references[0].name, inputs=inputs_kind, tolerance=tolerance)
        verdict = Verdict(result, self.samples)
        truth: _Truth | None = None
        try:
            result.engine = self.bundle.engine.describe()
            with self._validating(result.seconds):
                with _timed(result.seconds, "reference"):
                    truth = _run_references(source, self.imported, self.samples)
                result.reference, result.reference_reused = truth.reference.name, truth.reference.reused
                with _timed(result.seconds, "run"):
                    actual, run = self.bundle.run(truth.inputs)
        except EngineUnavailable as missing:
            result.status, result.reason = "unavailable", missing.reason
            message = f"The artifact was not verified: {missing.reason}"
            verdict.diagnostics.append(warning(Code.VERIFICATION_UNAVAILABLE, message, missing.hint))
            if truth:  # Without an engine here, the check on the user's device matters all the more.
                verdict.make_sample = partial(self._sample, truth, tolerance)
            return verdict
        except EngineError as failure:
            result.status, result.reason = "failed", f"The target's own tools reject the artifact: {failure}"
            hint = "If the inputs are valid (no overflow, no division by zero), please report this."
            cause = self.compiler.find_unrepresentable(self.imported, truth.inputs) if truth else None
            verdict.diagnostics.append(cause or error(Code.ARTIFACT_REJECTED, result.reason, hint))
            verdict.inputs = truth.inputs if truth else self.samples
            return verdict

        result.engine, verdict.packets, verdict.inputs = run.engine, run.packets, truth.inputs
        actual = _rounded(actual, source)
        with _timed(result.seconds, "compare"):
            result.outputs = compare_all(actual, truth.expected, tolerance, truth.rounding)
            if not _all_pass(result.outputs) and _is_small(self.imported):
                truth = self._with_second_opinion(verdict, actual, truth, tolerance)
        verdict.make_sample = partial(self._sample, truth, tolerance)
        if truth.rounding.steps:
            tolerance.reason += "; quantized outputs get one step, and the model's own rounding noise"
        self._judge(verdict, actual, truth)
        return verdict

    def _tolerance(self) -> Tolerance:
        if (given := self.compiler.options.tolerance) is not None:
            return Tolerance(relative=given, reason='set by the option "tolerance"')
        dtypes = {value.dtype for value in (*self.imported.inputs.values(), *self.imported.all_ops)}
        dtypes |= {np.dtype(info.artifact_dtype) for info in (*self.bundle.inputs, *self.bundle.outputs)}
        if self.source.has_bfloat16:
            dtypes.add(BF16)
        return in_half_precision(default_tolerance(dtypes), self.bundle.engine.half_precision)

    @contextmanager
    def _validating(self, seconds: dict[str, float]) -> Iterator[None]:
        """Meanwhile, unless both at once would take too much memory. What validation finds goes before the block's."""

        def validate() -> None:
            with _timed(seconds, "validate"):
                self.bundle.engine.validate()

        with ThreadPoolExecutor(1) as thread:
            validated = thread.submit(validate)
            if self.bundle.nbytes > _SIDE_BY_SIDE_BYTES:
                validated.result()
            try:
                yield
            except Exception:
                validated.result()
                raise
            validated.result()

    def _with_second_opinion(self, verdict: Verdict, actual: Arrays, truth: _Truth, tolerance: Tolerance) -> _Truth:
        for second in (one for one in self.source.references[1:] if one is not truth.reference):
            with suppress(EngineError):
                opinion = _rounded(second.run(truth.inputs), self.source)
                if _all_pass(errors := compare_all(actual, opinion, tolerance, truth.rounding)):
                    message = f"The artifact agrees with {second.name}, but {truth.reference.name} disagrees with both."
                    hint = "The two runtimes read the standard differently here; check which one you rely on."
                    verdict.diagnostics.append(warning(Code.REFERENCES_DISAGREE, message, hint))
                    result = verdict.verification
                    result.reference, result.reference_reused, result.outputs = second.name, False, errors
                    return truth._replace(reference=second, expected=opinion)
        return truth

    def _judge(self, verdict: Verdict, actual: Arrays, truth: _Truth) -> None:
        result, found = verdict.verification, verdict.diagnostics
        result.status = "passed" if _all_pass(result.outputs) else "failed"
        if result.status == "failed" and (cause := self.compiler.find_unrepresentable(self.imported, truth.inputs)):
            found.append(cause)
        for output in result.outputs:
            if not output.passed:
                found.append(mismatch := _mismatch(output, actual[output.name], truth.expected[output.name]))
                result.reason = result.reason or mismatch.message
            elif output.noise_db is not None and output.noise_db < _NOISY_DB:
                message = (
                    f'Output "{output.name}" is only {output.noise_db} dB above rounding noise, which shows little.'
                )
                found.append(warning(Code.VERIFICATION_INCONCLUSIVE, message, _OWN_INPUTS))
            elif kind := why_uninformative(truth.expected[output.name]):
                message = f'Output "{output.name}" is {kind} on both sides, so comparing it showed nothing.'
                found.append(warning(Code.VERIFICATION_INCONCLUSIVE, message, _OWN_INPUTS))

    def _sample(self, truth: _Truth, tolerance: Tolerance) -> Sample:
        expected, allowed = [], []
        for info in self.bundle.outputs:
            want, step = np.asarray(truth.expected[info.name]), truth.rounding.steps.get(info.name)
            noise = None if step is None else truth.rounding.noise[info.name]
            allowed.append(allowed_errors(want, tolerance, step, noise) / (info.scale or 1))
            with np.errstate(over="ignore"):
                expected.append(want.astype(info.artifact_dtype) if info.scale is None else to_artifact(info, want))
        return Sample([to_artifact(info, truth.inputs[info.name]) for info in self.bundle.inputs], expected, allowed)


@contextmanager
def _timed(seconds: dict[str, float], part: str) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    finally:
        seconds[part] = round(time.perf_counter() - started, 3)


def _rounded(arrays: Arrays, source: Source) -> dict[str, Array]:
    return {name: as_bfloat16(x) if name in source.bfloat16_edges else x for name, x in arrays.items()}


def _is_small(graph: Graph) -> bool:
    return sum(example_of(op.size) for op in graph.all_ops) <= _SECOND_OPINION_ELEMENTS


def _run_references(source: Source, graph: Graph, samples: Arrays | None) -> _Truth:
    """The model's own runtime, or if that lacks a kernel, a second one."""
    try:
        return _run_reference(source, source.references[0], graph, samples)
    except EngineUnavailable as refusal:
        lacks_kernel = "NOT_IMPLEMENTED" in refusal.reason
        for second in source.references[1:] if lacks_kernel and _is_small(graph) else ():
            with suppress(EngineUnavailable):
                return _run_reference(source, second, graph, samples)
        raise


def _run_reference(source: Source, reference: Reference, graph: Graph, samples: Arrays | None) -> _Truth:
    """Seeded inputs get a second, gentler try when the first are rejected or give NaN."""
    best: tuple[int, Arrays, Arrays] | None = None
    reason = None
    for gentle in (False, True) if samples is None else (False,):
        inputs = seeded_inputs(graph, gentle) if samples is None else samples
        inputs = _rounded(inputs, source)
        try:
            expected = _rounded(reference.run(inputs), source)
        except EngineError as failure:
            reason = reason or failure
            continue
        nans = sum(int(np.count_nonzero(array != array)) for array in expected.values())
        best = best if best and best[0] <= nans else (nans, inputs, expected)
        if nans == 0:
            break
    if best is None:
        hint = "Check the artifact yourself with `lowerdeck run`."
        if samples is None:
            hint += f" If the inputs are at fault: {_OWN_INPUTS}"
        raise EngineUnavailable(f"{reference.name} can't run the source model: {reason}", hint)
    return _Truth(reference, *best[1:], Rounding(graph, best[1]))


def compare_all(actual: Arrays, expected: Arrays, tolerance: Tolerance, rounding: Rounding) -> list[OutputError]:
    errors = []
    for name, array in actual.items():
        arguments = name, array, np.asarray(expected[name]), tolerance, rounding.steps.get(name)
        outcome = compare(*arguments)
        errors.append(outcome if outcome.passed or outcome.step is None else compare(*arguments, rounding.noise[name]))
    return errors


def _all_pass(outputs: list[OutputError]) -> bool:
    return all(output.passed for output in outputs)


def _mismatch(output: OutputError, actual: Array, expected: Array) -> Diagnostic:
    if actual.shape != expected.shape:
        detail = f"its shape is {list(actual.shape)}, not {list(expected.shape)}"
    elif output.mismatched == 0:
        detail = "no element is far off, but together they are off by more than rounding explains"
    else:
        size = "NaN or infinite" if output.max_abs_error is None else f"{output.max_abs_error:.3g}"
        detail = f"{output.mismatched:,} of {output.elements:,} elements are off, and the largest error is {size}"
    hint = "Do not deploy this artifact. If the warnings do not explain it, please report it."
    return error(Code.VERIFICATION_MISMATCH, f'Output "{output.name}" differs from the source: {detail}.', hint)
