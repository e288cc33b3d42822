"""Finds what changed from one job's report to another's, and the nodes that are responsible."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

from app.results.variants import deployed_files, snr_db_of
from app.results.verdicts import verdict_of
from converters.manifest import TensorInfo
from converters.report import Report

_MOST_NODES = 5
_NOTICEABLE_DB, _EXACT_DB = 1, 60


class Change(BaseModel):
    topic: Literal["verdict", "options", "interface", "size", "accuracy", "cost"]
    what: str
    old: str
    new: str
    difference: str = ""
    is_worse: bool = False
    causes: list[str] = Field([], description="The nodes or files that are responsible, the largest share first.")


class Comparison(BaseModel):
    changes: list[Change]


@dataclass(frozen=True)
class Thresholds:
    cost_increase: float | None = None  # In percent.
    size_increase: float | None = None
    accuracy_drop: float | None = None  # In percentage points.

    def __bool__(self) -> bool:
        return (self.cost_increase, self.size_increase, self.accuracy_drop) != (None, None, None)


def _growth(old: int, new: int) -> float:
    return 100 * (new - old) / old if old else float("inf") if new else 0


def _largest_differences(old: Mapping[str, int], new: Mapping[str, int]) -> list[str]:
    """Lists first what moved in the direction of the total."""
    sign = 1 if sum(new.values()) >= sum(old.values()) else -1
    moved = {name: step for name in {**old, **new} if (step := new.get(name, 0) - old.get(name, 0))}
    ranked = sorted(moved, key=lambda name: -sign * moved[name])
    lines = [f"{x}: {moved[x]:+,}{' (new)' if x not in old else ' (gone)' if x not in new else ''}" for x in ranked]
    return lines[:_MOST_NODES] + [f"and {len(lines) - _MOST_NODES:,} more"] * (len(lines) > _MOST_NODES)


def _interface(old: Report, new: Report) -> Iterator[Change]:
    def described(number: int, info: TensorInfo) -> str:
        shape = info.symbolic_shape or info.padded_shape or info.shape
        grid = "" if info.scale is None else f", scale {info.scale:.6g}, zero point {info.zero_point}"
        stored = "" if info.artifact_dtype in (None, info.dtype) else f" as {info.artifact_dtype}"
        return f"#{number} {info.dtype}[{', '.join(map(str, shape))}]{stored}{grid}"

    for side, lists in (("input", (old.inputs, new.inputs)), ("output", (old.outputs, new.outputs))):
        before, after = ({info.name: described(n, info) for n, info in enumerate(infos)} for infos in lists)
        for name in (name for name in {**before, **after} if before.get(name) != after.get(name)):
            yield Change(
                topic="interface", what=f'{side} "{name}"', old=before.get(name, "none"), new=after.get(name, "none")
            )


def _options(old: Report, new: Report) -> Iterator[Change]:
    before, after = ({"target": report.target, **report.options} for report in (old, new))
    for name in (name for name in before if name in after and before[name] != after[name]):
        was, now = (json.dumps(_without_nulls(x[name]), ensure_ascii=False) for x in (before, after))
        yield Change(topic="options", what=name, old=was, new=now)


def _without_nulls(value: object) -> object:
    return {k: _without_nulls(x) for k, x in value.items() if x is not None} if isinstance(value, dict) else value


def _size(old: Report, new: Report) -> Iterator[Change]:
    files = deployed_files(old), deployed_files(new)
    before, after = (sum(one.values()) for one in files)
    if before != after:
        flash = [
            {f'{x.op} "{x.node}"': x.flash_bytes for x in r.cost.nodes if x.flash_bytes} for r in (old, new) if r.cost
        ]
        causes = _largest_differences(*flash) if len(flash) == 2 and all(flash) else []
        yield Change(
            topic="size",
            what="bytes",
            old=f"{before:,}",
            new=f"{after:,}",
            difference=f"{_growth(before, after):+.1f}%",
            is_worse=after > before,
            causes=causes or _largest_differences(*files),
        )


def _shares(report: Report) -> dict[str, float]:
    """Returns the figures that are shares, in percent. The first is the one that a threshold applies to."""
    accuracy, scores = report.accuracy, report.accuracy.artifact if report.accuracy else None
    tokens = (loss.top1_agreement for loss in report.quantization_loss if loss.text)
    found = {"top-1": scores.top1, "top-5": scores.top5} if scores else {}
    found["agreement"] = accuracy.agreement if accuracy else next(tokens, None)
    return {name: 100 * share for name, share in found.items() if share is not None}


def _noisier_layers(old: Report, new: Report) -> list[str]:
    before, lines = {x.node: x for x in old.quantization.layers} if old.quantization else {}, []
    for layer in new.quantization.layers if new.quantization else ():
        was, alone = before.get(layer.node), "" if layer.snr_db is None else f", {layer.snr_db:.0f} dB alone"
        if was and was.precision != layer.precision:
            lines.append(f'{layer.op} "{layer.node}": from {was.precision} to {layer.precision}{alone}')
        elif layer.snr_db is not None and (was is None or (was.snr_db or 0) - layer.snr_db >= _NOTICEABLE_DB):
            earlier = f", and was {was.snr_db:.0f} dB" if was and was.snr_db else ""
            lines.append(f'{layer.op} "{layer.node}": {layer.precision}{alone}{earlier}')
    return lines[:_MOST_NODES]


def _accuracy(old: Report, new: Report) -> Iterator[Change]:
    def row(what: str, a: float | None, b: float | None, unit: str, step: str) -> Change:
        was, now = ("none" if x is None else f"{x:.1f}{unit}" for x in (a, b))
        moved = 0 if a is None or b is None else b - a
        return Change(
            topic="accuracy",
            what=what,
            old=was,
            new=now,
            difference=f"{moved:+.1f} {step}" if moved else "",
            is_worse=moved < 0,
        )

    before, after = _shares(old), _shares(new)
    rows = [
        row(x, before.get(x), after.get(x), "%", "points") for x in {**before, **after} if before.get(x) != after.get(x)
    ]
    a, b = (min(x, _EXACT_DB) if (x := snr_db_of(report)) is not None else _EXACT_DB for report in (old, new))
    if abs(a - b) >= _NOTICEABLE_DB and all(x.verification.outputs or x.quantization for x in (old, new)):
        rows.append(row(f"SNR, up to {_EXACT_DB} dB", a, b, " dB", "dB"))
    if worse := next((one for one in rows if one.is_worse), None):
        worse.causes = _noisier_layers(old, new)
    yield from rows
    if old.accuracy and new.accuracy and old.accuracy.samples != new.accuracy.samples:
        yield Change(topic="accuracy", what="samples", old=f"{old.accuracy.samples:,}", new=f"{new.accuracy.samples:,}")


def _cost(old: Report, new: Report) -> Iterator[Change]:
    before, after = old.cost, new.cost
    if not (before and after and before.unit == after.unit):
        was, now = (f"{x.value:,} {x.unit}" if x else "none" for x in (before, after))
        if was != now:
            yield Change(topic="cost", what="in other units", old=was, new=now, difference="not comparable")
    elif before.value != after.value:
        yield Change(
            topic="cost",
            what=after.unit,
            old=f"{before.value:,}",
            new=f"{after.value:,}",
            difference=f"{_growth(before.value, after.value):+.1f}%",
            is_worse=after.value > before.value,
            causes=_largest_differences(
                *({f'{x.op} "{x.node}"'.lstrip(): x.value for x in one.nodes} for one in (before, after))
            ),
        )


def compare(old: Report, new: Report) -> Comparison:
    was, now, changes = verdict_of(old), verdict_of(new), []
    if was != now:
        causes = [found.message for found in new.errors[:_MOST_NODES]]
        changes.append(
            Change(topic="verdict", what="", old=was, new=now, is_worse=now.severity > was.severity, causes=causes)
        )
    changes += _options(old, new)
    if deployed_files(old) and deployed_files(new):
        changes += [*_interface(old, new), *_size(old, new), *_accuracy(old, new), *_cost(old, new)]
    return Comparison(changes=changes)


def regressions(old: Report, new: Report | None, limits: Thresholds) -> Iterator[str]:
    """Says how the new job is past the thresholds. A figure that either lacks passes none."""
    if not limits:
        return
    if new is None or not verdict_of(new).is_success:
        yield "The job is gone." if new is None else f'The verdict is "{verdict_of(new)}".'
        return
    if not (old.cost or deployed_files(old)):
        yield f'The old job is "{verdict_of(old)}", and has no figures to compare with. Renew the baseline.'
        return
    if limits.cost_increase is not None:
        if not (old.cost and new.cost and new.cost.unit == old.cost.unit):
            yield "The two jobs have no cost in the same unit, so it can't be compared."
        elif (growth := _growth(old.cost.value, new.cost.value)) > limits.cost_increase:
            yield f"The cost rose by {growth:.1f}%, and the limit is {limits.cost_increase:g}%."
    growth = _growth(*(sum(deployed_files(report).values()) for report in (old, new)))
    if limits.size_increase is not None and growth > limits.size_increase:
        yield f"The size rose by {growth:.1f}%, and the limit is {limits.size_increase:g}%."
    if limits.accuracy_drop is not None:
        before, after = _shares(old), _shares(new)
        if (name := next(iter(before), None)) is None or name not in after:
            side = "new" if name else "old"
            yield f"The {side} job has no {name or 'accuracy'} to compare. Give both the same samples."
        elif round(drop := before[name] - after[name], 6) > limits.accuracy_drop:
            yield f"The {name} fell by {drop:.1f} points, and the limit is {limits.accuracy_drop:g}."
