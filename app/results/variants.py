"""The figures by which a user chooses among a model's targets and precisions."""

from collections.abc import Iterable
from itertools import groupby
from typing import Self

from pydantic import BaseModel, Field

from app.results.verdicts import Verdict, merged, verdict_of
from converters.diagnostics import by_cause
from converters.formats.artifacts import (
    HEXAGON_LIBRARY,
    OPENCL_KERNELS,
    QNN_CONTEXT,
    QNN_MODEL,
    QNN_WEIGHTS,
    STABLEHLO_PORTABLE,
    TOSA_FLATBUFFER,
    VELA_MODEL,
    WEIGHTS,
)
from converters.report import Report

_DEPLOYED = {TOSA_FLATBUFFER, VELA_MODEL, STABLEHLO_PORTABLE, WEIGHTS, HEXAGON_LIBRARY, OPENCL_KERNELS, QNN_CONTEXT}


def deployed_files(report: Report) -> dict[str, int]:
    """Returns the sizes of the code and the weights that go onto one device."""
    files = {one.name: one.bytes for one in report.artifacts if one.name in _DEPLOYED}
    files = files or {one.name: one.bytes for one in report.artifacts if one.name in (QNN_MODEL, QNN_WEIGHTS)}
    return {name: size for name, size in files.items() if name != TOSA_FLATBUFFER or VELA_MODEL not in files}


def snr_db_of(report: Report) -> float | None:
    """Returns the SNR of the worst output against the uploaded model. None if they are equal, or were not compared."""
    figures = [x.snr_db for x in report.quantization_loss] + [x.snr_db for x in report.verification.outputs]
    return min((one for one in figures if one is not None), default=None)


class Variant(BaseModel):
    """One job of a batch."""

    model: str
    target: str
    option_set: str
    folder: str
    job_id: str | None = None
    verdict: Verdict
    bytes: int | None = Field(description="The size of the code and the weights that go onto a device.")
    top1: float | None = Field(description="The artifact's top-1 accuracy, if the samples had labels.")
    source_top1: float | None
    agreement: float | None = Field(description="The share of the samples with the source's best class.")
    samples: int | None = Field(description="On how many samples those three were measured.")
    snr_db: float | None = Field(description="The SNR of the worst output against the source.")
    cost: int | None
    cost_unit: str | None = Field(description="Costs in different units can't be compared.")
    input_shapes: dict[str, list[int]] = Field(description="The shapes that the cost is for.")
    errors: list[str]
    warnings: list[str]

    @classmethod
    def of(cls, report: Report, **names: str | None) -> Self:
        accuracy, said = report.accuracy, [merged(group) for group in by_cause(report.diagnostics)]
        return cls.model_validate(
            names
            | {
                "target": report.target,
                "verdict": verdict_of(report),
                "bytes": sum(deployed_files(report).values()) or None,
                "top1": accuracy and accuracy.artifact and accuracy.artifact.top1,
                "source_top1": accuracy and accuracy.source and accuracy.source.top1,
                "agreement": accuracy and accuracy.agreement,
                "samples": accuracy and accuracy.samples,
                "snr_db": snr_db_of(report),
                "cost": report.cost and report.cost.value,
                "cost_unit": report.cost and report.cost.unit,
                "input_shapes": {x.name: x.shape for x in report.inputs} if report.cost else {},
                "errors": [f"{x.message} {x.hint or ''}".strip() for x in said if x.severity == "error"],
                "warnings": [x.message for x in said if x.severity == "warning"],
            }
        )

    @property
    def title(self) -> str:
        return self.target if self.option_set == "default" else f"{self.target}, {self.option_set}"


def by_model(variants: Iterable[Variant]) -> list[list[Variant]]:
    """Groups the variants, and puts the models with the worst verdicts first. Costs are ranked within each unit."""

    def folder(one: Variant) -> str:
        return one.folder.partition("/")[0]

    def place(one: Variant) -> tuple[int, str, int]:
        return -one.verdict.severity * (not one.verdict.is_success), one.cost_unit or "", one.cost or 0

    groups = [sorted(own, key=place) for _, own in groupby(sorted(variants, key=lambda x: x.folder), folder)]
    for own in groups:
        name = next((name for one in own for name in one.input_shapes), "")
        shaped = [one for one in own if name in one.input_shapes]
        for one in shaped if len({tuple(x.input_shapes[name]) for x in shaped}) > 1 else ():
            one.warnings.insert(0, f'Its cost is for "{name}" {one.input_shapes[name]}, unlike another variant\'s.')
    return sorted(groups, key=lambda own: place(own[0])[0])


def accuracy_text(one: Variant) -> str:
    if one.top1 is not None and one.source_top1 is not None:
        return f"top-1 {one.top1:.1%} (source {one.source_top1:.1%}), agrees on {one.agreement:.1%} of {one.samples:,}"
    if one.agreement is not None:
        return f"agrees on {one.agreement:.1%} of {one.samples:,}"
    return "" if one.snr_db is None else f"{one.snr_db:.0f} dB"
