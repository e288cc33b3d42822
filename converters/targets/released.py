"""Opens the bundles of earlier releases. They have no manifest, so it is rebuilt from their report."""

import re
from collections.abc import Mapping
from typing import Any

from converters.diagnostics import Code
from converters.ir.module import MAIN
from converters.manifest import COUNT, DECODE, LOGITS, POSITION, PREFILL, TOKEN_IDS, BundleFacts, EntryPoint, Manifest
from converters.report import Report
from converters.targets.hexagon.chips import BY_NUMBER


def manifest_from(report: Report) -> Manifest:
    facts = {name: getattr(report, name) for name in BundleFacts.model_fields}
    manifest = Manifest(**facts, entries=_entries(report), files=report.artifacts)
    manifest.options = _options_in_effect(report.options)
    if not manifest.extensions:  # The first release named TOSA's extensions only in its warnings.
        warnings = " ".join(found.message for found in report.diagnostics if found.code == Code.NEEDS_EXTENSION)
        manifest.extensions = [name.lower() for name in re.findall(r"TOSA's extension EXT-(\w+)", warnings)]
    return manifest


def _options_in_effect(stated: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the options that an earlier release accepted and ignored, and that are refused today."""
    ignored = {"per_layer"}
    if stated.get("backend") == "qnn":
        ignored |= {"canonicalize_qnn", "emulation_seconds", "sample_data"}
    if stated.get("quantize") == "w4":
        ignored.add("quantized_io")
    options = {name: value for name, value in stated.items() if name not in ignored}
    chip = BY_NUMBER.get(stated.get("soc_model", 0))  # It overruled the `arch` that such a report states.
    return options | {"arch": chip.arch} if chip else options


def _entries(report: Report) -> dict[str, EntryPoint]:
    shapes = {info.name: info.shape for info in report.inputs}
    if report.language is None:
        return {MAIN: EntryPoint(inputs=shapes, outputs=[info.name for info in report.outputs])}
    # The last input of such a language model is a boolean that is true for prefill.
    return {
        PREFILL: EntryPoint(number=1, inputs={x: shapes[x] for x in (TOKEN_IDS, POSITION, COUNT)}, outputs=[LOGITS]),
        DECODE: EntryPoint(number=0, inputs={TOKEN_IDS: [1], POSITION: []}, outputs=[LOGITS]),
    }
