"""What verification tells the user."""

from collections.abc import Iterator, Sequence

import numpy as np

from converters.diagnostics import Code, Diagnostic, NodeError, error, warning
from converters.engines.reference import RuntimeFault
from converters.ir.types import F64
from converters.report import OutputError, Unexercised
from converters.verify.comparison import why_uninformative
from converters.verify.figures import differences, snr_db
from converters.verify.judge import Trial
from converters.verify.trials import OWN_INPUTS
from converters.verify.undefined import Undefined

DO_NOT_DEPLOY = "Do not deploy this artifact. If the warnings do not explain it, please report it."
_NOISY_DB = 15
_PARTS = {"then": "first branch", "else": "second branch", "body": "body"}


def _how_far(output: OutputError) -> str:
    if output.mismatched == 0:
        return "no element is far off, but together they are off by more than rounding explains"
    size = "NaN or infinite" if output.max_abs_error is None else f"{output.max_abs_error:.3g}"
    return f"{output.mismatched:,} of {output.elements:,} elements are off, and the largest error is {size}"


def _on_sample(output: OutputError, count: int) -> str:
    return f" on sample {output.sample}" if count > 1 else ""


def mismatch(output: OutputError, trials: Sequence[Trial]) -> Diagnostic:
    trial = trials[output.sample]
    got, want = list(trial.actual[output.name].shape), list(np.shape(trial.expected[output.name]))
    detail = _how_far(output) if got == want else f"its shape is {got}, not {want}"
    message = f'Output "{output.name}" differs from the source{_on_sample(output, len(trials))}: {detail}.'
    return error(Code.VERIFICATION_MISMATCH, message, DO_NOT_DEPLOY)


def wrong_layer(tensor: OutputError, count: int) -> Diagnostic:
    message = (
        f'Tensor "{tensor.name}" is not what the source computes from the same values before it'
        f"{_on_sample(tensor, count)}: {_how_far(tensor)}."
    )
    return error(Code.VERIFICATION_MISMATCH, message, DO_NOT_DEPLOY)


def undefined(found: Undefined, in_half: bool, are_given: bool) -> Diagnostic:
    """Why a mismatch may be no fault of the conversion."""
    if found.overflows_half and in_half:
        hint = "Convert for a target or a precision that computes in float32."
    elif found.overflows_half:
        hint = "The source's runtime computes such steps in float32. Export the model with this node in float32."
    elif are_given:
        hint = "No result is the right one there. Change the samples, or guard against this in the model."
    else:
        hint = f"No result is the right one there. {OWN_INPUTS}"
    diagnostic = found.origin.blame(NodeError(f"on this sample {found.what}", hint, Code.UNREPRESENTABLE_VALUE))
    return diagnostic.model_copy(update={"severity": "warning"})


def overruled(first: str, second: str, fault: RuntimeFault) -> Diagnostic:
    message = f'The artifact agrees with {second}. {first} is wrong at "{fault.node}": {fault.what} ({fault.source}).'
    return warning(Code.REFERENCES_DISAGREE, message, f"The artifact follows the standard. {fault.remedy}")


def no_second_opinion(first: str, second: str, fault: RuntimeFault, failure: Exception) -> Diagnostic:
    message = f'{first} is wrong at "{fault.node}": {fault.what}. {second} could not stand in: {failure}'
    return warning(Code.REFERENCES_DISAGREE, message, fault.remedy)


def samples_left_out(used: int, sent: int) -> Diagnostic:
    message = f"Only the first {used:,} of {sent:,} samples were compared: the target's engine is too slow for more."
    return warning(Code.VERIFICATION_INCONCLUSIVE, message, "Check the others in groups, with `lowerdeck verify`.")


def never_ran(part: Unexercised, are_given: bool) -> Diagnostic:
    how = "Add a sample that runs it." if are_given else OWN_INPUTS
    hint = f"{how} If you never need it, the option `fixed_inputs` can make the input that decides a constant."
    message = f'{part.op} "{part.node}": no sample ran its {_PARTS[part.part]}, so that is unchecked.'
    return warning(Code.UNEXERCISED, message, hint).model_copy(update={"node": part.node, "op": part.op})


def _agreement_db(name: str, trial: Trial) -> float | None:
    expected = np.asarray(trial.expected[name])
    return snr_db(expected.astype(F64), differences(trial.actual[name], expected))


def caveats(output: OutputError, trials: Sequence[Trial], are_given: bool) -> Iterator[Diagnostic]:
    """For an output that passed."""
    name, hint = output.name, "Try samples on which it varies more." if are_given else OWN_INPUTS
    if output.explained_by == "precision":
        figures = f"{output.snr_db} dB signal to noise, cosine {output.cosine}"
        message = f'Output "{name}" loses more to float16 than the tolerance: {figures}.'
        loss_hint = "This is the cost of the precision, and no fault. If it is too much, convert in float32."
        yield warning(Code.PRECISION_LOSS, message, loss_hint)
    telling = trials[output.sample if are_given else 0]  # Further seeded samples are extreme on purpose.
    kinds = [why_uninformative(np.asarray(trial.expected[name])) for trial in trials]
    if output.noise_db is not None and output.noise_db < _NOISY_DB and (are_given or output.sample == 0):
        message = f'Output "{name}" is only {output.noise_db} dB above rounding noise, which shows little.'
        yield warning(Code.VERIFICATION_INCONCLUSIVE, message, hint)
    elif output.explained_by and (agreement := _agreement_db(name, telling)) is not None and agreement < _NOISY_DB:
        message = f'Output "{name}" hangs on rounding so much that right results agree to only {agreement} dB.'
        yield warning(Code.VERIFICATION_INCONCLUSIVE, message, hint)
    elif all(kinds):
        message = f'Output "{name}" is {kinds[0]} on both sides, so comparing it showed nothing.'
        yield warning(Code.VERIFICATION_INCONCLUSIVE, message, hint)
