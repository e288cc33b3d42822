"""Plans the matmuls and embeddings with block-quantized weights. c/projection.h describes the layout."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from converters.ir import Array, Value, constant, ops
from converters.ir.types import F32, I32, ceil_divide, compact
from converters.passes import decline_unless
from converters.targets.hexagon.kernels.record import VECTOR, Plan, defined_in

LANES = defined_in("portable.h", "LANES")
_ROWS_AT_A_TIME = defined_in("projection.h", "PROJECTED_ROWS")
_OWN_ZEROS = _NO_NORM = -1
_WORD = 4

Tiler = Callable[[tuple[Value, ...]], Mapping[str, Value]]


def float_bits(number: float) -> int:
    return int(np.float32(number).view(I32))


def _by_tile(rows: Array) -> Array:
    """Rearranges [outputs, n, …] to [tiles, n, 32, …]. The result is a view, unless the last tile needs padding."""
    if missing := -len(rows) % LANES:
        rows = np.pad(rows, [(0, missing), *[(0, 0)] * (rows.ndim - 1)])
    return rows.reshape(-1, LANES, *rows.shape[1:]).swapaxes(1, 2)


def _common_zero(zeros: Value) -> int | None:
    distinct = compact(zeros.array)
    return int(distinct.flat[0]) if (distinct == distinct.flat[0]).all() else None


def tiles_of(matrix: Sequence[Value]) -> Mapping[str, Value]:
    packed, scales, zeros = (x.array for x in matrix)
    largest = np.maximum(scales.max(axis=1), -scales.min(axis=1)).astype(F32)
    decline_unless((largest < 2.0**90).all(), "a scale is not finite, or is huge")
    exponents = np.frexp(largest)[1]
    mantissas = np.ldexp(scales, 31 - exponents[:, None], dtype=F32)
    mantissas = np.rint(mantissas, out=mantissas).astype(I32)
    if mantissas.shape[1] > 1 and not (mantissas & 0xFFFF).any():
        mantissas = np.pad((mantissas >> 16).astype(np.int16), [(0, 0), (0, mantissas.shape[1] % 2)])
        mantissas = np.ascontiguousarray(mantissas).view(I32)
    if _common_zero(matrix[2]) is None:
        zeros = np.pad(zeros, [(0, 0), (0, -zeros.shape[1] % _WORD)])
    else:
        zeros = np.zeros((1, _WORD), zeros.dtype)  # The common zero point is passed as a field instead.
    return {
        "weights": constant(_by_tile(np.ascontiguousarray(packed).reshape(len(packed), -1).view(I32))),
        "mantissas": constant(_by_tile(mantissas)),
        "zeros": constant(_by_tile(zeros.reshape(len(zeros), -1, _WORD))),
        "powers": constant(np.pad(np.ldexp(F32.type(1), exponents), (0, -len(packed) % LANES))),
    }


def _fields(op: Value, tiler: Tiler) -> dict[str, int]:
    matrix, bits = ops.matrix_of(op), op.attrs["bits"]
    (outputs, depth), zero = ops.matrix_shape(matrix, bits), _common_zero(matrix[2])
    return {
        "rows": op.static_size // op.static_shape[-1],
        "depth": depth,
        "outputs": outputs,
        "bits": bits,
        "block": depth // matrix[0].static_shape[1],
        "has_short_mantissas": int(tiler(tuple(matrix))["mantissas"].static_shape[1] < matrix[1].static_shape[1]),
        "zero": _OWN_ZEROS if zero is None else zero,
    }


def projection(op: Value, tiler: Tiler) -> Plan:
    (x, used, gain, *matrix), epsilon = op.operands, op.attrs["epsilon"]
    fields = _fields(op, tiler) | {"epsilon": _NO_NORM if epsilon is None else float_bits(epsilon)}
    operands = {"in": x, "used": used, "gain": constant([0], F32) if epsilon is None else gain, **tiler(tuple(matrix))}
    scratch = min(fields["rows"], _ROWS_AT_A_TIME) * 2 * ceil_divide(fields["depth"], LANES) * VECTOR
    return Plan("hvx_projection", op, operands, lambda _: fields, scratch)


def embedding(op: Value, tiler: Tiler) -> Plan:
    (indices, *matrix), fields = op.operands, _fields(op, tiler)
    wide = indices if indices.dtype.itemsize >= _WORD else indices.astype(I32)
    inside = ops.clip(wide, 0, fields["outputs"] - 1).astype(I32)
    return Plan("block_rows", op, {"indices": inside, **tiler(tuple(matrix))}, lambda _: fields)


def float_projection(op: Value) -> Plan:
    x, used, _, weights = op.operands
    outputs, depth = weights.static_shape
    sizes = {"rows": op.static_size // outputs, "depth": depth, "outputs": outputs}
    return Plan("float_projection", op, {"in": x, "used": used, "weights": weights}, lambda _: sizes)
