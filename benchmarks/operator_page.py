"""Writes the support table as a page of the manual."""

import textwrap
from pathlib import Path

import onnx

from converters.targets.support import COLUMNS
from tests.conformance.cases import DISPUTED

PAGE = Path(__file__).parents[1] / "docs/operators.md"
TITLES = {"tflite": "TFLite", "stablehlo": "StableHLO", "tosa": "TOSA"}

INTRODUCTION = """# Operators

`python -m benchmarks.conformance` writes this page. A cell counts the cases that pass on a target. The others are
refused, and the service's page Operators says why. `qnn` is `hexagon` with `backend=qnn`, on Qualcomm's emulation.

- An [ONNX](#onnx) case is an operator test of onnx {version}. It passes if the delivered artifact gives the stored
  outputs on its target's engine. A wrong result fails the sweep.
- A [TFLite](#tflite), [StableHLO](#stablehlo) or [TOSA](#tosa) case is a program of `tests/conformance/programs.py`
  that holds the operator. It passes if the operator is legalized for the target, as in a model's inspection. Nothing is
  compiled or run, so Qualcomm's compiler may still refuse a case on `qnn`.

## ONNX

A case counts if it is deterministic, in the standard domain, not an `_expanded` twin, and has only
tensors of bool, 8- to 64-bit integers and float16, 32 or 64. Operands that decide a shape, an axis or a type
are made constants; data stays a run-time input. On `qnn`, a case is also refused if the job fails naming the node
whose values the HTP can't hold, or if only the rounding noise of float16 excuses it.

Where stored outputs contradict the standard's text, the text is followed:
"""


def _line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _grid(rows: dict, *first: str) -> str:
    lines = [_line(name, row["cases"], *(row["passed"].get(x, 0) for x in COLUMNS)) for name, row in rows.items()]
    return "\n".join([_line("Operator", "Cases", *COLUMNS), "|---" * (len(COLUMNS) + 2) + "|", *first, *lines])


def _listed(label: str, names: list[str]) -> list[str]:
    return [textwrap.fill(f"**{label}:** {', '.join(names)}.", 120)] if names else []


def _without_cases(rows: dict) -> list[str]:
    untried = {name: row["imported"] for name, row in rows.items() if not row["cases"]}
    return [
        *_listed("Refused on every target", [name for name, is_imported in untried.items() if not is_imported]),
        *_listed("Read, but without a case", [name for name, is_imported in untried.items() if is_imported]),
    ]


def _onnx_section(rows: dict) -> list[str]:
    total = sum(row["cases"] for row in rows.values())
    sums = [sum(row["passed"].get(column, 0) for row in rows.values()) for column in COLUMNS]
    return [
        "\n".join(f"- `{pattern}`: {why}." for pattern, (why, _) in DISPUTED.items()),
        _grid(
            {name: row for name, row in rows.items() if row["cases"]},
            _line("**All**", total, *(f"{count} ({count / total:.1%})" for count in sums)),
        ),
        *_without_cases(rows),
    ]


def _section(title: str, rows: dict) -> list[str]:
    tried = {name: row for name, row in rows.items() if row["cases"]}
    return [
        f"## {title}",
        *_listed("Every case passes on every target", [name for name, row in tried.items() if not row["refusals"]]),
        _grid({name: row for name, row in tried.items() if row["refusals"]}),
        *_without_cases(rows),
    ]


def page(table: dict) -> str:
    def rows_of(source: str) -> dict:
        return {name.removeprefix(f"{source}."): row for name, row in table.items() if row["source"] == source}

    parts = [INTRODUCTION.format(version=onnx.__version__).rstrip(), *_onnx_section(rows_of("onnx"))]
    parts += [part for source, title in TITLES.items() for part in _section(title, rows_of(source))]
    return "\n\n".join(parts) + "\n"
