"""Hexagon: C with HVX kernels, or a context binary from Qualcomm's own compiler."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from converters.formats.artifacts import (
    C_HEADER,
    C_SOURCE,
    HEXAGON_GUIDE,
    HEXAGON_LIBRARY,
    HEXAGON_RUNNER,
    WEIGHTS,
)
from converters.options import CANONICALIZE_QNN, Options
from converters.targets.target import Target


class HexagonOptions(Options):
    canonicalize_qnn: bool = Field(False, description=CANONICALIZE_QNN)
    backend: Literal["c", "qnn"] = Field(
        "c", description="`c` gives C with HVX kernels. `qnn` gives an HTP context binary, and needs the extra `qnn`."
    )
    arch: Literal["v66", "v68", "v69", "v73"] = Field(
        "v68", description="The Hexagon version to build for. With backend=qnn the default is v73."
    )
    soc_model: int | None = Field(
        None, ge=1, description="With backend=qnn, Qualcomm's number for the chip. The default follows `arch`."
    )
    emulation_seconds: float = Field(
        60,
        ge=0,
        allow_inf_nan=False,
        description="A model estimated to take longer than this under the emulator is verified on its host build.",
    )

    @model_validator(mode="before")
    @classmethod
    def _qnn_default_arch(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"arch": "v73", **given} if given.get("backend") == "qnn" else given

    @model_validator(mode="after")
    def _fits_the_backend(self) -> Self:
        if self.backend == "qnn" and self.arch == "v66":
            raise ValueError("backend=qnn needs arch v68 or later, since v66 has no HTP")
        if self.backend == "qnn" and self.quantized_io:
            raise ValueError("backend=qnn keeps the model's own inputs and outputs, so it can't take quantized_io")
        if self.backend == "c" and self.soc_model:
            raise ValueError("soc_model needs backend=qnn")
        return self


HEXAGON = Target(
    name="hexagon",
    description="C with HVX kernels for Qualcomm's Hexagon DSPs, or with backend=qnn, an HTP context binary.",
    artifacts=(C_SOURCE, C_HEADER, WEIGHTS, HEXAGON_LIBRARY, HEXAGON_RUNNER, HEXAGON_GUIDE),
    verified_on="qemu-hexagon, or with backend=qnn, Qualcomm's HTP emulation",
    options=HexagonOptions,
    compiler_class="converters.targets.hexagon.compiler:compiler_for",
)
