"""Takes a bundle through a scenario, compares each call with the source, and gives the verdict."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from converters.diagnostics import Code, ConversionError, Diagnostic, error, warning
from converters.engines.bundle import Bundle, CallResult, EntryCall
from converters.engines.engine import Packets
from converters.engines.isolation import EngineError, EngineUnavailable
from converters.engines.reference import Arrays
from converters.importers.source import Cut
from converters.ir import Array, Graph
from converters.ir.types import is_float
from converters.report import Explanation, OutputError, Verification
from converters.targets.compiler import Sample
from converters.verify import findings
from converters.verify.coverage import Coverage
from converters.verify.device_sample import device_sample
from converters.verify.divergence import divergence_of
from converters.verify.evidence import uninformative_outputs
from converters.verify.judge import Trial, all_pass, work_in
from converters.verify.layer_check import LayerFindings, check_layers, layer_inputs, quantized_tensors
from converters.verify.scenario import Check, CheckedCall, Scenario
from converters.verify.second_opinion import Opinion, second_opinion
from converters.verify.undefined import first_undefined

_SIDE_BY_SIDE_BYTES = 1 << 31  # The largest bundle that is validated while it runs, or checked by layers.
_LEAST_LAYERS = 3  # With fewer, a fault has no noise to hide in.
# These apply to emulated float16 arithmetic whose outputs pass. Right layers have reached 2.3 times their allowance.
_MOST_SECONDS_FOR_LAYERS, _MARGIN_IN_HALF = 300, 5


@dataclass
class Verdict:
    verification: Verification
    calls: Sequence[CheckedCall] = ()  # The calls up to the one that failed, or else the first call.
    diagnostics: list[Diagnostic] = field(default_factory=list)  # These include an error if the artifact is wrong.
    packets: Sequence[Packets] = ()
    make_sample: Callable[[], Sample | None] | None = None  # Costly for a quantized model, and few targets ask for it.
    wrong_tensor: str | None = None  # The first wrong tensor that the check by layers found.
    results: Sequence[tuple[CheckedCall, CallResult]] = ()  # All that the artifact returned.

    @property
    def has_passed(self) -> bool:
        return self.verification.status == "passed"

    def is_as_accurate_as(self, other: "Verdict") -> bool:
        """True if no output has over twice the other's noise power."""
        mine, theirs = ([x.snr_db or np.inf for x in one.verification.outputs] for one in (self, other))
        return all(own >= least - 3 for own, least in zip(mine, theirs, strict=True))

    def doubt(self, gaps: Sequence[Diagnostic]) -> None:
        """Downgrades a pass to inconclusive if there are gaps in what it showed."""
        if gaps and self.verification.status in ("passed", "inconclusive"):
            self.verification.status = "inconclusive"
            self.verification.reason = self.verification.reason or gaps[0].message
            self.diagnostics += gaps


@dataclass
class _Outcome:
    """One call that has a result on both sides, and their comparison so far."""

    call: CheckedCall
    trial: Trial
    sizes: dict[str, int]
    outputs: list[OutputError] = field(default_factory=list)


def trial_of(call: CheckedCall, outputs: Arrays) -> Trial:
    assert call.expected is not None
    return Trial(call.inputs, call.expected, call.subject.model.rounded(call.subject.model.as_in_graph(outputs)))


def _first(outputs: Arrays) -> Array:
    return next(iter(outputs.values()))


def _run_alone(bundle: Bundle, call: CheckedCall) -> Trial:
    (result,), _ = bundle.run_calls([call.call])
    if result.failure:
        raise ConversionError(result.failure)
    return trial_of(call, result.outputs)


def verify(check: Check, make_scenario: Callable[[Check], Scenario]) -> Verdict:
    """Runs the scenario and returns the verdict. Raises ConversionError if a user's sample is out of bounds."""
    return _Checker(check).run(make_scenario)


