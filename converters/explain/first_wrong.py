"""Finds the first node whose value departs from the reference, and the first stage at which it does.

Each step converts and verifies the model up to one tensor. More outputs in one artifact would be quicker, but would
undo the very fusions that may be at fault.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial

from converters.diagnostics import ConversionError
from converters.engines.isolation import EngineError
from converters.explain.attempt import Attempt, worst_sample
from converters.explain.parts import Parts, inputs_of
from converters.explain.repro import keep_repro
from converters.explain.snapshots import first_wrong_snapshot
from converters.importers.source import Cut, CuttableSource, Source
from converters.ir import Array, TensorType
from converters.report import FirstWrong
from converters.targets.recorder import Snapshot

_WIDENINGS = 3
_NO_FAULT = "passed", "inconclusive"


def explain_mismatch(parts: Parts, deadline: float) -> FirstWrong:
    whole, file = parts.whole, parts.of_the_file
    if file is parts:
        return _search(parts, deadline)
    # The imported graph has finer parts than the file, and is their reference. So it must be right itself.
    assert whole.module
    if first_wrong_snapshot(whole, [Snapshot("import", None, whole.module)]):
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
    by_layers = whole.verdict and whole.verdict.wrong_tensor
    if (wrong := by_layers or wrong) not in parts.producers:  # The sizes of the outputs have no node of their own.
        wrong = _data_dependent_output(parts) or wrong
    if wrong not in parts.producers:
        return FirstWrong(tensor=wrong)
    if by_layers and wrong not in whole.source.outputs:
        is_first = True
    else:
        wrong, is_first = _bisect(parts, wrong, deadline)
    node = parts.node_behind(wrong)
    stage, pass_name = _reproduce(parts, wrong, deadline)
    return FirstWrong(node=node.name, op=node.op, tensor=wrong, is_first=is_first, stage=stage, pass_name=pass_name)


def _data_dependent_output(parts: Parts) -> str | None:
    return next((info.name for info in parts.whole.recorder.manifest.outputs if info.padded_shape), None)


def _reproduce(parts: Parts, wrong: str, deadline: float) -> tuple[str | None, str | None]:
    """Saves the smallest part that fails too, and returns the stage and the pass at which it goes wrong."""
    for part, arrays in _growing_parts(parts, wrong):
        if time.monotonic() > deadline:
            break
        with parts.whole.of_part(part, arrays) as attempt:
            if _is_wrong(attempt):
                if part.suffix and (inputs := worst_sample(attempt)) is not None:
                    keep_repro(parts, part, inputs, partial(_wrong_on, parts.whole, inputs))
                return _first_wrong_stage(attempt)
    return None, None


def _wrong_on(
    whole: Attempt, like: Mapping[str, Array], part: Source, inputs: Mapping[str, Array] | None
) -> Mapping[str, Array] | None:
    shapes = {one.name: like[one.name].shape for one in part.inputs if one.name in like}
    with whole.of_part(part, inputs, **whole.options_for_shapes(shapes)) as attempt:
        return worst_sample(attempt) if _is_wrong(attempt) else None


def _is_wrong(attempt: Attempt) -> bool:
    return attempt.recorder.report.verification.status == "failed"


def _bisect(parts: Parts, wrong: str, deadline: float) -> tuple[str, bool]:
    """Returns the earliest wrong tensor found, and whether all before it were cleared.

    Time may run out first, and a part may not be verifiable.
    """

    def before(name: str) -> list[str]:
        earlier = parts.behind([name], through_points=True)
        return [point for point in suspects if point in earlier]

    suspects = list(parts.points)
    suspects, undecided = before(wrong), set[str]()
    while suspects and time.monotonic() < deadline:
        middle = suspects[len(suspects) // 2]
        with parts.whole.of_part(parts.up_to([middle]), worst_sample(parts.whole)) as attempt:
            check = attempt.recorder.report.verification
        is_right = parts.whole.decoder and any(output.passed for output in check.outputs if output.name == middle)
        verdict = "passed" if is_right else check.status
        if verdict == "failed":
            wrong, suspects = middle, before(middle)
        else:
            cleared = {middle, *parts.behind([middle], through_points=True)} if verdict in _NO_FAULT else set()
            undecided = (undecided | {middle}) - cleared
            suspects = [point for point in suspects if point not in cleared and point != middle]
    return wrong, not suspects and undecided.isdisjoint(parts.behind([wrong], through_points=True))


def _growing_parts(parts: Parts, wrong: str) -> Iterator[tuple[CuttableSource, Mapping[str, Array] | None]]:
    """Yields the node alone, on the reference's values, and then with more nodes before it, for faults in fusions."""
    inputs, edge = worst_sample(parts.whole), [wrong]
    for _ in range(_WIDENINGS if inputs and not parts.whole.decoder else 0):
        assert inputs
        if not (edge := [name for name in parts.behind(edge, through_points=False) if name in parts.points]):
            break
        earlier = parts.behind(edge, through_points=True)
        edge = [name for name in edge if name not in earlier] or edge
        with suppress(EngineError, ConversionError):
            leading = parts.source.part(Cut(outputs=edge))
            arrays = leading.references[0].run(inputs_of(leading, inputs))
            types = {name: TensorType(x.dtype, x.shape) for name, x in {**inputs, **arrays}.items()}
            yield parts.source.part(Cut(edge, [wrong], types)), {**inputs, **arrays}
    yield parts.up_to([wrong]), inputs


def _first_wrong_stage(attempt: Attempt) -> tuple[str | None, str | None]:
    """Returns the stage and its pass. If the module is right after every pass, it is the stage that wrote the code."""
    snapshots = attempt.recorder.snapshots
    if wrong := first_wrong_snapshot(attempt, snapshots):
        return wrong.stage, wrong.pass_name
    with_modules = {snapshot.stage for snapshot in snapshots}
    return next(stage.name for stage in attempt.recorder.report.stages if stage.name not in with_modules), None
