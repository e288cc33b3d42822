"""TOSA 1.0 at level 8K, as a flatbuffer and as MLIR."""

from typing import Literal

from pydantic import Field

from converters.formats.artifacts import TOSA_FLATBUFFER, TOSA_TEXT
from converters.options import Options
from converters.targets.target import Target


class TosaOptions(Options):
    profile: Literal["auto", "int"] = Field(
        "auto", description="`int` gives an integer-only PRO-INT module or refuses, and implies quantized_io."
    )


TOSA = Target(
    name="tosa",
    description="TOSA 1.0, for Arm's Vela, IREE and other TOSA consumers.",
    artifacts=(TOSA_FLATBUFFER, TOSA_TEXT),
    verified_on="Arm's validator and reference model",
    options=TosaOptions,
    compiler_class="converters.targets.tosa.compiler:TosaCompiler",
)
