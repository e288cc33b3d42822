"""The option quantize=w4: packs a module's weights in blocks of 4 bits, and measures what that costs."""

from collections.abc import Mapping
from functools import partial

from converters.diagnostics import Code, ConversionError, error
from converters.engines.reference import Arrays
from converters.importers.bound_model import BoundModel
from converters.passes.experts import raise_experts
from converters.quantizer import findings
from converters.quantizer.added_samples import at_other_sizes, split
from converters.quantizer.export import ExportedSource, QuantizerJob, QuantizerResult, export
from converters.quantizer.float_model import legal_form, require_float, require_same_results
from converters.quantizer.floors import matches, require_matches
from converters.quantizer.loss import Loss, decibels
from converters.quantizer.packing import Inputs, Matrix, WeightPacker
from converters.report import QuantizationSummary
from converters.verify.judge import work_in
from converters.verify.sampler import Sampler
from converters.verify.seeded import SEED
from converters.verify.sizes import sizes_of, sizes_to_run

_FEWEST_FOR_FEEDBACK, _MOST_HELD_OUT = 4, 32  # Samples.
_WORK_A_SECOND = 2e10  # Multiply-adds per second on ONNX Runtime.


def packer_for(job: QuantizerJob) -> WeightPacker:
    graph, options = job.module.main, job.compiler.options
    require_matches(options, graph)
    packer = WeightPacker(
        graph, lambda node: any(matches(x, node) for x in options.keep_float), job.source.release_pages
    )
    if not any(matrix.bits for matrix in packer.matrices):
        message = f"quantize={options.quantize} finds no dense layer or embedding with float weights to pack."
        hint = "The model may be quantized already. For convolutions, use quantize=int8."
        raise ConversionError(error(Code.INVALID_OPTION, message, hint))
    return packer


def packed_source(
    job: QuantizerJob, packer: WeightPacker, bits: Mapping[Matrix, int | None] | None = None
) -> ExportedSource:
    return ExportedSource(job.module.with_main(packer.packed(job.module.main, bits)), job.simulator, legal_form)


def summary_of(
    job: QuantizerJob, packer: WeightPacker, noise: float, calibrated: int, held_out: int
) -> QuantizationSummary:
    return QuantizationSummary(
        calibration="error feedback" if calibrated else "none",
        calibration_samples=calibrated,
        held_out_samples=held_out,
        min_snr_db=job.compiler.options.min_snr_db,
        snr_db=decibels(noise),
        work=findings.shares_of_work(packer.layers),
        layers=packer.layers,
    )


def pack_weights(job: QuantizerJob) -> QuantizerResult:
    """Quantizes the weights of a model without state. Raises ConversionError and EngineError."""
    source, module, given = job.source, job.module, job.samples
    require_float(module.main)
    packer, calibration = packer_for(job), list[Arrays]()
    if given and len(given) >= _FEWEST_FOR_FEEDBACK:
        calibration, given = split(given, min(len(given) // 4, _MOST_HELD_OUT))
        with job.recorder.timed_pass("round_weights"):
            packer.round_with_feedback(Inputs(job.simulator, calibration, are_texts=False))
    quantized = packed_source(job, packer)
    model = BoundModel(source, module, sizes_of(module, given[0]) if given else sizes_to_run(module)[0])
    sampler = Sampler(model, given, SEED, work_in(model.graph) / _WORK_A_SECOND, are_for_calibration=True)
    known = sampler.results()
    # Further seeded samples are extreme on purpose, and say nothing of the loss in use.
    count, loss = len(known.samples) if given else 1, Loss(model)
    samples, expected = known.samples[:count], list(map(model.as_in_bundle, known.expected[:count]))
    checked = (sampler.completed(known) if given else known).samples
    resized = at_other_sizes(module, samples[:1], source.references[0]) if not module.seed else []
    require_same_results(source, module, legal_form(module.main), [*checked, *resized], job.simulator)
    results = export(
        job, quantized, lambda x: packer.packed(raise_experts(x)), samples, partial(loss.worst, expected=expected)
    )
    noises = loss.noises(results, expected)
    summary = summary_of(job, packer, max(noises.values(), default=0), len(calibration), count)
    job.recorder.diagnostics += findings.loss_diagnostics(noises, summary, job.compiler.options, takes_floats=True)
    return QuantizerResult(quantized, summary, loss.by_output(results, expected), given and [*given, *calibration])
