"""Runs Vela, Arm's compiler for Ethos-U, and reads its estimates."""

import csv
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from converters.engines.isolation import EngineError, auxiliary_process


class CommandEstimate(NamedTuple):
    """One NPU operation of Vela's schedule."""

    operator: int  # The place in the input file of the operator that it comes from.
    kind: str
    cycles: int
    sram_bytes: int  # The SRAM that is in use while it runs.
    weight_bytes: int


@dataclass(frozen=True)
class Estimate:
    source: str
    cycles: int
    sram_bytes: int
    dram_bytes: int
    flash_bytes: int
    commands: list[CommandEstimate]

    @property
    def is_all_placed(self) -> bool:
        """False if operators of a TFLite file stay on the CPU, whose cycles are not counted."""
        return all(one.kind != "Passthrough" for one in self.commands)


def compile_for(accelerator: str, model: Path, compiled: Path | None = None) -> Estimate:
    """Compiles a .tosa or .tflite file with Vela's default memories for the accelerator. Raises EngineError."""
    try:
        return auxiliary_process(_compile, accelerator, model, compiled, "Performance")
    except EngineError as failure:
        if "Failed to allocate" not in str(failure):  # Its fastest schedule can overrun the SRAM that it planned for.
            raise
        limit = re.search(r"limit (\d+)", str(failure))
    # Whether it does depends on the exact size, so a little less SRAM often gives a schedule that is nearly as fast.
    for sram_bytes in (int(limit[1]) // 16 * share for share in (15, 12)) if limit else ():
        with suppress(EngineError):
            return auxiliary_process(_compile, accelerator, model, compiled, "Performance", sram_bytes)
    return auxiliary_process(_compile, accelerator, model, compiled, "Size")


def _compile(
    accelerator: str, model: Path, compiled: Path | None, goal: str, sram_bytes: int | None = None
) -> Estimate:
    from ethosu.vela import vela

    with tempfile.TemporaryDirectory() as scratch:
        folder, flags = Path(scratch), ["--accelerator-config", accelerator, "--optimise", goal, "--enable-debug-db"]
        flags += ["--arena-cache-size", str(sram_bytes)] if sram_bytes else []
        if vela.main([str(model.absolute()), *flags, "--output-dir", scratch]):
            raise EngineError("Vela refused the model.")
        if compiled:
            shutil.move(folder / f"{model.stem}_vela.tflite", compiled)
        (summary,) = csv.DictReader(next(folder.glob("*_summary_*.csv")).read_text().splitlines())
        tables = {
            table.get("name"): list(csv.DictReader((table.text or "").strip().splitlines()))
            for table in ElementTree.parse(folder / f"{model.stem}_debug.xml").getroot()
        }
    operators = {row["id"]: int(row["ext_key"]) for row in tables.get("source", [])}
    weights = {
        row["id"]: int(row["weight_total_bytes"] or 0) + int(row["scales_total_bytes"] or 0)
        for row in tables.get("perf_debug", [])
    }
    commands = [
        CommandEstimate(
            operators.get(row["source_id"], -1),
            row["operator"],
            int(row["op_cycles"]),
            int(row["staging_usage"]),
            weights.get(row["id"], 0),
        )
        for row in tables.get("perf", [])
    ]
    sram, dram, *flash = (
        round(float(summary[f"{memory}_memory_used"]) * 1024)
        for memory in ("sram", "dram", "on_chip_flash", "off_chip_flash")
    )
    memories = f"{summary['system_config']}, {summary['memory_mode']}, optimised for {goal.lower()}"
    memories += f", with --arena-cache-size {sram_bytes}" if sram_bytes else ""
    source = f"Vela {version('ethos-u-vela')} for {accelerator} ({memories})"
    return Estimate(source, int(summary["cycles_total"]), sram, dram, sum(flash), commands)
