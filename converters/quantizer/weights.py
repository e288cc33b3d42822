"""Rounds constants to integers."""

from dataclasses import dataclass

import numpy as np

from converters.ir import Array, DType, Value, constant, ops
from converters.ir.types import F32, F64, I8, I32, highest

_SMALLEST_SCALE = 1e-20
_FAINTEST = 2.0**-12  # The least scale, relative to the largest channel's. A finer one only makes the bias overflow.


@dataclass(frozen=True)
class Rounded:
    """A symmetrically quantized constant."""

    stored: Array
    scale: Array  # Broadcasts.

    @classmethod
    def of(cls, real: Array, axis: int | None, dtype: DType = I8, least: Array | float = 0) -> "Rounded":
        """Quantizes per channel along `axis`, or per tensor if that is None, with scales of at least `least`."""
        others = tuple(other for other in range(real.ndim) if other != axis)
        peak = np.maximum(real.max(others, keepdims=True), -real.min(others, keepdims=True))
        peak = np.maximum(peak, peak.max() * _FAINTEST)
        scale = np.maximum(peak / highest(dtype), np.maximum(least, _SMALLEST_SCALE), dtype=F32)
        return cls(np.rint(real / scale).astype(dtype), scale)

    def dequantized(self) -> Value:
        zero = np.zeros(self.scale.shape, self.stored.dtype)
        return ops.dequantize(constant(self.stored), constant(self.scale), constant(zero))


def mean_result(product: Value, weights: Array, channel_means: Array) -> Array:
    """Returns the mean of each output channel, with these weights and no bias. Padding is ignored."""
    means = channel_means.reshape(-1).astype(F32)
    if product.prim is ops.matmul:
        return np.asarray((means @ weights).reshape(-1, weights.shape[-1]).mean(0))
    groups, window = product.attrs["groups"], product.attrs["window"]
    by_input = weights.sum(tuple(range(1, weights.ndim - 1))).reshape(groups, len(weights) // groups, -1)
    total = np.einsum("goi,gi->go", by_input, means.reshape(groups, -1)).reshape(-1)
    return np.asarray(total / np.prod(window.strides) if product.prim is ops.conv_transpose else total)


def bias_in_sums(bias: Array, unit: Array) -> Value:
    """Quantizes a bias to int32 at the accumulator's scale, as runtimes expect. It stays float if it doesn't fit."""
    with np.errstate(all="ignore"):
        whole = np.rint(bias.astype(F64) / unit)
    if not (np.abs(whole) < 2**30).all():
        return constant(bias, F32)
    return Rounded(whole.astype(I32), unit).dequantized()
