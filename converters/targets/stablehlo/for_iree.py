"""Emits open dimensions in the forms that IREE 3.14 compiles.

IREE has no `dynamic_reshape`, `dynamic_gather` or `dynamic_pad`, so each becomes a gather of single elements. It can't
slide a window over an open axis either, so such windows become slices.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from converters.formats.mlir.writer import Ref, int_array
from converters.ir import Shape, TensorType, Value, ops
from converters.ir.symbols import Dim, is_symbolic
from converters.ir.types import BOOL, I32
from converters.targets.stablehlo.legality import LEGALITY, conv_by_slices
from converters.targets.stablehlo.open_shapes import OpenShapeEmitter

_SCALAR = TensorType(I32, ())


def _why_illegal(op: Value) -> str | None:
    if op.prim in (ops.conv, ops.conv_transpose, ops.pool) and is_symbolic(op.shape[1:-1]):
        return f"IREE's {op.prim} takes no open height or width"
    if op.prim is ops.matmul and op.rank > op.operands[1].rank and is_symbolic(op.shape):
        return "IREE would reshape this product"
    return LEGALITY.why_illegal(op)


FOR_IREE = LEGALITY.stricter(_why_illegal)


@FOR_IREE.rule(ops.matmul)
def _with_a_batch_of_weights(op: Value) -> Value:
    a, b = op.operands
    batched = b.reshape((*b.shape[:-2], *[1] * (a.rank - b.rank), *b.shape[-2:]))
    return op.with_operands(a, ops.broadcast_to(batched, (*a.shape[:-2], *b.shape[-2:])))


FOR_IREE.rule(ops.conv)(conv_by_slices)


class _Places:
    """Builds gather coordinates: int32 tensors of a result's shape, with one more axis to concatenate along."""

    def __init__(self, out: OpenShapeEmitter, shape: Shape) -> None:
        self._out, self._shape, self._type = out, shape, TensorType(I32, (*shape, 1))

    def along(self, axis: int) -> Ref:
        return self._out.op("iota", [], self._type, iota_dimension=f"{axis} : i64")

    def spread(self, x: Ref, axes: Sequence[int] = ()) -> Ref:
        known = {
            "known_expanding_dimensions": int_array([]),
            "known_nonexpanding_dimensions": int_array(range(len(axes))),
        }
        hints = known if is_symbolic(self._shape) else {}
        return self._out.op("broadcast_in_dim", [x], self._type, broadcast_dimensions=int_array(axes), **hints)

    def size(self, size: Dim) -> Ref:
        return self.spread(self._out.op("convert", [self._out.size(size)], _SCALAR))

    def combined(self, name: str, a: Ref, b: Ref) -> Ref:
        return self._out.op(name, [a, b], self._type)

    def _column(self, x: Ref) -> Ref:
        out = self._out
        length = out.op(
            "reshape", [out.op("get_dimension_size", [x], _SCALAR, dimension="0 : i64")], TensorType(I32, (1,))
        )
        shape = out.op(
            "concatenate", [length, out.constant(np.ones(1, I32))], TensorType(I32, (2,)), dimension="0 : i64"
        )
        hints = {"known_expanding_dimensions": int_array([]), "known_nonexpanding_dimensions": int_array([0])}
        type = x.type.replace("x", "x1x", 1)
        return out.op("dynamic_broadcast_in_dim", [x, shape], type, broadcast_dimensions=int_array([0]), **hints)

    def gathered(self, x: Ref, coordinates: Sequence[Ref], type: TensorType) -> Ref:
        if len(coordinates) == 1:  # IREE would reshape such indices, so the vector becomes a column.
            x, coordinates = self._column(x), [*coordinates, self.size(0)]
        rank, axes = len(self._shape), list(range(len(coordinates)))
        joined = TensorType(I32, (*self._shape, len(axes)))
        indices = self._out.op("concatenate", coordinates, joined, dimension=f"{rank} : i64")
        numbers = f"collapsed_slice_dims = {axes}, start_index_map = {axes}, index_vector_dim = {rank}"
        attributes = {"dimension_numbers": f"#stablehlo.gather<{numbers}>", "slice_sizes": int_array([1] * len(axes))}
        return self._out.op("gather", [x, indices], type, **attributes)


class IreeEmitter(OpenShapeEmitter):
    def op(self, name: str, operands: Sequence[Value | Ref], type: TensorType | str, **attributes: Any) -> Ref:
        if name == "reshape" and isinstance(type, TensorType):
            x = self.ref(operands[0]) if isinstance(operands[0], Value) else operands[0]
            if "?" in x.type or is_symbolic(type.shape):
                return self._reshaped(x, type)
        return super().op(name, operands, type, **attributes)

    def _reshaped(self, x: Ref, type: TensorType) -> Ref:
        rank, places = x.type.count("x"), _Places(self, type.shape)
        if rank == 0:
            return self.broadcast(x, type.dtype, type.shape, [])
        number = places.size(0)
        for axis, size in enumerate(type.shape):
            number = places.combined("add", places.combined("multiply", number, places.size(size)), places.along(axis))
        coordinates: list[Ref] = []
        for axis in reversed(range(1, rank)):
            length = places.spread(self.op("get_dimension_size", [x], _SCALAR, dimension=f"{axis} : i64"))
            coordinates.insert(0, places.combined("remainder", number, length))
            number = places.combined("divide", number, length)
        return places.gathered(x, [number, *coordinates], type)

    def _taken(self, op: Value, axis: int) -> Ref:
        (x, indices), places = op.operands, _Places(self, op.shape)
        narrow = self.op("convert", [indices], TensorType(I32, indices.shape))
        chosen = places.spread(narrow, range(axis, axis + indices.rank))
        before, after = map(places.along, range(axis)), map(places.along, range(axis + indices.rank, op.rank))
        return places.gathered(self.ref(x), [*before, chosen, *after], op.type)

    def _padded(self, op: Value) -> Ref:
        (x,), places, whole, mask = (
            op.operands,
            _Places(self, op.shape),
            TensorType(I32, op.shape),
            TensorType(BOOL, op.shape),
        )
        coordinates, inside = [], []
        for axis, (before, _) in enumerate(op.attrs["pads"]):
            coordinates.append(places.combined("subtract", places.along(axis), places.size(before)))
            place = self.op("iota", [], whole, iota_dimension=f"{axis} : i64")
            for direction, size in (("GE", before), ("LT", before + x.shape[axis])):
                bound = self.broadcast(self.op("convert", [self.size(size)], _SCALAR), I32, op.shape, [])
                how = f"#stablehlo<comparison_direction {direction}>"
                inside.append(self.op("compare", [place, bound], mask, comparison_direction=how))
        filler = self.broadcast(self.scalar(op.attrs["value"], op.dtype), op.dtype, op.shape, [])
        is_inside = reduce(lambda a, b: self.op("and", [a, b], mask), inside)
        return self.op("select", [is_inside, places.gathered(self.ref(x), coordinates, op.type), filler], op.type)

    def emit(self, op: Value) -> None:
        if op.prim is ops.gather and is_symbolic(op.operands[0].shape):
            self.refs[op] = self._taken(op, op.attrs["axis"])
        elif op.prim is ops.pad and is_symbolic(op.shape):  # Even a static pad may fail to compile after a product.
            self.refs[op] = self._padded(op)
        else:
            super().emit(op)
