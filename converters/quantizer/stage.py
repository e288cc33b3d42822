"""The stage that quantizes a float model. Its result is an ONNX file, which is the source from there on."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from converters.diagnostics import Code, ConversionError, error
from converters.engines.isolation import EngineError
from converters.engines.onnx.runtimes import run_file
from converters.engines.reference import Arrays
from converters.formats.artifacts import QUANTIZED_MODEL
from converters.importers.samples import split_samples
from converters.importers.source import Source
from converters.ir import Graph
from converters.ir.symbols import NeedsStaticShape
from converters.options import DEFAULT_MIN_SNR_DB, Options
from converters.quantizer import findings
from converters.quantizer.calibration import calibrate, require_finite
from converters.quantizer.float_model import import_float_model, layers_of, legal_form, open_twins, require_same_results
from converters.quantizer.floors import floors_of, named_layers, require_matches
from converters.quantizer.insertion import Inserter
from converters.quantizer.loss import Loss, decibels
from converters.quantizer.padded_samples import with_padded_copies
from converters.quantizer.plan import Plan
from converters.quantizer.search import Trials, best_calibrated, costs_of, meeting_goal
from converters.quantizer.simulator import Simulator
from converters.report import Quantization
from converters.targets.compiler import Compiler
from converters.targets.onnx.grids import with_grids_restated
from converters.targets.onnx.native import in_native_form
from converters.targets.onnx.writer import write_native
from converters.targets.recorder import Recorder
from converters.verify.judge import work_in

_HOW = "Pass real inputs as an .npz, with the samples stacked along a first axis (--inputs, or the field `inputs`)."
_ENOUGH, _MOST_HELD_OUT = 16, 32
_MOST_FOR_METHOD, _MOST_FOR_RANKING = 24, 8
_TRIALS_OF_METHODS = 9
_WORK_FOR_TRIALS = 4e11  # Of choosing a method, and again of ranking. Two cores do it in about 20 s.


@dataclass(frozen=True)
class _Samples:
    calibration: Sequence[Arrays]
    held_out: Sequence[Arrays]

    @classmethod
    def of(cls, samples: Sequence[Arrays], options: Options) -> "_Samples":
        """A quarter is held out, from all over the file, since files are often sorted. Of a few, none can be spared."""
        count = min(len(samples) // 4, _MOST_HELD_OUT)
        if options.quantize != "auto":
            count = count if len(samples) >= _ENOUGH else 0
        elif len(samples) >= 2:
            count = max(count, 1)
        else:
            message = "quantize=auto needs at least 2 samples: it judges by some that it did not calibrate on."
            raise ConversionError(error(Code.INVALID_INPUTS, message, _HOW))
        held_out = set(np.random.default_rng(0).permutation(len(samples))[:count].tolist())
        return cls([x for n, x in enumerate(samples) if n not in held_out], [samples[n] for n in sorted(held_out)])


def quantize_source(
    source: Source, arrays: Arrays | None, compiler: Compiler[Any], recorder: Recorder
) -> Sequence[Arrays]:
    """Writes the quantized model, and gives the samples, the held-out ones first. A loss that is too high raises."""
    options = compiler.options
    imported, given = _read(source, arrays, compiler)
    samples = _Samples.of(given, options)
    with tempfile.TemporaryDirectory() as folder:
        try:
            _quantize(source, imported, samples, compiler, recorder, Simulator(Path(folder)))
        except EngineError as failure:
            message = f"The model can't be run for calibration: {failure}"
            hint = "Check that the samples are valid inputs. If they are, quantize it yourself, and send that."
            raise ConversionError(error(Code.CALIBRATION_FAILED, message, hint)) from None
    recorder.stop_on_errors()
    return [*samples.held_out, *samples.calibration]


def _read(source: Source, arrays: Arrays | None, compiler: Compiler[Any]) -> tuple[Graph, list[Arrays]]:
    options = compiler.options
    if options.keep_float and not compiler.takes_floats:
        message = 'Option "keep_float" asks for floats, which profile=int rules out.'
        raise ConversionError(error(Code.INVALID_OPTION, message, "Use keep_16bit, or profile=auto."))
    if not arrays:
        raise ConversionError(
            error(Code.INVALID_INPUTS, f"quantize={options.quantize} needs calibration samples.", _HOW)
        )
    samples = split_samples(source.inputs, arrays, options, open_batch=1)
    graph, matched = import_float_model(source, samples, options)
    require_matches(options, list(dict.fromkeys(origin for op in graph.all_ops for origin in op.origins)))
    require_finite(graph, matched)
    return graph, matched


def _affordable(work_for_a_sample: int, most: int) -> int:
    return int(np.clip(_WORK_FOR_TRIALS / (work_for_a_sample + 1), 1, most))


def _quantize(
    source: Source,
    imported: Graph,
    samples: _Samples,
    compiler: Compiler[Any],
    recorder: Recorder,
    simulator: Simulator,
) -> None:
    options, report, legal = compiler.options, recorder.report, legal_form(imported)
    require_same_results(source, imported, legal, samples.calibration[0], simulator)
    given, every_sample = samples, [*samples.calibration, *samples.held_out]
    samples = _Samples(*(with_padded_copies(legal, x, every_sample) for x in (given.calibration, given.held_out)))
    layers = layers_of(source, legal, samples.calibration, compiler, simulator)
    with recorder.timed_pass("calibrate"):
        calibrated = calibrate(layers, samples.calibration, simulator)
    floors = floors_of(calibrated, options, compiler.quantized_io)
    bits, pinned = {layer: floor.bits for layer, floor in floors.items()}, named_layers(layers, options.keep_16bit)
    plan = Plan(calibrated, bits, "minmax", compiler.quantized_io, compiler.mixes_widths, pinned)

    work = work_in(imported)
    for_trials = samples.calibration[: _affordable(work * _TRIALS_OF_METHODS, _MOST_FOR_METHOD)]
    inserter, loss = Inserter(options.bias_correction, simulator, for_trials), Loss(imported)
    known, judging = (
        Trials(simulator, inserter, loss, some, source.references[0].run_all(some))
        for some in (for_trials, samples.held_out or samples.calibration)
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

    model = None
    for twin in (
        () if compiler.keeps_dimensions_open else open_twins(source, layers, samples.calibration, compiler, simulator)
    ):
        with suppress(NeedsStaticShape):  # The file is of use at other sizes too, if it can be written so.
            model = as_onnx(inserter.graph_for(plan.carried_over(calibrate(twin, samples.calibration, simulator))))
            break
    (path := recorder.out / QUANTIZED_MODEL).write_bytes(model or as_onnx(inserter.graph_for(plan)))
    recorder.keep_files(QUANTIZED_MODEL)

    results = run_file(path, judging.samples)
    noises, ranked = loss.noises(results, judging.expected), findings.ranked_layers(plan, floors, costs)
    report.quantization_loss = loss.by_output(results, judging.expected)
    report.quantization = done = Quantization(
        calibration=plan.method,
        calibration_samples=len(given.calibration),
        held_out_samples=len(given.held_out),
        min_snr_db=goal,
        snr_db=decibels(max(noises.values(), default=0)),
        work=findings.shares_of_work(ranked),
        layers=ranked,
    )
    report.diagnostics += findings.of_loss(noises, done, options, compiler.takes_floats)
    report.diagnostics += findings.of_coverage(done, samples.calibration)


def require_one_file(nbytes: int) -> None:
    if nbytes >= 2**31 - 2**24:
        message = "The model's weights are over 2 GB, which no single ONNX file can be."
        raise ConversionError(error(Code.SIZE_LIMIT, message, "Cut it into parts with cut_inputs and cut_outputs."))


def as_onnx(graph: Graph) -> bytes:
    require_one_file(sum(op.array.nbytes for op in graph.all_ops if op.is_constant))
    return bytes(write_native(with_grids_restated(in_native_form(graph))).SerializeToString())
