"""The figures by which people judge how close two results are."""

import re

import numpy as np

from converters.ir import Array, Value, ops
from converters.ir.types import F64, is_float


def rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values)))) if values.size else 0.0


def largest(values: Array) -> float | None:
    return float(values.max(initial=0)) if np.isfinite(values).all() else None


def differences(actual: Array, expected: Array) -> Array:
    """Returns actual − expected. Equal infinities, and NaN on both sides, differ by 0."""
    with np.errstate(all="ignore"):
        same = (actual == expected) | ((actual != actual) & (expected != expected))
        return np.where(same, 0, actual.astype(F64) - expected.astype(F64))


def snr_db(signal: Array, errors: Array) -> float | None:
    with np.errstate(all="ignore"):
        ratio = 20 * np.log10(np.divide(rms(signal[np.isfinite(signal)]), rms(errors)))
    return round(float(ratio), 2) if np.isfinite(ratio) else None


def cosine(actual: Array, expected: Array) -> float | None:
    finite = np.isfinite(expected)
    a, b = actual[finite].astype(F64), expected[finite].astype(F64)
    with np.errstate(all="ignore"):
        similarity = (a * b).sum() / np.sqrt((a * a).sum()) / np.sqrt((b * b).sum())
    return round(float(similarity), 8) if np.isfinite(similarity) else None


def class_axis(name: str, output: Value) -> int | None:
    """Guesses the class axis of a softmax, of a batch of vectors, or of an output whose name suggests scores."""
    shape, last = output.static_shape, output
    while last.prim in (ops.convert, ops.dequantize, ops.quantize):
        last = last.operands[0]
    if last.prim is ops.softmax and len(last.attrs["axes"]) == 1:
        axis: int = last.attrs["axes"][0]
    elif not is_float(last.dtype) or not shape or re.search("embed|hidden|feature|pool|box", name, re.IGNORECASE):
        return None
    elif len(shape) == 2 or shape[2:] == (1, 1):
        axis = 1
    elif re.search("logit|prob|class|score", name, re.IGNORECASE):
        axis = 1 if len(shape) == 4 else len(shape) - 1
    else:
        return None
    return axis if shape[axis] > 1 and output.size else None


def top1_agreement(actual: Array, expected: Array, axis: int) -> float:
    """Returns the share of rows with the same top class. If classes tie in the source's result, any of them counts."""
    chosen = np.take_along_axis(expected, actual.argmax(axis, keepdims=True), axis)
    return float(np.mean(~(chosen < expected.max(axis, keepdims=True))))
