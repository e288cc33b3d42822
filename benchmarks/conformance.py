"""Tries every operator on each target, and writes the support table.

.venv/bin/python -m benchmarks.conformance [TARGET | qnn]... [--list-only] [--only NAME,...]

--list-only tries no case. It is enough after adding an operator that has no cases.
--only tries the cases of those operators, or of those sources, such as tflite. It keeps the other rows.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.operator_page import PAGE, page
from converters.targets.support import COLUMNS, SUPPORT_FILE
from tests.conformance.cases import all_cases, run_case
from tests.conformance.operators import known_operators
from tests.conformance.programs import all_programs, try_program


@dataclass
class Sweep:
    """One target's results, by operator."""

    passed: Counter[str] = field(default_factory=Counter)
    refusals: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))  # One text for each cause.
    wrong: int = 0


def outcomes(column: str, chosen: Set[str]) -> Iterator[tuple[str, str, str, str]]:
    """Yields the case, the operator, the outcome and its reason, for each case of the chosen operators."""
    target, options = COLUMNS[column]
    for case in (case for case in all_cases() if case.op in chosen):
        with tempfile.TemporaryDirectory() as folder:
            yield case.name, case.op, *run_case(case, target, Path(folder), **options)
    for program in (program for program in all_programs() if not chosen.isdisjoint(program.rows.values())):
        with tempfile.TemporaryDirectory() as folder:
            found = try_program(program, target, Path(folder), **options)
        yield from ((program.name, op, *outcome) for op, outcome in found.items() if op in chosen)


def sweep(column: str, chosen: Set[str]) -> Sweep:
    found = Sweep()
    for case, op, outcome, reason in outcomes(column, chosen):
        if outcome == "passed":
            found.passed[op] += 1
        elif outcome == "refused":
            found.refusals[op].setdefault(re.sub(r'"[^"]*"|\[[^\]]*\]|\d+', "", reason), reason)
        else:
            found.wrong += 1
            print(f"WRONG on {column}: {case}, {op}: {reason}", flush=True)
    print(f"{column}: {found.passed.total()} passed, {found.wrong} wrong", flush=True)
    return found


def main(columns: list[str], only: list[str]) -> int:
    known = known_operators()
    chosen = {name for name, row in known.items() if not only or name in only or row["source"] in only}
    results = {column: sweep(column, chosen) for column in columns}
    cases = Counter(case.op for case in all_cases())
    cases.update(name for program in all_programs() for name in program.rows.values())
    before, table = json.loads(SUPPORT_FILE.read_text()), {}
    for name, row in known.items():
        passed, refusals = (before.get(name, {}).get(key, {}) for key in ("passed", "refusals"))
        for column, found in results.items() if name in chosen else ():
            passed[column], refusals[column] = found.passed[name], list(found.refusals[name].values())
        refusals = {column: reasons for column, reasons in refusals.items() if reasons}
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
