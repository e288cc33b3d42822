"""A team is a work-group that shares one row of a tensor. Its size is a power of two that only the host knows."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from converters.ir import ops
from converters.ir.types import ceil_log2
from converters.loops.buffers import Buffer
from converters.loops.expressions import (
    Lane,
    Local,
    apply,
)
from converters.loops.index import ZERO, Index
from converters.loops.operations import Op, combiner
from converters.loops.statements import Axis, Barrier
from converters.targets.adreno.kernel import KernelBuilder

_ENOUGH_WAVES = 8


def _lanes_of(total: Local) -> list[Local | Lane]:
    return [total] if total.lanes == 1 else [Lane(total, ZERO + lane, total.dtype) for lane in range(total.lanes)]


@dataclass
class Team:
    kernel: KernelBuilder
    row: list[Index]
    most: int  # The most members. A team of one is a plain work item, and needs no barrier.
    member: Index = ZERO
    size: Index = ZERO + 1

    @contextmanager
    def share(self, axis: Axis, count: int, stem: str = "j") -> Iterator[Index]:
        """Loops over this member's share of `count` iterations."""
        start, step = (self.member, self.size) if self.most > 1 else (None, None)
        with self.kernel.nest.loop(axis, count, stem, start, step=step) as index:
            yield index

    @contextmanager
    def rounds(self, length: Index, stem: str = "round") -> Iterator[Index]:
        """Loops ceil(log2(`length`)) times."""
        # PoCL 3.1 miscompiles a loop with barriers if its condition calls a built-in.
        count = self.kernel.nest.define(apply(Op.CEIL_LOG2, length), f"{stem}s")
        with self.kernel.nest.loop(Axis.SEQUENTIAL, max(ceil_log2(length.high), 1), stem, stop=count) as number:
            yield number

    def wait(self) -> None:
        if self.most > 1:
            self.kernel.nest.add(Barrier())

    def board(self, total: Local) -> Buffer:
        """Writes every member's total to local memory, with its lanes side by side, and returns that buffer."""
        nest = self.kernel.nest
        board = self.kernel.scratch(f"{total.name}_board", total.dtype, self.most * total.lanes)
        for lane, part in enumerate(_lanes_of(total)):
            nest.assign(nest.element(board, self.member * total.lanes + lane, written=True), part)
        self.wait()
        return board

    def combine(self, kind: ops.ReduceKind, total: Local) -> None:
        """Gives every member the whole team's total, by a tree reduction."""
        if self.most == 1:
            return
        nest, count, board = self.kernel.nest, total.lanes, self.board(total)
        with self.rounds(self.size) as number:
            half = nest.index(apply(Op.SHIFT_RIGHT, self.size, number + 1), self.most // 2 + 1, "half_size")
            with nest.within((half - self.member, range(1, self.most))):
                for slot in (self.member * count + lane for lane in range(count)):
                    own = nest.element(board, slot, written=True)
                    nest.assign(own, apply(combiner(kind, total.dtype), own, nest.element(board, slot + half * count)))
            self.wait()
        for lane, part in enumerate(_lanes_of(total)):
            nest.assign(part, nest.element(board, ZERO + lane))


@contextmanager
def teams(kernel: KernelBuilder, rows: Sequence[int], work: int, waves: int = 1) -> Iterator[Team]:
    """Opens a team per row, with about one member for every two pieces of `work`, and at most `waves` waves."""
    most = min(1 << ceil_log2(work) >> 1, kernel.device.wave_size * waves, kernel.device.work_group_size)
    # A small group leaves most of its wave idle. That pays only while there are too few rows to fill the waves.
    has_enough_rows = math.prod(rows) >= _ENOUGH_WAVES * kernel.device.wave_size
    if most < 4 or (has_enough_rows and most < kernel.device.wave_size // 2):
        with kernel.work_items(rows) as row:
            yield Team(kernel, row, 1)
    else:
        with whole_group(kernel, rows, most) as team:
            yield team


@contextmanager
def whole_group(kernel: KernelBuilder, rows: Sequence[int], members: int) -> Iterator[Team]:
    """Opens a work-group per row, with at least `members` work items where the device allows it."""
    kernel.nest.team_size = most = max(1 << ceil_log2(members), 2)
    with kernel.work_items(rows) as row:
        member = kernel.nest.index(apply(Op.LOCAL_ID), most, "member")
        yield Team(kernel, row, most, member, kernel.nest.index(apply(Op.LOCAL_SIZE), most + 1, "members"))
