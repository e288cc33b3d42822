"""Measures the loss of a model with state over a whole stream, along which its errors build up."""

from dataclasses import replace

from converters.diagnostics import Code
from converters.importers.bound_model import BoundModel, seeded_references
from converters.importers.state import State
from converters.ir import Graph
from converters.passes.state import initial_state
from converters.quantizer.export import QuantizerJob, QuantizerResult
from converters.quantizer.findings import loss_diagnostics
from converters.quantizer.loss import Loss, decibels


def judged_on_stream(job: QuantizerJob, done: QuantizerResult, state: State) -> QuantizerResult:
    """Replaces the loss of single frames with that of the outputs, when each model runs on its own state."""
    assert job.samples
    graph, initial = job.module.main, initial_state(job.module, state.pairs)
    expected, actual = (
        [outputs for _, outputs in state.stream(reference, job.samples, initial)]
        for reference in (seeded_references(job.source, job.module)[0], done.source.references[0])
    )
    delivered = Graph(graph.inputs, {name: x for name, x in graph.outputs.items() if name not in state.outputs})
    loss = Loss(BoundModel.for_sample(job.source, job.module.with_main(delivered), job.samples[0]))
    noises = {f"{part} over the stream": noise for part, noise in loss.noises(actual, expected).items()}
    summary = done.summary.model_copy(update={"snr_db": decibels(max(noises.values(), default=0))})
    found = job.recorder.diagnostics
    found[:] = [one for one in found if (one.code, one.severity) != (Code.QUANTIZATION_LOSS, "error")]
    found += loss_diagnostics(noises, summary, job.compiler.options, job.compiler.takes_floats)
    return replace(done, summary=summary, losses=loss.by_output(actual, expected), samples=job.samples)
