"""Imports TfIdfVectorizer, which counts n-grams of token ids."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from converters.importers.onnx.registry import onnx_op
from converters.importers.operands import one_of
from converters.ir import Value, constant, ops
from converters.ir.symbols import (
    guard_min,
)
from converters.ir.types import F32, I32


@onnx_op("TfIdfVectorizer")
def tf_idf(
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int],
    weights: Sequence[float] = (),
) -> Value:
    one_of("mode", mode, "TF", "IDF", "TFIDF")
    rows, totals = x.reshape((-1, x.shape[-1], 1)), []
    for size, pool in enumerate(np.split(np.asarray(pool_int64s), ngram_counts[1:]), 1):
        grams = pool.reshape(-1, size)
        totals.append(ops.full((rows.shape[0], 1, len(grams)), 0, F32))
        widest = guard_min(max_skip_count + 1, (x.shape[-1] - 1) // (size - 1)) if size > 1 else 1
        for gap in range(1, widest + 1) if min_gram_length <= size <= max_gram_length else ():
            starts = x.shape[-1] - gap * (size - 1)
            hits = (ops.equal(rows[:, n * gap : n * gap + starts], constant(grams[:, n], x.dtype)) for n in range(size))
            totals[-1] += ops.sum_(reduce(ops.and_, hits).astype(F32), [1])
    by_gram = ops.concat(*totals, axis=2).reshape((rows.shape[0], -1)).transpose((1, 0))
    empty = ops.full((max(ngram_indexes) + 1, rows.shape[0]), 0, F32)
    counts = ops.scatter(empty, constant(ngram_indexes, I32), by_gram, kind="sum").transpose((1, 0))
    counts = ops.minimum(counts, 1) if mode == "IDF" else counts
    return (counts * constant(weights, F32) if weights and mode != "TF" else counts).reshape((*x.shape[:-1], -1))
