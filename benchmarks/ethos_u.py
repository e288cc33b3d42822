"""Vela's cycle estimate on an Ethos-U85-256 for our integer TOSA, beside that for the .tflite file itself.

    .venv/bin/python -m benchmarks.ethos_u MODEL.tflite...

Exits 1 if an artifact is not verified, leaves an operator to the CPU, or takes over 1.02 times the cycles.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from converters import convert
from tests.support.vela import vela

MOST_RATIO = 1.02


def measure(model: Path) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        status = convert(model, "tosa", out := Path(folder, "out"), profile="int").verification.status
        if status != "passed":
            print(f"{model.name}: verification {status}")
            return False
        theirs, ours = vela(model, folder), vela(out / "model.tosa", folder)
    ratio = ours.cycles / theirs.cycles
    print(f"| {model.stem} | {theirs.cycles:,} | {ours.cycles:,} | {ratio:.3f} | {ours.cpu_operators} |", flush=True)
    return ratio <= MOST_RATIO and ours.cpu_operators == 0


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("models", type=Path, nargs="+")
    models = parser.parse_args().models
    print("| Model | Cycles of the file | Of our TOSA | Ratio | Operators on the CPU |\n|---|---|---|---|---|")
    outcomes = [measure(model) for model in models]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
