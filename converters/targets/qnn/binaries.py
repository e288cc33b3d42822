"""Writes each chip's graphs as ONNX, and has them compiled into that chip's context binary.

QNN can also put several chips into one binary, but its emulation can't load that, so it could not be verified.
"""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from converters.diagnostics import Code, warning
from converters.engines.hexagon.qnn import installed_version, write_dlc
from converters.engines.isolation import EngineError
from converters.formats.artifacts import QNN_DLC, QNN_GUIDE, qnn_names
from converters.ir import Graph, Origin
from converters.manifest import QnnBinary, QnnGraph, QnnNeeds
from converters.targets.hexagon.chips import CHIPS, Chip
from converters.targets.qnn.context import build_context, usage_note
from converters.targets.qnn.estimates import record_schedule
from converters.targets.recorder import Recorder

INSTALL = "In the checkout, run `.venv/bin/pip install '.[qnn]'`, or anywhere `pip install onnxruntime-qnn`."


@dataclass(frozen=True)
class ChipGraphs:
    """The graphs that go into one context binary. The first has the largest capacities."""

    chip: Chip
    models: Sequence[tuple[QnnGraph, onnx.ModelProto]]
    has_floats: bool
    native: Graph | None = None  # What the first was written from, which names the nodes at fault.
    dims: Mapping[str, int] = field(default_factory=dict)  # These bind the open dimensions of a source's own file.


def describe_graph(chip: str, graph: Graph | None = None, capacities: Mapping[str, int] | None = None) -> QnnGraph:
    """Names a graph's files. `chip` is empty for the first chip, and only a smaller tier has `capacities`."""
    model, wrapper = qnn_names(chip, "x".join(map(str, (capacities or {}).values())))
    tensors = {**graph.inputs, **graph.outputs} if graph and capacities else {}
    shapes = {name: list(x.static_shape) for name, x in tensors.items()}
    return QnnGraph(model=model, wrapper=wrapper, capacities=dict(capacities or {}), shapes=shapes)


def chips_that_load(chip: Chip, has_floats: bool) -> list[str]:
    return [x.name for x in CHIPS if x.loads_binaries_of(chip) and (x.has_float16 or not has_floats)]


def _describe_binary(one: ChipGraphs) -> QnnBinary:
    chip, graphs = one.chip, [graph for graph, _ in one.models]
    return QnnBinary(
        soc=chip.name,
        soc_model=chip.number,
        arch=chip.arch,
        chips=chips_that_load(chip, one.has_floats),
        needs_float16=one.has_floats,
        context=graphs[0].context,
        graphs=graphs,
    )


def deliver(chips: Sequence[ChipGraphs], origins: Mapping[str, Origin], folder: Path, recorder: Recorder) -> None:
    """Builds in `folder`, which may hold the graphs' weights, and then moves all of it into the bundle.

    Raises ConversionError, and then adds nothing.
    """
    first, version = chips[0], installed_version()
    for graph, model in (pair for one in chips for pair in one.models):
        onnx.save(model, folder / graph.model)
    if version:
        with recorder.stage("compile"):
            for one in chips if recorder.is_delivered or len(first.models) == 1 else ():
                natives = [one.native] if one.native else []
                schedule, *_ = build_context(folder, [graph for graph, _ in one.models], one.chip, natives, one.dims)
                if schedule and one is first:
                    record_schedule(schedule, origins, one.chip, recorder)
            if recorder.is_delivered:
                with suppress(EngineError):  # The provider doesn't write one for every graph.
                    source, chip = folder / first.models[0][0].model, first.chip
                    write_dlc(source, folder / QNN_DLC, chip.arch, chip.number, first.dims)
    recorder.keep_files(*(Path(shutil.move(x, recorder.out / x.name)).name for x in sorted(folder.iterdir())))
    if version:
        own, *others = map(_describe_binary, chips)
        recorder.manifest.qnn = needs = QnnNeeds(qnn_version=version, further_chips=others, **dict(own))
        recorder.write_texts({QNN_GUIDE: usage_note(needs)})
    else:
        message = "No context binary was made. That needs Qualcomm's onnxruntime-qnn, which has its own licence."
        hint = f"Compile {first.models[0][0].model} with your own SDK. Or: {INSTALL}"
        recorder.diagnostics.append(warning(Code.MISSING_EXTRA, message, hint))
