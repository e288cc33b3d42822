"""The limits of each Adreno series.

The host checks the image, allocation and work-group limits on the real device, so a wrong figure is an error and not
a wrong result. A figure that is known for one series is assumed for the others. They come from:

- images and work-groups: the driver's figures for an Adreno 643 in https://github.com/ggml-org/whisper.cpp/issues/3935,
  and for an 830 in https://github.com/ggml-org/llama.cpp/pull/17370;
- images and kernel arguments: `clinfo` on Qualcomm's driver, in https://github.com/BOINC/boinc/issues/3613;
- the largest allocation: the driver's figure for an 830, in llama.cpp's docs/backend/OPENCL.md;
- local memory, waves and cores (`num_ccu`): Mesa's src/freedreno/common/freedreno_devices.py. The 608 to 613 have 16 KB
  of local memory, and those from the 725 up have 32 KB. The 8xx has no double-size waves.

The kernels also avoid two reported faults of Qualcomm's compilers: https://github.com/qualcomm/GenieX/issues/1250 in
c/scalar.cl, and https://github.com/ggml-org/llama.cpp/issues/26476 in c/tiles.cl.
"""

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
