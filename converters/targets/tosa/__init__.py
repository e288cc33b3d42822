"""TOSA 1.0 at level 8K, as a flatbuffer and as MLIR."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from converters.formats.artifacts import TOSA_FLATBUFFER, TOSA_TEXT, VELA_MODEL
from converters.options import Options
from converters.targets.target import Target

Accelerator = Literal[
    "ethos-u55-32", "ethos-u55-64", "ethos-u55-128", "ethos-u55-256", "ethos-u65-256", "ethos-u65-512",
    "ethos-u85-128", "ethos-u85-256", "ethos-u85-512", "ethos-u85-1024", "ethos-u85-2048",
]  # fmt: skip


class TosaOptions(Options):
    profile: Literal["auto", "int"] = Field(
        "auto", description="`int` gives an integer-only PRO-INT module or refuses, and implies quantized_io."
    )
    accelerator: Accelerator | None = Field(
        None, description="The Ethos-U to legalize for, and to compile for with Vela. It implies profile=int."
    )

    @property
    def why_stateless(self) -> str:
        return "a TOSA module is one function without state"

    def artifact_names(self) -> list[str]:
        return [TOSA_FLATBUFFER, TOSA_TEXT, *[VELA_MODEL] * bool(self.accelerator)]

    @model_validator(mode="before")
    @classmethod
    def _is_integer_only_on_an_accelerator(cls, given: dict[str, Any]) -> dict[str, Any]:
        implies_int = given.get("accelerator") and given.get("profile", "auto") == "auto"
        return {**given, "profile": "int"} if implies_int else given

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
