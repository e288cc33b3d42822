"""The stage that quantizes a float model, and measures what that costs."""

from collections.abc import Mapping

import numpy as np

from converters.diagnostics import Code, ConversionError, error, warning
from converters.engines.inputs import matched_to
from converters.engines.isolation import EngineError
from converters.engines.onnx.quantizer import quantize_int8
from converters.importers.formats import open_source
from converters.importers.samples import split_samples
from converters.importers.signature import bind_inputs
from converters.importers.source import Source
from converters.ir import Array
from converters.ir.ops import is_quantized
from converters.options import Options
from converters.report import QuantizationLoss
from converters.targets.recorder import Recorder
from converters.verify.figures import largest, snr_db

QUANTIZED_MODEL = "model.quantized.onnx"

_LOSS_SAMPLES = 16
_POOR_SNR_DB = 15
_HOW = "Pass real inputs as an .npz, with the samples stacked along a first axis (--inputs, or the field `inputs`)."


def quantize_source(
    source: Source, arrays: Mapping[str, Array] | None, options: Options, recorder: Recorder
) -> tuple[Source, list[dict[str, Array]]]:
    """Returns the quantized model, which is the source from here on, and the samples."""
    if source.onnx_file is None:
        hint = "Quantize it in the framework that exported it, or send the model as ONNX."
        raise ConversionError(error(Code.CALIBRATION_FAILED, "quantize=int8 takes ONNX models only.", hint))
    if not arrays:
        raise ConversionError(error(Code.INVALID_INPUTS, "quantize=int8 needs calibration samples.", _HOW))
    samples = _split(source, arrays, options)
    try:
        quantize_int8(source.onnx_file, recorder.out / QUANTIZED_MODEL, samples)
        recorder.keep_files(QUANTIZED_MODEL)
        quantized = open_source(recorder.out / QUANTIZED_MODEL)
        results = [one.references[0].run_all(samples[:_LOSS_SAMPLES]) for one in (source, quantized)]
    except EngineError as failure:
        message = f"ONNX Runtime can't quantize the model: {failure}"
        raise ConversionError(error(Code.CALIBRATION_FAILED, message, "Quantize it yourself, and send that.")) from None
    for name in source.outputs:
        exact, rounded = (np.concatenate([np.ravel(run[name]) for run in runs]).astype(float) for runs in results)
        loss = QuantizationLoss(
            name=name, snr_db=snr_db(exact, rounded - exact), max_abs_error=largest(abs(rounded - exact))
        )
        recorder.report.quantization_loss.append(loss)
        if loss.max_abs_error is None or (loss.snr_db is not None and loss.snr_db < _POOR_SNR_DB):
            message = f'Quantizing leaves output "{name}" under {_POOR_SNR_DB} dB from the float model.'
            hint = (
                "This is the cost of int8, not of the conversion. Check the accuracy, or keep sensitive nodes in float."
            )
            recorder.report.diagnostics.append(warning(Code.QUANTIZATION_LOSS, message, hint))
    return quantized, samples


def _split(source: Source, arrays: Mapping[str, Array], options: Options) -> list[dict[str, Array]]:
    samples = split_samples(source.inputs, arrays, options, open_batch=1)
    types, _ = bind_inputs(source.inputs, options, {name: np.shape(x) for name, x in samples[0].items()})
    samples = [matched_to(types, sample) for sample in samples]

    graph, refusals = source.import_graph(types)
    if graph is None or refusals:
        raise ConversionError(*refusals)
    if is_quantized(graph):
        raise ConversionError(
            error(Code.INVALID_OPTION, "The model is quantized already.", 'Drop the option "quantize".')
        )
    return samples
