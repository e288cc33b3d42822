"""Rounds a matrix to 4 or 8 bits, with a scale for each block of its rows."""

import numpy as np

from converters.ir import Array, ops
from converters.ir.types import F32, U8, ceil_divide

BLOCK = 32
# The integers to try for a block's largest weight, by bit width. At 9 it is clipped.
_REACHES = {4: (8, 7, 9), 8: (128,)}
_WEIGHTS_AT_A_TIME = 1 << 17


def _rounded(blocks: Array, bits: int) -> tuple[Array, Array]:
    """Quantizes blocks, and returns their fields and scales.

    The largest weight goes to the negative side, which has one more step. Each try's scale is then fitted by least
    squares, and the try with the least error is kept.
    """
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1)
    shares = np.divide(blocks, peaks, out=np.zeros_like(blocks), where=peaks != 0)
    best_steps, best_scales, best_fit = np.zeros_like(blocks), np.zeros_like(peaks), np.zeros_like(peaks)
    zero = 2 ** (bits - 1)
    for reach in _REACHES[bits]:
        steps = np.clip(np.rint(shares * -reach), -zero, zero - 1)
        overlap = np.einsum("...k,...k", steps, shares)[..., None]
        scales = overlap / np.maximum(np.einsum("...k,...k", steps, steps)[..., None], 1)
        is_better = scales * overlap > best_fit
        np.copyto(best_steps, steps, where=is_better)
        best_scales, best_fit = np.where(is_better, scales, best_scales), np.maximum(scales * overlap, best_fit)
    return (best_steps + zero).astype(U8), (best_scales * peaks)[..., 0]


def in_blocks(matrix: Array, bits: int) -> tuple[Array, Array]:
    """Quantizes a finite [outputs, depth] matrix to the packed bytes and the scales that MatMulNBits takes."""
    outputs, depth = matrix.shape
    blocks, rows = ceil_divide(depth, BLOCK), max(_WEIGHTS_AT_A_TIME // depth, 1)
    packed, scales = np.empty((outputs, blocks, BLOCK * bits // 8), U8), np.empty((outputs, blocks), matrix.dtype)
    for part in (slice(start, start + rows) for start in range(0, outputs, rows)):
        whole = np.pad(np.ascontiguousarray(matrix[part], F32), [(0, 0), (0, -depth % BLOCK)])
        fields, scales[part] = _rounded(whole.reshape(-1, blocks, BLOCK), bits)
        packed[part] = ops.pack_fields(fields, bits)
    return packed, scales
