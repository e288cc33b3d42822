"""Plans the kernels for quantizing, transposing and float matmul."""

import math

from converters.ir import Value, ops
from converters.ir.types import F32, I8, I16, U8
from converters.passes import Declined, decline_unless
from converters.targets.hexagon.kernels.elementwise import flip_of
from converters.targets.hexagon.kernels.record import VECTOR, Buffers, Plan, batch_strides, defined_in

_FEWEST_ELEMENTS = 256  # Below that, loops that fuse with their neighbours cost no more.
_FEWEST_TRANSPOSED = 1024
_NEAR_ENOUGH = 8
_REGISTERS = defined_in("transpose.h", "TRANSPOSE_REGISTERS")
_TRANSPOSE_SCRATCH = defined_in("transpose.h", "TRANSPOSE_SCRATCH_VECTORS")
_FLOAT_TILE = defined_in("float_matmul.h", "FLOAT_TILE")
_LEAST_DEPTH = 16


def quantizes_by_one_scale(op: Value) -> bool:
    if op.prim is not ops.quantize or op.dtype not in (I8, U8, I16) or op.size < _FEWEST_ELEMENTS:
        return False
    x, scale, zero = op.operands
    return x.dtype == F32 and scale.size == zero.size == 1


def quantize(op: Value) -> Plan:
    def fields(buffers: Buffers) -> dict[str, int]:
        flips = {"zero_flip": flip_of(buffers["zero_point"]), "flip": flip_of(buffers["out"])}
        return {"count": op.static_size, "item": op.dtype.itemsize, **flips}

    x, scale, zero = op.operands
    return Plan("hvx_quantize", op, {"in": x, "scale": scale, "zero_point": zero}, fields)


def _runs_of_axes(op: Value) -> list[tuple[int, int]]:
    """Returns a transpose's axes as (length, source stride), merging those that stay adjacent."""
    source = op.operands[0].static_shape
    runs: list[tuple[int, int]] = []
    for axis in (axis for axis in op.attrs["perm"] if source[axis] > 1):
        length, stride = source[axis], math.prod(source[axis + 1 :])
        runs.append((runs.pop()[0] * length if runs and runs[-1][1] == length * stride else length, stride))
    return runs


def transposes(op: Value) -> bool:
    return op.prim is ops.transpose and op.size >= _FEWEST_TRANSPOSED


def transposition(op: Value) -> Plan:
    """Plans a transpose. It declines unless a vectorized loop would have to gather from distant addresses."""
    runs = _runs_of_axes(op)
    item = runs.pop()[0] if runs[-1][1] == 1 else 1  # The number of elements that move together.
    item_bytes = item * op.dtype.itemsize
    decline_unless(len(runs) > 1 and VECTOR % item_bytes == 0 and item_bytes < VECTOR, "its elements move in long runs")
    out_strides = [item * math.prod(length for length, _ in runs[place + 1 :]) for place in range(len(runs))]
    across = next(place for place, (_, stride) in enumerate(runs) if stride == item)
    (rows, in_pitch), columns = runs[-1], runs[across][0]
    (few, many), side = sorted((rows, columns)), VECTOR // item_bytes
    is_dense = (in_pitch if columns < rows else out_strides[across]) == few * item
    count = min(few, side)  # The vectors of a tile.
    in_registers = many >= side and (few >= side or is_dense) and count.bit_count() == 1 and count <= _REGISTERS
    is_near = rows <= _NEAR_ENOUGH or in_pitch <= _NEAR_ENOUGH * item or side < _REGISTERS
    decline_unless(in_registers or not is_near, "a vectorized loop needs only a few loads per vector")
    sizes = {"rows": rows, "columns": columns, "item": item_bytes, "in_registers": int(in_registers)}
    sizes |= {"in_pitch": in_pitch * op.dtype.itemsize, "out_pitch": out_strides[across] * op.dtype.itemsize}
    others = [place for place in range(len(runs) - 1) if place != across]
    strides = {"in": [runs[place][1] for place in others], "out": [out_strides[place] for place in others]}
    repeats, scratch = [runs[place][0] for place in others], (_TRANSPOSE_SCRATCH + 1) * VECTOR
    return Plan("hvx_transpose", op, {"in": op.operands[0]}, lambda _: sizes, scratch, repeats, strides)


def float_product(op: Value) -> Plan:
    a, b = op.operands
    (depth, columns), batch = b.static_shape[-2:], math.prod(b.static_shape[:-2])
    rows = op.static_size // (batch * columns)
    if min(rows, columns) < _FLOAT_TILE or depth < _LEAST_DEPTH:
        raise Declined("it is smaller than a tile")
    sizes = {"rows": rows, "depth": depth, "columns": columns}
    strides = batch_strides(batch, a=a, b=b, out=op)
    return Plan("float_matmul", op, {"a": a, "b": b}, lambda _: sizes, repeats=[batch], strides=strides)
