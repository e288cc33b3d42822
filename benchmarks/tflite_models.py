"""Converts and verifies every .tflite file under a folder, on every target, beside Arm's converter.

    .venv/bin/python -m benchmarks.tflite_models FOLDER [--only REGEX] [--targets A,B] [--peer COMMAND] [--jobs N]

benchmarks/README.md says how to fill the folder. `--peer` is the path of tosa-converter-for-tflite. Exits 1 if an
artifact is wrong, or if under 98% of the files that LiteRT runs verify on all the targets.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from converters import convert
from converters.engines.isolation import EngineError, engine_process
from converters.report import Report

TARGETS = "tosa,stablehlo,hexagon,adreno"


def run_on_ones(path: Path) -> None:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(model_path=str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    for one in interpreter.get_input_details():
        interpreter.set_tensor(one["index"], np.ones(one["shape"], one["dtype"]))
    interpreter.invoke()


def litert_runs(path: Path) -> bool:
    from benchmarks.tflite_models import run_on_ones  # The helper process can't find it in __main__.

    try:
        engine_process(run_on_ones, path)
    except EngineError:
        return False
    return True


def outcome_of(report: Report) -> str:
    check = report.verification
    if check.status == "passed":
        return "exact" if all(output.max_abs_error == 0 for output in check.outputs) else "verified"
    if check.status == "failed":
        return "wrong"
    return "refused" if report.errors else "unverified"


def peer_outcome(command: str, path: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "out.mlir")
        if subprocess.run([command, path, "--text", "-o", text], capture_output=True, check=False).returncode:
            return "failed"
        return "left TFLite operators" if re.search(rb'= "?tfl\.', text.read_bytes()) else "converted"


def measure(path: Path, targets: list[str], peer: str | None) -> Counter[tuple[str, str]]:
    counts: Counter[tuple[str, str]] = Counter()
    is_runnable, outcomes, reasons, seconds = litert_runs(path), {}, [], []
    for target in targets:
        with tempfile.TemporaryDirectory() as folder:
            started = time.monotonic()
            report = convert(path, target, Path(folder), diagnose_seconds=0)
        seconds.append(f"{time.monotonic() - started:.1f}")
        outcomes[target] = outcome_of(report)
        reasons += [found.message for found in report.errors[:1]] or [report.verification.reason or ""]
    if peer:
        outcomes["peer"] = peer_outcome(peer, path)
    group = "LiteRT runs" if is_runnable else "LiteRT refuses"
    counts.update([(group, "files"), *((group, f"{name}: {outcome}") for name, outcome in outcomes.items())])
    counts[group, "verified on all"] += all(outcomes[target] in ("exact", "verified") for target in targets)
    counts["any", "wrong"] += "wrong" in outcomes.values()
    print(f"{path.name}: {', '.join(outcomes.values())} ({', '.join(seconds)} s) {max(reasons)[:250]}", flush=True)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="matched against each file's path")
    parser.add_argument("--targets", default=TARGETS)
    parser.add_argument("--peer")
    parser.add_argument("--jobs", type=int, default=1)
    given = parser.parse_args()
    paths = [path for path in sorted(given.folder.rglob("*.tflite")) if re.search(given.only, str(path))]
    with ProcessPoolExecutor(given.jobs) as pool:
        counts = sum(pool.map(partial(measure, targets=given.targets.split(","), peer=given.peer), paths), Counter())
    for (group, what), count in sorted(counts.items()):
        print(f"{group}: {what}: {count}")
    is_enough = counts["LiteRT runs", "verified on all"] >= 0.98 * counts["LiteRT runs", "files"]
    return int(counts["any", "wrong"] > 0 or not is_enough)


if __name__ == "__main__":
    sys.exit(main())
