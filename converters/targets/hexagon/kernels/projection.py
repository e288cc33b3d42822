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

Tiler = Callable[[tuple[Value, ...], int], Mapping[str, Value]]


def float_bits(number: float) -> int:
    return int(np.float32(number).view(I32))


def _in_whole_tiles(rows: Array, experts: int) -> Array:
    """Pads the outputs of each expert to a multiple of 32."""
    if not (missing := -(len(rows) // experts) % LANES):
        return rows
    padded = np.pad(rows.reshape(experts, -1, *rows.shape[1:]), [(0, 0), (0, missing), *[(0, 0)] * (rows.ndim - 1)])
    return padded.reshape(-1, *rows.shape[1:])


def _by_tile(rows: Array, experts: int) -> Array:
    """Rearranges [outputs, n, …] to [tiles, n, 32, …]. The result is a view, unless the last tile needs padding."""
    return _in_whole_tiles(rows, experts).reshape(-1, LANES, *rows.shape[1:]).swapaxes(1, 2)


def _common_zero(zeros: Value) -> int | None:
    distinct = compact(zeros.array)
    return int(distinct.flat[0]) if (distinct == distinct.flat[0]).all() else None


def tiles_of(matrix: Sequence[Value], experts: int) -> Mapping[str, Value]:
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
        zeros = np.zeros((experts, _WORD), zeros.dtype)  # The common zero point is passed as a field instead.
    return {
        "weights": constant(_by_tile(np.ascontiguousarray(packed).reshape(len(packed), -1).view(I32), experts)),
        "mantissas": constant(_by_tile(mantissas, experts)),
        "zeros": constant(_by_tile(zeros.reshape(len(zeros), -1, _WORD), experts)),
        "powers": constant(_in_whole_tiles(np.ldexp(F32.type(1), exponents), experts)),
    }


def _tiles(op: Value, tiler: Tiler) -> Mapping[str, Value]:
    return tiler(tuple(ops.matrix_of(op)), op.attrs.get("experts", 1))


def _scratch_bytes(op: Value) -> int:
    rows, depth = op.static_size // op.static_shape[-1], op.operands[0].static_shape[-1]
    return min(rows, _ROWS_AT_A_TIME) * 2 * ceil_divide(depth, LANES) * VECTOR


def _fields(op: Value, tiler: Tiler) -> dict[str, int]:
    matrix, bits = ops.matrix_of(op), op.attrs["bits"]
    (outputs, depth), zero = ops.matrix_shape(matrix, bits), _common_zero(matrix[2])
    return {
        "rows": op.static_size // op.static_shape[-1],
        "depth": depth,
        "outputs": outputs // op.attrs.get("experts", 1),
        "bits": bits,
        "block": depth // matrix[0].static_shape[1],
        "has_short_mantissas": int(_tiles(op, tiler)["mantissas"].static_shape[1] < matrix[1].static_shape[1]),
        "zero": _OWN_ZEROS if zero is None else zero,
    }


def projection(op: Value, tiler: Tiler) -> Plan:
    (x, used, gain, *_), epsilon = op.operands, op.attrs["epsilon"]
    norm = {"epsilon": _NO_NORM if epsilon is None else float_bits(epsilon), "centered": int(op.attrs["centered"])}
    fields = _fields(op, tiler) | norm
    operands = {"in": x, "used": used, "gain": constant([0], F32) if epsilon is None else gain, **_tiles(op, tiler)}
    return Plan("hvx_projection", op, operands, lambda _: fields, _scratch_bytes(op))


def expert_projection(op: Value, tiler: Tiler) -> Plan:
    (x, used, chosen, *_), (tokens, choices, _) = op.operands, op.static_shape
    mixture = {"experts": op.attrs["experts"], "choices": choices, "shares_rows": int(x.shape[1] == 1)}
    fields = _fields(op, tiler) | {"rows": tokens, "epsilon": _NO_NORM} | mixture
    operands = {"in": x, "used": used, "chosen": chosen, **_tiles(op, tiler)}
    return Plan("hvx_experts", op, operands, lambda _: fields, _scratch_bytes(op))


def embedding(op: Value, tiler: Tiler) -> Plan:
    indices, fields = op.operands[0], _fields(op, tiler)
    wide = indices if indices.dtype.itemsize >= _WORD else indices.astype(I32)
    inside = ops.clip(wide, 0, fields["outputs"] - 1).astype(I32)
    return Plan("block_rows", op, {"indices": inside, **_tiles(op, tiler)}, lambda _: fields)


def float_projection(op: Value) -> Plan:
    x, used, _, weights = op.operands
    outputs, depth = weights.static_shape
    sizes = {"rows": op.static_size // outputs, "depth": depth, "outputs": outputs}
    return Plan("float_projection", op, {"in": x, "used": used, "weights": weights}, lambda _: sizes)
