"""Hexagon: C with HVX kernels, or a context binary from Qualcomm's own compiler."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from converters.formats.artifacts import (
    GENAI_CONFIG,
    HEXAGON_GUIDE,
    HEXAGON_HOST_HEADER,
    HEXAGON_HOST_SOURCE,
    HEXAGON_LIBRARY,
    HEXAGON_RUNNER,
    HEXAGON_SKELETON,
    HEXAGON_SKELETON_SOURCE,
    QNN_CONTEXT,
    QNN_CONTEXT_MODEL,
    QNN_DLC,
    QNN_GENERATE_EXAMPLE,
    QNN_GUIDE,
    QNN_HOST_WEIGHTS,
    QNN_MODEL,
    QNN_WEIGHTS,
    qnn_names,
)
from converters.formats.prefix import prefixed_prose
from converters.options import CANONICALIZE_QNN, Scope
from converters.targets.c_options import COptions
from converters.targets.hexagon.chips import BY_NAME, BY_NUMBER, Arch, Chip, default_chip
from converters.targets.target import Target

# The default of `arch`, by the values of other options. The first option that has an entry decides.
_ARCH_BY: dict[str, Any] = {
    "soc": {name: chip.arch for name, chip in BY_NAME.items()},
    "soc_model": {str(number): chip.arch for number, chip in BY_NUMBER.items()},
    "backend": {"qnn": "v73"},
}


class HexagonOptions(COptions):
    canonicalize_qnn: Annotated[bool, Scope.NEEDS_C] = Field(False, description=CANONICALIZE_QNN)
    backend: Literal["c", "qnn"] = Field(
        "c",
        description="`c` gives C with HVX kernels. `qnn` gives ONNX for Qualcomm's compiler, and with the extra `qnn`, "
        "an HTP context binary.",
    )
    arch: Arch = Field(
        "v68",
        description="The Hexagon version to build for. The default follows `soc`, and with backend=qnn is v73.",
        json_schema_extra={"x-default-by": [[name, table] for name, table in _ARCH_BY.items()]},
    )
    soc: str | None = Field(
        None,
        description="The chip, such as SM8650. It sets `arch`. With backend=qnn, each of a list gets a binary.",
        json_schema_extra={"x-list-of": [*sorted(BY_NAME)], "x-several-need": {"backend": "qnn"}},
    )
    soc_model: int | None = Field(None, ge=1, description="With backend=qnn, QNN's number for the chip.")
    emulation_seconds: float = Field(
        60,
        ge=0,
        allow_inf_nan=False,
        description="If emulating would take longer, the model runs on the host, and a part of each step is emulated. "
        "With backend=qnn and `llm`, the check decodes as many tokens as take this long.",
    )

    @property
    def why_stateless(self) -> str | None:
        return "backend=qnn makes one function without state" if self.backend == "qnn" else None

    def artifact_names(self) -> list[str]:
        if self.backend == "qnn" and self.llm:
            graphs = *qnn_names("*"), "model_*_ctx_qnn.bin", "host_*.onnx"
            return [*graphs, QNN_WEIGHTS, QNN_HOST_WEIGHTS, QNN_GUIDE, QNN_GENERATE_EXAMPLE, GENAI_CONFIG]
        if self.backend == "qnn":
            others = [QNN_WEIGHTS, *qnn_names("*"), "model_*_ctx_qnn.bin"] * (
                len(self.chips) > 1 or bool(self.max_dims)
            )
            return [QNN_MODEL, QNN_CONTEXT_MODEL, QNN_CONTEXT, QNN_DLC, QNN_GUIDE, *others]
        for_the_dsp = HEXAGON_LIBRARY, HEXAGON_RUNNER, prefixed_prose(HEXAGON_SKELETON, self.prefix)
        for_an_app = HEXAGON_SKELETON_SOURCE, HEXAGON_HOST_SOURCE, HEXAGON_HOST_HEADER, HEXAGON_GUIDE
        return [*super().artifact_names(), *for_the_dsp, *for_an_app]

    @model_validator(mode="before")
    @classmethod
    def _default_arch(cls, given: dict[str, Any]) -> dict[str, Any]:
        if isinstance(listed := given.get("soc"), list | tuple):
            given = given | {"soc": ",".join(map(str, listed))}
        values = given | {"soc": str(given.get("soc")).partition(",")[0].strip().upper()}
        implied = (table.get(str(values.get(name))) for name, table in _ARCH_BY.items())
        return {"arch": arch, **given} if (arch := next(filter(None, implied), None)) else given

    @field_validator("soc")
    @classmethod
    def _known_chips(cls, listed: str | None) -> str | None:
        names = list(dict.fromkeys(name.strip().upper() for name in listed.split(","))) if listed is not None else []
        if unknown := [name for name in names if name not in BY_NAME]:
            # No near name is suggested, because chips with similar names differ in architecture.
            others = "For another, give its arch, and with backend=qnn its soc_model"
            raise ValueError(f'unknown chip "{unknown[0]}". Known: {", ".join(sorted(BY_NAME))}. {others}')
        return ",".join(names) or None

    @property
    def chips(self) -> list[Chip]:
        """The chips that backend=qnn compiles for. Those that QNN gives the same number share a binary."""
        named = [BY_NAME[name] for name in self.soc.split(",")] if self.soc else [self.chip]
        return [chip for n, chip in enumerate(named) if all(chip.number != x.number for x in named[:n])]

    @property
    def chip(self) -> Chip:
        """The first of `chips`. An unlisted `soc_model` is passed on unchecked."""
        if self.soc:
            return BY_NAME[self.soc.partition(",")[0]]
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
        generating = self.chips if self.backend == "qnn" and self.llm else []
        if unfit := [x.name for x in generating if not (x.has_float16 and x.shares_weights)]:
            raise ValueError(f"llm with backend=qnn needs v73 or later, with float16. Use backend=c for {unfit[0]}")
        if self.backend == "c" and self.soc and len(self.chips) > 1:
            raise ValueError("several chips need backend=qnn. C for the oldest of them runs on the others too")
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
