"""The diagnostics of verification."""

import numpy as np

from converters.diagnostics import Code, Diagnostic, NodeError, error, warning
from converters.engines.reference import RuntimeFault
from converters.report import OutputError, Unexercised
from converters.verify.judge import Trial
from converters.verify.sampler import OWN_INPUTS
from converters.verify.undefined import Undefined

DO_NOT_DEPLOY = "Do not deploy this artifact. If the warnings do not explain it, please report it."
_PARTS = {"then": "first branch", "else": "second branch", "body": "body"}


def _how_far(output: OutputError) -> str:
    if output.mismatched == 0:
        return "no element is far off, but together they are off by more than rounding explains"
    size = "NaN or infinite" if output.max_abs_error is None else f"{output.max_abs_error:.3g}"
    return f"{output.mismatched:,} of {output.elements:,} elements are off, and the largest error is {size}"


def mismatch(output: OutputError, trial: Trial, where: str) -> Diagnostic:
    got, want = list(trial.actual[output.name].shape), list(np.shape(trial.expected[output.name]))
    detail = _how_far(output) if got == want else f"its shape is {got}, not {want}"
    message = f'Output "{output.name}" differs from the source{where}: {detail}.'
    return error(Code.VERIFICATION_MISMATCH, message, DO_NOT_DEPLOY)


def wrong_layer(tensor: OutputError, where: str) -> Diagnostic:
    message = (
        f'Tensor "{tensor.name}" differs from what the source computes from the same inputs to its layer'
        f"{where}: {_how_far(tensor)}."
    )
    return error(Code.VERIFICATION_MISMATCH, message, DO_NOT_DEPLOY)


def undefined(found: Undefined, in_half: bool, are_given: bool) -> Diagnostic:
    """Warns that a mismatch may come from an undefined or overflowing result, and not from the conversion."""
    if found.overflows_half and in_half:
        hint = "Convert for a target or a precision that computes in float32."
        hint += "" if are_given else f" If the model's real inputs are smaller: {OWN_INPUTS}"
    elif found.overflows_half:
        hint = "The source's runtime computes such steps in float32. Export the model with this node in float32."
    elif are_given:
        hint = "The result is undefined there. Change the samples, or guard against this in the model."
    else:
        hint = f"The result is undefined there. {OWN_INPUTS}"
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


def not_verified(reason: str, hint: str) -> Diagnostic:
    message = f"The artifact is not verified: {reason.rstrip('.')}."
    return error(Code.NOT_VERIFIED, message, f"{hint} To take it unchecked, set verify=false.")


def never_ran(part: Unexercised, are_given: bool) -> Diagnostic:
    how = "Add a sample that runs it." if are_given else OWN_INPUTS
    hint = f"{how} If you never need it, the option `fixed_inputs` can make the input that decides a constant."
    found = not_verified(f'no sample ran the {_PARTS[part.part]} of {part.op} "{part.node}"', hint)
    return found.model_copy(update={"node": part.node, "op": part.op})


def shows_too_little(name: str, why: str, are_given: bool) -> Diagnostic:
    return not_verified(f'output "{name}" {why}', "Send samples on which it varies more." if are_given else OWN_INPUTS)


def precision_loss(output: OutputError) -> Diagnostic:
    figures = f"{output.snr_db} dB signal to noise, cosine {output.cosine}"
    message = f'Output "{output.name}" loses more to float16 than the tolerance: {figures}.'
    hint = "This is the cost of the precision, and not a fault. If it is too much, convert in float32."
    return warning(Code.PRECISION_LOSS, message, hint)


def scaled_down(found: Undefined, magnitude: float) -> Diagnostic:
    reason = f"{found.what}, once inputs reach {magnitude:.3g}. That seeded sample was compared at a smaller scale"
    hint = "If real inputs are that large, convert for a target or a precision that computes in float32."
    return found.origin.blame(NodeError(reason, hint, Code.FLOAT16_RANGE)).model_copy(update={"severity": "warning"})
