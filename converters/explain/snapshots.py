"""Interprets the module after each pass, to find the first pass that makes it wrong."""

from collections.abc import Sequence

import numpy as np

from converters.engines.bundle import Bundle, from_artifact, to_artifact
from converters.engines.padding import failed_check, true_outputs
from converters.engines.reference import Arrays
from converters.explain.attempt import Attempt
from converters.importers.bound_model import BoundModel
from converters.ir import Array, Graph, Module, Value
from converters.ir.interpreter import interpret
from converters.ir.types import is_float
from converters.manifest import TensorInfo
from converters.targets.recorder import Snapshot
from converters.verify.checker import trial_of
from converters.verify.judge import all_pass
from converters.verify.scenario import CheckedCall


def first_wrong_snapshot(attempt: Attempt, snapshots: Sequence[Snapshot]) -> Snapshot | None:
    """Repeats the failing calls on each snapshot, and returns the first that gives wrong results."""
    calls, checked = attempt.verdict.calls if attempt.verdict else (), set[Value]()
    for snapshot in snapshots if calls and calls[-1].expected is not None else ():
        results = {x for graph in snapshot.module.entries.values() for x in graph.outputs.values()}
        if checked.issuperset(results) or calls[-1].call.entry not in snapshot.module.entries:
            continue  # The pass changed nothing, or a decoder has no entry points yet.
        checked |= results
        outputs = _last_outputs(attempt, snapshot.module, calls)
        if outputs is None or not all_pass(calls[-1].subject.judge.with_leeway(trial_of(calls[-1], outputs))):
            return snapshot
    return None


def _last_outputs(attempt: Attempt, module: Module, calls: Sequence[CheckedCall]) -> Arrays | None:
    """Interprets the calls, and returns the last one's outputs, or None if a padded module's checks fail."""
    bundle, call = attempt.bundle, calls[-1].call
    if module.is_open:
        model = BoundModel(attempt.source, module, calls[-1].subject.model.sizes)
        return model.as_in_bundle(_interpreted(bundle, model.graph, call.inputs))
    if padding := bundle.manifest.padding:
        outputs = _interpreted(bundle, module.main, bundle.padded(call))
        is_valid = not failed_check(padding, outputs[padding.checks])
        return true_outputs(outputs, bundle.manifest.outputs, padding) if is_valid else None
    state = {name: np.zeros(type.static_shape, type.dtype) for name, type in module.state_types.items()}
    for call in (one.call for one in calls):
        outputs = _interpreted(bundle, module.entries[call.entry], {**call.inputs, **state})
        state = {name: outputs.pop(name, x) for name, x in state.items()}
    return outputs


def _interpreted(bundle: Bundle, graph: Graph, inputs: Arrays) -> dict[str, Array]:
    """Interprets a graph on arrays of the source's types, which later passes narrow or quantize."""
    taken, given = ({info.name: info for info in side} for side in (bundle.manifest.inputs, bundle.manifest.outputs))

    def is_quantized(info: TensorInfo | None, x: Value) -> bool:
        return info is not None and info.scale is not None and not is_float(x.dtype)

    arguments = {
        name: (to_artifact(taken[name], inputs[name]) if is_quantized(taken.get(name), x) else inputs[name]).astype(
            x.dtype
        )
        for name, x in graph.inputs.items()
    }
    results = interpret(graph, arguments)
    for name in results.keys() & given.keys():
        info, array = given[name], results[name]
        results[name] = (
            from_artifact(info, array) if is_quantized(info, graph.outputs[name]) else array.astype(info.dtype)
        )
    return results
