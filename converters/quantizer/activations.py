"""Quantizes the activations and the weights of a float module, calibrated on samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from converters.diagnostics import Code, ConversionError, error
from converters.engines.reference import Arrays
from converters.importers.bound_model import BoundModel, seeded_references
from converters.ir import Graph
from converters.options import DEFAULT_MIN_SNR_DB, Options
from converters.quantizer import findings
from converters.quantizer.added_samples import at_other_sizes, with_padded_copies
from converters.quantizer.calibration import calibrate, require_finite
from converters.quantizer.export import ExportedSource, QuantizerJob, QuantizerResult, export
from converters.quantizer.float_model import expanded_legal_form, layers_in, require_float, require_same_results
from converters.quantizer.floors import floors_of, named_layers, require_matches
from converters.quantizer.insertion import Inserter, with_conversion_origins
from converters.quantizer.layers import Layers
from converters.quantizer.loss import Loss, decibels
from converters.quantizer.plan import PrecisionPlan
from converters.quantizer.search import Trials, best_calibrated, costs_of, meeting_goal
from converters.report import QuantizationSummary
from converters.targets.compiler import Compiler
from converters.verify.judge import work_in

_HOW = "Pass real inputs as an .npz, with the samples stacked along a first axis (--inputs, or the field `inputs`)."
_ENOUGH, _MOST_HELD_OUT = 16, 32
_MOST_FOR_METHOD, _MOST_FOR_RANKING = 24, 8
_TRIALS_OF_METHODS = 9
_RESIZED = 4  # With open dimensions, this many samples are also calibrated at each other size.
_WORK_FOR_TRIALS = 4e11  # The budget for choosing a method, and again for ranking. Two cores take about 20 s.


@dataclass(frozen=True)
class _Samples:
    calibration: Sequence[Arrays]
    held_out: Sequence[Arrays]

    @classmethod
    def of(cls, samples: Sequence[Arrays], options: Options) -> "_Samples":
        """Holds out a random quarter of the samples, since files are often sorted. A small set is kept whole."""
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
        held_out = set(np.random.default_rng(0).permutation(len(samples))[:count].tolist())
        return cls([x for n, x in enumerate(samples) if n not in held_out], [samples[n] for n in sorted(held_out)])


def require_calibration(samples: Sequence[Arrays] | None, compiler: Compiler[Any]) -> None:
    """Refuses what can be refused before the model is imported."""
    options = compiler.options
    if options.keep_float and not compiler.takes_floats:
        message = 'Option "keep_float" asks for floats, which profile=int rules out.'
        raise ConversionError(error(Code.INVALID_OPTION, message, "Use keep_16bit, or profile=auto."))
    if not samples:
        message = f"quantize={options.quantize} needs calibration samples."
        raise ConversionError(error(Code.INVALID_INPUTS, message, _HOW))


def _affordable(work_for_a_sample: int, most: int) -> int:
    return int(np.clip(_WORK_FOR_TRIALS / (work_for_a_sample + 1), 1, most))


def _layer_signature(layers: Layers) -> list[tuple[str, str]]:
    return [(layer.kind, layer.origins[0].node) for layer in layers.all]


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
    layers = layers_in(legal, calibration, compiler, simulator)
    with recorder.timed_pass("calibrate"):
        calibrated = calibrate(layers, calibration, simulator)
    floors = floors_of(calibrated, options, compiler.quantized_io)
    bits, pinned = {layer: floor.bits for layer, floor in floors.items()}, named_layers(layers, options.keep_16bit)
    plan = PrecisionPlan(calibrated, bits, "minmax", compiler.quantized_io, compiler.mixes_widths, pinned)

    work = work_in(model.graph)
    usual = [x for x in calibration if _shapes(x) == _shapes(calibration[0])]
    for_trials = usual[: _affordable(work * _TRIALS_OF_METHODS, _MOST_FOR_METHOD)]
    inserter, loss = Inserter(options.bias_correction, simulator, for_trials), Loss(model)
    known, judging = (
        Trials(simulator, inserter, loss, some, reference.run_all(some))
        for some in (for_trials, held_out or calibration)
    )
    ranking = known.first(_affordable(work * len(bits), _MOST_FOR_RANKING))
    with recorder.timed_pass("best_calibrated"):
        plan = best_calibrated(plan, options, known)
    with recorder.timed_pass("costs_of"):
        costs = costs_of(plan, ranking)
    goal = options.min_snr_db
    if options.quantize == "auto" and costs:
        goal = DEFAULT_MIN_SNR_DB if goal is None else goal
        with recorder.timed_pass("meeting_goal"):
            plan = meeting_goal(plan, costs, findings.noise_at(goal), ranking, judging, compiler.takes_floats)

    def quantized_alike(opened: Graph) -> Graph | None:
        twin = layers_in(expanded_legal_form(opened), calibration, compiler, simulator)
        if _layer_signature(twin) != _layer_signature(layers):
            return None
        again = calibrate(twin, calibration, simulator)
        is_alike = all(
            (again.why_float(a) is None) == (calibrated.why_float(b) is None)
            for a, b in zip(twin.all, layers.all, strict=True)
        )
        return inserter.graph_for(plan.carried_over(again)) if is_alike else None

    quantized = ExportedSource(module.with_main(with_conversion_origins(inserter.graph_for(plan))), simulator)
    results = export(job, quantized, quantized_alike, judging.samples, partial(loss.worst, expected=judging.expected))
    noises, ranked = loss.noises(results, judging.expected), findings.ranked_layers(plan, floors, costs)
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


def _shapes(sample: Arrays) -> tuple[tuple[int, ...], ...]:
    return tuple(x.shape for x in sample.values())


def _one_of_each_shape(samples: Sequence[Arrays]) -> list[Arrays]:
    return list({_shapes(sample): sample for sample in reversed(samples)}.values())
