"""Adreno: OpenCL kernels, and the C that runs them on a phone."""

from typing import Literal

from pydantic import Field

from converters.options import Options
from converters.targets.adreno.devices import DeviceName
from converters.targets.target import Target

KERNELS, SOURCE, HEADER, WEIGHTS = "kernels.cl", "model.c", "model.h", "weights.bin"
BUILD_FILE, BENCHMARK, SAMPLE, NOTE = "CMakeLists.txt", "benchmark.c", "sample.bin", "ADRENO.md"


class AdrenoOptions(Options):
    device: DeviceName = Field("7xx", description="The Adreno series whose limits the kernels keep to.")
    precision: Literal["fp32", "fp16"] = Field(
        "fp32", description="How floats are stored on the device. Arithmetic, inputs and outputs stay as they are."
    )
    storage: Literal["image", "buffer"] = Field(
        "image", description="Images go through the texture cache. A tensor too large for one is a buffer anyway."
    )


ADRENO = Target(
    name="adreno",
    description="OpenCL C 1.2 kernels for Qualcomm's Adreno GPUs, with host code for a CMake project.",
    artifacts=(KERNELS, SOURCE, HEADER, WEIGHTS, BUILD_FILE, BENCHMARK, SAMPLE, NOTE),
    verified_on="any OpenCL device; PoCL where there is no GPU",
    options=AdrenoOptions,
    backend_class="converters.targets.adreno.backend:AdrenoBackend",
)
