"""Makes random numbers by hashing the seed, the operator and the element's index, so every target draws the same.

The hash is lowbias32, from Chris Wellons's Hash Prospector. `reference_noise` computes the same in NumPy.
"""

import math
from typing import TypeVar

import numpy as np

from converters.importers.run_time import next_draw
from converters.ir import Array, Shape, Value, ops
from converters.ir.types import F32, F64, I32, U32

Words = TypeVar("Words", Value, Array)

_FRACTION_BITS = 23


def _hashed(x: Words) -> Words:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    mixed: Words = x ^ (x >> 16)
    return mixed


def _fraction_bits(seed: Words, stream: int, places: Words) -> Words:
    key = _hashed(_hashed(seed) ^ (stream + 1))
    return _hashed(_hashed(places) ^ key) >> (32 - _FRACTION_BITS)


def noise(shape: Shape, is_normal: bool) -> Value:
    """Draws float32 noise: standard normal, or uniform strictly between 0 and 1."""
    seed, number = next_draw(shape, is_normal)
    places = ops.flat_index([ops.iota(shape or (1,), axis) for axis in range(len(shape) or 1)], shape or (1,))

    def uniform(stream: int) -> Value:
        bits = _fraction_bits(ops.bitcast(seed, dtype=U32), stream, ops.bitcast(places, dtype=U32))
        return (ops.bitcast(bits, dtype=I32).astype(F32).reshape(shape) + 0.5) * 2.0**-_FRACTION_BITS

    if not is_normal:
        return uniform(2 * number)
    return ops.sqrt(-2 * ops.log(uniform(2 * number))) * ops.cos(2 * math.pi * uniform(2 * number + 1))


def reference_noise(seed: Array, number: int, count: int, is_normal: bool) -> Array:
    """Computes the first `count` elements of a draw in NumPy."""
    first, second = (
        (_fraction_bits(seed.view(U32), stream, np.arange(count, dtype=U32)).astype(F64) + 0.5) * 2.0**-_FRACTION_BITS
        for stream in (2 * number, 2 * number + 1)
    )
    return np.asarray(np.sqrt(-2 * np.log(first)) * np.cos(2 * math.pi * second) if is_normal else first, F32)
