"""Converts and verifies whole models on every target. `export_models.py` writes the folder.

.venv/bin/python -m benchmarks.models FOLDER [--only PATTERN] [--target T]... [--emulate]
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import converters
from converters.targets import TARGETS


def verdict(model: Path, target: str, emulate: bool) -> tuple[bool, str]:
    started, inputs = time.monotonic(), model.with_name(f"{model.name.partition('.')[0]}.npz")
    with tempfile.TemporaryDirectory() as out:
        report = converters.convert(
            model, target, out, inputs=inputs, **({"emulation_seconds": 1800} if emulate else {})
        )
    check = report.verification
    if check.status != "passed":
        return False, " ".join(map(str, report.errors[:3] or report.diagnostics))[:900]
    used = max(output.error_ratio for output in check.outputs)
    return True, f"{used:.0%} of the tolerance, {time.monotonic() - started:.0f} s, on {check.engine}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="*", metavar="PATTERN")
    parser.add_argument("--target", action="append", choices=list(TARGETS))
    parser.add_argument("--emulate", action="store_true", help="with --target hexagon: emulate even slow models")
    arguments, outcomes = parser.parse_args(), []
    for target in arguments.target or TARGETS:
        for path in sorted(arguments.folder.glob(f"{arguments.only}.onnx")):
            passed, text = verdict(path, target, arguments.emulate)
            outcomes.append(passed)
            print(f"{path.stem:24} {target:10} {'passed' if passed else 'FAILED'}  {text}", flush=True)
    print(f"{sum(outcomes)} of {len(outcomes)} verified")
    sys.exit(not (outcomes and all(outcomes)))
