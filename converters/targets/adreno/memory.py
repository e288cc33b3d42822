"""Assigns each tensor to an OpenCL memory object. Tensors whose lives don't overlap share one."""

from dataclasses import dataclass

from converters.ir import DType
from converters.loops.memory import lifetimes, place_weights
from converters.loops.nodes import Buffer, Program
from converters.loops.texels import LANES

_WEIGHT_ALIGNMENT = 16


@dataclass(eq=False)
class Allocation:
    """An image, or without a `channel_type` a buffer of `width` bytes."""

    channel_type: DType | None
    width: int
    height: int = 1
    weights_offset: int | None = None

    @classmethod
    def of(cls, buffer: Buffer) -> "Allocation":
        offset = buffer.place if buffer.space == "weights" else None
        if buffer.texels and buffer.is_image:
            return cls(buffer.stored_dtype, *buffer.texels.extent, offset)
        return cls(None, buffer.nbytes, 1, offset)

    @property
    def nbytes(self) -> int:
        return self.width * self.height * (1 if self.channel_type is None else LANES * self.channel_type.itemsize)

    def covering(self, other: "Allocation") -> "Allocation":
        return Allocation(self.channel_type, max(self.width, other.width), max(self.height, other.height))


@dataclass
class MemoryPlan:
    allocations: list[Allocation]  # The inputs, the outputs, then the rest.
    numbers: dict[Buffer, int]

    @property
    def nbytes(self) -> int:
        return sum(allocation.nbytes for allocation in self.allocations)


def plan_device_memory(program: Program) -> MemoryPlan:
    """Kernels never read past a tensor's edge, so one may lie in the corner of a larger image."""
    place_weights(program, _WEIGHT_ALIGNMENT)
    fixed = [*program.inputs.values(), *program.outputs.values(), *program.buffers("weights")]
    allocations = list(map(Allocation.of, fixed))
    free: list[int] = []
    for needed, done in lifetimes(program):
        for buffer in needed:
            wanted = Allocation.of(buffer)
            costs = [
                (allocations[n].covering(wanted).nbytes - allocations[n].nbytes, allocations[n].nbytes, n)
                for n in free
                if str(allocations[n].channel_type) == str(wanted.channel_type)
            ]
            if costs and min(costs)[0] < wanted.nbytes:
                free.remove(number := min(costs)[2])
                allocations[number] = allocations[number].covering(wanted)
            else:
                number = len(allocations)
                allocations.append(wanted)
            buffer.place = number
        free += [buffer.place for buffer in done]
    numbers = {buffer: number for number, buffer in enumerate(fixed)}
    plan = MemoryPlan(allocations, numbers | {buffer: buffer.place for buffer in program.buffers("workspace")})
    program.workspace_bytes = sum(allocation.nbytes for allocation in allocations[len(fixed) :])
    return plan
