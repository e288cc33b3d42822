"""Describes the sources of a bundle's benchmark, and parses its output."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from converters.report import DeviceRun, KernelTime

NO_DEVICE_STATUS = 4


@dataclass(frozen=True)
class Benchmark:
    text: str  # This release's benchmark.c, since an older bundle's can't write its outputs.
    host_source: Path | None
    headers: Sequence[Path]
    data: Sequence[Path]  # The files that the benchmark loads.
    library: str | None = None  # The runtime that the user puts on the device, if the system doesn't have it.

    @property
    def sources(self) -> list[Path]:
        return [self.host_source] if self.host_source else []

    @property
    def files(self) -> list[Path]:
        return [*self.sources, *self.headers, *self.data]


def read_times(printed: str, device: str) -> DeviceRun:
    """Parses the benchmark's times, skipping any lines that a driver prints. Raises ValueError if there are none."""
    accelerator = re.search(r"^(.+): ready in \d", printed, re.MULTILINE)
    whole = re.search(r"^ *(\d{1,12}\.\d+) ms  whole run, the fastest of (\d{1,9})", printed, re.MULTILINE)
    if not (accelerator and whole):
        raise ValueError("the benchmark printed no times")
    kernels = re.findall(r"^ *(\d{1,12}\.\d+) ms  (step\w+)", printed, re.MULTILINE)
    return DeviceRun(
        name=device,
        accelerator=accelerator[1][:400],
        latency_ms=float(whole[1]),
        runs=int(whole[2]),
        kernels=[KernelTime(name=name, ms=float(ms)) for ms, name in kernels],
    )
