"""The operator support table. benchmarks/conformance.py writes support.json; nobody edits it by hand."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

SUPPORT_FILE = Path(__file__).with_name("support.json")


class OperatorSupport(BaseModel):
    name: str
    status: Literal["supported", "partial", "unsupported", "untested"]
    passed: int = Field(description="Of the onnx package's test cases, how many ran with the right result.")
    cases: int


def operator_support(target: str) -> list[OperatorSupport]:
    table = []
    for name, row in json.loads(SUPPORT_FILE.read_bytes()).items():
        passed, cases = row["passed"].get(target, 0), row["cases"]
        status: Literal["supported", "partial", "unsupported", "untested"]
        if cases == 0:
            status = "untested" if row["imported"] else "unsupported"
        else:
            status = "supported" if passed == cases else "partial" if passed else "unsupported"
        table.append(OperatorSupport(name=name, status=status, passed=passed, cases=cases))
    return table
