"""ONNX Runtime's static quantizer, for int8 models as other people make them."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx

from converters.engines.isolation import engine_process
from converters.formats.onnx.file import OnnxFile
from converters.ir import Array

_PER_AXIS_OPSET = 13


class _Samples:
    def __init__(self, samples: Sequence[Mapping[str, Array]]) -> None:
        self._remaining: Iterator[Mapping[str, Array]] = iter(samples)

    def get_next(self) -> Mapping[str, Array] | None:
        return next(self._remaining, None)


def quantize_int8(source: OnnxFile, destination: Path, samples: Sequence[Mapping[str, Array]]) -> None:
    """Writes a QDQ model, with min-max int8 activations and symmetric per-channel int8 weights."""
    engine_process(_quantize, source, destination, samples)


def _quantize(source: OnnxFile, destination: Path, samples: Sequence[Mapping[str, Array]]) -> None:
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static
    from onnxruntime.quantization.shape_inference import quant_pre_process

    logging.disable(logging.WARNING)
    model = source.load(weights=True)
    if next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")) < _PER_AXIS_OPSET:
        model = onnx.version_converter.convert_version(model, _PER_AXIS_OPSET)
    # Old files list their weights as inputs, which the quantizer would take for activations.
    inputs = [info for info in model.graph.input if info.name in samples[0]]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 7)
    with tempfile.TemporaryDirectory() as folder:
        upgraded, prepared = Path(folder, "upgraded.onnx"), Path(folder, "prepared.onnx")
        onnx.save(model, upgraded)
        quant_pre_process(upgraded, prepared, skip_symbolic_shape=True)  # Folds batch norms.
        types = {"activation_type": QuantType.QInt8, "weight_type": QuantType.QInt8}
        quantize_static(prepared, destination, _Samples(samples), QuantFormat.QDQ, per_channel=True, **types)
