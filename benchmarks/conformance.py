"""Runs the onnx package's operator tests on each target, and writes the support table.

.venv/bin/python -m benchmarks.conformance [TARGET]...
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx

import converters.importers.onnx.ops  # noqa: F401
from converters.importers.onnx.registry import onnx_op
from converters.importers.onnx.schemas import has_function_body
from converters.targets import TARGETS
from converters.targets.support import SUPPORT_FILE
from tests.conformance.cases import DISPUTED, all_cases, run_case

PAGE = Path(__file__).parents[1] / "docs/operators.md"


def sweep(target: str) -> tuple[Counter[str], int]:
    passed: Counter[str] = Counter()
    wrong = 0
    for case in all_cases():
        with tempfile.TemporaryDirectory() as folder:
            outcome, reason = run_case(case, target, Path(folder))
        passed[case.op] += outcome == "passed"
        if outcome == "wrong":
            wrong += 1
            print(f"WRONG on {target}: {case.name}: {reason}", flush=True)
    print(f"{target}: {passed.total()} of {len(all_cases())} passed, {wrong} wrong", flush=True)
    return passed, wrong


def page(table: dict) -> str:
    total = sum(row["cases"] for row in table.values())
    sums = [sum(row["passed"].get(target, 0) for row in table.values()) for target in TARGETS]
    lines = [
        "# ONNX operators",
        "",
        f"`python -m benchmarks.conformance` writes this page, from the operator tests of onnx {onnx.__version__}.",
        "Each case is converted, the delivered artifact is run on its target's engine, and the results are compared",
        "with the stored outputs. A case that doesn't pass is refused with a reason; a wrong one fails the sweep.",
        "",
        "A case counts if it is deterministic, in the standard domain, not an `_expanded` twin, has only tensors of",
        "bool, 8- to 64-bit integers and float16, 32 or 64, and has no output whose shape depends on data. Operands",
        "that decide a shape or an axis are made constants; data stays a run-time input.",
        "",
        "Where stored outputs contradict the standard's text, the text is followed:",
        "",
        *(f"- `{pattern}`: {why}." for pattern, (why, _) in DISPUTED.items()),
        "",
        f"| Operator | Cases | {' | '.join(TARGETS)} |",
        "|---" * (len(TARGETS) + 2) + "|",
        f"| **All** | {total} | {' | '.join(f'{n} ({n / total:.1%})' for n in sums)} |",
    ]
    for name, row in table.items():
        if row["cases"]:
            lines.append(f"| {name} | {row['cases']} | {' | '.join(str(row['passed'].get(t, 0)) for t in TARGETS)} |")
    return "\n".join(lines) + "\n"


def main(targets: list[str]) -> int:
    before = json.loads(SUPPORT_FILE.read_text()) if SUPPORT_FILE.exists() else {}
    results = {target: sweep(target) for target in targets}
    cases = Counter(case.op for case in all_cases())
    table = {}
    for schema in sorted((s for s in onnx.defs.get_all_schemas() if not s.domain), key=lambda s: s.name):
        name = schema.name
        passed = before.get(name, {}).get("passed", {}) | {
            target: counts[name] for target, (counts, _) in results.items()
        }
        imported = name in onnx_op.importers or has_function_body(schema)
        table[name] = {"imported": imported, "cases": cases[name], "passed": passed}
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in table.items())
    SUPPORT_FILE.write_text(f"{{\n{rows}\n}}\n")
    PAGE.write_text(page(table))
    return int(any(wrong for _, wrong in results.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(TARGETS)))
