"""The option quantize=w4: packs a module's weights in blocks of 4 bits, and measures what that costs."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from converters.diagnostics import Code, ConversionError, error
from converters.engines.onnx.runtimes import reference_for_export
from converters.formats.artifacts import QUANTIZED_MODEL
from converters.importers.bound_model import BoundModel
from converters.importers.decoder import Decoder
from converters.ir import Array
from converters.quantizer import findings
from converters.quantizer.added_samples import at_other_sizes
from converters.quantizer.export import ExportedSource, QuantizerJob, QuantizerResult, export, write_export
from converters.quantizer.float_model import legal_form, require_float, require_passed, require_same_results
from converters.quantizer.floors import matches, require_matches
from converters.quantizer.loss import Loss, decibels
from converters.quantizer.packing import WeightPacker
from converters.report import QuantizationLoss, QuantizationSummary
from converters.verify.figures import cosine, largest, top1_agreement
from converters.verify.judge import Trial, work_in
from converters.verify.prompt_scenario import logit_judge
from converters.verify.prompts import centered, completed_prompts, given_prompts, steps_after, transcribe
from converters.verify.sampler import Sampler
from converters.verify.seeded import SEED
from converters.verify.sizes import sizes_of, sizes_to_run

_WORK_A_SECOND = 2e10  # Multiply-adds per second on ONNX Runtime.


def _packed(job: QuantizerJob) -> tuple[WeightPacker, ExportedSource]:
    graph, options = job.module.main, job.compiler.options
    require_matches(options, graph)
    packer = WeightPacker(
        graph, lambda node: any(matches(x, node) for x in options.keep_float), job.source.release_pages
    )
    if all(layer.precision == "float" for layer in packer.layers):
        message = "quantize=w4 finds no dense layer or embedding with float weights to pack."
        hint = "The model may be quantized already. For convolutions, use quantize=int8."
        raise ConversionError(error(Code.INVALID_OPTION, message, hint))
    return packer, ExportedSource(job.module.with_main(packer.packed(graph)), job.simulator, legal_form)


def _summary(job: QuantizerJob, packer: WeightPacker, noises: Mapping[str, float], count: int) -> QuantizationSummary:
    done = QuantizationSummary(
        calibration="none",
        calibration_samples=0,
        held_out_samples=count,
        min_snr_db=job.compiler.options.min_snr_db,
        snr_db=decibels(max(noises.values(), default=0)),
        work=findings.shares_of_work(packer.layers),
        layers=packer.layers,
    )
    job.recorder.diagnostics += findings.loss_diagnostics(noises, done, job.compiler.options, takes_floats=True)
    return done


def pack_weights(job: QuantizerJob) -> QuantizerResult:
    """Quantizes the weights of a model without state. Raises ConversionError and EngineError."""
    source, module, given = job.source, job.module, job.samples
    require_float(module.main)
    packer, quantized = _packed(job)
    model = BoundModel(source, module, sizes_of(module, given[0]) if given else sizes_to_run(module)[0])
    sampler = Sampler(model, given, SEED, work_in(model.graph) / _WORK_A_SECOND, are_for_calibration=True)
    known = sampler.results()
    # Further seeded samples are extreme on purpose, and say nothing of the loss in use.
    count, loss = len(known.samples) if given else 1, Loss(model)
    samples, expected = known.samples[:count], list(map(model.as_in_bundle, known.expected[:count]))
    checked = (sampler.completed(known) if given else known).samples
    resized = at_other_sizes(module, samples[:1], source.references[0]) if not module.seed else []
    require_same_results(source, module, legal_form(module.main), [*checked, *resized], job.simulator)
    results = export(job, quantized, packer.packed, samples, partial(loss.worst, expected=expected))
    summary = _summary(job, packer, loss.noises(results, expected), count)
    return QuantizerResult(quantized, summary, loss.by_output(results, expected), given)


def pack_decoder_weights(job: QuantizerJob, decoder: Decoder, folder: Path) -> QuantizerResult:
    """Quantizes a decoder's weights, and measures the loss on the text that the source generates."""
    language, reference, name = job.recorder.manifest.language, job.source.references[0], decoder.logits
    assert language
    packer, quantized = _packed(job)
    in_float, for_users = (quantized.like(x.map(decoder.with_computed_inputs)) for x in (job.module, quantized.module))
    write_export(for_users, job.recorder)
    delivered = reference_for_export(lambda: job.recorder.out / QUANTIZED_MODEL)
    judge = logit_judge(decoder, job.source.has_bfloat16)
    actual, expected = list[Array](), list[Array]()
    for prompt in completed_prompts(given_prompts(job.samples, language), decoder, language, folder):
        wanted = transcribe(reference, decoder, prompt, steps := steps_after(prompt, language))
        unrounded, rounded = (
            transcribe(x, decoder, prompt, steps, wanted.decoded).logits for x in (in_float.references[0], delivered)
        )
        for position, logits in wanted.logits.items():
            require_passed(judge.by_tolerance(Trial({}, {name: logits}, {name: unrounded[position]})), reference)
        expected += wanted.logits.values()
        actual += rounded.values()
    got, want = centered(np.stack(actual)), centered(np.stack(expected))
    noise = float(np.square(got - want).sum() / np.square(want).sum())
    loss = QuantizationLoss(
        name=name,
        snr_db=decibels(noise),
        max_abs_error=largest(np.abs(got - want)),
        cosine=cosine(got, want),
        top1_agreement=round(top1_agreement(got, want, 1), 6),
    )
    summary = _summary(job, packer, {f'output "{name}"': noise if np.isfinite(noise) else np.inf}, len(want))
    return QuantizerResult(quantized, summary, [loss], job.samples)
