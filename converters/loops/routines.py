"""Hand-tuned routines, which a target calls in place of an op's generic loop nest."""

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
    meaning: Value  # The op that the routine implements. A call's operands start with this op's.
    reads: Mapping[str, int]  # Maps the routine's name for each operand that it reads to the operand's position.
    # Adds the call to a nest. Its buffers are keyed by the names in `reads`, RESULT and SCRATCH.
    emit: Callable[[Nest, Mapping[str, Buffer]], None]
    scratch_bytes: int = 0
    any_sign: bool = False  # True if it also accepts and returns uint8, offset by 128, in place of int8.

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
