"""Adreno: OpenCL kernels, and the C that runs them on a phone."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, model_validator

from converters.formats.artifacts import ADRENO_GUIDE, OPENCL_KERNELS
from converters.targets.adreno.devices import DeviceName
from converters.targets.c_options import COptions
from converters.targets.target import Target


class AdrenoOptions(COptions):
    device: DeviceName = Field("7xx", description="The Adreno series whose limits the kernels must fit.")
    precision: Literal["fp32", "fp16"] = Field(
        "fp32", description="How floats are stored on the device. Arithmetic, inputs and outputs stay as they are."
    )
    arithmetic: Literal["float", "half"] = Field(
        "float", description="`half` multiplies by weights in float16, and implies `precision=fp16`."
    )
    storage: Literal["image", "buffer"] = Field(
        "image", description="Images go through the texture cache. A tensor too large for one is a buffer anyway."
    )

    def artifact_names(self) -> list[str]:
        return [OPENCL_KERNELS, *super().artifact_names(), ADRENO_GUIDE]

    @model_validator(mode="before")
    @classmethod
    def _halves_are_stored_as_halves(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        is_implied = given.get("arithmetic") == "half" and given.get("precision", "fp32") == "fp32"
        return {**given, "precision": "fp16"} if is_implied else given


ADRENO = Target(
    name="adreno",
    description="OpenCL C 1.2 kernels for Qualcomm's Adreno GPUs, with host code for a CMake project.",
    verified_on="any OpenCL device; PoCL where there is no GPU",
    options=AdrenoOptions,
    compiler_class="converters.targets.adreno.compiler:AdrenoCompiler",
)
