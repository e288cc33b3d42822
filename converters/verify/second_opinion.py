"""Asks another runtime, but only where the first has a listed fault. Otherwise a bug that we share would pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from converters.diagnostics import Diagnostic
from converters.engines.isolation import EngineError, time_limit
from converters.engines.reference import Reference, RuntimeFault
from converters.importers.bound_model import BoundModel
from converters.ir import Graph
from converters.report import OutputError
from converters.verify import findings
from converters.verify.judge import Judge, Trial, all_pass
from converters.verify.sampler import SECOND_REFERENCE_SECONDS


@dataclass(frozen=True)
class Opinion:
    """The reference that counts for a sample, and the comparison with it."""

    reference: Reference
    trial: Trial
    outputs: list[OutputError]
    note: Diagnostic | None = None


def _fault_behind(graph: Graph, reference: Reference, outputs: Sequence[OutputError]) -> RuntimeFault | None:
    """Returns a listed fault of the reference, if every output that differs depends on one."""
    found = None
    for output in (output for output in outputs if not output.passed and output.name in graph.outputs):
        behind = Graph(graph.inputs, {output.name: graph.outputs[output.name]}).all_ops
        nodes = {origin.node for op in behind for origin in op.origins}
        found = next((x for x in reference.faults for node in nodes if f"/{node}".endswith(f"/{x.node}")), None)
        if found is None:
            return None
    return found


def second_opinion(first: Opinion, model: BoundModel, judge: Judge) -> Opinion:
    """Reviews a failed comparison. It stands, unless a runtime with no listed fault agrees with the artifact."""
    fault = _fault_behind(judge.graph, first.reference, first.outputs)
    second = next((x for x in model.references if x is not first.reference and not x.faults), None)
    if fault is None or second is None:
        return first
    try:
        with time_limit(SECOND_REFERENCE_SECONDS):
            trial = replace(first.trial, expected=model.rounded(second.run(first.trial.inputs)))
    except EngineError as failure:
        return replace(first, note=findings.no_second_opinion(first.reference.name, second.name, fault, failure))
    if all_pass(outputs := judge.with_leeway(trial)):
        return Opinion(second, trial, outputs, findings.overruled(first.reference.name, second.name, fault))
    return first
