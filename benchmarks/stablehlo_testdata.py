"""Converts the programs of the StableHLO repository's `stablehlo/testdata`, and checks the delivered artifacts.

    .venv/bin/python -m benchmarks.stablehlo_testdata FOLDER [--target T]... [--only REGEX] [--jobs N]

A program's `@inputs` become run-time inputs, so folding passes nothing, and its `@expected` are the right results.
Programs with complex, bfloat16 or 8-bit float types are left out. Exits 1 if an artifact is wrong.
"""

import argparse
import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import converters
from converters.diagnostics import ConversionError
from converters.engines.isolation import EngineError
from converters.engines.stablehlo.xla import run_module
from converters.report import Report
from converters.targets import TARGETS
from converters.targets.bundles import open_bundle
from converters.verify.comparison import compare, default_tolerance

INELIGIBLE = re.compile(r"complex|bf16|f8E")


def constants_of(text: str, function: str) -> list[np.ndarray]:
    """Evaluates a function's constants on XLA, so that they don't depend on the parser under test."""
    found = re.search(rf"  func\.func private @{function}\(\).*?\n  }}\n", text, re.DOTALL)
    return run_module(found[0].replace(f"private @{function}", "@main").encode(), [[]])[0] if found else []


def with_run_time_inputs(text: str) -> str:
    """Rewrites `main` to take the values of `@inputs` as arguments, and to return what it checked."""
    checks = re.findall(r"custom_call @check\.\w+\((%[\w#]+), (%[\w#]+)\).*: \((tensor<[^>]*>)", text)
    expected = re.search(r"(%\w+)(?::\d+)? = call @expected", text)[1]
    checked = sorted((b, a, type) if b.split("#")[0] == expected else (a, b, type) for a, b, type in checks)
    text = re.sub(r"(?m)^.*(custom_call @check\.|= call @expected\(\)).*\n", "", text)
    types, arguments = ", ".join(type for _, _, type in checked), ""
    text = re.sub(r"\n    return .*", f"\n    return {', '.join(x for _, x, _ in checked)} : {types}", text, count=1)
    if call := re.search(r"call @inputs\(\) : \(\) -> (.*)", text):
        taken = re.findall(r"tensor<[^>]*>", call[1])
        names = [f"%input{number}" for number in range(len(taken))]
        arguments = ", ".join(f"{name}: {type}" for name, type in zip(names, taken, strict=True))
        text = text.replace(call[0], f"stablehlo.optimization_barrier {', '.join(names)} : {', '.join(taken)}")
    text = re.sub(r"  func\.func private @(inputs|expected)\(\).*?\n  }\n", "", text, flags=re.DOTALL)
    return re.sub(r"func\.func public @main\(\).*\{\n", f"func.func public @main({arguments}) -> ({types}) {{\n", text)


def first_error(report: Report) -> tuple[str, str]:
    is_wrong = report.errors[0].code in ("verification_mismatch", "artifact_rejected", "internal_error")
    stopped = "stopped" if report.verification.status == "failed" else "refused"
    return "wrong" if is_wrong else stopped, f"{report.errors[0].code}: {report.errors[0].message}"


def why_not_as_stored(folder: Path, report: Report, feeds: dict, expected: list[np.ndarray]) -> str | None:
    """Compares with the stored results, at the default tolerance for the coarsest float type at either end."""
    ends = *report.inputs, *report.outputs
    tolerance = default_tolerance(np.dtype(name) for x in ends for name in (x.dtype, x.artifact_dtype))
    try:
        if report.target == "adreno":
            open_bundle(folder).engine.validate()
        actual = converters.run(folder, feeds)
    except (EngineError, ConversionError) as failure:
        return str(failure)
    for (name, got), want in zip(actual.items(), expected, strict=True):
        if not (error := compare(name, got, want, tolerance)).passed or got.dtype != want.dtype:
            return str(error)
    return None


def outcome(path: Path, target: str) -> tuple[str, str]:
    """Classifies one program. `stopped` means that the target's types are too narrow, and verification says so."""
    text = path.read_text()
    feeds = {f"input_{number}": x for number, x in enumerate(constants_of(text, "inputs"))}
    with tempfile.TemporaryDirectory() as name:
        (model := Path(name, "model.mlir")).write_text(with_run_time_inputs(text))
        if (report := converters.convert(model, target, Path(name), inputs=feeds, verify=False)).errors:
            return first_error(report)
        if not (why := why_not_as_stored(Path(name), report, feeds, constants_of(text, "expected"))):
            return "passed", ""
        report = converters.convert(model, target, Path(name), inputs=feeds)
    return first_error(report) if report.errors else ("wrong", f"verification {report.verification.status}, but {why}")


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", action="append", choices=list(TARGETS))
    parser.add_argument("--only", default="")
    parser.add_argument("--jobs", type=int, default=1)
    given = parser.parse_args()
    paths = [path for path in sorted(given.folder.glob("*.mlir")) if re.search(given.only, path.stem)]
    paths = [path for path in paths if not INELIGIBLE.search(path.read_text())]
    wrong = 0
    for target in given.target or TARGETS:
        counts: Counter[str] = Counter()
        with ProcessPoolExecutor(given.jobs) as pool:
            for path, (verdict, why) in zip(paths, pool.map(partial(outcome, target=target), paths), strict=True):
                counts[verdict] += 1
                if why:
                    print(f"{verdict} on {target}: {path.stem}: {why[:300]}", flush=True)
        share = counts["passed"] / len(paths)
        others = ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("refused", "stopped", "wrong"))
        print(f"{target}: {counts['passed']} of {len(paths)} passed ({share:.1%}), {others}", flush=True)
        wrong += counts["wrong"]
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
