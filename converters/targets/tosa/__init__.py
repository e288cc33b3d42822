"""TOSA 1.0 at level 8K, as a flatbuffer and as MLIR."""

from typing import Literal, Self

from pydantic import Field, model_validator

from converters.formats.artifacts import TOSA_FLATBUFFER, TOSA_TEXT
from converters.options import Options
from converters.targets.target import Target


class TosaOptions(Options):
    profile: Literal["auto", "int"] = Field(
        "auto", description="`int` gives an integer-only PRO-INT module or refuses, and implies quantized_io."
    )

    def artifact_names(self) -> list[str]:
        return [TOSA_FLATBUFFER, TOSA_TEXT]

    @model_validator(mode="after")
    def _has_no_state(self) -> Self:
        if self.llm:
            raise ValueError(
                "llm needs the target adreno, hexagon or stablehlo. On TOSA, the KV cache stays inputs and outputs"
            )
        return self


TOSA = Target(
    name="tosa",
    description="TOSA 1.0, for Arm's Vela, IREE and other TOSA consumers.",
    verified_on="Arm's validator and reference model",
    options=TosaOptions,
    compiler_class="converters.targets.tosa.compiler:TosaCompiler",
)
