"""Prints the summary that ends `convert` and `verify`."""

import math
import sys
from pathlib import Path

from app.text import printable
from converters.report import (
    REPORT_NAME,
    Accuracy,
    Cost,
    FirstWrong,
    LossFigures,
    OutputError,
    QuantizationLoss,
    Report,
)

_WORST_LAYERS = 3


def _place_of(wrong: FirstWrong) -> str:
    parts = []
    if wrong.node:
        parts.append(f'{wrong.op} "{wrong.node}"')
    if wrong.stage:
        parts.append(f"stage {wrong.stage}")
    if wrong.pass_name:
        parts.append(f"pass {wrong.pass_name}")
    return ", ".join(parts)


def _figures(output: OutputError | LossFigures) -> str:
    figures = [f"largest error {'not finite' if output.max_abs_error is None else f'{output.max_abs_error:.3g}'}"]
    if output.snr_db is not None:
        figures.append(f"signal to noise {output.snr_db:.0f} dB")
    if output.cosine is not None:
        figures.append(f"cosine {output.cosine:.6f}")
    if isinstance(output, OutputError | QuantizationLoss) and output.top1_agreement is not None:
        figures.append(f"top-1 agreement {output.top1_agreement:.1%}")
    return ", ".join(figures)


def _quantization(report: Report) -> list[tuple[str, str]]:
    rows = []
    for loss in report.quantization_loss:
        rows.append((f"loss in {loss.name}:", _figures(loss)))
        if text := loss.text:
            change = f"perplexity {text.perplexity or math.nan:.4g}, in float {text.float_perplexity or math.nan:.4g}"
            divergence = "not finite" if text.kl is None else f"{text.kl:.3g}"
            rows.append(("loss on text:", f"KL {divergence}, {change} ({text.tokens} tokens of {text.text})"))
        rows += [(f"loss in {loss.name}{part.place}:", _figures(part)) for part in loss.parts]
    if done := report.quantization:
        rows.append(("work:", ", ".join(f"{share:.1%} {precision}" for precision, share in done.work.items() if share)))
        for layer in [layer for layer in done.layers if layer.snr_db is not None][:_WORST_LAYERS]:
            rows.append(("costly layer:", f'{layer.op} "{layer.node}", {layer.snr_db} dB alone, now {layer.precision}'))
    return rows


def _accuracy(accuracy: Accuracy) -> list[tuple[str, str]]:
    rows, basis = [], f"{accuracy.samples:,} samples"
    for label, scores in (("source:", accuracy.source), ("artifact:", accuracy.artifact)):
        if scores:
            rows.append(
                (label, f"top-1 {scores.top1:.1%}" + (f", top-5 {scores.top5:.1%}" if scores.top5 is not None else ""))
            )
    if accuracy.agreement is not None:
        basis += f" labelled by {accuracy.labels}" if accuracy.labels else ""
        rows.append(("agreement:", f"{accuracy.agreement:.1%} of {basis}, by {accuracy.measured_on}"))
    for one in (x for x in accuracy.differing[:_WORST_LAYERS] if x.source_class != x.artifact_class):
        rows.append(("differs:", f'{one.name} is "{one.artifact_class}", and for the source "{one.source_class}"'))
    return rows


def _cost(cost: Cost) -> list[tuple[str, str]]:
    rows = [("cost:", f"{cost.value:,} {cost.unit}, from {cost.source}")]
    memories = {"SRAM": cost.sram_bytes, "DRAM": cost.dram_bytes, "flash": cost.flash_bytes}
    if used := [f"{size:,} bytes of {name}" for name, size in memories.items() if size]:
        rows.append(("memory:", ", ".join(used)))
    for node in cost.nodes[:_WORST_LAYERS] if cost.value else ():
        rows.append(("costly:", f'{node.op} "{node.node}", {node.value:,} ({node.value / cost.value:.0%})'.lstrip()))
    return rows


def _findings(report: Report) -> list[tuple[str, str]]:
    check, rows = report.verification, _quantization(report)
    if check.outputs:
        rows.append(("ran on", f"{check.engine}, against {check.reference}"))
    if check.prompt_tokens:
        rows.append(("tokens:", f"{check.prompt_tokens} in the prompt and {check.decoded_tokens} decoded"))
        if kl := check.kl:
            weights = f", and {kl.weights_alone:.3g} for its weights alone" if kl.weights_alone else ""
            rows.append(("KL:", f"{kl.artifact:.3g} from the float model on those tokens{weights}"))
    elif check.samples:
        layers = f", and {check.layers_checked} quantized tensors one by one" if check.layers_checked else ""
        added = f" and {check.added_samples} seeded" if check.added_samples else ""
        rows.append(("samples:", f"{check.samples - check.added_samples} {check.inputs}{added}{layers}"))
    rows += [(f"{output.name}:", _figures(output)) for output in check.outputs]
    if run := check.device:
        rows.append(("latency:", f"{run.latency_ms:.3f} ms, the fastest of {run.runs} runs"))
        rows += [(f"{kernel.ms:.3f} ms", kernel.name) for kernel in run.kernels]
    if report.first_wrong and (where := _place_of(report.first_wrong)):
        rows.append(("first wrong:", where))
    inexact = [layer for layer in report.layers if layer.snr_db is not None]
    for layer in sorted(inexact, key=lambda layer: layer.snr_db or 0)[:_WORST_LAYERS]:
        rows.append(("noisy layer:", f'{layer.op} "{layer.node}", {layer.snr_db} dB'))
    rows += _accuracy(report.accuracy) if report.accuracy else []
    rows += _cost(report.cost) if report.cost else []
    return [(printable(label), printable(text)) for label, text in rows]


def show_summary(report: Report, out: Path | None) -> None:
    """Prints the verdict and the figures, and lists the files in `out` unless that is None."""
    verdict = f"{report.target}: {report.status}, verification {report.verification.status}"
    names = [*(artifact.name for artifact in report.artifacts if "/" not in artifact.name), REPORT_NAME]
    files = [out / name for name in names] if out else []
    if not sys.stdout.isatty():
        print(verdict, *(f"{label} {text}" for label, text in _findings(report)), *files, sep="\n  ")
        return
    from rich.console import Console
    from rich.filesize import decimal
    from rich.table import Column, Table

    is_unchecked = report.is_unverified or (report.status, report.verification.status) == ("succeeded", "skipped")
    tone = "yellow" if is_unchecked else "red" if report.status == "failed" else "green"
    table = Table.grid(Column(style="dim", justify="right"), Column(overflow="fold"), padding=(0, 2))
    for label, text in _findings(report):
        table.add_row(label.removesuffix(":"), text)
    for path in files:
        table.add_row(decimal(path.stat().st_size), printable(str(path)))
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(verdict, style=f"bold {tone}")
    console.print(table)
