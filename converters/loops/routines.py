"""Tuned routines, which a target puts in place of the generic loop nest of an op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from numpy.typing import ArrayLike

from converters.ir import Array, DType, TensorType, Value, constant, ops
from converters.ir.builder import primitive
from converters.loops.index import ZERO
from converters.loops.nest import Nest
from converters.loops.nodes import Buffer, Call


@dataclass(frozen=True, eq=False)
class Routine:
    name: str
    meaning: Value  # The op that it stands for. A call's operands start with this op's.
    reads: Sequence[int]  # Which of the call's operands the routine looks at.
    # Adds the call to a nest, given the buffers that it reads, then its result, then its scratch if it has any.
    emit: Callable[[Nest, Sequence[Buffer]], None]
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


def call_for(routine: Routine, *packed: Value) -> Value:
    return call(*routine.meaning.operands, *packed, routine=routine, dtype=routine.meaning.dtype)


def for_each_part(
    function: str, batch: int, fields: Callable[[Sequence[Buffer]], dict[str, int]], batched: Sequence[int]
) -> Callable[[Nest, Sequence[Buffer]], None]:
    """Calls a function for each of `batch` parts. `batched` says which buffers have such parts."""

    def emit(nest: Nest, buffers: Sequence[Buffer]) -> None:
        with nest.loop(batch, "n") as n:
            addresses = [
                nest.element(x, n * (x.type.size // batch) if i in batched else ZERO) for i, x in enumerate(buffers)
            ]
            nest.add(Call(function, tuple(addresses), fields(buffers)))

    return emit
