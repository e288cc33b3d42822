"""Hands the outer parallel loops of each step to a GPU's work items."""

import math
from dataclasses import replace

from converters.ir.types import I32, ceil_log2
from converters.loops.expressions import Local, apply
from converters.loops.index import Index, Variable, unflatten
from converters.loops.operations import Op
from converters.loops.program import Launch, Program, Step
from converters.loops.statements import Define, If, Statement, outer_parallel_loops


def _launched(step: Step, wave_size: int) -> Step:
    loops, body = outer_parallel_loops(step.body)
    shape = [loop.length for loop in loops]
    count, number = math.prod(shape), Local("item" if step.team_size == 1 else "group", I32)
    position = unflatten(Index.of(Variable(number.name, 0, count - 1)), shape)
    inner: list[Statement] = [Define(Local(x.variable, I32), at) for x, at in zip(loops, position, strict=True)]
    inner += body
    if step.team_size > 1:
        launch = Launch(count, step.team_size, counts_groups=True)
        return replace(step, body=[Define(number, apply(Op.GROUP_ID)), *inner], launch=launch)
    launch = Launch(count, min(wave_size, 1 << ceil_log2(count)), counts_groups=False)
    item = Index.of(Variable(number.name, 0, count + launch.group_size - 1))  # The last group may overshoot.
    return replace(step, body=[Define(number, apply(Op.GLOBAL_ID)), If(((item, range(count)),), inner)], launch=launch)


def launch_parallel_loops(program: Program, wave_size: int) -> Program:
    """Gives each iteration a work item, or a work-group if the step has teams. The last loop varies fastest.

    for parallel i in 0 .. 3               launch 24 work items
        for parallel j in 0 .. 8      →    let item = global_id()
            ...                            if (item < 24) { let i = item / 8; let j = item % 8; ... }
    """
    return program.map_steps(lambda step: _launched(step, wave_size))
