"""Reads the listing that ir3, Mesa's compiler for Adreno, prints of a kernel."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_MULTIPLY_ADDS = {"mad.f32": 1, "mad.f16": 1, "mad.s24": 1, "mad.u24": 1, "mul.s24": 1, "dp2acc": 2, "dp4acc": 4}
_SPILLS = ("stp", "ldp")
_LABEL = re.compile(r"(l\d+):")
_INSTRUCTION = re.compile(r"((?:\(\w+\) ?)*)([a-z][\w.]*)(.*)")  # Its flags, its name and its operands.
_REGISTERS = re.compile(r"(\d{1,9}) half, (\d{1,9}) full")
_WAVES = re.compile(r"(\d{1,9}) max_waves, (\d) double_threadsize")


@dataclass(frozen=True)
class Instruction:
    name: str
    repeats: int
    idle_slots: int
    jumps_to: str | None

    @property
    def multiply_adds(self) -> int:
        return self.repeats * next((count for name, count in _MULTIPLY_ADDS.items() if self.name.startswith(name)), 0)


@dataclass(frozen=True)
class MachineCode:
    registers: int  # Per work item, of four 32-bit values each.
    waves: int  # The waves that fit in a shader core at once, out of 16.
    wave_size: int
    spills: int  # Loads and stores of private memory.
    loop_multiply_adds: int  # In the innermost loop that has the most.
    loop_slots: int
    listing: str


def _count(flag: str, flags: str) -> int:
    return int(found[1]) if (found := re.search(rf"\({flag}(\d)\)", flags)) else 0


def _instructions(lines: Sequence[str]) -> tuple[list[Instruction], dict[str, int]]:
    """Parses the instructions, and finds the index of the one after each label."""
    instructions, labels = list[Instruction](), dict[str, int]()
    for line in lines:
        if label := _LABEL.fullmatch(line):
            labels[label[1]] = len(instructions)
        elif parts := _INSTRUCTION.fullmatch(line):
            flags, name, operands = parts.groups()
            target = re.search(r"#(l\d+)", operands)
            jumps_to = target[1] if target else None
            instructions.append(Instruction(name, 1 + _count("rpt", flags), _count("nop", flags), jumps_to))
    return instructions, labels


def _innermost_loops(instructions: Sequence[Instruction], labels: dict[str, int]) -> list[Sequence[Instruction]]:
    ends = {}  # By where each loop starts: the last jump back to there.
    for number, instruction in enumerate(instructions):
        if (start := labels.get(instruction.jumps_to or "")) is not None and start <= number:
            ends[start] = number
    return [
        instructions[start : end + 1] for start, end in ends.items() if not any(start < other <= end for other in ends)
    ]


def read_listing(log: str) -> MachineCode:
    """Parses the last listing in a log. Mesa compiles a general variant first, and then the one that we launch.

    Raises ValueError if there is none.
    """
    _, heading, listing = log.replace("MESA: info: ", "").rpartition("Native code for")
    registers, waves = _REGISTERS.search(listing), _WAVES.search(listing)
    if not (heading and registers and waves):
        raise ValueError("Mesa printed no machine code")
    instructions, labels = _instructions(listing.splitlines()[1:])
    loops = [
        (sum(x.multiply_adds for x in loop), sum(x.repeats + x.idle_slots for x in loop))
        for loop in _innermost_loops(instructions, labels)
    ]
    multiply_adds, slots = max(loops, default=(0, 0))
    return MachineCode(
        registers=max(int(registers[2]), (int(registers[1]) + 1) // 2),  # Halves lie in the same file, two in one.
        waves=int(waves[1]),
        wave_size=128 if waves[2] == "1" else 64,
        spills=sum(x.name.startswith(_SPILLS) for x in instructions),
        loop_multiply_adds=multiply_adds,
        loop_slots=slots,
        listing=listing,
    )
