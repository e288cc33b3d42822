"""Quantizes the activations and the weights of a float module, calibrated on samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from converters.diagnostics import Code, ConversionError, error
from converters.engines.reference import Arrays
from converters.importers.bound_model import BoundModel, seeded_references
from converters.ir import Graph
from converters.options import Options
from converters.quantizer import findings
from converters.quantizer.added_samples import at_other_sizes, split, with_padded_copies
from converters.quantizer.calibration import require_finite
from converters.quantizer.export import ExportedSource, QuantizerJob, QuantizerResult, export
from converters.quantizer.float_model import expanded_legal_form, require_float, require_same_results
from converters.quantizer.floors import require_matches
from converters.quantizer.insertion import with_conversion_origins
from converters.quantizer.loss import decibels
from converters.quantizer.planner import Planner, shapes_of
from converters.report import QuantizationSummary
from converters.targets.compiler import Compiler

_HOW = "Pass real inputs (--inputs, or the field `inputs`): a folder or an archive, or an .npz of stacked arrays."
_ENOUGH, _MOST_HELD_OUT = 16, 32
_RESIZED = 4  # With open dimensions, this many samples are also calibrated at each other size.


@dataclass(frozen=True)
class _Samples:
    calibration: Sequence[Arrays]
    held_out: Sequence[Arrays]

    @classmethod
    def of(cls, samples: Sequence[Arrays], options: Options) -> "_Samples":
        """Holds out a quarter of the samples. A small set is kept whole."""
        count = min(len(samples) // 4, _MOST_HELD_OUT)
        if options.quantize != "auto":
            count = count if len(samples) >= _ENOUGH else 0
        elif len(samples) >= 2:
            count = max(count, 1)
        else:
            message = (
                "quantize=auto needs at least 2 samples: it measures the loss on samples that it did not calibrate on."
            )
            raise ConversionError(error(Code.INVALID_INPUTS, message, _HOW))
        return cls(*split(samples, count))


def require_calibration(samples: Sequence[Arrays] | None, compiler: Compiler[Any]) -> None:
    """Refuses what can be refused before the model is imported."""
    options = compiler.options
    if options.keep_float and not compiler.takes_floats:
        message = 'Option "keep_float" asks for floats, which profile=int rules out.'
        raise ConversionError(error(Code.INVALID_OPTION, message, "Use keep_16bit, or profile=auto."))
    if not samples:
        message = f"quantize={options.quantize} needs calibration samples."
        raise ConversionError(error(Code.INVALID_INPUTS, message, _HOW))


def quantize_activations(job: QuantizerJob) -> QuantizerResult:
    """Quantizes a module, and lists the held-out samples first. Raises ConversionError and EngineError."""
    source, module, compiler, recorder, simulator = job.source, job.module, job.compiler, job.recorder, job.simulator
    imported, options, reference = module.main, compiler.options, seeded_references(source, module)[0]
    assert job.samples
    require_float(imported)
    require_matches(options, imported)
    require_finite(imported, job.samples)
    given, legal = _Samples.of(job.samples, options), expanded_legal_form(imported)
    model = BoundModel.for_sample(source, module, job.samples[0])
    calibration, held_out = (
        [
            *with_padded_copies(model.graph if module.is_open else legal, x, job.samples),
            *at_other_sizes(module, x[:count], reference),
        ]
        for x, count in ((given.calibration, _RESIZED), (given.held_out, _RESIZED // 2))
    )
    require_same_results(source, module, legal, _one_of_each_shape(calibration), simulator)
    planner = Planner(job, model, calibration, held_out)
    plan, sensitivities = planner.best_plan(legal)
    judging, loss, goal = planner.judging, planner.judging.loss, planner.goal

    def quantized_alike(opened: Graph) -> Graph | None:
        return planner.graph_like(plan, expanded_legal_form(opened))

    quantized = ExportedSource(module.with_main(with_conversion_origins(judging.inserter.graph_for(plan))), simulator)
    results = export(job, quantized, quantized_alike, judging.samples, partial(loss.worst, expected=judging.expected))
    noises, ranked = (
        loss.noises(results, judging.expected),
        findings.ranked_layers(plan, planner.floors_of(plan.calibrated), sensitivities),
    )
    done = QuantizationSummary(
        calibration=plan.method,
        calibration_samples=len(given.calibration),
        held_out_samples=len(given.held_out),
        min_snr_db=goal,
        snr_db=decibels(max(noises.values(), default=0)),
        work=findings.shares_of_work(ranked),
        layers=ranked,
    )
    recorder.diagnostics += findings.loss_diagnostics(noises, done, options, compiler.takes_floats)
    recorder.diagnostics += findings.coverage_diagnostics(done, calibration)
    return QuantizerResult(
        quantized, done, loss.by_output(results, judging.expected), [*given.held_out, *given.calibration]
    )


def _one_of_each_shape(samples: Sequence[Arrays]) -> list[Arrays]:
    return list({shapes_of(sample): sample for sample in reversed(samples)}.values())
