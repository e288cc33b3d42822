"""Runs a bundle and its source on the same inputs, and gives the verdict."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any

import numpy as np

from converters.diagnostics import Code, ConversionError, Diagnostic, error, warning
from converters.engines.bundle import Bundle, to_artifact
from converters.engines.engine import Packets
from converters.engines.isolation import EngineError, EngineUnavailable
from converters.engines.reference import Arrays
from converters.importers.source import Cut, LayeredSource, Source
from converters.ir import Array, Graph
from converters.ir.interpreter import interpret
from converters.ir.types import BF16, F64, is_float
from converters.report import Explanation, OutputError, Tolerance, Verification
from converters.targets.compiler import Compiler, Sample
from converters.verify import findings
from converters.verify.comparison import default_tolerance, in_half_precision
from converters.verify.evidence import LEAST_DB, constant_outputs, margin_db, why_uninformative
from converters.verify.judge import Judge, Trial, all_pass, work_in
from converters.verify.layer_check import ConvertPart, LayerFindings, check_layers, layer_inputs, quantized_tensors
from converters.verify.second_opinion import Opinion, second_opinion
from converters.verify.seeded import SEED, Seeder
from converters.verify.trials import Sampler, Truth, rounded_edges
from converters.verify.undefined import first_undefined

_SIDE_BY_SIDE_BYTES = 1 << 31  # Of all artifacts together.
_LEAST_LAYERS = 3  # With fewer, a fault has no noise to hide in.


@dataclass
class Verdict:
    verification: Verification
    inputs: Arrays | None  # The sample that fared worst.
    diagnostics: list[Diagnostic] = field(default_factory=list)  # With an error if the artifact is wrong.
    packets: Sequence[Packets] = ()
    make_sample: Callable[[], Sample | None] | None = None  # Costly for a quantized model, and few targets ask for it.
    wrong_tensor: str | None = None  # The first that the check by layers found.

    def give_up(self, missing: EngineUnavailable) -> None:
        self.verification.status, self.verification.reason = "unavailable", missing.reason
        self.diagnostics.append(findings.not_verified(missing.reason, missing.hint))

    def doubt(self, gaps: Sequence[Diagnostic]) -> None:
        """Takes back a pass that showed too little."""
        if gaps and self.verification.status in ("passed", "inconclusive"):
            self.verification.status, self.verification.reason = (
                "inconclusive",
                self.verification.reason or gaps[0].message,
            )
            self.diagnostics += gaps


@dataclass(frozen=True)
class Reconversion:
    """How to make further artifacts of the model, as the bundle was made."""

    source: LayeredSource
    convert: ConvertPart
    # The bundle came from elsewhere, so what is found in those artifacts holds for it only if it gives their results.
    is_foreign: bool = False
    is_same_converter: bool = True


@dataclass(frozen=True)
class Check:
    bundle: Bundle
    compiler: Compiler[Any]
    source: Source
    imported: Graph
    samples: Sequence[Arrays] | None  # The user's.
    again: Reconversion | None = None
    seed: int = SEED
    samples_calibrated: bool = False
    adds_samples: bool = True  # Whether seeded samples may complete the given ones.
    public_sample: Arrays | None = None  # One that holds nothing of the user's, where a plain seeded one won't do.

    def run(self) -> Verdict:
        return _Checking(self).run()

    @cached_property
    def judge(self) -> Judge:
        in_half = self.bundle.engine.half_precision is not None
        if (given := self.compiler.options.tolerance) is not None:
            tolerance = Tolerance(relative=given, reason='set by the option "tolerance"')
            return Judge(self.imported, tolerance, in_half, float_noise=False)
        dtypes = {value.dtype for value in (*self.imported.inputs.values(), *self.imported.all_ops)}
        dtypes |= {np.dtype(info.artifact_dtype) for info in (*self.bundle.inputs, *self.bundle.outputs)}
        if self.source.has_bfloat16:
            dtypes.add(BF16)
        tolerance = in_half_precision(default_tolerance(dtypes), self.bundle.engine.half_precision)
        return Judge(self.imported, tolerance, in_half, curve_error=self.bundle.engine.curve_error)


class _Checking:
    """The state of one check while it runs."""

    def __init__(self, check: Check) -> None:
        self._check, self._judge, self._are_given = check, check.judge, check.samples is not None
        self._result = Verification(
            reference=check.source.references[0].name,
            inputs="given" if self._are_given else "seeded",
            tolerance=self._judge.tolerance.model_copy(),
        )
        self._verdict = Verdict(self._result, check.samples[0] if check.samples else None)
        self._truth: Truth | None = None

    def run(self) -> Verdict:
        check, result, verdict = self._check, self._result, self._verdict
        try:
            result.engine = check.bundle.engine.describe()
            seconds_per_sample = check.bundle.engine.seconds_per_sample(work_in(check.imported))
            sizes = [padding.sizes] if (padding := check.bundle.padding) and padding.sizes else []
            sampler = Sampler(
                check.source,
                check.imported,
                check.samples,
                check.seed,
                seconds_per_sample,
                check.samples_calibrated,
                sizes,
            )
            with self._validating():
                with self._timed("reference"):
                    truth = sampler.truth()
                    result.reference, result.reference_reused = truth.reference.name, truth.reference.reused
                    self._truth = truth = sampler.completed(truth) if self._are_given and check.adds_samples else truth
                verdict.inputs = truth.samples[0]
                with self._timed("run"):
                    trials = self._run_artifact(truth)
        except EngineUnavailable as missing:
            self._give_up(missing)
        except EngineError as failure:
            self._reject(failure)
        else:
            trials = self._compare(trials)
            result.unexercised = sampler.coverage.unexercised([trial.inputs for trial in trials])
            verdict.doubt([findings.never_ran(part, self._are_given) for part in result.unexercised])
        return verdict

    @contextmanager
    def _timed(self, part: str) -> Iterator[None]:
        started, seconds = time.perf_counter(), self._result.seconds
        try:
            yield
        finally:
            seconds[part] = round(seconds.get(part, 0) + time.perf_counter() - started, 3)

    @contextmanager
    def _validating(self) -> Iterator[None]:
        """Meanwhile, unless both at once would take too much memory. What validation finds goes before the block's."""
        bundle = self._check.bundle

        def validate() -> None:
            with self._timed("validate"):
                bundle.engine.validate()

        with ThreadPoolExecutor(1) as thread:
            validated = thread.submit(validate)
            if bundle.nbytes > _SIDE_BY_SIDE_BYTES:
                validated.result()
            try:
                yield
            except Exception:
                validated.result()
                raise
            validated.result()

    def _give_up(self, missing: EngineUnavailable) -> None:
        self._verdict.give_up(missing)
        if truth := self._truth:  # Without an engine here, the check on the user's device matters all the more.
            self._verdict.make_sample = partial(self._sample, truth.samples[0], truth.expected[0], with_leeway=True)

    def _reject(self, failure: EngineError) -> None:
        check, result, inputs = self._check, self._result, self._verdict.inputs
        result.status, result.reason = "failed", f"The target's own tools reject the artifact: {failure}"
        hint = "If the inputs are valid (no overflow, no division by zero), please report this."
        cause = check.compiler.find_unrepresentable(check.imported, inputs) if self._truth and inputs else None
        self._verdict.diagnostics.append(cause or error(Code.ARTIFACT_REJECTED, result.reason, hint))

    @property
    def _computes_in_half(self) -> bool:
        return self._check.bundle.engine.half_precision == "arithmetic"

    def _is_further_seeded(self, number: int) -> bool:
        assert self._truth
        return number >= (len(self._truth.samples) - self._truth.added if self._are_given else 1)

    def _is_our_doing(self, number: int, sample: Arrays) -> bool:
        """Whether a further seeded sample asks for what the source itself leaves undefined. It then shows nothing."""
        return self._is_further_seeded(number) and first_undefined(self._check.imported, sample, False) is not None

    def _within_half_range(self, trial: Trial, number: int) -> Trial | None:
        """Replaces a further seeded sample whose size takes one of the source's own tensors beyond float16."""
        check, inputs = self._check, trial.inputs
        if not (self._judge.in_half and self._is_further_seeded(number)):
            return None
        if (overflow := first_undefined(check.imported, inputs, True)) is None or not overflow.overflows_half:
            return None
        floats = [name for name, x in inputs.items() if is_float(x.dtype) and x.size]
        magnitude = max((float(np.abs(inputs[name]).max()) for name in floats), default=0)
        for _ in range(int(np.log2(max(magnitude, 1) / 2))):
            inputs = {**inputs, **{name: np.asarray(inputs[name] / 2) for name in floats}}
            if first_undefined(check.imported, inputs, True) is None:
                assert self._truth
                self._verdict.diagnostics.append(findings.scaled_down(overflow, magnitude))
                expected, actual = self._truth.reference.run(inputs), check.bundle.run(inputs)[0]
                return Trial(inputs, *(rounded_edges(x, check.source) for x in (expected, actual)))
        return None

    def _run_artifact(self, truth: Truth) -> list[Trial]:
        bundle, pairs = self._check.bundle, list(zip(truth.samples, truth.expected, strict=True))
        try:
            results, run = bundle.run_all(truth.samples, for_verdict=True)
        except EngineError as failure:
            if isinstance(failure, EngineUnavailable) or len(pairs) == 1:
                raise
            pairs, results = [x for number, x in enumerate(pairs) if not self._is_our_doing(number, x[0])], []
            for sample, _ in pairs:  # One at a time, to know which it is.
                self._verdict.inputs = sample
                (outputs,), run = bundle.run_all([sample], for_verdict=True)
                results.append(outputs)
        self._result.engine, self._verdict.packets = run.engine, run.packets
        self._result.device = run.device
        source = self._check.source
        return [Trial(*pair, rounded_edges(actual, source)) for pair, actual in zip(pairs, results, strict=True)]

    def _compare(self, all_trials: Sequence[Trial]) -> list[Trial]:
        """Gives the trials that counted. After the first that fails, none is looked at."""
        with self._timed("compare"):
            plain = [self._judge.plainly(trial) for trial in all_trials]
            all_trials = list(all_trials)
            for number, trial in enumerate(all_trials):
                if not all_pass(plain[number]) and (smaller := self._within_half_range(trial, number)):
                    all_trials[number], plain[number] = smaller, self._judge.plainly(smaller)
            if self._computes_in_half and not (self._check.again and self._check.again.is_foreign):
                plain = list(map(self._judge.with_leeway, all_trials, plain))  # That is quicker than the layers.
        layers = self._check_layers(all_trials, all(map(all_pass, plain)))
        trials, results = list[Trial](), list[list[OutputError]]()
        with self._timed("compare"):
            for number, (trial, outputs) in enumerate(zip(all_trials, plain, strict=True)):
                if not all_pass(outputs):
                    outputs = self._explained(trial, outputs, layers, number)
                if not all_pass(outputs):
                    if self._is_our_doing(number, trial.inputs):
                        continue
                    trial, outputs = self._with_second_opinion(trial, outputs)
                self._result.added_samples += self._are_given and self._is_further_seeded(number)
                trials.append(trial)
                results.append(outputs)
                if not all_pass(outputs):
                    break
            self._result.outputs = self._judge.summary(trials, results)
        self._conclude(trials, not any(output.explained_by for output in results[0]))
        if layers and layers.wrong:
            self._blame_layer(layers.wrong, all_trials)
        if self._result.status == "passed":
            self._verdict.doubt(list(self._gaps(trials, results, has_layers=layers is not None)))
        return trials

    def _gaps(
        self, trials: Sequence[Trial], results: Sequence[Sequence[OutputError]], has_layers: bool
    ) -> Iterator[Diagnostic]:
        """Yields an error for each output whose comparison showed too little."""
        check, reasons = self._check, {}
        is_telling = [self._are_given or not Seeder.is_extreme(x.inputs, trials[0].inputs) for x in trials]
        for of_samples in zip(*results, strict=True):
            name, pairs = of_samples[0].name, zip(of_samples, trials, strict=True)
            margin = max(margin_db(*pair) for pair in compress(pairs, is_telling))
            expected = [np.asarray(trial.expected[name]) for trial in trials]
            if kind := why_uninformative(expected, self._judge.tolerance.absolute):
                reasons[name] = f"is {kind} on both sides, so comparing it showed nothing"
            elif margin < LEAST_DB and not (has_layers and self._judge.is_quantized):
                reasons[name] = f"is only {margin:g} dB above its own rounding noise, which could hide a fault"
        padding = check.bundle.padding
        constant = {*constant_outputs(check.imported), padding and padding.output_sizes} if reasons else ()
        for name, why in reasons.items():
            if name not in constant or "NaN" in why:  # The ranges that prove it constant say nothing of NaN.
                yield findings.shows_too_little(name, why, self._are_given)

    def _check_layers(self, trials: Sequence[Trial], all_within_tolerance: bool) -> LayerFindings | None:
        again, judge = self._check.again, self._judge
        if again is None or self._check.bundle.nbytes > _SIDE_BY_SIDE_BYTES or not judge.is_noisy:
            return None
        if all_within_tolerance and (again.is_foreign or self._computes_in_half):  # That emulation is slow.
            return None
        tensors = quantized_tensors(again.source) if judge.is_quantized else layer_inputs(again.source, judge.graph)
        if not tensors:  # Its layers quantize their own inputs, and hand on floats.
            tensors = layer_inputs(again.source, judge.graph)
        if len(tensors) < _LEAST_LAYERS:
            return None
        with self._timed("layers"):
            try:
                found = check_layers(again.source, tensors, again.convert, judge, [x.inputs for x in trials])
            except (EngineError, ConversionError) as failure:
                message = f"The layers were not checked one by one: {failure}"
                hint = "A fault that is smaller than the network's rounding noise would not show."
                self._verdict.diagnostics.append(warning(Code.VERIFICATION_INCONCLUSIVE, message, hint))
                return None
        if found.wrong and self._is_our_doing(found.wrong.sample, trials[found.wrong.sample].inputs):
            found = replace(found, outputs=found.outputs[: found.wrong.sample], wrong=None)
        self._result.layers_checked = found.layers
        return found

    def _explained(
        self, trial: Trial, plain: list[OutputError], layers: LayerFindings | None, number: int
    ) -> list[OutputError]:
        """For a trial that misses the plain tolerance."""
        judge, again = self._judge, self._check.again
        if layers and layers.wrong:
            return plain
        # The layers vouch for the outputs if the source's own runtime was their reference, and the probe is alike.
        is_coarse = judge.is_quantized or self._computes_in_half
        can_vouch = is_coarse and again is not None and again.source is self._check.source
        if layers and can_vouch and number < len(layers.outputs):
            as_probed = judge.plainly(replace(trial, expected=layers.outputs[number]))
            if all_pass(as_probed):
                cause: Explanation = "quantization" if judge.is_quantized else "precision"
                return [_vouched_for(own, probed, cause) for own, probed in zip(plain, as_probed, strict=True)]
        if judge.is_noisy and again and again.is_foreign and again.is_same_converter:
            # One converter rounds alike every time, so noise can't explain a difference from a fresh conversion.
            with suppress(EngineError, ConversionError), again.convert(Cut()) as twin:
                if not all_pass(judge.plainly(replace(trial, expected=twin.run(trial.inputs)[0]))):
                    return plain
        return judge.with_leeway(trial, plain)

    def _with_second_opinion(self, trial: Trial, outputs: list[OutputError]) -> tuple[Trial, list[OutputError]]:
        assert self._truth
        opinion = second_opinion(Opinion(self._truth.reference, trial, outputs), self._check.source, self._judge)
        if opinion.note and opinion.note not in self._verdict.diagnostics:
            self._verdict.diagnostics.append(opinion.note)
        if opinion.reference is not self._truth.reference:
            self._result.reference, self._result.reference_reused = opinion.reference.name, False
        return opinion.trial, opinion.outputs

    def _conclude(self, trials: Sequence[Trial], first_is_plain: bool) -> None:
        check, result, verdict = self._check, self._result, self._verdict
        assert result.tolerance
        result.samples, result.status = len(trials), "passed" if all_pass(result.outputs) else "failed"
        if self._judge.is_quantized:
            result.tolerance.reason += "; quantized outputs get one step, and the model's own rounding noise"
        is_smooth = (
            first_is_plain
            and not self._judge.is_quantized
            and all(is_float(x.dtype) for x in check.imported.outputs.values())
        )
        verdict.make_sample = partial(self._sample, trials[0].inputs, trials[0].expected, with_leeway=not is_smooth)
        is_delivered = not self._are_given or check.compiler.options.delivers_own_sample
        if check.bundle.engine.is_bit_exact and is_delivered:  # Its own error says more than the leeway, for free.
            accepted = trials[0].actual if result.status == "passed" else None
            verdict.make_sample = partial(self._sample, trials[0].inputs, trials[0].expected, False, accepted)
        verdict.inputs = trials[-1 if result.status == "failed" else 0].inputs
        if result.status == "failed":
            if cause := check.compiler.find_unrepresentable(check.imported, verdict.inputs):
                verdict.diagnostics.append(cause)
            elif undefined := first_undefined(check.imported, verdict.inputs, self._judge.in_half):
                verdict.diagnostics.append(findings.undefined(undefined, self._judge.in_half, self._are_given))
        elif (
            check.samples
            and (used := len(trials) - result.added_samples) < len(check.samples)
            and not check.samples_calibrated
        ):
            verdict.diagnostics.append(findings.samples_left_out(used, len(check.samples)))
        for output in result.outputs:
            if output.passed and output.explained_by == "precision":
                verdict.diagnostics.append(findings.precision_loss(output))
            elif not output.passed:
                verdict.diagnostics.append(mismatch := findings.mismatch(output, trials))
                result.reason = result.reason or mismatch.message

    def _blame_layer(self, wrong: OutputError, trials: Sequence[Trial]) -> None:
        result, verdict = self._result, self._verdict
        verdict.inputs, verdict.wrong_tensor = trials[wrong.sample].inputs, wrong.name
        if result.status == "passed":
            verdict.diagnostics.append(found := findings.wrong_layer(wrong, len(trials)))
            result.status, result.reason = "failed", found.message

    def _sample(
        self, inputs: Arrays, expected: Arrays, with_leeway: bool, accepted: Arrays | None = None
    ) -> Sample | None:
        """The user's own sample goes into a bundle only on request. None if the source runs no other."""
        check = self._check
        if self._are_given and not check.compiler.options.delivers_own_sample:
            seeded = [check.public_sample] if check.public_sample else None
            try:
                truth = Sampler(check.source, check.imported, seeded, check.seed, math.inf).truth()
            except EngineError:
                return None
            inputs, expected, accepted = truth.samples[0], truth.expected[0], None
            # Seeded inputs may mean nothing to this model, and a right artifact must not fail on a device for that.
            if not all_pass(self._judge.with_leeway(Trial(inputs, expected, interpret(check.imported, inputs)))):
                return None
        return self._stored_sample(inputs, expected, with_leeway, accepted)

    def _stored_sample(self, inputs: Arrays, expected: Arrays, with_leeway: bool, accepted: Arrays | None) -> Sample:
        bundle, stored, allowed = self._check.bundle, [], self._judge.allowed(inputs, expected, with_leeway)
        for info in bundle.outputs:
            want = np.asarray(expected[info.name])
            if accepted:
                allowed[info.name] = np.fmax(allowed[info.name], _distance(accepted[info.name], want))
            with np.errstate(over="ignore"):
                stored.append(want.astype(info.artifact_dtype) if info.scale is None else to_artifact(info, want))
        errors = [allowed[info.name] / (info.scale or 1) for info in bundle.outputs]
        return Sample([to_artifact(info, inputs[info.name]) for info in bundle.inputs], stored, errors)


def _distance(actual: Array, expected: Array) -> Array:
    """With a little room for its own rounding to float32."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nan_to_num(np.abs(actual.astype(F64) - expected.astype(F64)) * 1.001, posinf=0))


def _vouched_for(own: OutputError, as_probed: OutputError, cause: Explanation) -> OutputError:
    """Its distance from the reference is the sum of roundings that were each found right."""
    if own.passed:
        return own
    update = {"passed": True, "mismatched": 0, "error_ratio": as_probed.error_ratio, "explained_by": cause}
    return own.model_copy(update=update)
