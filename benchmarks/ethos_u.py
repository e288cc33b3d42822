"""Vela's cycle estimate for our TOSA on an Ethos-U55-128 and an Ethos-U85-256.

    .venv/bin/python -m benchmarks.ethos_u [--no-verify] MODEL...

A .tflite file is also given to Vela directly, and counts if Vela places all of it. Both model.tosa and the delivered
model_vela.tflite are compared with that. An .onnx file is quantized to int8 with the .npz beside it.
Exits 1 if an artifact is wrong.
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
    return estimate.cycles if estimate.is_all_placed else None


def converted(model: Path, accelerator: str, verify: bool) -> tuple[Report, int | None]:
    """Also returns the cycles of model.tosa, which the job may have passed over for the source."""
    options: dict[str, Any] = {"accelerator": accelerator, "verify": verify}
    if model.suffix == ".onnx":  # The loss is not what is measured here, and seeded weights make it meaningless.
        options |= {"quantize": "int8", "inputs": model.with_suffix(".npz"), "min_snr_db": -50}
    with tempfile.TemporaryDirectory() as folder:
        report = convert(model, "tosa", Path(folder, "out"), **options)
        if any(found.code == "compiled_as_written" for found in report.diagnostics):
            return report, direct_cycles(Path(folder, "out/model.tosa"), accelerator)
        return report, report.cost and report.cost.value


def summary(ratios: dict[str, float]) -> str:
    worst, over = max(ratios, key=ratios.__getitem__), sum(ratio > 1.1 for ratio in ratios.values())
    mean = statistics.geometric_mean(ratios.values())
    return f"{len(ratios)} files, geometric mean {mean:.3f}, {over} over 1.1, worst {worst} at {ratios[worst]:.2f}"


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--no-verify", action="store_true")
    arguments, wrong = parser.parse_args(), 0
    for accelerator in ACCELERATORS:
        of_tosa, delivered = {}, {}
        for model in arguments.models:
            theirs = direct_cycles(model, accelerator) if model.suffix == ".tflite" else None
            if model.suffix == ".tflite" and not theirs:
                continue
            report, ours = converted(model, accelerator, not arguments.no_verify)
            wrong += report.verification.status == "failed"
            if report.cost is None:
                print(f"{accelerator} {model.stem}: refused. {report.errors[0].message[-150:]}", flush=True)
                continue
            if theirs:
                of_tosa[model.stem], delivered[model.stem] = ours / theirs, report.cost.value / theirs
            beside = f" ÷ {theirs:,} = {of_tosa[model.stem]:.2f}" if theirs else ""
            print(f"{accelerator} {model.stem}: {ours:,}{beside}, {report.verification.status}", flush=True)
        if of_tosa:
            print(f"{accelerator}, model.tosa: {summary(of_tosa)}\n{accelerator}, delivered: {summary(delivered)}")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
