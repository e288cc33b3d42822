"""Writes a batch's results for CI, as JUnit XML and as Markdown."""

import re
from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from app.cli import Exit
from app.cli.common import exit_status, one_line, severity
from app.client.batch import Outcome
from app.text import printable
from converters.diagnostics import by_cause
from converters.report import Report

_VERDICTS = {
    Exit.REFUSED: "refused",
    Exit.MISMATCH: "mismatch",
    Exit.INTERNAL: "error",
    Exit.NOT_VERIFIED: "not verified",
}
_MOST_CAUSES = 5


def verdict(report: Report) -> str:
    if report.status == "succeeded" and report.verification.status != "passed":
        return "unverified"  # The user said verify=false.
    return _VERDICTS.get(exit_status(report), "verified")


def tally(outcomes: Sequence[Outcome]) -> str:
    counts = Counter(verdict(outcome.report) for outcome in outcomes)
    return f"{len(outcomes)} jobs: " + ", ".join(f"{count} {name}" for name, count in counts.most_common())


def _seconds(report: Report) -> float:
    return sum(stage.seconds for stage in report.stages)


def junit_xml(name: str, outcomes: Sequence[Outcome]) -> bytes:
    """Returns one test case for each job. `printable` escapes the characters that XML can't hold."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=printable(name))
    for outcome in outcomes:
        report, title = outcome.report, printable(f"{outcome.target} [{outcome.option_set}]")
        case = ElementTree.SubElement(
            suite, "testcase", classname=printable(outcome.model), name=title, time=f"{_seconds(report):.3f}"
        )
        said = "\n".join(printable(one_line(group)) for group in by_cause(report.diagnostics))
        if report.status == "failed":
            kind = "error" if exit_status(report) is Exit.INTERNAL else "failure"
            first = {"type": report.errors[0].code, "message": report.errors[0].message} if report.errors else {}
            ElementTree.SubElement(case, kind, {key: printable(text) for key, text in first.items()}).text = said
        else:
            ElementTree.SubElement(
                case, "system-out"
            ).text = f"verification {report.verification.status}\n{said}".strip()
    for key, path in (("tests", "testcase"), ("failures", "testcase/failure"), ("errors", "testcase/error")):
        root.attrib[key] = suite.attrib[key] = str(len(suite.findall(path)))
    suite.set("time", f"{sum(_seconds(outcome.report) for outcome in outcomes):.3f}")
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _as_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#!$@:]", r"\\\g<0>", printable(text))


def markdown(name: str, outcomes: Sequence[Outcome]) -> str:
    lines = [f"# {_as_text(name)}", "", tally(outcomes) + ".", ""]
    lines += ["| Model | Target | Options | Result | Seconds | Causes |", "|---|---|---|---|---|---|"]
    for outcome in sorted(outcomes, key=lambda outcome: -severity(outcome.report)):
        errors = by_cause(outcome.report.errors)
        causes = [_as_text(one_line(group).partition("]: ")[2]) for group in errors[:_MOST_CAUSES]]
        if len(errors) > _MOST_CAUSES:
            causes.append(f"And {len(errors) - _MOST_CAUSES} more.")
        seconds = "cached" if outcome.cached else f"{_seconds(outcome.report):.1f}"
        cells = *map(_as_text, (outcome.model, outcome.target, outcome.option_set)), verdict(outcome.report), seconds
        lines.append(f"| {' | '.join(cells)} | {'<br>'.join(causes)} |")
    return "\n".join(lines) + "\n"
