"""Rounds constants to integers."""

from dataclasses import dataclass

import numpy as np

from converters.ir import Array, DType, Value, constant, ops
from converters.ir.types import F32, F64, I8, I32, highest

_SMALLEST_SCALE = 1e-20
_FAINTEST = 2.0**-12  # Of the strongest channel. A finer scale shows in no result, and makes its bias overflow.


@dataclass(frozen=True)
class Rounded:
    """Symmetric."""

    stored: Array
    scale: Array  # Broadcasts.

    @classmethod
    def of(cls, real: Array, axis: int | None, dtype: DType = I8) -> "Rounded":
        """With a scale for each place along `axis`, or with one."""
        others = tuple(other for other in range(real.ndim) if other != axis)
        peak = np.maximum(real.max(others, keepdims=True), -real.min(others, keepdims=True))
        peak = np.maximum(peak, peak.max() * _FAINTEST)
        scale = np.maximum(peak / highest(dtype), _SMALLEST_SCALE).astype(F32)
        return cls(np.rint(real / scale).astype(dtype), scale)

    def dequantized(self) -> Value:
        zero = np.zeros(self.scale.shape, self.stored.dtype)
        return ops.dequantize(constant(self.stored), constant(self.scale), constant(zero))


def mean_result(product: Value, weights: Array, channel_means: Array) -> Array:
    """Of each output channel, with these weights and no bias. Padding is left out of account."""
    means = channel_means.reshape(-1).astype(F32)
    if product.prim is ops.matmul:
        return np.asarray((means @ weights).reshape(-1, weights.shape[-1]).mean(0))
    groups, window = product.attrs["groups"], product.attrs["window"]
    by_input = weights.sum(tuple(range(1, weights.ndim - 1))).reshape(groups, len(weights) // groups, -1)
    total = np.einsum("goi,gi->go", by_input, means.reshape(groups, -1)).reshape(-1)
    return np.asarray(total / np.prod(window.strides) if product.prim is ops.conv_transpose else total)


def bias_in_sums(bias: Array, unit: Array) -> Value:
    """In int32 at the scale of the layer's sums, as runtimes expect it. In float if that can't hold it."""
    with np.errstate(all="ignore"):
        whole = np.rint(bias.astype(F64) / unit)
    if not (np.abs(whole) < 2**30).all():
        return constant(bias, F32)
    return Rounded(whole.astype(I32), unit).dequantized()
