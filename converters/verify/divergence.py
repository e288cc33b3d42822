"""Measures how far a language model's predictions are from the float model's, as a KL divergence."""

from collections.abc import Sequence

import numpy as np

from converters.ir import Array
from converters.ir.types import F32
from converters.report import Divergence


def log_softmax(logits: Array) -> Array:
    with np.errstate(all="ignore"):
        shifted = logits - logits.max(-1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)), F32)


def kl_divergence(expected: Array, actual: Array) -> float:
    """Takes the log-probabilities of one prediction."""
    with np.errstate(all="ignore"):
        return float(np.exp(expected) @ np.where(expected > -100, expected - actual, 0))


def divergence_of(rows: Sequence[tuple[Array, Array, Array]]) -> Divergence | None:
    """Takes, for each compared call, the logits of the float model, of the reference and of the artifact."""
    predictions = [[log_softmax(logits) for logits in row] for row in rows]
    means = [np.mean([kl_divergence(row[0], row[side]) for row in predictions] or [np.nan]) for side in (1, 2)]
    if not np.isfinite(means).all():
        return None
    weights, artifact = (round(max(float(mean), 0), 6) for mean in means)
    return Divergence(artifact=artifact, weights_alone=weights, tokens=len(rows))
