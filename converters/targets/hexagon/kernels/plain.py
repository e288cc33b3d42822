"""Kernels for ops that are no quantized ones: quantizing itself, an image's change of layout, and float products."""

import math

from converters.ir import Value, ops
from converters.ir.types import F32
from converters.passes import Declined
from converters.targets.hexagon.kernels.elementwise import flip_of
from converters.targets.hexagon.kernels.record import Buffers, Plan, batch_strides, defined_in

_FEWEST_ELEMENTS = 256  # Below that, loops that fuse with their neighbours cost no more.
_MOST_PLANES = 8
_FLOAT_TILE = defined_in("float_matmul.h", "FLOAT_TILE")
_LEAST_DEPTH = 16


def quantizes_to_bytes(op: Value) -> bool:
    if op.prim is not ops.quantize or not ops.is_byte(op.dtype) or op.size < _FEWEST_ELEMENTS:
        return False
    x, scale, zero = op.operands
    return x.dtype == F32 and scale.size == zero.size == 1


def quantize(op: Value) -> Plan:
    def fields(buffers: Buffers) -> dict[str, int]:
        return {"count": op.static_size, "zero_flip": flip_of(buffers["zero_point"]), "flip": flip_of(buffers["out"])}

    x, scale, zero = op.operands
    return Plan("hvx_quantize", op, {"in": x, "scale": scale, "zero_point": zero}, fields)


def moves_planes_last(op: Value) -> bool:
    """As from channels-first to channels-last, with few channels."""
    if op.prim is not ops.transpose or not ops.is_byte(op.dtype):
        return False
    *others, moved = op.attrs["perm"]
    return others == sorted(others) and op.shape[-1] <= _MOST_PLANES and math.prod(op.shape[moved:]) >= _FEWEST_ELEMENTS


def interleave(op: Value) -> Plan:
    (x,), moved = op.operands, op.attrs["perm"][-1]
    sizes = {"channels": op.static_shape[-1], "pixels": math.prod(op.static_shape[moved:-1])}
    batch = math.prod(op.static_shape[:moved])
    strides = batch_strides(batch, **{"in": x, "out": op})
    return Plan("hvx_interleave", op, {"in": x}, lambda _: sizes, repeats=[batch], strides=strides)


def float_product(op: Value) -> Plan:
    a, b = op.operands
    (depth, columns), batch = b.static_shape[-2:], math.prod(b.static_shape[:-2])
    rows = op.static_size // (batch * columns)
    if min(rows, columns) < _FLOAT_TILE or depth < _LEAST_DEPTH:
        raise Declined("it is smaller than a tile")
    sizes = {"rows": rows, "depth": depth, "columns": columns}
    strides = batch_strides(batch, a=a, b=b, out=op)
    return Plan("float_matmul", op, {"a": a, "b": b}, lambda _: sizes, repeats=[batch], strides=strides)