class _Checker:
    def __init__(self, check: Check) -> None:
        self._check, self._scenario = check, Scenario([], are_given=bool(check.samples))
        inputs = "given" if check.samples else "seeded"
        self._result = Verification.model_validate({"reference": check.source.references[0].name, "inputs": inputs})
        self._verdict = Verdict(self._result)

    def run(self, make_scenario: Callable[[Check], Scenario]) -> Verdict:
        result, verdict = self._result, self._verdict
        try:
            with self._validating():
                with self._timed("reference"):
                    self._begin(make_scenario(self._check))
                result.engine = self._check.bundle.engine.describe()
                with self._timed("run"):
                    verdict.results = self._run_artifact()
                    outcomes = self._fitting(verdict.results)
        except EngineUnavailable as missing:
            result.status, result.reason = "unavailable", missing.reason
            verdict.diagnostics.append(findings.not_verified(missing.reason, missing.hint))
            if self._scenario.calls:  # Without an engine here, the check on the user's device matters all the more.
                self._offer_sample(self._scenario.calls[0], with_leeway=True)
        except EngineError as failure:
            result.status, result.reason = "failed", f"The target's own tools reject the artifact: {failure}"
            hint = "If the inputs are valid (no overflow, no division by zero), please report this."
            verdict.diagnostics.append(self._unrepresentable() or error(Code.ARTIFACT_REJECTED, result.reason, hint))
        else:
            self._compare(outcomes)
        return verdict

    def _begin(self, scenario: Scenario) -> None:
        self._scenario, result, first = scenario, self._result, scenario.calls[0].subject
        result.reference, result.reference_reused = first.reference.name, first.reference.reused
        result.tolerance = first.judge.tolerance.model_copy()
        result.prompt_tokens, result.decoded_tokens = scenario.prompt_tokens, scenario.decoded_tokens
        self._verdict.calls = scenario.calls[:1]

    def _point_at(self, call: CheckedCall) -> None:
        """Records the call to diagnose. In a bundle with state, the earlier calls are needed to repeat it."""
        calls = self._scenario.calls if self._check.bundle.manifest.language else []
        self._verdict.calls = [*calls[: next((n for n, x in enumerate(calls) if x is call), 0)], call]

    @contextmanager
    def _timed(self, part: str) -> Iterator[None]:
        started, seconds = time.perf_counter(), self._result.seconds
        try:
            yield
        finally:
            seconds[part] = round(seconds.get(part, 0) + time.perf_counter() - started, 3)

    @contextmanager
    def _validating(self) -> Iterator[None]:
        """Validates the files during the block, or before it if they are large. A validation error takes precedence."""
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

    def _unrepresentable(self) -> Diagnostic | None:
        call = self._verdict.calls[-1] if self._verdict.calls else None
        return self._check.compiler.find_unrepresentable(call.subject.model.graph, call.inputs) if call else None

    @staticmethod
    def _is_undefined_seeded_sample(call: CheckedCall) -> bool:
        """True if an added sample asks for what the source itself leaves undefined. It then shows nothing."""
        return call.is_added and first_undefined(call.subject.model.graph, call.inputs, False) is not None

    def _run_artifact(self) -> list[tuple[CheckedCall, CallResult]]:
        bundle, calls = self._check.bundle, self._scenario.calls
        try:
            results, run = bundle.run_calls([call.call for call in calls], for_verdict=True)
        except EngineError as failure:
            if (
                isinstance(failure, EngineUnavailable)
                or len(calls) == 1
                or bundle.manifest.language
                or bundle.manifest.state
            ):
                raise
            calls, results = [call for call in calls if not self._is_undefined_seeded_sample(call)], []
            for call in calls:  # One at a time, to know which it is.
                self._point_at(call)
                (result,), run = bundle.run_calls([call.call], for_verdict=True)
                results.append(result)
        self._result.engine, self._result.device, self._verdict.packets = run.engine, run.device, run.packets
        return list(zip(calls, results, strict=True))

    def _fitting(self, results: Sequence[tuple[CheckedCall, CallResult]]) -> list[_Outcome]:
        """Pairs results with their calls. A user's sample beyond a bound is an error; a seeded one is dropped."""
        if misfits := [(call, result.failure) for call, result in results if result.failure]:
            (call, first), are_given = misfits[0], self._scenario.are_given
            if len(misfits) == len(results) or (are_given and not call.is_added):
                raise ConversionError(first)
            message = f"{len(misfits)} seeded samples were left out: {first.message}"
            self._verdict.diagnostics.append(warning(Code.VERIFICATION_INCONCLUSIVE, message, first.hint))
        return [
            _Outcome(call, trial_of(call, result.outputs), call.subject.model.sizes | result.measured)
            for call, result in results
            if call.expected is not None and not result.failure
        ]

    @property
    def _computes_in_half(self) -> bool:
        return self._check.bundle.engine.half_precision == "arithmetic"

    def _takes_long(self, graph: Graph) -> bool:
        return self._check.bundle.engine.seconds_per_sample(work_in(graph)) > _MOST_SECONDS_FOR_LAYERS

    def _compare(self, outcomes: Sequence[_Outcome]) -> None:
        """Compares the calls in order, up to the first that fails."""
        again, counted = self._check.again, list[_Outcome]()
        with self._timed("compare"):
            for one in outcomes:
                judge = one.call.subject.judge
                one.outputs = judge.by_tolerance(one.trial)
                if not all_pass(one.outputs):
                    self._scale_into_half_range(one)
                if self._computes_in_half and not (again and again.is_foreign):
                    one.outputs = judge.with_leeway(one.trial, one.outputs)  # That is quicker than the layers.
            measured = ((one.call.in_float, one.trial) for one in outcomes if one.call.in_float is not None)
            self._result.kl = divergence_of([(x, _first(y.expected), _first(y.actual)) for x, y in measured])
        layers = self._check_layers(outcomes)
        with self._timed("compare"):
            for number, one in enumerate(outcomes):
                if not all_pass(one.outputs):
                    one.outputs = self._explained(one, layers, number)
                if not all_pass(one.outputs):
                    if self._is_undefined_seeded_sample(one.call):
                        continue
                    self._ask_second_runtime(one)
                counted.append(one)
                if not all_pass(one.outputs):
                    break
            self._conclude(counted or outcomes[:1])
        if layers and layers.wrong:
            self._blame_layer(layers.wrong, outcomes)
        if self._result.status == "passed":
            self._find_gaps(counted, layers)

    def _scale_into_half_range(self, outcome: _Outcome) -> None:
        """Replaces an added sample whose magnitude takes one of the source's own tensors beyond float16."""
        call, subject, inputs = outcome.call, outcome.call.subject, outcome.call.inputs
        if not (subject.judge.in_half and call.is_added) or self._check.bundle.manifest.state:
            return
        if (overflow := first_undefined(subject.model.graph, inputs, True)) is None or not overflow.overflows_half:
            return
        floats = [name for name, x in inputs.items() if is_float(x.dtype) and x.size]
        magnitude = max((float(np.abs(inputs[name]).max()) for name in floats), default=0)
        for _ in range(int(np.log2(max(magnitude, 1) / 2))):
            inputs = {**inputs, **{name: np.asarray(inputs[name] / 2) for name in floats}}
            if first_undefined(subject.model.graph, inputs, True) is None:
                self._verdict.diagnostics.append(findings.scaled_down(overflow, magnitude))
                expected = subject.model.rounded(subject.reference.run(inputs))
                outcome.call = replace(call, call=EntryCall(call.call.entry, inputs), expected=expected, sample=inputs)
                outcome.trial = _run_alone(self._check.bundle, outcome.call)
                outcome.outputs = subject.judge.by_tolerance(outcome.trial)
                return

    def _check_layers(self, outcomes: Sequence[_Outcome]) -> LayerFindings | None:
        again, judge = self._check.again, outcomes[0].call.subject.judge
        if again is None or self._check.bundle.nbytes > _SIDE_BY_SIDE_BYTES or not judge.is_noisy:
            return None
        outputs_pass, margin = all(all_pass(one.outputs) for one in outcomes), 1
        if outputs_pass and again.is_foreign:
            return None
        if outputs_pass and self._computes_in_half:
            if self._takes_long(judge.graph):
                return None
            outcomes, margin = outcomes[:1], _MARGIN_IN_HALF  # That emulation is slow.
        # In a dynamically quantized model, the layers quantize their own inputs, and hand on floats.
        tensors = (judge.is_quantized and quantized_tensors(again.source)) or layer_inputs(again.source, judge.graph)
        # One layer that is a step off can move the exact layers after it by several, which only the layers can tell.
        needs_explaining = judge.is_quantized and not outputs_pass
        if len(tensors) < (1 if needs_explaining else _LEAST_LAYERS):
            return None
        with self._timed("layers"):
            try:
                calls, with_grids = [one.call for one in outcomes], self._check.compiler.needs_grids
                found = check_layers(again.source, tensors, again.convert, calls, margin, with_grids)
            except (EngineError, ConversionError) as failure:
                message = f"The layers were not checked one by one: {failure}"
                hint = "A fault that is smaller than the network's rounding noise would not show."
                self._verdict.diagnostics.append(warning(Code.VERIFICATION_INCONCLUSIVE, message, hint))
                return None
        if found.wrong and self._is_undefined_seeded_sample(outcomes[found.wrong.sample].call):
            found = replace(found, outputs=found.outputs[: found.wrong.sample], wrong=None)
        self._result.layers_checked = found.layers
        return found

    def _explained(self, outcome: _Outcome, layers: LayerFindings | None, number: int) -> list[OutputError]:
        """Compares a call that misses the plain tolerance again, with what rounding explains."""
        judge, again, trial, plain = outcome.call.subject.judge, self._check.again, outcome.trial, outcome.outputs
        if layers and layers.wrong:
            return plain
        # The layers vouch for the outputs if the source's own runtime was their reference, and the probe is alike.
        is_coarse = judge.is_quantized or self._computes_in_half
        can_vouch = is_coarse and again is not None and again.source is self._check.source
        if layers and can_vouch and number < len(layers.outputs):
            as_probed = judge.by_tolerance(replace(trial, expected=layers.outputs[number]))
            if all_pass(as_probed):
                cause: Explanation = "quantization" if judge.is_quantized else "precision"
                return [_vouched_for(own, probed, cause) for own, probed in zip(plain, as_probed, strict=True)]
            if (
                again and again.is_foreign
            ):  # The probe is a fresh conversion, and says nothing of a bundle that differs.
                self._result.layers_checked = 0
        if judge.is_noisy and again and again.is_foreign and again.is_reproducible:
            # One converter rounds alike every time, so noise can't explain a difference from a fresh conversion.
            with suppress(EngineError, ConversionError), again.convert(Cut()) as twin:
                if not all_pass(judge.by_tolerance(replace(trial, expected=_run_alone(twin, outcome.call).actual))):
                    return plain
        return judge.with_leeway(trial, plain)

    def _ask_second_runtime(self, outcome: _Outcome) -> None:
        subject = outcome.call.subject
        opinion = second_opinion(
            Opinion(subject.reference, outcome.trial, outcome.outputs), subject.model, subject.judge
        )
        if opinion.note and opinion.note not in self._verdict.diagnostics:
            self._verdict.diagnostics.append(opinion.note)
        if opinion.reference is not subject.reference:
            self._result.reference, self._result.reference_reused = opinion.reference.name, False
        outcome.trial, outcome.outputs = opinion.trial, opinion.outputs
        outcome.call = (
            outcome.call if not all_pass(opinion.outputs) else replace(outcome.call, expected=opinion.trial.expected)
        )

    def _where(self, outcomes: Sequence[_Outcome], number: int) -> str:
        return outcomes[number].call.where or (f" on sample {number}" if len(outcomes) > 1 else "")

    def _conclude(self, counted: Sequence[_Outcome]) -> None:
        result, verdict, first, judge = self._result, self._verdict, counted[0], counted[0].call.subject.judge
        assert result.tolerance
        result.outputs = []
        for places in _by_source(counted):
            own = [counted[place] for place in places]
            worst = own[0].call.subject.judge.summary([one.trial for one in own], [one.outputs for one in own])
            result.outputs += [x.model_copy(update={"sample": places[x.sample]}) for x in worst]
        result.samples, result.status = len(counted), "passed" if all_pass(result.outputs) else "failed"
        result.added_samples = sum(one.call.is_added for one in counted) if self._scenario.are_given else 0
        result.sizes = [sizes for sizes, _ in groupby(one.sizes for one in counted) if sizes]
        if judge.is_quantized:
            result.tolerance.reason += "; quantized outputs get one step, and the model's own rounding noise"
        is_smooth = not judge.is_quantized and all(is_float(x.dtype) for x in judge.graph.outputs.values())
        with_leeway = not is_smooth or any(output.explained_by for output in first.outputs)
        self._offer_sample(first.call, with_leeway, first.trial.actual if result.status == "passed" else None)
        self._point_at(counted[-1 if result.status == "failed" else 0].call)
        if result.status == "passed":
            verdict.diagnostics += self._scenario.notes
        elif cause := self._unrepresentable():
            verdict.diagnostics.append(cause)
        elif undefined := first_undefined(counted[-1].call.subject.model.graph, counted[-1].call.inputs, judge.in_half):
            verdict.diagnostics.append(findings.undefined(undefined, judge.in_half, self._scenario.are_given))
        for output in result.outputs:
            if output.passed and output.explained_by == "precision":
                verdict.diagnostics.append(findings.precision_loss(output))
            elif not output.passed:
                mismatch = findings.mismatch(output, counted[output.sample].trial, self._where(counted, output.sample))
                verdict.diagnostics.append(mismatch)
                result.reason = result.reason or mismatch.message

    def _offer_sample(self, first: CheckedCall, with_leeway: bool, accepted: Arrays | None = None) -> None:
        """Chooses the sample for the bundle. The user's own goes into it only on request."""
        bundle, public = self._check.bundle, self._scenario.public_call
        if public and (bundle.manifest.language or not self._check.compiler.options.delivers_own_sample):
            self._verdict.make_sample = lambda: device_sample(bundle, public(), with_leeway)
        elif bundle.engine.is_bit_exact and self._result.status != "unavailable":
            # The artifact's own error says more than the leeway, and is known already.
            self._verdict.make_sample = lambda: device_sample(bundle, first, False, accepted)
        else:
            self._verdict.make_sample = lambda: device_sample(bundle, first, with_leeway)

    def _blame_layer(self, wrong: OutputError, outcomes: Sequence[_Outcome]) -> None:
        self._point_at(outcomes[wrong.sample].call)
        self._verdict.wrong_tensor = wrong.name
        if self._result.status == "passed":
            self._verdict.diagnostics.append(found := findings.wrong_layer(wrong, self._where(outcomes, wrong.sample)))
            self._result.status, self._result.reason = "failed", found.message

    def _find_gaps(self, counted: Sequence[_Outcome], layers: LayerFindings | None) -> None:
        """Makes the verdict inconclusive if a branch, a tier or an output was not really tested at any size."""
        are_given, judge, reasons = self._scenario.are_given, counted[0].call.subject.judge, dict[str, str]()
        layers_vouch = layers is not None and judge.is_quantized
        if layers and layers.are_telling and self._computes_in_half:
            layers_vouch |= all_pass(judge.by_tolerance(replace(counted[0].trial, expected=layers.outputs[0])))
        for own in ([counted[place] for place in places] for places in _by_source(counted)):
            by_size = [
                Coverage(subject.model.graph).unexercised([one.call.inputs for one in group])
                for subject, group in groupby(own, lambda one: one.call.subject)
            ]
            self._result.unexercised += [part for part in by_size[0] if all(part in others for others in by_size)]
            compared = [(one.call.subject, one.trial, one.outputs) for one in own]
            reasons |= uninformative_outputs(compared, are_given, layers_vouch)
        self._verdict.doubt(
            [
                *(findings.shows_too_little(name, why, are_given) for name, why in reasons.items()),
                *(findings.never_ran(part, are_given) for part in self._result.unexercised),
                *self._scenario.gaps([one.sizes for one in counted]),
            ]
        )


def _by_source(outcomes: Sequence[_Outcome]) -> list[list[int]]:
    """Groups the outcomes' places by the file or the signature that their calls stand for."""
    sources = [one.call.subject.model.source for one in outcomes]
    return [[place for place, x in enumerate(sources) if x is source] for source in dict.fromkeys(sources)]


def _vouched_for(own: OutputError, as_probed: OutputError, cause: Explanation) -> OutputError:
    """Passes an output whose error is the accumulated rounding of layers that each passed."""
    if own.passed:
        return own
    update = {"passed": True, "mismatched": 0, "error_ratio": as_probed.error_ratio, "explained_by": cause}
    return own.model_copy(update=update)
