"""The stage that quantizes a float model, and measures what that costs."""

from collections.abc import Mapping

import numpy as np

from converters.diagnostics import Code, ConversionError, error, warning
from converters.engines.inputs import matched_to
from converters.engines.isolation import EngineError
from converters.engines.onnx.quantizer import quantize_int8
from converters.importers.formats import open_source
from converters.importers.signature import DeclaredInput, bind_inputs
from converters.importers.source import Source
from converters.ir import Array
from converters.ir.ops import is_quantized
from converters.options import Options
from converters.report import QuantizationLoss
from converters.targets.recorder import Recorder
from converters.verify.comparison import largest, snr_db

QUANTIZED_MODEL = "model.quantized.onnx"

_LOSS_SAMPLES = 16
_POOR_SNR_DB = 15
_HOW = "Pass real inputs as an .npz, with the samples stacked along a first axis (--inputs, or the field `inputs`)."


def quantize_source(
    source: Source, arrays: Mapping[str, Array] | None, options: Options, recorder: Recorder
) -> tuple[Source, dict[str, Array]]:
    """Returns the quantized model, which is the source from here on, and the first sample."""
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
        results = [[one.references[0].run(sample) for sample in samples[:_LOSS_SAMPLES]] for one in (source, quantized)]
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
    return quantized, samples[0]


def _shape_of_one(declared: DeclaredInput, array: Array, options: Options) -> tuple[int, ...]:
    """Samples are stacked on an axis of their own, or joined along the batch axis."""
    if declared.dims is not None and array.ndim == len(declared.dims) + 1:
        return tuple(array.shape[1:])
    if not declared.dims or not array.ndim:
        return tuple(array.shape)
    batch = options.input_shapes.get(declared.name, declared.dims)[0]
    return (batch if isinstance(batch, int) else options.dims.get(batch or "", 1), *array.shape[1:])


def _split(source: Source, arrays: Mapping[str, Array], options: Options) -> list[dict[str, Array]]:
    given = [declared for declared in source.inputs if declared.name in arrays]
    shapes = {declared.name: _shape_of_one(declared, np.asarray(arrays[declared.name]), options) for declared in given}
    types, _ = bind_inputs(source.inputs, options, shapes)
    counts = {np.size(arrays[name]) / max(types[name].static_size, 1) for name in shapes} or {1.0}
    if len(counts) > 1 or (count := counts.pop()) % 1 or count == 0:
        raise ConversionError(
            error(Code.INVALID_INPUTS, "The inputs do not hold the same whole number of samples.", _HOW)
        )
    stacks = {name: np.reshape(arrays[name], (int(count), *shape)) for name, shape in shapes.items()}
    samples = [matched_to(types, {**arrays, **{name: x[i] for name, x in stacks.items()}}) for i in range(int(count))]

    graph, refusals = source.import_graph(types)
    if graph is None or refusals:
        raise ConversionError(*refusals)
    if is_quantized(graph):
        raise ConversionError(
            error(Code.INVALID_OPTION, "The model is quantized already.", 'Drop the option "quantize".')
        )
    return samples
