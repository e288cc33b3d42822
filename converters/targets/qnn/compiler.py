"""The passes for `backend=qnn`, and the files that it delivers."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, Self

import onnx

from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError, error
from converters.engines.bundle import Bundle
from converters.engines.devices.engine import Device, DeviceEngine
from converters.engines.engine import Engine
from converters.engines.hexagon.qnn import QnnEngine, RecompilingEngine, UncompiledEngine
from converters.engines.hexagon.qnn_tiers import TieredEngine
from converters.formats.artifacts import QNN_CONTEXT, QNN_CONTEXT_MODEL, QNN_WEIGHTS
from converters.formats.onnx.file import OnnxFile
from converters.ir import Array, DType, Graph, Module, Origin, Role
from converters.ir.types import I32, Scalar, highest, is_float
from converters.manifest import Manifest, QnnBinary, QuantizedOp
from converters.passes import Pass, PassGroup, reporting, rewriting
from converters.passes.blocks import expand_blocks, pack_blocks
from converters.passes.fuse_normalizations import fuse_normalizations
from converters.passes.legalize import legalize
from converters.passes.overflow_guards import guard_overflow
from converters.passes.padding.tiers import Tiering
from converters.passes.permutations import merge_permutations
from converters.passes.slice_parts import slice_parts
from converters.targets.compiler import Candidate, Compiler
from converters.targets.hexagon import HexagonOptions
from converters.targets.hexagon.chips import Chip
from converters.targets.onnx.weights import WeightFile
from converters.targets.onnx.writer import write_native
from converters.targets.qnn.activations import fuse_activations
from converters.targets.qnn.as_written import adopt, compile_if_cheaper, emit_as_written
from converters.targets.qnn.binaries import ChipGraphs, deliver, describe_graph
from converters.targets.qnn.constants import fit_constants
from converters.targets.qnn.context import origin_of, origins_in
from converters.targets.qnn.control import flatten_control_flow
from converters.targets.qnn.dense_layers import fold_scales
from converters.targets.qnn.device import benchmark_of
from converters.targets.qnn.dynamic_layers import drop_dynamic_quantization
from converters.targets.qnn.element_types import narrow_inside, widen_integers
from converters.targets.qnn.grids import compute_other_grids, state_grids, with_unsigned_outputs
from converters.targets.qnn.groups import Route
from converters.targets.qnn.halves import LARGEST_HALF, scale_statistics, sharpen_scores
from converters.targets.qnn.heads import split_heads
from converters.targets.qnn.layers import add_before_shuffling, choose_whole_layers
from converters.targets.qnn.legality import LEGALITY, check_ranks
from converters.targets.qnn.native import in_qnn_form
from converters.targets.qnn.packed_weights import keep_weights_packed
from converters.targets.qnn.range_guards import guard_powers, guard_ranges, keep_whole_results
from converters.targets.qnn.rms_norms import keep_rms_norms_whole
from converters.targets.qnn.stems import deepen_stems
from converters.targets.qnn.unrepresentable import first_unrepresentable
from converters.targets.recorder import Recorder

_LARGEST_FILE = 2**31 - 2**24
_BLOCKS = pack_blocks, keep_weights_packed, expand_blocks


@dataclass(frozen=True)
class QnnCompiler(Compiler[HexagonOptions]):
    @property
    def tiering(self) -> Tiering:
        return "entries" if all(chip.shares_weights for chip in self.options.chips) else None

    @property
    def holds_halves(self) -> bool:
        return True

    @property
    def mixes_widths(self) -> bool:
        return False

    @property
    def instead_of_measuring(self) -> str:
        return "QNN needs static shapes, so use backend=c."

    @property
    def needs_grids(self) -> bool:
        return True

    def poison(self, dtype: DType) -> Scalar:
        """Returns a poison value that survives the HTP, which has no NaN and widens the lowest int32 wrongly."""
        return -LARGEST_HALF if is_float(dtype) else max(super().poison(dtype), -highest(I32))

    def stages(self, imported: Graph) -> list[PassGroup]:
        # Permutations are merged before layouts are propagated too, since that moves them away from their slices.
        before = map(
            rewriting,
            (flatten_control_flow, *_BLOCKS, drop_dynamic_quantization, choose_whole_layers, merge_permutations),
        )
        after = map(
            rewriting, (slice_parts, add_before_shuffling, fold_scales, split_heads, merge_permutations, deepen_stems)
        )
        return [
            PassGroup("simplify", [*before, *self.simplifying_passes(), *after]),
            PassGroup("legalize", self.legalizing_passes()),
        ]

    def legalizing_passes(self) -> list[Pass]:
        return [
            reporting(guard_overflow, "Qualcomm's HTP", self.poison, wraps=False),
            reporting(narrow_inside),
            rewriting(compute_other_grids),
            rewriting(state_grids),
            rewriting(widen_integers),
            rewriting(fuse_normalizations),
            rewriting(fuse_activations),
            rewriting(keep_rms_norms_whole),
            rewriting(scale_statistics),
            rewriting(sharpen_scores),
            rewriting(keep_whole_results),
            rewriting(guard_powers),
            reporting(legalize, LEGALITY),
            rewriting(guard_ranges),
            reporting(legalize, LEGALITY),
            reporting(fit_constants),
            reporting(check_ranks),
        ]

    def emit(self, module: Module, recorder: Recorder) -> None:
        chips = self.options.chips if recorder.is_delivered else self.options.chips[:1]
        if not recorder.is_delivered:
            module = module.map(partial(with_unsigned_outputs, infos=recorder.manifest.outputs))
        nbytes = sum(op.type.nbytes for op in module.main.ops if op.is_constant)
        with tempfile.TemporaryDirectory() as folder:
            is_apart = len(chips) > 1 or module.tiers or nbytes >= _LARGEST_FILE
            weights = WeightFile(Path(folder, QNN_WEIGHTS)) if is_apart else None
            with recorder.stage("emit"):
                written = [self._write(module, chip, weights, recorder) for chip in chips]
            recorder.stop_on_errors()
            assert written[0].native
            deliver(written, origins_in(written[0].native), Path(folder), recorder)

    def _write(self, module: Module, chip: Chip, weights: WeightFile | None, recorder: Recorder) -> ChipGraphs:
        label, (native, routes) = "" if chip == self.options.chip else chip.name, in_qnn_form(module.main, chip)
        models = [(describe_graph(label), write_native(native, weights))]
        for name, capacities in reversed(list(module.tiers.items())):
            smaller, _ = in_qnn_form(module.entries[name], chip)
            models.append((describe_graph(label, smaller, capacities), write_native(smaller, weights)))
        if not label:
            _keep_listing(models[0][1], origins_in(native), recorder)
            recorder.manifest.quantized_ops = _quantized_ops(routes)
        in_float = dict.fromkeys(route.op.origins[0] for route in routes if route.why_float and route.op.origins)
        recorder.diagnostics += (_no_float16(node, chip) for node in in_float if not chip.has_float16)
        return ChipGraphs(chip, models, bool(in_float), native)

    def emit_as_written(self, file: OnnxFile, imported: Graph, failure: ConversionError, recorder: Recorder) -> bool:
        return emit_as_written(file, imported, self.options.chips, failure, recorder)

    @contextmanager
    def cheaper_as_written(self, file: OnnxFile, imported: Graph, recorder: Recorder) -> Iterator[Candidate | None]:
        with tempfile.TemporaryDirectory() as folder:
            if theirs := compile_if_cheaper(file, imported, self.options.chips, Path(folder), recorder):
                yield Candidate(self.bundle(theirs.out, theirs.manifest), partial(adopt, theirs, recorder))
            else:
                yield None

    def for_further_chips(self) -> Mapping[str, Self]:
        changes = {x.name: {"soc": x.name, "arch": x.arch, "soc_model": None} for x in self.options.chips[1:]}
        return {name: replace(self, options=self.options.model_copy(update=one)) for name, one in changes.items()}

    def _binary_in(self, manifest: Manifest) -> QnnBinary | None:
        binaries = manifest.qnn.binaries if manifest.qnn else []
        return next((x for x in binaries if x.soc_model == self.options.chip.number), manifest.qnn)

    def engine(self, folder: Path, manifest: Manifest) -> Engine:
        chip, names = self.options.chip, ([x.name for x in manifest.inputs], [x.name for x in manifest.outputs])
        if (binary := self._binary_in(manifest)) and len(binary.graphs) > 1:
            recompiling = partial(RecompilingEngine, folder, chip.arch, chip.number, *names, vtcm_mb=chip.vtcm_mb)
            return TieredEngine(manifest, [(graph, recompiling(model=graph.model)) for graph in binary.graphs])
        if QNN_CONTEXT_MODEL not in (file.name for file in manifest.files):
            return UncompiledEngine(folder, *names)
        files = (binary.graphs[0].wrapper, binary.context) if binary else (QNN_CONTEXT_MODEL, QNN_CONTEXT)
        return QnnEngine(folder, chip.arch, chip.number, *names, *files)

    def device_engine(self, folder: Path, bundle: Bundle, device: Device) -> Engine:
        if (needs := (manifest := bundle.manifest).qnn) is None:
            message, hint = "The bundle has no context binary.", "Install onnxruntime-qnn, and convert the model again."
            raise ConversionError(error(Code.UNREADABLE_FILE, message, hint))
        chip = device.system.chip
        binary = max(needs.binaries, key=lambda one: (one.soc == chip, chip in one.chips))
        benchmarks = [(graph, benchmark_of(folder, manifest, binary, graph)) for graph in binary.graphs]
        tiers = [(graph, DeviceEngine(device, benchmark, bundle.engine)) for graph, benchmark in benchmarks]
        return TieredEngine(manifest, tiers) if len(tiers) > 1 else tiers[0][1]

    def find_unrepresentable(self, imported: Graph, inputs: Mapping[str, Array]) -> Diagnostic | None:
        return first_unrepresentable(imported, inputs)


def _no_float16(node: Origin, chip: Chip) -> Diagnostic:
    hint = "Use quantize=int8, or name a chip that has float16, such as soc=SM8550."
    return node.blame(NodeError(f"it is in float, and {chip.name} has no float16", hint, Code.NO_FLOAT16))


def _keep_listing(model: onnx.ModelProto, origins: Mapping[str, Origin], recorder: Recorder) -> None:
    nodes = model.graph.node
    recorder.code = [(x.op_type, [found.node]) for x in nodes if (found := origin_of(x.name, origins))]
    listing = "".join(f"{list(node.output)!a} = {node.op_type}({list(node.input)!a})\n" for node in nodes)
    recorder.keep_ir(listing, Counter(node.op_type for node in nodes))


def _quantized_ops(routes: Sequence[Route]) -> list[QuantizedOp]:
    entries: dict[str, QuantizedOp] = {}
    for op, reads_quantized, reason in routes:
        origin = op.origins[0] if reads_quantized and op.origins else None
        if origin and origin.role is Role.COMPUTE and (reason or origin.node not in entries):
            route: Literal["float", "kernel"] = "float" if reason else "kernel"
            entries[origin.node] = QuantizedOp(node=origin.node, op=origin.op, route=route, reason=reason)
    return list(entries.values())
