"""The passes for `backend=qnn` with `llm`, and the files that they deliver."""

import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

import onnx

from converters.diagnostics import Code, ConversionError, error
from converters.engines.bundle import Bundle
from converters.engines.devices.engine import Device
from converters.engines.engine import Engine
from converters.engines.hexagon import qnn_generate
from converters.engines.hexagon.qnn import chip_options, installed_version
from converters.engines.hexagon.qnn_language import QnnLanguageEngine
from converters.engines.hexagon.qnn_schedule import ScheduledOp, totals
from converters.formats.artifacts import (
    GENAI_CONFIG,
    QNN_GENERATE_EXAMPLE,
    QNN_GUIDE,
    QNN_HOST_WEIGHTS,
    QNN_WEIGHTS,
    qnn_names,
)
from converters.ir import Graph, Module, Value, ops
from converters.ir.types import F16
from converters.manifest import Manifest, QnnBinary, QnnCall, QnnGraph, QnnNeeds, QnnStep
from converters.manifest.language import DECODE, ENCODE, PREFILL, LanguageModel
from converters.passes import Pass, PassContext, PassGroup, rewriting
from converters.passes.legalize import legalize
from converters.targets.hexagon.chips import Chip
from converters.targets.onnx.legality import LEGALITY as HOST_LEGALITY
from converters.targets.onnx.weights import WeightFile
from converters.targets.onnx.writer import write_model, write_native
from converters.targets.qnn.binaries import INSTALL, chips_that_load
from converters.targets.qnn.compiler import QnnCompiler
from converters.targets.qnn.context import build_context, origins_in
from converters.targets.qnn.estimates import record_schedule
from converters.targets.qnn.language import genai
from converters.targets.qnn.language.caches import with_explicit_state
from converters.targets.qnn.language.parts import AFTER, BEFORE, Placement, split
from converters.targets.qnn.language.precision import refine_kernels
from converters.targets.qnn.native import in_qnn_form
from converters.targets.recorder import Recorder

_SHORTEST_TIER, _TIER_FACTOR = 128, 4
_LEAST_SAVING = 0.05  # A smaller tier must save this share of the weights' bytes in each call.


@dataclass(frozen=True)
class _Call:
    entry: str
    positions: int
    parts: Mapping[int, Graph]

    @property
    def name(self) -> str:
        return self.entry if self.entry == ENCODE else f"{self.entry}_{self.positions}"

    @property
    def on_the_htp(self) -> dict[str, Graph]:
        return {self.part_name(number): graph for number, graph in self.parts.items() if BEFORE < number < AFTER}

    def part_name(self, number: int) -> str:
        return self.name + {BEFORE: "_before", AFTER: "_after", 0: ""}.get(number, f"_part{number + 1}")

    def step(self, number: int, chip: str) -> QnnStep:
        if number in (BEFORE, AFTER):
            return QnnStep(file=f"host_{self.part_name(number)}.onnx")
        return QnnStep(
            file=qnn_names(chip, self.part_name(number))[1], compiled_from=qnn_names(self.part_name(number))[0]
        )


