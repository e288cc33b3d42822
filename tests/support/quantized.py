"""Quantized models: small ones by hand, and whole ones by ONNX Runtime's quantizer."""

import logging

import numpy as np
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static
from onnxruntime.quantization.shape_inference import quant_pre_process

from tests.support.checks import convert_and_run, onnx_runtime
from tests.support.models import floats
from tests.support.vela import U55, U85

FORMS = {
    "qdq-uint8": (QuantFormat.QDQ, QuantType.QUInt8, False),
    "qdq-int8": (QuantFormat.QDQ, QuantType.QInt8, True),
    "qoperator": (QuantFormat.QOperator, QuantType.QUInt8, True),
}


class Reader(CalibrationDataReader):
    def __init__(self, shape):
        self.samples = iter({"image": floats(*shape, seed=seed)} for seed in range(4))

    def get_next(self):
        return next(self.samples, None)


def quantized_copy(model, shape, form, prepare=True):
    path = model.with_name(f"{model.stem}-{form}-{prepare}.onnx")
    if not path.exists():
        quant_format, activations, per_channel = FORMS[form]
        logging.disable(logging.WARNING)
        if prepare:
            quant_pre_process(model, path, skip_symbolic_shape=True)
        quantize_static(
            path if prepare else model,
            path,
            Reader(shape),
            quant_format,
            per_channel=per_channel,
            activation_type=activations,
        )
        logging.disable(logging.NOTSET)
    return path


def grid(scale, zero, dtype="int8"):
    return np.float32(scale), np.asarray(zero, dtype)


def every(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def real(net, stored, scale, zero, **attributes):
    """A run-time input of integers, dequantized."""
    return net.DequantizeLinear(net.feed(stored), *grid(scale, zero, stored.dtype), **attributes)


def assert_within(steps, net, outputs, target, route=None, **options):
    """Checks one output, or a list of them, against ONNX Runtime, and that every quantized op took such a route."""
    if target in (U55, U85):
        target, options = "tosa", {**options, "accelerator": target}
    model = net.model(*(outputs if isinstance(outputs, list) else [outputs]))
    expected = onnx_runtime(model, net.feeds)
    is_flat = any(np.unique(want).size == 1 for want in expected.values())
    report, actual = convert_and_run(model, net.feeds, target, may_show_little=is_flat, **options)
    for (name, want), got in zip(expected.items(), actual.values(), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        assert np.abs(got.astype(int) - want).max() <= steps, name
    if route:
        assert report.quantized_ops and [op for op in report.quantized_ops if op.route not in route.split()] == []
    return report
