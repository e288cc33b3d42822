"""Describes a tuned kernel, and turns a planned call of it into an op."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from converters.ir import Value
from converters.loops.buffers import Buffer
from converters.loops.index import ZERO
from converters.loops.nest import Nest
from converters.loops.routines import Routine, call
from converters.loops.statements import Axis, Call

FIXED_CODE = Path(__file__).parents[1] / "c"

Buffers = Mapping[str, Buffer]


def defined_in(header: str, macro: str) -> int:
    """Reads a macro from a C header, so that a limit which the kernel and its planner share is stated once."""
    found = re.search(rf"^#define {macro} (\d+)\b", (FIXED_CODE / header).read_text(), re.MULTILINE)
    assert found, f"{header} does not define {macro}"
    return int(found[1])


VECTOR = defined_in("vector.h", "VECTOR_BYTES")


@dataclass(frozen=True)
class Plan:
    """A planned kernel call. Ordinary ops pack its weights: they fold for constants, and otherwise run as steps."""

    name: str  # The kernel's name in the report.
    meaning: Value  # The op that it computes.
    operands: Mapping[str, Value]  # The tensors that it reads, by the C function's parameter names.
    fields: Callable[[Buffers], Mapping[str, int]]  # The shape struct's fields. Some depend on the buffers.
    scratch_bytes: int = 0
    # The function is called at each position of the shape `repeats`. A tensor in `strides` advances by that many
    # elements along each axis, and the others are passed from their start.
    repeats: Sequence[int] = ()
    strides: Mapping[str, Sequence[int]] = field(default_factory=dict)
    # The first element of each tensor that is not read from its start.
    starts: Mapping[str, int] = field(default_factory=dict)


def batch_strides(batch: int, **tensors: Value) -> dict[str, Sequence[int]]:
    return {name: (x.static_size // batch,) for name, x in tensors.items()}


@dataclass(frozen=True)
class KernelRecord:
    header: str
    function: str
    parameters: Sequence[str]  # The pointer parameters, in order. `x_end` is the end of the whole tensor `x`.
    matches: Callable[[Value], bool]  # True for the kinds of op that the kernel is for.
    plan: Callable[[Value], Plan]  # Raises Declined if the kernel can't take this particular op.
    any_sign: bool = False  # True if it also accepts and returns uint8 in place of int8.

    def call_for(self, op: Value) -> Value:
        plan = self.plan(op)
        operands = list(plan.meaning.operands)
        reads = {}
        for name, x in plan.operands.items():
            if x in plan.meaning.operands:
                reads[name] = operands.index(x)
            else:
                reads[name] = len(operands)
                operands.append(x)
        emit = partial(self._emit, plan)
        routine = Routine(plan.name, plan.meaning, reads, emit, plan.scratch_bytes, self.any_sign)
        return call(*operands, routine=routine, dtype=plan.meaning.dtype)

    def _emit(self, plan: Plan, nest: Nest, buffers: Buffers) -> None:
        with nest.loops(Axis.PARALLEL, plan.repeats, "n") as position:
            addresses = []
            for name in self.parameters:
                buffer = buffers[name.removesuffix("_end")]
                start = ZERO + (buffer.type.static_size if name.endswith("_end") else plan.starts.get(name, 0))
                steps = zip(position, plan.strides.get(name, ()), strict=False)
                addresses.append(nest.element(buffer, sum((index * stride for index, stride in steps), start)))
            nest.add(Call(self.function, tuple(addresses), plan.fields(buffers)))
