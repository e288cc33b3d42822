"""The error at every node, from one more artifact that has all their tensors as outputs."""

import numpy as np

from converters.diagnostics import Code, ConversionError, warning
from converters.engines.isolation import EngineError
from converters.explain.attempt import worst_sample
from converters.explain.parts import Parts
from converters.ir import Graph
from converters.ir.builder import building, credited_to
from converters.ir.ops import is_quantized
from converters.ir.types import F64, is_float
from converters.report import LayerError
from converters.verify.checker import trial_of
from converters.verify.comparison import compare
from converters.verify.figures import snr_db
from converters.verify.judge import Trial


def _with_copied_outputs(graph: Graph) -> Graph:
    """Returns copies as outputs, so that the tensors themselves are stored as in the real artifact."""
    outputs = dict(graph.outputs)
    with building():
        for name, x in () if is_quantized(graph) else graph.outputs.items():
            with credited_to(x):
                outputs[name] = -(-x) if is_float(x.dtype) else x  # noqa: B002
    return Graph(graph.inputs, outputs)


def _trials(parts: Parts) -> list[Trial]:
    whole = parts.whole
    edit = None if whole.decoder else _with_copied_outputs  # A decoder's entry points copy what is watched.
    with whole.of_part(parts.up_to(list(parts.points)), worst_sample(whole), edit, verify=False) as attempt:
        if errors := attempt.recorder.report.errors:
            raise ConversionError(*errors)
        calls = attempt.scenario(attempt.check(attempt.bundle)).calls
        results, _ = attempt.bundle.run_calls([call.call for call in calls])
    if failure := next((result.failure for result in results if result.failure), None):
        raise ConversionError(failure)
    return [trial_of(call, x.outputs) for call, x in zip(calls, results, strict=True) if call.expected is not None]


def errors_by_layer(parts: Parts) -> list[LayerError]:
    whole, report = parts.whole, parts.whole.recorder.report
    tolerance = report.verification.tolerance
    try:
        if whole.module is None or tolerance is None or not report.verification.outputs:
            raise EngineError("it needs a verification that ran.")
        trials = _trials(parts) if parts.points else []
    except (EngineError, ConversionError) as failure:
        report.diagnostics.append(warning(Code.NOT_EXPLAINED, f"per_layer gave nothing: {failure}"))
        return []
    layers, has_steps = [], is_quantized(whole.module.main)
    for name in parts.points:
        array, want = (
            np.stack(side) for side in zip(*((x.actual[name], x.expected[name]) for x in trials), strict=True)
        )
        outcome, node = compare(name, array, want, tolerance), parts.node_behind(name)
        with np.errstate(invalid="ignore"):
            real = want.astype(F64)
            difference = np.where(array == want, 0, array.astype(F64) - real) if array.shape == want.shape else real
            signal = real - real.mean() if has_steps and not is_float(want.dtype) else real  # Less its zero point.
        layers.append(
            LayerError(
                node=node.name,
                op=node.op,
                tensor=name,
                max_abs_error=outcome.max_abs_error,
                error_ratio=None if has_steps else outcome.error_ratio,
                snr_db=snr_db(signal, difference),
            )
        )
    return layers
