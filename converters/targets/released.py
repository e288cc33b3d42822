"""Opens the bundles and reports of earlier releases, and rebuilds what they lack: the manifest and the cost."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from converters.diagnostics import Code
from converters.manifest import BundleFacts, EntryPoint, Manifest
from converters.manifest.language import COUNT, DECODE, LOGITS, POSITION, PREFILL, TOKEN_IDS
from converters.report import ONE_TOKEN, Cost, NodeCost, Report
from converters.targets.hexagon.chips import BY_NUMBER


def with_cost(report: Report) -> Report:
    """Adds up the packets or launches in an earlier release's `kernels`, which name nodes but not their operators."""
    steps = [step for step in report.kernels if step.entry in (None, DECODE)]
    if report.cost or not (report.device_use or any(step.packets for step in steps)):
        return report
    quantized, by_node = {layer.node: layer.op for layer in report.quantized_ops}, Counter[str]()
    for step in steps:
        node = min(step.nodes, key=lambda name: name not in quantized, default="")
        by_node[node] += 1 if report.device_use else step.packets or 0
    cost = Cost(
        value=by_node.total(),
        unit="launches" if report.device_use else "packets",
        source="the kernels in the report of an earlier release" + ONE_TOKEN * bool(report.language),
        nodes=[NodeCost(node=x, op=quantized.get(x, ""), value=n) for x, n in by_node.most_common() if x and n],
    )
    return report.model_copy(update={"cost": cost})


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
    from converters.ir.module import MAIN  # The API imports this file, and loads no IR.

    shapes = {info.name: info.shape for info in report.inputs}
    if report.language is None:
        return {MAIN: EntryPoint(inputs=shapes, outputs=[info.name for info in report.outputs])}
    # The last input of such a language model is a boolean that is true for prefill.
    return {
        PREFILL: EntryPoint(number=1, inputs={x: shapes[x] for x in (TOKEN_IDS, POSITION, COUNT)}, outputs=[LOGITS]),
        DECODE: EntryPoint(number=0, inputs={TOKEN_IDS: [1], POSITION: []}, outputs=[LOGITS]),
    }
