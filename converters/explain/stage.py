"""Adds the explanations to a conversion that has ended, well or badly. They never change its verdict."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from converters.diagnostics import Code, warning
from converters.explain.attempt import Attempt
from converters.explain.nodes import describe_nodes
from converters.explain.parts import Parts
from converters.formats.artifacts import NODES
from converters.importers.source import LayeredSource
from converters.report import Report


@contextmanager
def _best_effort(report: Report, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as failure:
        logging.getLogger(__name__).debug("%s failed", what, exc_info=True)
        message = f"{what} failed: {type(failure).__name__}: {str(failure)[:300]}"
        report.diagnostics.append(warning(Code.NOT_EXPLAINED, message, "The verdict stands."))


def explain(whole: Attempt) -> None:
    recorder, report, options = whole.recorder, whole.recorder.report, whole.compiler.options
    if (source := whole.layered_source) is None or not source.values:
        return
    if options.per_layer or (report.errors and not report.is_unverified):
        _look_at_parts(Parts(whole, source))
    listed = whole.upload if isinstance(whole.upload, LayeredSource) else source
    with _best_effort(report, f"Writing {NODES}"):
        (recorder.out / NODES).write_text(describe_nodes(whole, listed).model_dump_json(), encoding="utf-8")
        recorder.keep_files(NODES)


def _look_at_parts(parts: Parts) -> None:
    from converters.explain.first_wrong import explain_mismatch  # Most jobs need none of these.
    from converters.explain.layers import errors_by_layer
    from converters.explain.repro import explain_refusal

    whole = parts.whole
    recorder, report, options = whole.recorder, whole.recorder.report, whole.compiler.options
    if options.per_layer and (report.verification.outputs or not report.errors):
        with recorder.stage("per-layer"), _best_effort(report, "Measuring each layer"):
            report.layers = errors_by_layer(parts)
    if options.diagnose_seconds and report.verification.status == "failed":
        with recorder.stage("diagnose"), _best_effort(report, "Looking for the first wrong node"):
            report.first_wrong = explain_mismatch(parts, time.monotonic() + options.diagnose_seconds)
            _name_the_node(report)
    elif options.diagnose_seconds and report.errors:
        with _best_effort(report, "Making the reproducer"):
            explain_refusal(parts.of_the_file)


def _name_the_node(report: Report) -> None:
    wrong = report.first_wrong
    found = next((one for one in report.errors if one.node is None), None)
    if not (wrong and found and (wrong.node or wrong.stage)):
        return
    places = []
    if wrong.node:
        places.append(f'{"first" if wrong.is_first else "already"} at {wrong.op} "{wrong.node}"')
    if wrong.stage:
        places.append(f'in stage "{wrong.stage}"')
    if wrong.pass_name:
        places.append(f'pass "{wrong.pass_name}"')
    found.node, found.op = wrong.node, wrong.op
    found.message += f" It goes wrong {', '.join(places)}."
