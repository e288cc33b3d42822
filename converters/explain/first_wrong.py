"""Finds the first node whose value departs from the reference, and the first stage at which it does.

Each step converts and verifies the model up to one tensor. More outputs in one artifact would be quicker, but would
undo the very fusions that may be at fault.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from converters.diagnostics import ConversionError
from converters.engines.bundle import from_artifact, to_artifact
from converters.engines.isolation import EngineError
from converters.explain.parts import Parts, inputs_of
from converters.explain.repro import keep_repro
from converters.importers.source import Cut, CuttableSource, Source
from converters.ir import Array, Graph, TensorType, Value
from converters.ir.interpreter import interpret
from converters.ir.types import is_float
from converters.pipeline.steps import Conversion
from converters.report import FirstWrong
from converters.targets.recorder import Snapshot
from converters.verify.judge import Judge, Trial, all_pass

_WIDENINGS = 3
_NO_FAULT = "passed", "inconclusive"


def explain_mismatch(parts: Parts, deadline: float) -> FirstWrong:
    whole, file = parts.whole, parts.of_the_file
    if file is parts:
        return _search(parts, deadline)
    # The imported graph has finer parts than the file, and is their reference. So it must be right itself.
    assert whole.imported
    if _first_wrong_graph(whole, [Snapshot("import", None, whole.imported)]):
        return _search(file, deadline).model_copy(update={"stage": "import"})
    found = _search(parts, deadline)
    value = parts.source.values.get(found.tensor or "")
    if value is not None and (tensor := file.first_after(value)):
        with suppress(ConversionError):
            _reproduce(file, tensor, deadline)
    return found


def _search(parts: Parts, deadline: float) -> FirstWrong:
    whole, check = parts.whole, parts.whole.recorder.report.verification
    wrong = next((output.name for output in check.outputs if not output.passed), whole.source.outputs[0])
    if (wrong := whole.wrong_tensor or wrong) not in parts.producers:
        return FirstWrong(tensor=wrong)
    if whole.wrong_tensor and wrong not in whole.source.outputs:
        is_first = True
    else:
        wrong, is_first = _bisect(parts, wrong, deadline)
    node = parts.node_behind(wrong)
    stage, pass_name = _reproduce(parts, wrong, deadline)
    return FirstWrong(node=node.name, op=node.op, tensor=wrong, is_first=is_first, stage=stage, pass_name=pass_name)


def _reproduce(parts: Parts, wrong: str, deadline: float) -> tuple[str | None, str | None]:
    """Keeps the smallest part that fails too. Gives the stage and the pass at which that goes wrong."""
    for part, arrays in _growing_parts(parts, wrong):
        if time.monotonic() > deadline:
            break
        with parts.whole.of_part(part, arrays) as attempt:
            if _is_wrong(attempt):
                if part.suffix and attempt.inputs is not None:
                    keep_repro(parts, part, attempt.inputs, partial(_wrong_on, parts.whole, attempt.inputs))
                return _first_wrong_stage(attempt)
    return None, None


def _wrong_on(
    whole: Conversion, like: Mapping[str, Array], part: Source, inputs: Mapping[str, Array] | None
) -> Mapping[str, Array] | None:
    shapes = {one.name: list(like[one.name].shape) for one in part.inputs}
    with whole.of_part(part, inputs, input_shapes=shapes, dims={}) as attempt:
        return attempt.inputs if _is_wrong(attempt) else None


def _is_wrong(attempt: Conversion) -> bool:
    return attempt.recorder.report.verification.status == "failed"


def _bisect(parts: Parts, wrong: str, deadline: float) -> tuple[str, bool]:
    """Also says whether everything before it was cleared: time may run out, and a part may not be verifiable."""

    def before(name: str) -> list[str]:
        earlier = parts.behind([name], through_points=True)
        return [point for point in suspects if point in earlier]

    suspects = list(parts.points)
    suspects, undecided = before(wrong), set[str]()
    while suspects and time.monotonic() < deadline:
        middle = suspects[len(suspects) // 2]
        with parts.whole.of_part(parts.source.part(Cut(outputs=[middle])), parts.whole.inputs) as attempt:
            verdict = attempt.recorder.report.verification.status
        if verdict == "failed":
            wrong, suspects = middle, before(middle)
        else:
            cleared = {middle, *parts.behind([middle], through_points=True)} if verdict in _NO_FAULT else set()
            undecided = (undecided | {middle}) - cleared
            suspects = [point for point in suspects if point not in cleared and point != middle]
    return wrong, not suspects and undecided.isdisjoint(parts.behind([wrong], through_points=True))


def _growing_parts(parts: Parts, wrong: str) -> Iterator[tuple[CuttableSource, Mapping[str, Array] | None]]:
    """The node alone, on the reference's values; then with more before it, which a fault in a fusion needs."""
    inputs, edge = parts.whole.inputs, [wrong]
    for _ in range(_WIDENINGS if inputs else 0):
        assert inputs
        if not (edge := [name for name in parts.behind(edge, through_points=False) if name in parts.points]):
            break
        earlier = parts.behind(edge, through_points=True)
        edge = [name for name in edge if name not in earlier] or edge
        with suppress(EngineError):
            leading = parts.source.part(Cut(outputs=edge))
            arrays = leading.references[0].run(inputs_of(leading, inputs))
            types = {name: TensorType(x.dtype, x.shape) for name, x in arrays.items()}
            yield parts.source.part(Cut(edge, [wrong], types)), {**inputs, **arrays}
    yield parts.source.part(Cut(outputs=[wrong])), inputs


