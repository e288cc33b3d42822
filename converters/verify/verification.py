"""The verification stage."""

import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from converters.diagnostics import Code, Diagnostic, error, warning
from converters.execution import execute, to_artifact
from converters.importers.reference import Reference
from converters.importers.source import Source
from converters.ir import Array, Graph
from converters.ir.types import BF16
from converters.isolation import EngineError, EngineUnavailable
from converters.report import Artifact, OutputError, Report, Tolerance
from converters.samples import as_bfloat16
from converters.targets.backend import Backend
from converters.verify.comparison import allowed_errors, compare, default_tolerance, why_uninformative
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


def verify(
    report: Report, out: Path, backend: Backend[Any], source: Source, imported: Graph, samples: Arrays | None
) -> Arrays | None:
    """Fills in report.verification, and adds an error to the report if the artifact is wrong. Returns the inputs."""
    result = report.verification
    result.reference, result.inputs = source.references[0].name, "seeded" if samples is None else "given"
    result.tolerance = _tolerance(report, backend, imported, source)
    tolerance, timed = result.tolerance, partial(_timed, result.seconds)
    truth: _Truth | None = None
    try:
        result.engine = backend.engine(report)
        with _validating(backend, out, report):
            with timed("reference"):
                truth = _run_references(source, imported, samples)
            result.reference, result.reference_reused = truth.reference.name, truth.reference.reused
            with timed("run"):
                actual = _rounded(execute(backend, out, report, truth.inputs), source)
    except EngineUnavailable as missing:
        result.status, result.reason = "unavailable", missing.reason
        message = f"The artifact was not verified: {missing.reason}"
        report.diagnostics.append(warning(Code.VERIFICATION_UNAVAILABLE, message, missing.hint))
        if truth:  # Without an engine here, the check on the user's device matters all the more.
            _keep_sample(report, out, backend, truth)
        return samples
    except EngineError as failure:
        result.status, result.reason = "failed", f"The target's own tools reject the artifact: {failure}"
        hint = "If the inputs are valid (no overflow, no division by zero), please report this."
        cause = backend.unrepresentable_on(truth.inputs) if truth else None
        report.diagnostics.append(cause or error(Code.ARTIFACT_REJECTED, result.reason, hint))
        return truth.inputs if truth else samples

    with timed("compare"):
        result.outputs = compare_all(actual, truth.expected, tolerance, truth.rounding)
        if not _all_pass(result.outputs) and _is_small(imported):
            truth = _with_second_opinion(report, source, actual, truth, tolerance)
        _keep_sample(report, out, backend, truth)
    inputs, expected = truth.inputs, truth.expected
    if truth.rounding.steps:
        tolerance.reason += "; quantized outputs get one step, and the model's own rounding noise"
    result.status = "passed" if _all_pass(result.outputs) else "failed"
    if result.status == "failed" and (cause := backend.unrepresentable_on(inputs)):
        report.diagnostics.append(cause)
    for output in result.outputs:
        if not output.passed:
            report.diagnostics.append(mismatch := _mismatch(output, actual[output.name], expected[output.name]))
            result.reason = result.reason or mismatch.message
        elif output.noise_db is not None and output.noise_db < _NOISY_DB:
            message = f'Output "{output.name}" is only {output.noise_db} dB above rounding noise, which shows little.'
            report.diagnostics.append(warning(Code.VERIFICATION_INCONCLUSIVE, message, _OWN_INPUTS))
        elif kind := why_uninformative(expected[output.name]):
            message = f'Output "{output.name}" is {kind} on both sides, so comparing it showed nothing.'
            report.diagnostics.append(warning(Code.VERIFICATION_INCONCLUSIVE, message, _OWN_INPUTS))
    return inputs


@contextmanager
def _timed(seconds: dict[str, float], part: str) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    finally:
        seconds[part] = round(time.perf_counter() - started, 3)


@contextmanager
def _validating(backend: Backend[Any], out: Path, report: Report) -> Iterator[None]:
    """Meanwhile, unless both at once would take too much memory. What validation finds goes before the block's."""

    def validate() -> None:
        with _timed(report.verification.seconds, "validate"):
            backend.validate(out)

    with ThreadPoolExecutor(1) as thread:
        validated = thread.submit(validate)
        if sum(artifact.bytes for artifact in report.artifacts) > _SIDE_BY_SIDE_BYTES:
            validated.result()
        try:
            yield
        except Exception:
            validated.result()
            raise
        validated.result()


def _with_second_opinion(report: Report, source: Source, actual: Arrays, truth: _Truth, tolerance: Tolerance) -> _Truth:
    for second in (one for one in source.references[1:] if one is not truth.reference):
        with suppress(EngineError):
            opinion = _rounded(second.run(truth.inputs), source)
            if _all_pass(errors := compare_all(actual, opinion, tolerance, truth.rounding)):
                message = f"The artifact agrees with {second.name}, but {truth.reference.name} disagrees with both."
                hint = "The two runtimes read the standard differently here; check which one you rely on."
                report.diagnostics.append(warning(Code.REFERENCES_DISAGREE, message, hint))
                result = report.verification
                result.reference, result.reference_reused, result.outputs = second.name, False, errors
                return truth._replace(reference=second, expected=opinion)
    return truth


def _keep_sample(report: Report, out: Path, backend: Backend[Any], truth: _Truth) -> None:
    def sample() -> tuple[list[Array], list[tuple[Array, Array]]]:
        outputs, tolerance = [], report.verification.tolerance
        assert tolerance
        for info in report.outputs:
            want, step = np.asarray(truth.expected[info.name]), truth.rounding.steps.get(info.name)
            allowed = allowed_errors(want, tolerance, step, None if step is None else truth.rounding.noise[info.name])
            with np.errstate(over="ignore"):
                stored = want.astype(info.artifact_dtype) if info.scale is None else to_artifact(info, want)
            outputs.append((stored, allowed / (info.scale or 1)))
        return [to_artifact(info, truth.inputs[info.name]) for info in report.inputs], outputs

    report.artifacts += [Artifact.of(out, name) for name in backend.keep_sample(out, sample)]


def _tolerance(report: Report, backend: Backend[Any], imported: Graph, source: Source) -> Tolerance:
    if backend.options.tolerance is not None:
        return Tolerance(relative=backend.options.tolerance, reason='set by the option "tolerance"')
    computed = {value.dtype for value in (*imported.inputs.values(), *imported.ops)}
    stored = {np.dtype(info.artifact_dtype) for info in (*report.inputs, *report.outputs)}
    return backend.tolerance(default_tolerance(computed | stored | ({BF16} if source.has_bfloat16 else set())))


def _rounded(arrays: Arrays, source: Source) -> Arrays:
    return {name: as_bfloat16(x) if name in source.bfloat16_edges else x for name, x in arrays.items()}


def _is_small(graph: Graph) -> bool:
    return sum(op.size for op in graph.ops) <= _SECOND_OPINION_ELEMENTS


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
        hint = "Check the artifact yourself with `lowerdeck run`." + (
            f" If the inputs are at fault: {_OWN_INPUTS}" * (samples is None)
        )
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
