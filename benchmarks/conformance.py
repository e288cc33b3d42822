"""Runs the onnx package's operator tests on each target, and writes the support table.

.venv/bin/python -m benchmarks.conformance [TARGET | qnn]... [--list-only] [--only OPERATOR,...]

--list-only runs no case. It is enough after adding an operator that the onnx package has no cases for.
--only runs the cases of those operators, and keeps the other rows.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from converters.targets import TARGETS
from converters.targets.support import SUPPORT_FILE
from tests.conformance.cases import DISPUTED, Case, all_cases, run_case
from tests.conformance.operators import known_operators

PAGE = Path(__file__).parents[1] / "docs/operators.md"
# A target and its options, by the name of their column.
COLUMNS = {name: (name, {}) for name in TARGETS} | {"qnn": ("hexagon", {"backend": "qnn"})}


@dataclass
class Sweep:
    """One target's results, by operator."""

    passed: Counter[str] = field(default_factory=Counter)
    refusals: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))  # One text for each cause.
    wrong: int = 0


def sweep(target: str, cases: list[Case]) -> Sweep:
    found, (name, options) = Sweep(), COLUMNS[target]
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            outcome, reason = run_case(case, name, Path(folder), **options)
        if outcome == "passed":
            found.passed[case.op] += 1
        elif outcome == "refused":
            found.refusals[case.op].setdefault(re.sub(r'"[^"]*"|\[[^\]]*\]|\d+', "", reason), reason)
        else:
            found.wrong += 1
            print(f"WRONG on {target}: {case.name}: {reason}", flush=True)
    print(f"{target}: {found.passed.total()} of {len(cases)} passed, {found.wrong} wrong", flush=True)
    return found


def page(table: dict) -> str:
    total = sum(row["cases"] for row in table.values())
    sums = [sum(row["passed"].get(target, 0) for row in table.values()) for target in COLUMNS]
    lines = [
        "# ONNX operators",
        "",
        f"`python -m benchmarks.conformance` writes this page, from the operator tests of onnx {onnx.__version__}.",
        "Each case is converted, the delivered artifact is run on its target's engine, and the results are compared",
        "with the stored outputs. A case that doesn't pass is refused with a reason; a wrong one fails the sweep.",
        "",
        "`qnn` is `hexagon` with `backend=qnn`, on Qualcomm's emulation. A case is also refused there if the job",
        "fails naming the node whose values the HTP can't hold, or if only the rounding noise of float16 excuses it.",
        "",
        "A case counts if it is deterministic, in the standard domain, not an `_expanded` twin, and has only",
        "tensors of bool, 8- to 64-bit integers and float16, 32 or 64. Operands that decide a shape, an axis or a type",
        "are made constants; data stays a run-time input.",
        "",
        "Where stored outputs contradict the standard's text, the text is followed:",
        "",
        *(f"- `{pattern}`: {why}." for pattern, (why, _) in DISPUTED.items()),
        "",
        f"| Operator | Cases | {' | '.join(COLUMNS)} |",
        "|---" * (len(COLUMNS) + 2) + "|",
        f"| **All** | {total} | {' | '.join(f'{n} ({n / total:.1%})' for n in sums)} |",
    ]
    for name, row in table.items():
        if row["cases"]:
            lines.append(f"| {name} | {row['cases']} | {' | '.join(str(row['passed'].get(t, 0)) for t in COLUMNS)} |")
    return "\n".join(lines) + "\n"


def main(targets: list[str], only: list[str]) -> int:
    before = json.loads(SUPPORT_FILE.read_text()) if SUPPORT_FILE.exists() else {}
    chosen = [case for case in all_cases() if case.op in only or not only]
    results = {target: sweep(target, chosen) for target in targets}
    cases = Counter(case.op for case in all_cases())
    table = {}
    for name, row in known_operators().items():
        passed, refusals = (before.get(name, {}).get(key, {}) for key in ("passed", "refusals"))
        for target, found in results.items() if any(case.op == name for case in chosen) else ():
            passed[target], refusals[target] = found.passed[name], list(found.refusals[name].values())
        refusals = {target: reasons for target, reasons in refusals.items() if reasons}
        table[name] = row | {"cases": cases[name], "passed": passed if cases[name] else {}, "refusals": refusals}
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in table.items())
    SUPPORT_FILE.write_text(f"{{\n{rows}\n}}\n")
    PAGE.write_text(page(table))
    return int(any(found.wrong for found in results.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("targets", nargs="*", default=list(COLUMNS))
    parser.add_argument("--list-only", action="store_true")
    parser.add_argument("--only", type=lambda text: text.split(","), default=[])
    given = parser.parse_args()
    sys.exit(main([] if given.list_only else given.targets, given.only))
