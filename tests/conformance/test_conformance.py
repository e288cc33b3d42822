"""A spread of the onnx package's operator tests. benchmarks/conformance.py runs them all."""

import json
import zlib
from collections import Counter
from functools import partial
from itertools import groupby

import pytest

from benchmarks.conformance import sweep
from benchmarks.operator_page import PAGE, page
from converters.targets.support import COLUMNS, SUPPORT_FILE
from tests.conformance import refusals
from tests.conformance.cases import all_cases, run_case, run_case_with_open_dimensions
from tests.conformance.operators import known_operators
from tests.conformance.programs import all_programs
from tests.support.checks import ALL_TARGETS
from tests.support.marks import extended

SUPPORT = json.loads(SUPPORT_FILE.read_text())
PARTS = 3  # The spread is cut into parts, so that both test processes share it.
SMALL_PARTS = 9  # Where `make test` runs only the first.


def spread(target):
    """Yields every MaxPool case and one of each other operator, a different one for each target."""
    for op, group in groupby(sorted(all_cases(), key=lambda case: (case.op, case.name)), lambda case: case.op):
        cases = list(group)
        yield from cases if op == "MaxPool" else [cases[zlib.crc32(target.encode()) % len(cases)]]


def assert_right_or_refused_as_listed(cases, run, listed):
    outcomes = {case.name: run(case) for case in cases}
    expected = {name: "refused" if name in listed else "passed" for name in outcomes}
    assert {name: found for name, found in outcomes.items() if found[0] != expected[name]} == {}


def first_quick(count):
    return [0, *map(extended, range(1, count))]


@pytest.mark.parametrize("target", [name if name == "tosa" else extended(name) for name in ALL_TARGETS])
@pytest.mark.parametrize("part", range(PARTS))
def test_each_case_is_right_or_refused_as_listed(target, part, tmp_path):
    cases = list(spread(target))[part::PARTS]
    assert_right_or_refused_as_listed(cases, lambda case: run_case(case, target, tmp_path), refusals.ON_TARGET[target])


@pytest.mark.parametrize("part", first_quick(SMALL_PARTS))
def test_on_qnn(part, tmp_path):
    run = partial(run_case, target="hexagon", folder=tmp_path, backend="qnn")
    assert_right_or_refused_as_listed(list(spread("qnn"))[part::SMALL_PARTS], run, refusals.ON_QNN)


@pytest.mark.parametrize("part", first_quick(SMALL_PARTS))
def test_with_bounded_dimensions(part, tmp_path):
    run = partial(run_case_with_open_dimensions, folder=tmp_path, are_bounded=True)
    listed = refusals.WITH_BOUNDS | refusals.ON_TARGET["tosa"]
    assert_right_or_refused_as_listed(list(spread("open"))[part::SMALL_PARTS], run, listed)


@pytest.mark.extended
def test_with_open_dimensions(tmp_path):
    run = partial(run_case_with_open_dimensions, folder=tmp_path)
    assert_right_or_refused_as_listed(list(spread("open"))[::5], run, refusals.WITH_OPEN_DIMENSIONS)


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_the_listed_refusals_are_those_of_the_support_table(target):
    listed = Counter(case.op for case in all_cases() if case.name in refusals.ON_TARGET[target])
    assert listed.total() == len(refusals.ON_TARGET[target])
    standard = {op: row for op, row in SUPPORT.items() if row["source"] == "onnx"}
    assert listed == +Counter({op: row["cases"] - row["passed"].get(target, 0) for op, row in standard.items()})


@pytest.mark.parametrize("column", [extended(name) for name in COLUMNS])
def test_the_rows_of_the_other_sources_are_up_to_date(column):
    rows = {op: row for op, row in SUPPORT.items() if row["source"] != "onnx"}
    found = sweep(column, rows.keys())
    assert (found.wrong, found.passed) == (0, +Counter({op: row["passed"].get(column, 0) for op, row in rows.items()}))


def test_an_integer_resize_reaches_qnn():
    assert sweep("qnn", {"tosa.resize"}).passed == {"tosa.resize": SUPPORT["tosa.resize"]["cases"]}


def test_the_support_table_counts_every_program_and_the_manual_shows_it():
    counted = Counter(name for program in all_programs() for name in program.rows.values())
    assert counted == +Counter({op: row["cases"] for op, row in SUPPORT.items() if row["source"] != "onnx"})
    assert PAGE.read_text() == page(SUPPORT)


def test_the_support_table_knows_every_importer():
    listed = {name: {"source": row["source"], "imported": row["imported"]} for name, row in SUPPORT.items()}
    assert listed == known_operators()


def test_the_support_table_says_why_each_case_is_refused():
    for name, row in SUPPORT.items():
        assert {target for target, passed in row["passed"].items() if passed < row["cases"]} == set(row["refusals"]), (
            name
        )
