"""Imports Fourier transforms as products with constant matrices. A complex number is a last axis of length 2."""

import math

import numpy as np

from converters.formats.onnx.tensors import dtype_of
from converters.importers.onnx.registry import onnx_op
from converters.importers.operands import axis_in, known_number
from converters.ir import TensorType, Value, constant, ops
from converters.ir.builder import check_constant_size
from converters.ir.symbols import (
    guard_at_least,
    guard_min,
    product_of,
    static,
)
from converters.ir.types import F64, require


def _transformed(x: Value, length: int, inverse: bool, onesided: bool) -> Value:
    """Transforms the axis before the last, which is cropped or padded with zeros to `length`."""
    require(length > 0 and x.shape[-1] in (1, 2), "it needs a positive length, and a last axis of 1 or 2")
    half, is_real = length // 2 + 1, inverse and onesided
    given, made = (
        static(guard_min(x.shape[-2], half if is_real else length)),
        half if onesided and not inverse else length,
    )
    check_constant_size(TensorType(F64, (given, 2, made, 2)))
    angles = np.outer(np.arange(given), np.arange(made)) % length * (2 * math.pi / length)
    waves = np.exp(1j * angles) / length if inverse else np.exp(-1j * angles)
    if is_real:  # Each frequency stands for its mirror image too, unless it is its own.
        waves *= np.where(2 * np.arange(given) % length == 0, 1, 2)[:, None]
    by_part = np.stack([waves, 1j * waves][: x.shape[-1]], 1)
    matrix = np.stack([by_part.real, by_part.imag][: 1 if is_real else 2], -1)

    def product(x: Value) -> Value:
        rows = x[..., :given, :].reshape((product_of(x.shape[:-2]), given * x.shape[-1]))
        result = ops.matmul(rows, constant(matrix.reshape(rows.shape[1], -1), x.dtype))
        return result.reshape((*x.shape[:-2], *matrix.shape[2:]))

    return ops.in_float32(product, x)


@onnx_op("DFT")
def dft_by_attribute(
    x: Value, length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    require((axis := axis_in(axis, x.rank)) < x.rank - 1, "the last axis holds the real and imaginary parts")
    usual = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    size = static(usual) if length is None else int(known_number(length, "dft_length"))
    return ops.move_axis(_transformed(ops.move_axis(x, axis, -2), size, bool(inverse), bool(onesided)), -2, axis)


@onnx_op("DFT", since=20)
def dft(
    x: Value, length: Value | None = None, axis: Value | None = None, *, inverse: int = 0, onesided: int = 0
) -> Value:
    return dft_by_attribute(
        x, length, axis=-2 if axis is None else int(known_number(axis, "axis")), inverse=inverse, onesided=onesided
    )


@onnx_op("STFT")
def stft(
    signal: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int = 1
) -> Value:
    signal = signal.reshape((*signal.shape, 1)) if signal.rank == 2 else signal  # PyTorch exports rank 2.
    usual = signal.shape[1] if window is None else window.size
    size, hop = (
        static(usual) if length is None else int(known_number(length, "frame_length")),
        int(known_number(step, "frame_step")),
    )
    require(
        hop > 0 and size > 0 and guard_at_least(signal.shape[1], size), "the step or the frame's length is out of range"
    )
    shape = ((signal.shape[1] - size) // hop + 1, size)
    frames = ops.gather(signal, ops.iota(shape, 0) * hop + ops.iota(shape, 1), axis=1)
    return _transformed(frames if window is None else frames * window.reshape((size, 1)), size, False, bool(onesided))


@onnx_op("MelWeightMatrix")
def mel_weight_matrix(
    bands: Value, dft_length: Value, sample_rate: Value, lowest: Value, highest: Value, *, output_datatype: int = 1
) -> Value:
    """Builds triangular filters between bins that are evenly spaced on the mel scale."""
    count, length = int(known_number(bands, "num_mel_bins")), int(known_number(dft_length, "dft_length"))
    low, high = (ops.log(1 + hertz.astype(F64).reshape(()) / 700) for hertz in (lowest, highest))
    hertz = 700 * (ops.exp(low + ops.iota((count + 2,), 0, F64) * (high - low) / (count + 2)) - 1)
    corners = ops.floor((length + 1) * hertz / sample_rate.astype(F64).reshape(()))
    left, peak, right, bins = corners[:-2], corners[1:-1], corners[2:], ops.iota((length // 2 + 1, 1), 0, F64)
    slope = ops.select(
        bins < peak, (bins - left) / ops.maximum(peak - left, 1), (right - bins) / ops.maximum(right - peak, 1)
    )
    return ops.select(ops.equal(bins, peak), 1, ops.relu(slope)).astype(dtype_of(output_datatype))
