"""Tuned routines, which a target puts in place of the generic loop nest of an op."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from numpy.typing import ArrayLike

from converters.ir import Array, DType, TensorType, Value, constant, ops
from converters.ir.builder import primitive
from converters.loops.buffers import Buffer
from converters.loops.nest import Nest

RESULT, SCRATCH = "out", "scratch"


@dataclass(frozen=True, eq=False)
class Routine:
    name: str
    meaning: Value  # The op that it stands for. A call's operands start with this op's.
    reads: Mapping[str, int]  # The call's operands that the routine looks at: its name for each, and which it is.
    # Adds the call to a nest, given buffers by those names, and by RESULT and SCRATCH.
    emit: Callable[[Nest, Mapping[str, Buffer]], None]
    scratch_bytes: int = 0
    any_sign: bool = False  # It takes and gives uint8 for int8 too, 128 higher.

    def __str__(self) -> str:
        return self.name


def _with_type(array: Array, dtype: DType) -> Array:
    return array if array.dtype == dtype else ops.flip_sign(constant(array)).array


def _by_its_meaning(*arrays: Array, routine: Routine, dtype: DType) -> ArrayLike:
    op = routine.meaning
    operands = [_with_type(array, x.dtype) for array, x in zip(arrays, op.operands, strict=False)]
    return _with_type(op.prim.evaluate(op, operands), dtype)


@primitive(_by_its_meaning)
def call(*operands: Value, routine: Routine, dtype: DType) -> TensorType:
    return TensorType(dtype, routine.meaning.shape)
