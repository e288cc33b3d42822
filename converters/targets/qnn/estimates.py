"""Records the compiler's schedule as the report's cost, and warns if tensors don't stay in VTCM."""

from collections.abc import Mapping, Sequence

from converters.diagnostics import Code, warning
from converters.engines.hexagon.qnn_schedule import ScheduledOp, totals
from converters.ir import Origin
from converters.report import ONE_TOKEN
from converters.targets.cost import Work, cost_by_node
from converters.targets.hexagon.chips import Chip
from converters.targets.qnn.context import origin_of
from converters.targets.recorder import Recorder


def record_schedule(
    schedule: Sequence[ScheduledOp], origins: Mapping[str, Origin], chip: Chip, recorder: Recorder
) -> None:
    found = {name: [origin] for name in {op.node for op in schedule} if (origin := origin_of(name, origins))}
    pieces = (Work(found.get(op.node, ()), op.bytes) for op in schedule if op.unit != "other")
    source, sums = f"what the vector and matrix units touch in Qualcomm's schedule for {chip.name}", totals(schedule)
    source += ONE_TOKEN if recorder.manifest.language else ""
    recorder.report.cost = cost_by_node("bytes", source, pieces).model_copy(update={"dram_bytes": sums.dram_bytes})
    if sums.spilled_bytes:
        message = (
            f"Qualcomm's compiler spills {sums.spilled_bytes:,} bytes to DRAM in each run, because the tensors "
            f"don't fit the VTCM of {chip.name}."
        )
        recorder.diagnostics.append(warning(Code.SPILLS, message, "Smaller inputs, or quantize=int8, need less."))