def _tiers(language: LanguageModel, weight_bytes: int) -> list[int]:
    """Returns the lengths of context that get graphs of their own, from the longest."""
    tiers, token_bytes = [language.context_length], language.cache_elements_per_token * F16.itemsize
    while (shorter := tiers[-1] // _TIER_FACTOR) >= max(_SHORTEST_TIER, language.prefill_chunk):
        if (tiers[-1] - shorter) * token_bytes < _LEAST_SAVING * weight_bytes:
            break
        tiers.append(shorter)
    return tiers


def _cache_writes(module: Module) -> dict[str, Value | None]:
    written = {name: x for graph in module.entries.values() for name, x in graph.outputs.items()}
    return {name: written[name] if written[name].prim is ops.write_cache else None for name in module.state}


def _for_host(graph: Graph, context: PassContext, weights: WeightFile) -> onnx.ModelProto:
    graph = legalize(graph, context, HOST_LEGALITY)
    context.stop_on_errors()
    return write_model(graph, weights)


def _code(calls: Sequence[_Call], for_htp: Module) -> list[tuple[str, list[str]]]:
    """Lists each op with where it runs, and with its source nodes."""
    on_host = [graph for call in calls for number, graph in call.parts.items() if number in (BEFORE, AFTER)]
    return [
        (f"{op.prim.name} on the {place}", [origin.node for origin in op.origins])
        for place, graphs in (("HTP", for_htp.entries.values()), ("host", on_host))
        for graph in graphs
        for op in graph.all_ops
        if not op.is_constant
    ]


class QnnLanguageCompiler(QnnCompiler):
    def stages(self, imported: Graph) -> list[PassGroup]:
        """The entry points stay whole, since the manifest describes them. Their parts are legalized in `emit`."""
        return []

    def legalizing_passes(self) -> list[Pass]:
        return [*super().legalizing_passes(), rewriting(refine_kernels)]

    def _parts(self, module: Module, recorder: Recorder) -> tuple[list[_Call], Module]:
        """Returns the calls, and the legal graphs of their parts for the HTP, by name."""
        language, writes = recorder.manifest.language, _cache_writes(module)
        assert language
        with recorder.stage("split"):
            placement, calls = Placement.of(module.entries.values()), []
            for entry, graph in module.entries.items():
                for positions in _tiers(language, placement.nbytes)[: 1 if entry == ENCODE else None]:
                    parts = split(with_explicit_state(graph, writes, positions), placement, f"{entry}_{positions}/")
                    calls.append(_Call(entry, positions, parts))
            for_htp = Module({name: graph for x in calls for name, graph in x.on_the_htp.items()})
            recorder.keep_entries(for_htp)
        recorder.manifest.emulation_estimate_seconds = round(placement.emulation_seconds, 3)
        for_htp = recorder.run_passes(super().stages(for_htp.as_one_graph()), for_htp)
        recorder.stop_on_errors()
        return calls, for_htp

    def check_limits(self, module: Module, recorder: Recorder) -> None:
        self._parts(module, recorder)

    def emit(self, module: Module, recorder: Recorder) -> None:
        if (version := installed_version()) is None:
            message = "A language model for QNN needs Qualcomm's onnxruntime-qnn, which has its own licence."
            raise ConversionError(error(Code.MISSING_EXTRA, message, INSTALL))
        calls, for_htp = self._parts(module, recorder)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            with recorder.stage("emit"):
                natives = {name: in_qnn_form(graph, self.options.chip)[0] for name, graph in for_htp.entries.items()}
                weights = WeightFile(folder / QNN_WEIGHTS)
                for name, native in natives.items():
                    onnx.save(write_native(native, weights), folder / qnn_names(name)[0])
                self._write_host_parts(calls, folder, recorder)
                recorder.code = _code(calls, for_htp)
            recorder.stop_on_errors()
            with recorder.stage("compile"):
                chips = self.options.chips if recorder.is_delivered else self.options.chips[:1]
                own, *others = (self._compile(calls, natives, chip, folder, recorder) for chip in chips)
            recorder.keep_files(*(Path(shutil.move(x, recorder.out / x.name)).name for x in sorted(folder.iterdir())))
        recorder.manifest.qnn = needs = QnnNeeds(qnn_version=version, further_chips=others, **dict(own))
        example = Path(qnn_generate.__file__).read_text(encoding="utf-8")
        recorder.write_texts({QNN_GUIDE: _guide(needs), QNN_GENERATE_EXAMPLE: example})

    def _write_host_parts(self, calls: Sequence[_Call], folder: Path, recorder: Recorder) -> None:
        language, weights, chip = recorder.manifest.language, WeightFile(folder / QNN_HOST_WEIGHTS), self.options.chip
        assert language
        steps = [(x, [(x.step(number, ""), graph) for number, graph in x.parts.items()]) for x in calls]
        whole = {x.entry: own for x, own in steps if x.positions == language.context_length}
        if shape := genai.cache_shape(language, whole[DECODE]):
            for entry, rows in ((PREFILL, language.prefill_chunk), (DECODE, 1)):
                whole[entry].insert(0, (QnnStep(file=f"host_{entry}_genai.onnx"), genai.adapter(rows)))
            provider = chip_options(chip.arch, chip.number) | {
                "backend_type": "htp",
                "offload_graph_io_quantization": "0",
            }
            (folder / GENAI_CONFIG).write_text(json.dumps(genai.config(language, shape, whole, provider), indent=1))
        for step, graph in (pair for _, own in steps for pair in own if not pair[0].compiled_from):
            onnx.save(_for_host(graph, recorder.context, weights), folder / step.file)

    def _compile(
        self, calls: Sequence[_Call], natives: Mapping[str, Graph], chip: Chip, folder: Path, recorder: Recorder
    ) -> QnnBinary:
        """Compiles the graphs that share weights into one binary. The check compiles them anew, and needs none."""
        label, graphs, contexts = "" if chip == self.options.chip else chip.name, list[QnnGraph](), list[str]()
        schedules = dict[str, list[ScheduledOp]]()  # By the name of the part.
        for number in sorted({n for x in calls for n in x.parts} - {BEFORE, AFTER}):
            steps = {x.part_name(number): x.step(number, label) for x in calls if number in x.parts}
            sharing = [QnnGraph(model=step.compiled_from, wrapper=step.file) for step in steps.values()]
            graphs, contexts = [*graphs, *sharing], [*contexts, sharing[0].context]
            if recorder.is_delivered:
                schedules |= zip(steps, build_context(folder, sharing, chip, [natives[x] for x in steps]), strict=True)

        def schedule_of(call: _Call) -> list[ScheduledOp]:
            return [op for name in call.on_the_htp for op in schedules.get(name, ())]

        token = next(x for x in calls if x.entry == DECODE)  # The first has the full context.
        if schedules and not label:
            origins = {node: x for name in token.on_the_htp for node, x in origins_in(natives[name]).items()}
            record_schedule(schedule_of(token), origins, chip, recorder)
        described = [
            QnnCall(
                entry=x.entry,
                positions=x.positions,
                steps=[x.step(number, label) for number in x.parts],
                dram_bytes=totals(schedule_of(x)).dram_bytes,
            )
            for x in calls
        ]
        return QnnBinary(
            soc=chip.name,
            soc_model=chip.number,
            arch=chip.arch,
            chips=chips_that_load(chip, has_floats=True),
            needs_float16=True,
            context=contexts[0],
            further_contexts=contexts[1:],
            graphs=graphs,
            calls=described,
        )

    def engine(self, folder: Path, manifest: Manifest) -> Engine:
        chip = self.options.chip
        return QnnLanguageEngine(folder, chip.arch, chip.number, chip.vtcm_mb, manifest, self.options.emulation_seconds)

    def device_engine(self, folder: Path, bundle: Bundle, device: Device) -> Engine:
        message = "A language model for QNN has no benchmark to run on a device."
        raise ConversionError(error(Code.INVALID_OPTION, message, f"Run its {QNN_GENERATE_EXAMPLE} there."))


def _guide(needs: QnnNeeds) -> str:
    rows = "\n".join(
        f"| {x.soc} | `{call.entry}` | {call.positions} | {', '.join(f'`{step.file}`' for step in call.steps)} |"
        for x in needs.binaries
        for call in x.calls
    )
    fields = {"rows": rows, "qnn_version": needs.qnn_version, "chips": ", ".join(needs.chips)}
    return Template(Path(__file__).with_name("QNN.md.in").read_text()).substitute(fields)
