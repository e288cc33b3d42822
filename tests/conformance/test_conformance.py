"""A spread of the onnx package's operator tests. benchmarks/conformance.py runs them all."""

import json
import zlib
from itertools import groupby

import pytest

from converters.targets.support import SUPPORT_FILE
from tests.conformance.cases import all_cases, run_case, run_case_with_open_dimensions
from tests.conformance.operators import known_operators

SUPPORT = json.loads(SUPPORT_FILE.read_text())
PARTS = 3  # Of the spread, so that both processes share it.


def spread(target):
    """Every MaxPool case and one of each other operator, a different one for each target."""
    for op, group in groupby(sorted(all_cases(), key=lambda case: (case.op, case.name)), lambda case: case.op):
        cases = list(group)
        yield from cases if op == "MaxPool" else [cases[zlib.crc32(target.encode()) % len(cases)]]


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_no_case_is_wrong_and_supported_operators_stay_supported(target, part, tmp_path):
    faults = []
    for case in list(spread(target))[part::PARTS]:
        outcome, reason = run_case(case, target, tmp_path)
        row = SUPPORT[case.op]
        if outcome == "wrong" or (outcome == "refused" and row["passed"][target] == row["cases"]):
            faults.append((case.name, outcome, reason))
    assert faults == []


@pytest.mark.slow
def test_no_case_is_wrong_on_qnn(tmp_path):
    outcomes = {case.name: run_case(case, "hexagon", tmp_path, backend="qnn") for case in list(spread("qnn"))[::3]}
    assert {name: reason for name, (outcome, reason) in outcomes.items() if outcome == "wrong"} == {}
    assert sum(outcome == "passed" for outcome, _ in outcomes.values()) > 0.85 * len(outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("are_bounded", [False, True])
def test_no_case_is_wrong_with_open_dimensions(are_bounded, tmp_path):
    cases = list(spread("open"))[are_bounded::5]
    outcomes = {case.name: run_case_with_open_dimensions(case, tmp_path, are_bounded) for case in cases}
    assert {name: reason for name, (outcome, reason) in outcomes.items() if outcome == "wrong"} == {}
    assert sum(outcome == "passed" for outcome, _ in outcomes.values()) > 0.8 * len(outcomes)


def test_the_support_table_knows_every_importer():
    listed = {name: {"source": row["source"], "imported": row["imported"]} for name, row in SUPPORT.items()}
    assert listed == known_operators()


def test_the_support_table_says_why_each_case_is_refused():
    for name, row in SUPPORT.items():
        assert {target for target, passed in row["passed"].items() if passed < row["cases"]} == set(row["refusals"]), (
            name
        )
