"""Arm's compiler for Ethos-U, as a consumer of TOSA and of TFLite."""

import re
import subprocess
from typing import NamedTuple

from tests.support.mlir import TOOLS

U55, U85 = "ethos-u55-128", "ethos-u85-256"


class Estimate(NamedTuple):
    cycles: int
    cpu_operators: int


def vela(model, folder, accelerator=U85):
    flags = ["--accelerator-config", accelerator, "--verbose-cycle-estimate", "--output-dir", folder]
    said = subprocess.run([TOOLS / "vela", model, *flags], capture_output=True, text=True, check=True).stdout
    return Estimate(*(int(re.search(rf"{label}\s+(\d+)", said)[1]) for label in ("Total cycles", "CPU operators =")))
