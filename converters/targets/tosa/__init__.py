"""TOSA 1.0 at level 8K, as a flatbuffer and as MLIR."""

from typing import Literal

from pydantic import Field

from converters.options import Options
from converters.targets.target import Target

FLATBUFFER, TEXT = "model.tosa", "model.tosa.mlir"


class TosaOptions(Options):
    profile: Literal["auto", "int"] = Field(
        "auto", description="`int` gives an integer-only PRO-INT module or refuses, and implies quantized_io."
    )


TOSA = Target(
    name="tosa",
    description="TOSA 1.0, for Arm's Vela, IREE and other TOSA consumers.",
    artifacts=(FLATBUFFER, TEXT),
    verified_on="Arm's validator and reference model",
    options=TosaOptions,
    backend_class="converters.targets.tosa.backend:TosaBackend",
)