def _can_interpret(attempt: Conversion) -> bool:
    has_run = attempt.inputs is not None and attempt.recorder.report.verification.tolerance is not None
    return has_run and not attempt.symbols.examples


def _first_wrong_stage(attempt: Conversion) -> tuple[str | None, str | None]:
    """The stage and its pass. If the graph is right after every pass, it is the stage that wrote the code."""
    if not _can_interpret(attempt):
        return None, None
    snapshots = attempt.recorder.snapshots
    if wrong := _first_wrong_graph(attempt, snapshots):
        return wrong.stage, wrong.pass_name
    with_graphs = {snapshot.stage for snapshot in snapshots}
    return next(stage.name for stage in attempt.recorder.report.stages if stage.name not in with_graphs), None


def _first_wrong_graph(attempt: Conversion, snapshots: Sequence[Snapshot]) -> Snapshot | None:
    if not _can_interpret(attempt):
        return None
    inputs, tolerance = attempt.inputs, attempt.recorder.report.verification.tolerance
    assert inputs is not None and tolerance and attempt.imported
    expected = attempt.source.references[0].run(inputs)
    judge = Judge(attempt.imported, tolerance, float_noise=attempt.compiler.options.tolerance is None)
    checked: set[Value] = set()
    for snapshot in snapshots:
        if checked.issuperset(snapshot.graph.outputs.values()):  # The pass changed nothing.
            continue
        checked.update(snapshot.graph.outputs.values())
        if not all_pass(judge.with_leeway(Trial(inputs, expected, _interpreted(attempt, snapshot.graph, inputs)))):
            return snapshot
    return None


def _interpreted(attempt: Conversion, graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """By the source's types, which later stages narrow or quantize."""
    report, arguments = attempt.recorder.report, {}
    for info in report.inputs:
        dtype, array = graph.inputs[info.name].dtype, inputs[info.name]
        is_quantized = info.scale is not None and not is_float(dtype)
        arguments[info.name] = (to_artifact(info, array) if is_quantized else array).astype(dtype)
    results = interpret(graph, arguments)
    for info in report.outputs:
        array = results[info.name]
        is_quantized = info.scale is not None and not is_float(array.dtype)
        results[info.name] = from_artifact(info, array) if is_quantized else array.astype(np.dtype(info.dtype))
    return {info.name: results[info.name] for info in report.outputs}
