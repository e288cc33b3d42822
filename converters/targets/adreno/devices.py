"""The limits of each Adreno series. docs/adreno.md names the source of each figure."""

from dataclasses import dataclass
from typing import Literal

DeviceName = Literal["6xx", "7xx", "8xx"]


@dataclass(frozen=True)
class Device:
    wave_size: int  # The most work items that run in lockstep.
    model: int  # The GPU model that Mesa compiles for.
    cores: int
    opencl_c: str = "1.2"
    image_width: int = 16384
    image_height: int = 16384
    local_memory_bytes: int = 32768
    work_group_size: int = 1024  # The limit for the simplest kernel. The host queries each kernel's own.
    kernel_arguments: int = 128  # 1,024 bytes of pointers; also the most images that a kernel reads.
    largest_allocation: int = 1 << 30

    @property
    def full_launch(self) -> int:
        """The number of work items that gives every core four waves of 64."""
        return self.cores * 256


DEVICES: dict[DeviceName, Device] = {
    "6xx": Device(128, model=660, cores=3, local_memory_bytes=16384),
    "7xx": Device(128, model=740, cores=6),
    "8xx": Device(64, model=830, cores=6),
}
