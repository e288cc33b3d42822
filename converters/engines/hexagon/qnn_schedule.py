"""Reads the schedule that Qualcomm's HTP compiler writes for `optrace` profiling.

The file looks like Python, and holds the model's own node names, so it is only ever matched line by line.
"""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

Unit = Literal["vector", "matrix", "other"]

_ID, _COUNT = "0x([0-9a-f]{1,16})", r": ?([0-9]{1,18}) ?"
_TRAFFIC = re.compile(
    rf'^\{{"opid" : {_ID} , "dram_read"{_COUNT}, "dram_write"{_COUNT}, "vtcm_read"{_COUNT}, "vtcm_write"{_COUNT},', re.M
)
_FLAGS = re.compile(rf"^\t+{_ID}: \{{\s*'flags' ?: \(([^)\n]*)\)", re.M)
_KERNEL = re.compile(rf"^ +'#[0-9]+': opdesc\( {_ID}, \"([^\"\n]*)\"", re.M)
_NODE = re.compile(rf"^{_ID}: '(.*)',$", re.M)
_NODE_BITS = 0xFFFFFFFF  # The low half of an op's id is that of the node from which it was made.


class ScheduledOp(NamedTuple):
    node: str  # QNN's name for the node, or "" if the compiler added the op.
    kernel: str
    unit: Unit
    dram_read: int
    dram_written: int
    vtcm_bytes: int

    @property
    def dram_bytes(self) -> int:
        return self.dram_read + self.dram_written

    @property
    def bytes(self) -> int:
        return self.dram_bytes + self.vtcm_bytes


class Totals(NamedTuple):
    vector_bytes: int
    matrix_bytes: int
    dram_bytes: int
    spilled_bytes: int
    ops: int  # Those of the vector and matrix units.


def read_schedule(text: str) -> list[ScheduledOp]:
    """Returns the ops that move any bytes, in the order in which they run. Lines of another form are ignored."""
    flags, kernels, nodes = ({int(op, 16): x for op, x in one.findall(text)} for one in (_FLAGS, _KERNEL, _NODE))
    schedule = []
    for name, *counts in _TRAFFIC.findall(text):
        op, (dram_read, dram_written, vtcm_read, vtcm_written) = int(name, 16), map(int, counts)
        uses = flags.get(op, "")
        unit: Unit = "matrix" if "uses_hmx" in uses else "vector" if "uses_hvx" in uses else "other"
        node, kernel = nodes.get(op & _NODE_BITS, ""), kernels.get(op, "")
        schedule.append(ScheduledOp(node, kernel, unit, dram_read, dram_written, vtcm_read + vtcm_written))
    return schedule


def totals(schedule: Iterable[ScheduledOp]) -> Totals:
    ops = list(schedule)
    return Totals(
        vector_bytes=sum(op.bytes for op in ops if op.unit == "vector"),
        matrix_bytes=sum(op.bytes for op in ops if op.unit == "matrix"),
        dram_bytes=sum(op.dram_bytes for op in ops),
        spilled_bytes=sum(op.dram_written for op in ops if "Spill" in op.kernel),
        ops=sum(op.unit != "other" for op in ops),
    )
