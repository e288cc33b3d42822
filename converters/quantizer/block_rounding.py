"""Rounds a matrix to 4 or 8 bits, with a scale for each block of its rows."""

import numpy as np

from converters.engines.onnx.observing import Moments
from converters.ir import Array, ops
from converters.ir.types import F32, U8, ceil_divide
from converters.quantizer.error_feedback import inverses_of, rounded_with_feedback

BLOCK = 32
# The integers to try for a block's largest weight, by bit width. Beyond 8 it is clipped.
_REACHES = {4: (8, 7, 9), 8: (128,)}
_FINER_REACHES = (8, 7.5, 8.5, 7, 9)  # For 4 bits, where the inputs tell which weights matter.
_SCALE_BITS = 11  # Those of a float16.
_WEIGHTS_AT_A_TIME = 1 << 17


def _best_scales(blocks: Array, bits: int, powers: Array | None) -> Array:
    """Returns each block's scale, given the power of the input that meets each weight.

    The largest weight goes to the negative side, which has one more step. Each try's scale is then fitted by least
    squares, and the try with the least error is kept.
    """
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1)
    shares = np.divide(blocks, peaks, out=np.zeros_like(blocks), where=peaks != 0)
    best_scales, best_fit, zero = np.zeros_like(peaks), np.zeros_like(peaks), 2 ** (bits - 1)
    for reach in _REACHES[bits] if powers is None or bits == 8 else _FINER_REACHES:
        steps = np.clip(np.rint(shares * -reach), -zero, zero - 1)
        weighted = steps if powers is None else steps * powers
        overlap = np.einsum("...k,...k", weighted, shares)[..., None]
        scales = overlap / np.maximum(np.einsum("...k,...k", weighted, steps)[..., None], 1e-30)
        best_scales = np.where(scales * overlap > best_fit, scales, best_scales)
        best_fit = np.maximum(scales * overlap, best_fit)
    return _in_sixteen_bits((best_scales * peaks)[..., 0])


def _in_sixteen_bits(scales: Array) -> Array:
    """Rounds a row's scales away from zero, to multiples of one power of two. Targets store such scales in 16 bits.

    A row whose scales differ too much for that keeps them as they are.
    """
    sizes = np.abs(scales)
    unit = np.ldexp(F32.type(1), np.frexp(sizes.max(-1, keepdims=True))[1] - 15)
    own = np.maximum(np.ldexp(F32.type(1), np.frexp(sizes)[1] - _SCALE_BITS), unit)
    fits = ((sizes >= 16 * unit) | (sizes == 0)).all(-1, keepdims=True) & (unit > 1e-30)
    with np.errstate(all="ignore"):
        rounded = np.minimum(np.ceil(sizes / own) * own, (2**15 - 2 ** (15 - _SCALE_BITS)) * unit)
    return np.asarray(np.where(fits, np.copysign(rounded, scales), scales))


def _powers(moments: Moments | None) -> Array | None:
    """Returns each input's power, relative to the mean, and never quite 0."""
    if moments is None or not moments.rows:
        return None
    powers = np.concatenate([np.diagonal(part[0]) for part in moments.parts])
    if not 0 < (mean := powers.mean()) < np.inf:
        return None
    return np.asarray(np.pad(powers / mean + 0.01, (0, -len(powers) % BLOCK)).reshape(-1, BLOCK))


def in_blocks(matrix: Array, bits: int, moments: Moments | None = None) -> tuple[Array, Array]:
    """Quantizes a finite [outputs, depth] matrix to the packed bytes and the scales that MatMulNBits takes."""
    (outputs, depth), zero, powers = matrix.shape, 2 ** (bits - 1), _powers(moments)
    blocks, rows = ceil_divide(depth, BLOCK), max(_WEIGHTS_AT_A_TIME // depth, 1)
    packed, scales = np.empty((outputs, blocks, BLOCK * bits // 8), U8), np.empty((outputs, blocks), matrix.dtype)

    def padded(rows: Array) -> Array:
        return np.pad(np.ascontiguousarray(rows, F32), [(0, 0), (0, -depth % BLOCK)]).reshape(-1, blocks, BLOCK)

    for part in (slice(start, start + rows) for start in range(0, outputs, rows)):
        scales[part] = _best_scales(whole := padded(matrix[part]), bits, powers)
        if moments is None:
            steps = np.clip(np.rint(whole * inverses_of(scales[part].astype(F32))[..., None]), -zero, zero - 1)
            packed[part] = ops.pack_fields((steps + zero).astype(U8), bits)
    if moments is not None:
        each = np.repeat(scales.astype(F32), BLOCK, axis=1)[None, :, :depth]
        steps = padded(rounded_with_feedback(matrix[None], each, (-zero, zero - 1), moments)[0])
        packed[:] = ops.pack_fields((steps + zero).astype(U8), bits)
    return packed, scales
