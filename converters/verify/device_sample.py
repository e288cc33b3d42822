"""The sample in a bundle, with which users repeat the check on their device."""

import numpy as np

from converters.engines.bundle import Bundle, to_artifact
from converters.engines.padding import failed_check, padded_outputs, with_padding
from converters.engines.reference import Arrays
from converters.ir import Array
from converters.ir.types import F64, I32
from converters.targets.compiler import Sample
from converters.verify.scenario import CheckedCall


def _distance(actual: Array, expected: Array) -> Array:
    """Returns the absolute error, with a little room for its own rounding to float32."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nan_to_num(np.abs(actual.astype(F64) - expected.astype(F64)) * 1.001, posinf=0))


def device_sample(
    bundle: Bundle, call: CheckedCall | None, with_leeway: bool, accepted: Arrays | None = None
) -> Sample | None:
    """Builds the bundle's sample from a call, or returns None if the call is unsuitable.

    `accepted` are results of the artifact that passed, so their errors are allowed.
    """
    if call is None or call.expected is None:
        return None
    model, manifest = call.subject.model, bundle.manifest
    errors = call.subject.judge.allowed(call.inputs, call.expected, with_leeway)
    for name in errors.keys() & (accepted or {}):
        errors[name] = np.fmax(errors[name], _distance((accepted or {})[name], np.asarray(call.expected[name])))
    sizes = {x: call.expected[x] for x in [model.padding and model.padding.output_sizes] if isinstance(x, str)}
    expected, allowed = model.as_in_bundle(call.expected), model.as_in_bundle(errors | sizes)
    if padding := manifest.padding:
        checks = np.array([*model.measured_sizes(call.inputs), *[0] * len(padding.constraints)], I32)
        if failed_check(padding, checks):
            return None
        expected = padded_outputs(expected, manifest.outputs, padding) | {padding.checks: checks}
        allowed = {name: np.zeros(x.shape) for name, x in expected.items()} | with_padding(allowed, manifest.outputs)
    if len(manifest.entries) > 1:  # The benchmark finds zeros where the entry point writes nothing.
        expected, allowed = (bundle.filled(call.call.entry, arrays, manifest.outputs) for arrays in (expected, allowed))
    stored = []
    for info in manifest.outputs:
        want = np.asarray(expected[info.name])
        with np.errstate(over="ignore"):
            stored.append(want.astype(info.artifact_dtype) if info.scale is None else to_artifact(info, want))
    in_steps = [allowed[info.name] / (info.scale or 1) for info in manifest.outputs]
    return Sample(bundle.arguments(bundle.padded(call.call)), stored, in_steps)
