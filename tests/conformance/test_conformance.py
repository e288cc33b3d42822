"""A spread of the onnx package's operator tests. benchmarks/conformance.py runs them all."""

import json
import zlib
from itertools import groupby

import pytest

from converters.importers.onnx.registry import IMPORTERS
from converters.targets.support import SUPPORT_FILE
from tests.conformance.cases import all_cases, run_case, run_case_with_open_dimensions

SUPPORT = json.loads(SUPPORT_FILE.read_text())


def spread(target):
    """Every MaxPool case and one of each other operator, a different one for each target."""
    for op, group in groupby(sorted(all_cases(), key=lambda case: (case.op, case.name)), lambda case: case.op):
        cases = list(group)
        yield from cases if op == "MaxPool" else [cases[zlib.crc32(target.encode()) % len(cases)]]


@pytest.mark.timeout(900)
def test_no_case_is_wrong_and_supported_operators_stay_supported(target, tmp_path):
    faults = []
    stride = {"hexagon": 2, "adreno": 3}.get(target, 1)  # These compile each case.
    for case in list(spread(target))[::stride]:
        outcome, reason = run_case(case, target, tmp_path)
        row = SUPPORT[case.op]
        if outcome == "wrong" or (outcome == "refused" and row["passed"][target] == row["cases"]):
            faults.append((case.name, outcome, reason))
    assert faults == []


def test_no_case_is_wrong_with_open_dimensions(tmp_path):
    outcomes = {case.name: run_case_with_open_dimensions(case, tmp_path) for case in list(spread("open"))[::5]}
    assert {name: reason for name, (outcome, reason) in outcomes.items() if outcome == "wrong"} == {}
    assert sum(outcome == "passed" for outcome, _ in outcomes.values()) > 0.8 * len(outcomes)


def test_the_support_table_knows_every_importer():
    import converters.importers.onnx.ops  # noqa: F401

    assert [
        name for domain, name in IMPORTERS if not domain and not SUPPORT.get(name, {"imported": True})["imported"]
    ] == []
