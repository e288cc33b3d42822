"""StableHLO, as a portable artifact and as text."""

from typing import Self

from pydantic import Field, model_validator

from converters.formats.artifacts import STABLEHLO_PORTABLE, STABLEHLO_TEXT, WEIGHTS, WEIGHTS_INDEX
from converters.options import Options
from converters.targets.target import Target


class StablehloOptions(Options):
    version: str = Field(
        "1.0.0",
        pattern=r"^[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}$",
        description="StableHLO version of the portable artifact. Any consumer at or above it can read the file.",
    )
    quantized_types: bool = Field(
        False, description="Emit !quant.uniform types instead of integer arithmetic. XLA can't run those directly."
    )
    dynamic: bool = Field(False, description="Keep the dimensions that no option binds open.")
    for_iree: bool = Field(False, description="With `dynamic`: use only the dynamic ops that IREE compiles.")

    @property
    def why_stateless(self) -> str | None:
        option = "dynamic" if self.dynamic else "quantized_types" if self.quantized_types else None
        return option and f'"{option}" makes one function without state'

    def artifact_names(self) -> list[str]:
        return [STABLEHLO_PORTABLE, STABLEHLO_TEXT, *([WEIGHTS, WEIGHTS_INDEX] if self.llm or self.state else [])]

    @model_validator(mode="after")
    def _one_or_the_other(self) -> Self:
        if self.dynamic and self.quantized_types:
            raise ValueError("dynamic can't be combined with quantized_types")
        if self.llm and (self.dynamic or self.quantized_types):
            raise ValueError("llm has static shapes and float types, so it takes neither dynamic nor quantized_types")
        if self.for_iree and not self.dynamic:
            raise ValueError("for_iree needs dynamic, since IREE compiles static shapes as they are")
        return self


STABLEHLO = Target(
    name="stablehlo",
    description="StableHLO, for XLA, IREE and other OpenXLA consumers.",
    verified_on="XLA on the CPU",
    options=StablehloOptions,
    compiler_class="converters.targets.stablehlo.compiler:StablehloCompiler",
)
