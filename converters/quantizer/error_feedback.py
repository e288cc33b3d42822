"""Rounds weights one input at a time, and lets the weights that are still to come make up for each error.

This is GPTQ (Frantar et al., 2022). It minimizes the error of the layer's outputs, e·H·eᵀ for a row's errors e, where
H holds the second moments of the inputs.
"""

import numpy as np

from converters.engines.onnx.observing import Moments
from converters.ir import Array
from converters.ir.types import F32

_COLUMNS_AT_A_TIME = 64
_LEAST_DAMPING = 0.01


def _damped(moments: Array, rows: int) -> Array:
    """Adds to the diagonal. Few rows show correlations that are only chance, so they get more."""
    moments = moments / (moments.max() + 1e-30)
    diagonal = np.diagonal(moments, axis1=1, axis2=2)
    share = _LEAST_DAMPING + moments.shape[-1] / rows / 4
    added = _LEAST_DAMPING * np.median(diagonal, 1, keepdims=True) + diagonal * share + 1e-12
    return np.asarray(moments + added[:, None] * np.eye(moments.shape[-1], dtype=F32), F32)


def inverses_of(scales: Array) -> Array:
    return np.asarray(np.divide(1, scales, where=np.abs(scales) > 1e-38, out=np.zeros(scales.shape, F32)))


def _rounded_part(real: Array, scales: Array, limits: tuple[int, int], moments: Array) -> Array:
    """Rounds [groups, depth, outputs]. The input with the most power is the last here, and is rounded first."""
    factor = np.linalg.cholesky(moments)
    shares = factor / np.diagonal(factor, axis1=1, axis2=2)[:, None]  # [j, k]: how much of j's error k takes on.
    stored, errors, inverses = np.empty_like(real), np.zeros_like(real), inverses_of(scales)
    for end in range(real.shape[1], 0, -_COLUMNS_AT_A_TIME):
        start = max(end - _COLUMNS_AT_A_TIME, 0)
        wanted = real[:, start:end] + shares[:, end:, start:end].swapaxes(1, 2) @ errors[:, end:]
        for k in reversed(range(start, end)):
            own = wanted[:, k - start] + (shares[:, None, k + 1 : end, k] @ errors[:, k + 1 : end])[:, 0]
            stored[:, k] = np.minimum(np.maximum(np.rint(own * inverses[:, k]), limits[0]), limits[1])
            errors[:, k] = real[:, k] - stored[:, k] * scales[:, k]
    return stored


def rounded_with_feedback(weights: Array, scales: Array, limits: tuple[int, int], moments: Moments) -> Array:
    """Returns the integers, as floats, for weights [groups, outputs, depth]. `scales` broadcasts to them."""
    stored, scales, start = np.empty(weights.shape, F32), np.broadcast_to(scales, weights.shape), 0
    if not (moments.rows and all(np.isfinite(part).all() for part in moments.parts)):
        return np.asarray(np.clip(np.rint(weights * inverses_of(scales)), *limits))
    for part in moments.parts:
        order = np.argsort(np.diagonal(part, axis1=1, axis2=2).sum(0), kind="stable")
        columns, damped = start + order, _damped(part[:, order[:, None], order], moments.rows)
        real, steps = (np.ascontiguousarray(x[..., columns].swapaxes(1, 2), F32) for x in (weights, scales))
        stored[..., columns] = _rounded_part(real, steps, limits, damped).swapaxes(1, 2)
        start += len(order)
    return stored
