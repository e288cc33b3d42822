"""Vela's cycle estimate for our TOSA on an Ethos-U55-128 and an Ethos-U85-256.

    .venv/bin/python -m benchmarks.ethos_u [--no-verify] MODEL...

A .tflite file is also given to Vela directly, and counts if Vela places all of it. An .onnx file is quantized to int8
with the .npz beside it. Exits 1 if an artifact is wrong.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from converters import convert
from converters.engines import vela
from converters.engines.isolation import EngineError
from converters.report import Report

ACCELERATORS = "ethos-u55-128", "ethos-u85-256"


def direct_cycles(model: Path, accelerator: str) -> int | None:
    try:
        estimate = vela.compile_for(accelerator, model)
    except EngineError:
        return None
    return None if any(one.kind == "Passthrough" for one in estimate.commands) else estimate.cycles


def converted(model: Path, accelerator: str, verify: bool) -> Report:
    options: dict[str, Any] = {"accelerator": accelerator, "verify": verify}
    if model.suffix == ".onnx":  # The loss is not what is measured here, and seeded weights make it meaningless.
        options |= {"quantize": "int8", "inputs": model.with_suffix(".npz"), "min_snr_db": -50}
    with tempfile.TemporaryDirectory() as folder:
        return convert(model, "tosa", Path(folder, "out"), **options)


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--no-verify", action="store_true")
    arguments, wrong = parser.parse_args(), 0
    for accelerator in ACCELERATORS:
        ratios = {}
        for model in arguments.models:
            theirs = direct_cycles(model, accelerator) if model.suffix == ".tflite" else None
            if model.suffix == ".tflite" and not theirs:
                continue
            report = converted(model, accelerator, not arguments.no_verify)
            wrong += report.verification.status == "failed"
            if report.cost is None:
                print(f"{accelerator} {model.stem}: refused. {report.errors[0].message[-150:]}", flush=True)
                continue
            ratios |= {model.stem: report.cost.value / theirs} if theirs else {}
            beside = f" ÷ {theirs:,} = {ratios[model.stem]:.2f}" if theirs else ""
            print(
                f"{accelerator} {model.stem}: {report.cost.value:,}{beside}, {report.verification.status}", flush=True
            )
        if ratios:
            worst, over = max(ratios, key=ratios.__getitem__), sum(ratio > 1.1 for ratio in ratios.values())
            mean = statistics.geometric_mean(ratios.values())
            print(f"{accelerator}: {len(ratios)} files, geometric mean {mean:.2f}, {over} over 1.1")
            print(f"{accelerator}: the worst is {worst}, at {ratios[worst]:.2f}")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
