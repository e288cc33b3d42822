"""The operator support table. benchmarks/conformance.py writes support.json; nobody edits it by hand."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from converters.targets import TARGETS

SUPPORT_FILE = Path(__file__).with_name("support.json")
# A target and its options, by the name of their column.
COLUMNS: dict[str, tuple[str, dict[str, str]]] = {name: (name, {}) for name in TARGETS}
COLUMNS["qnn"] = "hexagon", {"backend": "qnn"}

OperatorSource = Literal["onnx", "onnxruntime", "stablehlo", "tflite", "tosa"]
SupportStatus = Literal["supported", "partial", "unsupported", "untested"]


class OperatorSupport(BaseModel):
    name: str
    source: OperatorSource = Field(description="Whose operator it is. `onnx` is the standard's own domain.")
    status: SupportStatus = Field(description="`untested`: it is read, but has no case, so a target may refuse it.")
    passed: int = Field(description="How many cases gave the right result. Outside `onnx`: how many legalize.")
    cases: int
    refusals: list[str] = Field(description="Why the other cases are refused.")


def _status(is_imported: bool, passed: int, cases: int) -> SupportStatus:
    if cases == 0:
        return "untested" if is_imported else "unsupported"
    if passed == cases:
        return "supported"
    return "partial" if passed else "unsupported"


def operator_support(column: str) -> list[OperatorSupport]:
    table = []
    for name, row in json.loads(SUPPORT_FILE.read_bytes()).items():
        passed, cases = row["passed"].get(column, 0), row["cases"]
        status, refusals = _status(row["imported"], passed, cases), row["refusals"].get(column, [])
        table.append(
            OperatorSupport(
                name=name, source=row["source"], status=status, passed=passed, cases=cases, refusals=refusals
            )
        )
    return table
