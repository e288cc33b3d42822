"""Quantized models: small ones by hand, and whole ones by ONNX Runtime's quantizer."""

import logging

import numpy as np
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static
from onnxruntime.quantization.shape_inference import quant_pre_process

from tests.support.checks import convert_and_run, onnx_runtime
from tests.support.models import floats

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


def assert_within(steps, net, output, target, route=None, **options):
    model = net.model(output)
    (want,) = onnx_runtime(model, net.feeds).values()
    report, actual = convert_and_run(model, net.feeds, target, may_show_little=np.unique(want).size == 1, **options)
    (got,) = actual.values()
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert np.abs(got.astype(int) - want).max() <= steps
    if route:
        assert report.quantized_ops and {entry.route for entry in report.quantized_ops} <= set(route.split()), (
            report.quantized_ops
        )
    return report
