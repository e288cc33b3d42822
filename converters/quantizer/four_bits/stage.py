"""Writes the model with its weights in 4 bits, and measures what that costs."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from converters.diagnostics import Code, ConversionError, error
from converters.engines.isolation import EngineError
from converters.engines.onnx.runtimes import run_file
from converters.engines.reference import Arrays
from converters.formats.artifacts import QUANTIZED_MODEL
from converters.formats.onnx.file import OnnxFile
from converters.formats.onnx.loading import all_nodes
from converters.formats.onnx.ordering import name_nodes
from converters.formats.onnx.tensors import WeightFiles
from converters.importers.formats import open_source
from converters.importers.source import Source
from converters.ir import Array, Graph, Origin
from converters.pipeline.language import given_prompts, read_decoder
from converters.pipeline.opening import samples_in
from converters.quantizer import findings
from converters.quantizer.float_model import import_float_model, legal_form, require_same_results
from converters.quantizer.floors import matches, require_matches
from converters.quantizer.four_bits.editing import pack_weights
from converters.quantizer.loss import Loss, decibels
from converters.quantizer.simulator import Simulator
from converters.quantizer.stage import as_onnx, require_one_file
from converters.report import Quantization, QuantizationLoss, QuantizedLayer
from converters.targets.compiler import Compiler
from converters.targets.recorder import Recorder
from converters.verify.figures import cosine, largest, top1_agreement
from converters.verify.judge import work_in
from converters.verify.language import centered, prompts_for, steps_after, transcribe
from converters.verify.seeded import SEED
from converters.verify.trials import Sampler

_WORK_A_SECOND = 2e10  # Of ONNX Runtime.

Measured = tuple[list[QuantizationLoss], Mapping[str, float], int]  # The loss, its noises by part, and on how many.


def quantize_weights(
    source: Source, arrays: Arrays | None, folder: Path, compiler: Compiler[Any], recorder: Recorder
) -> Sequence[Arrays] | None:
    """Gives the user's samples. A loss that is too high raises."""
    options, report, samples = compiler.options, recorder.report, samples_in(arrays, source, compiler.options)
    try:
        if options.llm:
            layers, (losses, noises, count) = _for_a_decoder(source, samples, folder, compiler, recorder)
        else:
            layers, (losses, noises, count) = _for_any_model(source, samples, compiler, recorder)
    except EngineError as failure:
        message = f"The model can't be run to measure what quantizing costs: {failure}"
        hint = "Check that it runs on its own runtime, and that the samples are valid inputs."
        raise ConversionError(error(Code.CALIBRATION_FAILED, message, hint)) from None
    report.quantization_loss = losses
    report.quantization = done = Quantization(
        calibration="none",
        calibration_samples=0,
        held_out_samples=count,
        min_snr_db=options.min_snr_db,
        snr_db=decibels(max(noises.values(), default=0)),
        work=findings.shares_of_work(layers),
        layers=layers,
    )
    report.diagnostics += findings.of_loss(noises, done, options, takes_floats=True)
    recorder.stop_on_errors()
    return samples


def _write(file: OnnxFile, compiler: Compiler[Any], recorder: Recorder) -> list[QuantizedLayer]:
    model, patterns = file.load(weights=False), compiler.options.keep_float
    name_nodes(model.graph.node)
    require_matches(compiler.options, [Origin(node.name, node.op_type) for node in all_nodes(model)])
    with recorder.timed_pass("pack_weights"):
        layers = pack_weights(model, WeightFiles(file.path), lambda node: any(matches(x, node) for x in patterns))
    if all(layer.precision == "float" for layer in layers):
        message = "quantize=w4 finds no dense layer or embedding with float weights to pack."
        hint = "The model may be quantized already. For convolutions, use quantize=int8."
        raise ConversionError(error(Code.INVALID_OPTION, message, hint))
    onnx.load_external_data_for_model(model, str(file.path.parent))
    require_one_file(sum(tensor.ByteSize() for tensor in model.graph.initializer))
    path = recorder.out / QUANTIZED_MODEL
    path.write_bytes(model.SerializeToString())
    recorder.keep_files(QUANTIZED_MODEL)
    return layers


def _for_any_model(
    source: Source, samples: Sequence[Arrays] | None, compiler: Compiler[Any], recorder: Recorder
) -> tuple[list[QuantizedLayer], Measured]:
    imported, given = import_float_model(source, samples or [], compiler.options)
    truth = Sampler(source, imported, given or None, SEED, work_in(imported) / _WORK_A_SECOND, True).truth()
    with tempfile.TemporaryDirectory() as folder:
        file = source.onnx_file or _in_onnx(source, imported, truth.samples[0], Path(folder))
        layers = _write(file, compiler, recorder)
    # Further seeded samples are extreme on purpose, and say nothing of the loss in use.
    count, loss = len(truth.samples) if given else 1, Loss(imported)
    results, expected = run_file(recorder.out / QUANTIZED_MODEL, truth.samples[:count]), truth.expected[:count]
    return layers, (loss.by_output(results, expected), loss.noises(results, expected), count)


def _in_onnx(source: Source, imported: Graph, sample: Arrays, folder: Path) -> OnnxFile:
    require_same_results(source, imported, legal := legal_form(imported), sample, Simulator(folder))
    (path := folder / "float.onnx").write_bytes(as_onnx(legal))
    return OnnxFile(path)


def _for_a_decoder(
    source: Source, samples: Sequence[Arrays] | None, folder: Path, compiler: Compiler[Any], recorder: Recorder
) -> tuple[list[QuantizedLayer], Measured]:
    """The quantized model is taken through the text that the float one writes."""
    decoder, _, _, language = read_decoder(source, compiler.options, folder, [])
    assert source.onnx_file
    layers = _write(source.onnx_file, compiler, recorder)
    quantized, actual, expected = open_source(recorder.out / QUANTIZED_MODEL), list[Array](), list[Array]()
    for prompt in given_prompts(samples, language) or prompts_for(language, folder):
        wanted = transcribe(source.references[0], decoder, prompt, steps := steps_after(prompt, language))
        expected += wanted.logits.values()
        actual += transcribe(quantized.references[0], decoder, prompt, steps, wanted.decoded).logits.values()
    got, want = centered(np.stack(actual)), centered(np.stack(expected))
    noise = float(np.square(got - want).sum() / np.square(want).sum())
    loss = QuantizationLoss(
        name=decoder.logits,
        snr_db=decibels(noise),
        max_abs_error=largest(np.abs(got - want)),
        cosine=cosine(got, want),
        top1_agreement=round(top1_agreement(got, want, 1), 6),
    )
    return layers, ([loss], {f'output "{decoder.logits}"': noise if np.isfinite(noise) else np.inf}, len(want))
