"""Hexagon: C with HVX kernels, or a context binary from Qualcomm's own compiler."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from converters.formats.artifacts import (
    HEXAGON_GUIDE,
    HEXAGON_HOST_HEADER,
    HEXAGON_HOST_SOURCE,
    HEXAGON_LIBRARY,
    HEXAGON_RUNNER,
    HEXAGON_SKELETON,
    HEXAGON_SKELETON_SOURCE,
    QNN_CONTEXT,
    QNN_CONTEXT_MODEL,
    QNN_GUIDE,
    QNN_MODEL,
)
from converters.formats.prefix import prefixed_prose
from converters.options import CANONICALIZE_QNN, Scope
from converters.targets.c_options import COptions
from converters.targets.hexagon.chips import BY_NAME, BY_NUMBER, CHIPS, Arch, Chip, default_chip
from converters.targets.target import Target


class HexagonOptions(COptions):
    canonicalize_qnn: Annotated[bool, Scope.NEEDS_C] = Field(False, description=CANONICALIZE_QNN)
    backend: Literal["c", "qnn"] = Field(
        "c",
        description="`c` gives C with HVX kernels. `qnn` gives ONNX for Qualcomm's compiler, and with the extra `qnn`, "
        "an HTP context binary.",
    )
    arch: Arch = Field(
        "v68", description="The Hexagon version to build for. The default follows `soc`, and with backend=qnn is v73."
    )
    soc: str | None = Field(None, description="The chip, such as SM8650. It sets `arch`.")
    soc_model: int | None = Field(None, ge=1, description="With backend=qnn, QNN's number for the chip.")
    emulation_seconds: Annotated[float, Scope.NEEDS_C] = Field(
        60,
        ge=0,
        allow_inf_nan=False,
        description="If emulating would take longer, the model runs on the host, and a part of each step is emulated.",
    )

    def artifact_names(self) -> list[str]:
        if self.backend == "qnn":
            return [QNN_MODEL, QNN_CONTEXT_MODEL, QNN_CONTEXT, QNN_GUIDE]
        for_the_dsp = HEXAGON_LIBRARY, HEXAGON_RUNNER, prefixed_prose(HEXAGON_SKELETON, self.prefix)
        for_an_app = HEXAGON_SKELETON_SOURCE, HEXAGON_HOST_SOURCE, HEXAGON_HOST_HEADER, HEXAGON_GUIDE
        return [*super().artifact_names(), *for_the_dsp, *for_an_app]

    @model_validator(mode="before")
    @classmethod
    def _default_arch(cls, given: dict[str, Any]) -> dict[str, Any]:
        named = BY_NAME.get(str(given.get("soc")).upper())
        numbered = next((chip for chip in CHIPS if str(chip.number) == str(given.get("soc_model"))), None)
        if chip := named or numbered:
            return {"arch": chip.arch, **given}
        return {"arch": "v73", **given} if given.get("backend") == "qnn" else given

    @field_validator("soc")
    @classmethod
    def _known_chip(cls, name: str | None) -> str | None:
        if name is not None and name.upper() not in BY_NAME:
            # No near name is suggested, because chips with similar names differ in architecture.
            others = "For another, give its arch, and with backend=qnn its soc_model"
            raise ValueError(f"unknown chip. Known: {', '.join(sorted(BY_NAME))}. {others}")
        return name and name.upper()

    @property
    def chip(self) -> Chip:
        """The chip that backend=qnn compiles for. An unlisted `soc_model` is passed on unchecked."""
        if self.soc:
            return BY_NAME[self.soc]
        if self.soc_model:
            return BY_NUMBER.get(self.soc_model) or Chip(f"soc_model {self.soc_model}", self.soc_model, self.arch, True)
        return default_chip(self.arch)

    @model_validator(mode="after")
    def _fits_the_backend(self) -> Self:
        if self.backend == "qnn" and self.arch == "v66":
            raise ValueError("backend=qnn needs arch v68 or later, since v66 has no HTP")
        if self.backend == "qnn" and self.quantized_io:
            raise ValueError("backend=qnn keeps the model's own inputs and outputs, so it can't take quantized_io")
        if self.backend == "qnn" and (name := self._changed(Scope.NEEDS_C)):
            raise ValueError(f'backend=qnn makes no C, so it can\'t take "{name}"')
        if self.backend == "qnn" and self.llm:
            raise ValueError("llm needs backend=c, since a context binary keeps no state")
        if self.backend == "c" and self.soc_model:
            raise ValueError("soc_model needs backend=qnn")
        if self.soc and self.soc_model not in (None, self.chip.number):
            raise ValueError(f"soc={self.soc} is soc_model {self.chip.number}, not {self.soc_model}. Give one of them")
        if (self.soc or self.soc_model) and self.chip.arch != self.arch:
            raise ValueError(f"{self.chip.name} is {self.chip.arch}, not {self.arch}. Leave arch out")
        return self


HEXAGON = Target(
    name="hexagon",
    description="C with HVX kernels for Qualcomm's Hexagon DSPs, or with backend=qnn, an HTP context binary.",
    verified_on="qemu-hexagon, or with backend=qnn, Qualcomm's HTP emulation",
    options=HexagonOptions,
    compiler_class="converters.targets.hexagon.compiler:compiler_for",
)
