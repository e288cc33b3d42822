"""Writes a batch's results: as JUnit XML for CI, and as Markdown, a plot and JSON for choosing among the variants."""

from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from pydantic import TypeAdapter

from app.cli.markdown import as_text, table
from app.client.batch import Outcome
from app.results.plot import plot
from app.results.variants import Variant, accuracy_text, by_model
from app.results.verdicts import Verdict, merged, verdict_of
from app.text import printable
from converters.diagnostics import by_cause
from converters.report import Report

JUNIT, SUMMARY, SUMMARY_PLOT, SUMMARY_DATA = "junit.xml", "summary.md", "summary.svg", "summary.json"
VARIANTS = TypeAdapter(list[Variant])
_MOST_NOTES = 5


def tally(outcomes: Sequence[Outcome]) -> str:
    counts = Counter(verdict_of(outcome.report) for outcome in outcomes)
    return f"{len(outcomes)} jobs: " + ", ".join(f"{count} {name}" for name, count in counts.most_common())


def _seconds(report: Report) -> float:
    return sum(stage.seconds for stage in report.stages)


def _junit_xml(name: str, outcomes: Sequence[Outcome]) -> bytes:
    """Returns one test case for each job. `printable` escapes the characters that XML can't hold."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=printable(name))
    for outcome in outcomes:
        report, title = outcome.report, printable(f"{outcome.target} [{outcome.option_set}]")
        case = ElementTree.SubElement(
            suite, "testcase", classname=printable(outcome.model), name=title, time=f"{_seconds(report):.3f}"
        )
        said = "\n".join(printable(str(merged(group))) for group in by_cause(report.diagnostics))
        if report.status == "failed":
            kind = "error" if verdict_of(report) is Verdict.ERROR else "failure"
            first = {"type": report.errors[0].code, "message": report.errors[0].message} if report.errors else {}
            ElementTree.SubElement(case, kind, {key: printable(text) for key, text in first.items()}).text = said
        else:
            output = ElementTree.SubElement(case, "system-out")
            output.text = f"verification {report.verification.status}\n{said}".strip()
    for key, path in (("tests", "testcase"), ("failures", "testcase/failure"), ("errors", "testcase/error")):
        root.attrib[key] = suite.attrib[key] = str(len(suite.findall(path)))
    suite.set("time", f"{sum(_seconds(outcome.report) for outcome in outcomes):.3f}")
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _row(one: Variant, outcome: Outcome) -> list[str | list[str]]:
    notes = one.errors or one.warnings
    return [
        *(one.model, one.target, one.option_set, one.verdict),
        "" if one.bytes is None else f"{one.bytes / 1e6:.3g} MB" if 1e5 < one.bytes < 1e9 else f"{one.bytes:,} B",
        accuracy_text(one),
        "" if one.cost is None else f"{one.cost:,} {one.cost_unit}",
        "cached" if outcome.cached else f"{_seconds(outcome.report):.1f}",
        notes[:_MOST_NOTES] + [f"And {len(notes) - _MOST_NOTES} more."] * (len(notes) > _MOST_NOTES),
    ]


def summaries(name: str, outcomes: Sequence[Outcome]) -> dict[str, bytes]:
    """Returns the content of each file."""
    by_folder = {outcome.folder: outcome for outcome in outcomes}
    models = by_model(Variant.of(x.report, model=x.model, option_set=x.option_set, folder=x.folder) for x in outcomes)
    variants, picture = [one for own in models for one in own], plot(models)
    headings = "Model", "Target", "Options", "Result", "Size", "Accuracy", "Cost", "Seconds", "Causes and warnings"
    lines = [f"# {as_text(name)}", "", tally(outcomes) + ".", ""]
    lines += table(headings, (_row(one, by_folder[one.folder]) for one in variants))
    lines += ["", "A cost is a count, and not a time. Those of one unit are ranked, the cheapest first."]
    lines += ["", f"![Accuracy against cost]({SUMMARY_PLOT})"] if picture else []
    files = {JUNIT: _junit_xml(name, outcomes), SUMMARY: "\n".join([*lines, ""]).encode()}
    files[SUMMARY_DATA] = VARIANTS.dump_json(variants, indent=2)
    return files | ({SUMMARY_PLOT: picture.encode()} if picture else {})
