"""The passes for `backend=qnn`, and the files that it delivers."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import onnx

from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError, error, first_few, warning
from converters.engines.engine import Engine
from converters.engines.hexagon.qnn import QnnEngine, UncompiledEngine, installed_version
from converters.formats.artifacts import QNN_CONTEXT_MODEL, QNN_GUIDE, QNN_MODEL
from converters.formats.onnx.file import OnnxFile
from converters.ir import Array, DType, Graph, Module, Origin, Role, ops
from converters.ir.types import I32, Scalar, highest, is_float
from converters.manifest import Manifest, QnnNeeds, QuantizedOp
from converters.passes import Pass, PassGroup, reporting, rewriting
from converters.passes.blocks import expand_blocks
from converters.passes.fuse_normalizations import fuse_normalizations
from converters.passes.legalize import legalize
from converters.passes.overflow_guards import guard_overflow
from converters.passes.permutations import merge_permutations
from converters.passes.slice_parts import slice_parts
from converters.targets.compiler import Compiler
from converters.targets.hexagon import HexagonOptions
from converters.targets.hexagon.chips import CHIPS
from converters.targets.onnx.writer import write_native
from converters.targets.qnn.activations import fuse_activations
from converters.targets.qnn.as_written import bound_dimensions, is_safe_as_written
from converters.targets.qnn.constants import fit_constants
from converters.targets.qnn.context import build_context, origin_of, origins_in, usage_note
from converters.targets.qnn.control import flatten_control_flow
from converters.targets.qnn.dense_layers import fold_scales
from converters.targets.qnn.element_types import narrow_inside, widen_integers
from converters.targets.qnn.estimates import record_schedule
from converters.targets.qnn.grids import compute_other_grids, state_grids
from converters.targets.qnn.groups import Route
from converters.targets.qnn.halves import LARGEST_HALF, scale_statistics, sharpen_scores
from converters.targets.qnn.layers import add_before_shuffling, choose_whole_layers
from converters.targets.qnn.legality import LEGALITY, check_ranks
from converters.targets.qnn.native import in_qnn_form
from converters.targets.qnn.range_guards import guard_powers, guard_ranges, keep_whole_results
from converters.targets.qnn.unrepresentable import first_unrepresentable
from converters.targets.recorder import Recorder
from converters.targets.qnn.heads import split_heads
from converters.targets.qnn.stems import deepen_stems

_INSTALL = "In the checkout, run `.venv/bin/pip install '.[qnn]'`, or anywhere `pip install onnxruntime-qnn`."
_LARGEST_FILE = 2**31 - 2**24


@dataclass(frozen=True)
class QnnCompiler(Compiler[HexagonOptions]):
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
        before = map(rewriting, (flatten_control_flow, expand_blocks, choose_whole_layers, merge_permutations))
        after = map(rewriting, (slice_parts, add_before_shuffling, fold_scales, split_heads, merge_permutations, deepen_stems))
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
        graph, manifest = module.main, recorder.manifest
        if sum(op.type.nbytes for op in graph.ops if op.is_constant) >= _LARGEST_FILE:
            message = "The weights exceed 2 GB, the limit of a single ONNX file."
            raise ConversionError(error(Code.SIZE_LIMIT, message, "Quantize the model, or cut it into parts."))
        with recorder.stage("emit"):
            native, routes = in_qnn_form(graph, self.options.chip)
            origins = origins_in(native)
            written = write_native(native)
            _keep_listing(written, recorder)
            recorder.code = [
                (x.op_type, [found.node]) for x in written.graph.node if (found := origin_of(x.name, origins))
            ]
        in_float = [route.op.origins[0] for route in routes if route.why_float and route.op.origins]
        manifest.quantized_ops = _quantized_ops(routes)
        if in_float and not self.options.chip.has_float16:
            recorder.diagnostics += map(self._no_float16, dict.fromkeys(in_float))
            recorder.stop_on_errors()
        self._deliver(written, bool(in_float), recorder, origins, native)

    def emit_as_written(self, file: OnnxFile, imported: Graph, failure: ConversionError, recorder: Recorder) -> bool:
        """Offers the source file to the compiler, which runs some fused operators only in their original form."""
        manifest, causes = recorder.manifest, [*recorder.context.errors, *failure.diagnostics]
        if installed_version() is None or any(x.code in (Code.FLOAT16_RANGE, Code.NO_FLOAT16) for x in causes):
            return False
        if not (self.options.chip.has_float16 or ops.is_quantized(imported)):
            return False
        if not is_safe_as_written(imported):
            return False
        written = file.load(weights=True)
        dims = bound_dimensions(written, manifest.inputs)
        try:
            self._deliver(written, True, recorder, origins_in(imported), dims=dims)
        except ConversionError:
            return False
        refused = list(dict.fromkeys(f'"{found.node}"' for found in causes if found.node))
        message = f"The model was compiled as it is written, since {first_few(refused) or 'it'} could not be rewritten."
        message += "".join(f" {found.message}" for found in causes[:1])
        hint = "It lacks the rewrites that avoid float16 overflow and the HTP's faults. Verify it with real samples."
        recorder.diagnostics[:] = [found for found in recorder.diagnostics if found.severity != "error"]
        recorder.diagnostics.append(warning(Code.COMPILED_AS_WRITTEN, message, hint))
        manifest.quantized_ops = []
        for info in (*manifest.inputs, *manifest.outputs):
            info.artifact_dtype = info.dtype
        return True

    def _deliver(
        self,
        model: onnx.ModelProto,
        has_floats: bool,
        recorder: Recorder,
        origins: Mapping[str, Origin],
        native: Graph | None = None,
        dims: Mapping[str, int] | None = None,
    ) -> None:
        chip, manifest, version = self.options.chip, recorder.manifest, installed_version()
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, path := Path(folder, QNN_MODEL))
            if version:
                with recorder.stage("compile"):
                    files, schedule = build_context(path, recorder.out, chip, native, dims)
                    recorder.keep_files(*files)
                    if schedule:
                        record_schedule(schedule, origins, chip, recorder)
            shutil.move(path, recorder.out / QNN_MODEL)
        recorder.keep_files(QNN_MODEL)
        if not version:
            message = (
                f"Only {QNN_MODEL} was made: a context binary needs Qualcomm's onnxruntime-qnn, under its own licence."
            )
            recorder.diagnostics.append(
                warning(Code.MISSING_EXTRA, message, f"Compile it with your own SDK. Or: {_INSTALL}")
            )
            return
        alike = [x.name for x in CHIPS if x.loads_binaries_of(chip) and (x.has_float16 or not has_floats)]
        manifest.qnn = QnnNeeds(
            qnn_version=version,
            soc=chip.name,
            soc_model=chip.number,
            arch=chip.arch,
            chips=alike,
            needs_float16=has_floats,
        )
        recorder.write_texts({QNN_GUIDE: usage_note(manifest.qnn)})

    def _no_float16(self, node: Origin) -> Diagnostic:
        hint = "Use quantize=int8, or name a chip that has float16, such as soc=SM8550."
        return node.blame(
            NodeError(f"it is in float, and {self.options.chip.name} has no float16", hint, Code.NO_FLOAT16)
        )

    def engine(self, folder: Path, manifest: Manifest) -> Engine:
        inputs, outputs = [x.name for x in manifest.inputs], [x.name for x in manifest.outputs]
        if QNN_CONTEXT_MODEL not in (file.name for file in manifest.files):
            return UncompiledEngine(folder, inputs, outputs)
        return QnnEngine(folder, self.options.chip.arch, self.options.chip.number, inputs, outputs)

    def find_unrepresentable(self, imported: Graph, inputs: Mapping[str, Array]) -> Diagnostic | None:
        return first_unrepresentable(imported, inputs)


def _keep_listing(model: onnx.ModelProto, recorder: Recorder) -> None:
    nodes = model.graph.node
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
