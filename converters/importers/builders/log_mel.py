"""Builds Whisper's log-mel front end."""

import math

import numpy as np

from converters.engines.log_mel import DECADES, LEAST_POWER, LogMel
from converters.ir import Array, Value, constant, ops
from converters.ir.types import F32, ceil_divide, rounded_up

_ALIGNMENT = 32  # Of a projection's depth, so that every target's kernel takes it.


def _projected(rows: Value, matrix: Array) -> Value:
    """Multiplies by a matrix as a projection, which the quantizer leaves in floats."""
    missing = rows.static_shape[1] - matrix.shape[1]
    return ops.projection(rows, [constant(np.pad(matrix, [(0, 0), (0, missing)]), F32)], None)


def _frames(audio: Value, mel: LogMel) -> Value:
    """Cuts reflected audio into overlapping rows, each of which runs on beyond its frame up to the alignment."""
    half, depth = mel.frame // 2, rounded_up(mel.frame, _ALIGNMENT)
    before, after = (ops.reverse(x, axes=[0]) for x in (audio[1 : half + 1], audio[-half - 1 : -1]))
    count, padded = ceil_divide(depth, mel.hop), ops.concat(before, audio, after, axis=0)
    hops = ops.pad_or_crop(padded, [(0, (mel.frames + count - 1) * mel.hop - padded.static_size)], 0)
    hops = hops.reshape((-1, mel.hop))
    return ops.concat(*(hops[n : n + mel.frames, : depth - n * mel.hop] for n in range(count)), axis=1)


def log_mel(audio: Value, mel: LogMel) -> Value:
    """Turns [1, samples] into [1, bands, frames]."""
    bins = rounded_up(mel.frame // 2 + 1, _ALIGNMENT)
    waves = np.fft.rfft(np.diag(mel.window)).T
    waves = np.pad(waves, [(0, bins - len(waves)), (0, 0)])
    parts = _projected(_frames(audio.reshape((-1,)), mel), np.concatenate([waves.real, waves.imag]))
    real, imaginary = parts[:, :bins], parts[:, bins:]
    powers = _projected(real * real + imaginary * imaginary, mel.filters)
    logs = ops.log(ops.maximum(powers, LEAST_POWER)) * (1 / math.log(10))
    loudest = ops.max_(ops.max_(logs, [1]), [0])
    return (ops.maximum(logs, loudest - DECADES) * 0.25 + 1).transpose((1, 0)).reshape((1, mel.bands, mel.frames))
