"""Assigns each tensor to an OpenCL memory object. Tensors whose lifetimes don't overlap share one."""

from dataclasses import dataclass, replace

from converters.ir import DType
from converters.loops.buffers import Buffer
from converters.loops.passes.memory import lifetimes
from converters.loops.program import Program
from converters.targets.adreno.storage import LANES


@dataclass(eq=False)
class Allocation:
    """An OpenCL image or, if `channel_type` is None, a buffer of `width` bytes."""

    channel_type: DType | None
    width: int
    height: int = 1
    weights_offset: int | None = None

    @classmethod
    def of(cls, buffer: Buffer, weights_offset: int | None = None) -> "Allocation":
        if buffer.packing and buffer.is_image:
            return cls(buffer.stored_dtype, *buffer.packing.extent, weights_offset)
        return cls(None, buffer.nbytes, 1, weights_offset)

    @property
    def nbytes(self) -> int:
        return self.width * self.height * (1 if self.channel_type is None else LANES * self.channel_type.itemsize)

    def covering(self, other: "Allocation") -> "Allocation":
        return Allocation(self.channel_type, max(self.width, other.width), max(self.height, other.height))


def share_memory_objects(program: Program, largest: int) -> Program:
    """Gives each workspace buffer the number of a memory object: the free one that has to grow the least.

    t0: 8x8 image; t1 = f(t0); t2: 4x16 image = g(t1)    →    t0 and t2 in one 8x16 image, t1 in another

    Kernels never read past a tensor's edge, so one may lie in the corner of a larger image.
    """
    objects: list[Allocation] = []
    places: dict[Buffer, int] = {}
    free: list[int] = []
    for needed, done in lifetimes(program):
        for buffer in needed:
            wanted = Allocation.of(buffer)
            costs = [
                (objects[n].covering(wanted).nbytes - objects[n].nbytes, objects[n].nbytes, n)
                for n in free
                if str(objects[n].channel_type) == str(wanted.channel_type)
                and objects[n].covering(wanted).nbytes <= largest
            ]
            if costs and min(costs)[0] < wanted.nbytes:
                free.remove(number := min(costs)[2])
                objects[number] = objects[number].covering(wanted)
            else:
                number = len(objects)
                objects.append(wanted)
            places[buffer] = number
        free += [places[buffer] for buffer in done]
    return replace(program, places={**program.places, **places}, workspace_bytes=sum(x.nbytes for x in objects))


@dataclass(frozen=True)
class MemoryTable:
    """The memory objects that the host allocates for a program, once its memory is planned."""

    allocations: list[Allocation]  # The inputs, the outputs, the weights, then the workspace.
    numbers: dict[Buffer, int]

    @classmethod
    def of(cls, program: Program) -> "MemoryTable":
        edges = [*program.inputs.values(), *program.outputs.values()]
        weights = {program.places[buffer]: buffer for buffer in program.buffers("weights")}  # Equal ones count once.
        fixed = [*edges, *weights.values()]
        numbers = {buffer: number for number, buffer in enumerate(fixed)}
        allocations = {numbers[buffer]: Allocation.of(buffer, program.places.get(buffer)) for buffer in fixed}
        numbers |= {buffer: numbers[weights[program.places[buffer]]] for buffer in program.buffers("weights")}
        for buffer in (*program.state, *program.buffers("workspace")):
            number, own = len(fixed) + program.places[buffer], Allocation.of(buffer)
            numbers[buffer], allocations[number] = number, allocations.get(number, own).covering(own)
        return cls([allocations[number] for number in sorted(allocations)], numbers)

    @property
    def nbytes(self) -> int:
        return sum(allocation.nbytes for allocation in self.allocations)
