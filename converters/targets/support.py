"""The operator support table. benchmarks/conformance.py writes support.json; nobody edits it by hand."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

SUPPORT_FILE = Path(__file__).with_name("support.json")

OperatorSource = Literal["onnx", "onnxruntime", "stablehlo", "tflite", "tosa"]
SupportStatus = Literal["supported", "partial", "unsupported", "untested"]


class OperatorSupport(BaseModel):
    name: str
    source: OperatorSource = Field(description="Whose operator it is. `onnx` is the standard's own domain.")
    status: SupportStatus = Field(description="`untested`: it converts, but the onnx package has no case for it.")
    passed: int = Field(description="How many of the onnx package's test cases gave the right result.")
    cases: int
    refusals: list[str] = Field(description="Why the other cases are refused.")


def _status(is_imported: bool, passed: int, cases: int) -> SupportStatus:
    if cases == 0:
        return "untested" if is_imported else "unsupported"
    if passed == cases:
        return "supported"
    return "partial" if passed else "unsupported"


def operator_support(target: str) -> list[OperatorSupport]:
    table = []
    for name, row in json.loads(SUPPORT_FILE.read_bytes()).items():
        passed, cases = row["passed"].get(target, 0), row["cases"]
        status, refusals = _status(row["imported"], passed, cases), row["refusals"].get(target, [])
        table.append(
            OperatorSupport(
                name=name, source=row["source"], status=status, passed=passed, cases=cases, refusals=refusals
            )
        )
    return table
