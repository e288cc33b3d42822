from collections.abc import Callable
from functools import partial
from pathlib import Path

from converters.diagnostics import Code, ConversionError, error
from converters.engines.devices.benchmark import Benchmark
from converters.engines.engine import Engine
from converters.engines.hexagon.emulator import EmulatorEngine, StatefulEmulator
from converters.engines.hexagon.host import HostEngine
from converters.engines.hexagon.toolchain import FOR_QUANTIZED_MODELS, build_for_hexagon, build_skeleton
from converters.formats.artifacts import (
    BENCHMARK,
    C_HEADER,
    C_SOURCE,
    HEXAGON_HOST_HEADER,
    HEXAGON_HOST_SOURCE,
    HEXAGON_LIBRARY,
    HEXAGON_RUNNER,
    HEXAGON_SKELETON,
    WEIGHTS,
)
from converters.formats.prefix import prefixed_code, prefixed_prose
from converters.ir import Module, Value, ops
from converters.ir.types import F16, F32, F64, is_float
from converters.loops.fusion import work_of
from converters.loops.lowering import why_not_lowerable
from converters.loops.passes.memory import place_weights, place_workspace
from converters.loops.passes.parts import split_into_parts
from converters.loops.program import Program
from converters.loops.routines import call
from converters.loops.vectorize import vectorize
from converters.manifest import Manifest
from converters.manifest.language import DECODE, PREFILL
from converters.passes import Pass, module_pass, reporting, rewriting
from converters.passes.decoder.attention import attend_only_through_caches
from converters.passes.fuse_norms import fuse_norms_into_projections
from converters.passes.hoist_invariants import hoist_invariants
from converters.passes.legalize import Legality, legalize
from converters.passes.merge_layers import merge_projections
from converters.passes.narrow_types import narrow_types
from converters.passes.padding.tiers import Tiering
from converters.passes.permutations import merge_permutations
from converters.passes.quantized_lowering.raise_layers import fuse_into_layers
from converters.passes.quantized_lowering.routes import Routing
from converters.passes.share_constants import share_constants
from converters.targets.c_bundle import (
    describe_step,
    pasted,
    run_loop_passes,
    write_prefixed,
    write_sample,
    write_weights,
)
from converters.targets.c_generation import write_generation
from converters.targets.c_language import note_entry_costs
from converters.targets.compiler import Compiler, Sample
from converters.targets.hexagon import HexagonOptions, source
from converters.targets.hexagon.fastrpc import app_files
from converters.targets.hexagon.float_layers import vectorize_float_layers
from converters.targets.hexagon.kernels.record import FIXED_CODE
from converters.targets.hexagon.kernels.scaling import fits_kernels
from converters.targets.hexagon.kernels.table import KERNELS, language_kernels
from converters.targets.hexagon.layers.fit import fit_layers
from converters.targets.hexagon.lowering import lower_for_hexagon
from converters.targets.hexagon.packets import note_packets
from converters.targets.hexagon.scalar_work import has_vector_floats, warn_about_float_work
from converters.targets.hexagon.selection import (
    absorb_sign_flips,
    quantize_before_transposing,
    route_attention,
    route_to_kernel,
    select_kernels,
    select_transpositions,
)
from converters.targets.hexagon.vectors import arithmetic
from converters.targets.hexagon.vectors.forms import integer_form
from converters.targets.hexagon.vectors.unit import Hvx
from converters.targets.padding_tables import PaddingTables
from converters.targets.recorder import Recorder

_LEGALITY = Legality("Hexagon", why_not_lowerable)
_LEGALITY.rule(ops.rescale)(arithmetic.rescale_in_words)
_LEGALITY.rule(ops.multiply_shift)(arithmetic.product_in_words)
_LEGALITY.rule(ops.count_leading_zeros)(arithmetic.leading_zeros_in_words)
_LEGALITY.rule(ops.dequantize)(arithmetic.dequantize_without_float_sums)
_PLACING_PASSES = [
    partial(split_into_parts),
    partial(place_weights, alignment=source.ALIGNMENT),
    partial(place_workspace, alignment=source.ALIGNMENT),
]
_ADDRESS_SPACE = 2**31
# The rough throughput of qemu-hexagon, in multiply-adds or elements per second.
_EMULATED_FLOAT, _EMULATED_INTEGER, _EMULATED_HVX, _EMULATED_BLOCKS = 4e6, 40e6, 400e6, 250e6
_TOKENS_BEYOND_A_CHUNK = 40  # Roughly how many more tokens the verification of a language model runs.


@_LEGALITY.rule(ops.softmax)
def _softmax_with_one_division(op: Value) -> Value:
    """Multiplies by the sum's reciprocal, because a division takes a dozen packets."""
    (x,), axes = op.operands, op.attrs["axes"]
    weights = ops.exp(x - ops.max_(x, axes))
    return weights * ops.reciprocal(ops.sum_(weights, axes))


def compiler_for(options: HexagonOptions) -> Compiler[HexagonOptions]:
    if options.backend == "c":
        return HexagonCompiler(options)
    from converters.targets.qnn.compiler import QnnCompiler
    from converters.targets.qnn.language.compiler import QnnLanguageCompiler

    return (QnnLanguageCompiler if options.llm else QnnCompiler)(options)


def _emulation_seconds(op: Value) -> float:
    if op.regions:  # A conditional runs only one of its regions.
        each = [sum(map(_emulation_seconds, region.ops)) for region in op.regions]
        return max(each) if op.prim is ops.if_ else sum(each)
    if op.prim is call and op.attrs["routine"].name in ("hvx_projection", "hvx_experts"):
        return work_of(op) / _EMULATED_BLOCKS
    if op.prim is call and (not is_float(op.dtype) or op.attrs["routine"].name.startswith("hvx_")):
        return work_of(op) / _EMULATED_HVX
    return work_of(op) / (_EMULATED_FLOAT if any(is_float(x.dtype) for x in op.operands) else _EMULATED_INTEGER)


class HexagonCompiler(Compiler[HexagonOptions]):
    @property
    def tiering(self) -> Tiering:
        return "branches"

    @property
    def keeps_blocks(self) -> bool:
        return True

    @property
    def element_cost(self) -> int:
        return 100  # Half a packet, which does about 200 multiply-adds.

    def routing(self) -> Routing:
        # Scalar integer code is still far faster here than scalar float code.
        return Routing(self.options.canonicalize_qnn, route_to_kernel, integer_form, "integer", route_attention)

    def simplifying_passes(self) -> list[Pass]:
        return [rewriting(attend_only_through_caches), *super().simplifying_passes(), rewriting(merge_permutations)]

    def legalizing_passes(self) -> list[Pass]:
        return [
            reporting(narrow_types, {F64: F32, F16: F32}, "Hexagon C"),
            rewriting(merge_projections),
            module_pass(vectorize_float_layers),
            rewriting(fuse_norms_into_projections, lambda op: op.attrs["bits"] is not None),
            module_pass(share_constants),
            rewriting(quantize_before_transposing),
            rewriting(fuse_into_layers, fits_kernels),
            rewriting(fit_layers),
            rewriting(arithmetic.floats_in_fixed_point),
            reporting(warn_about_float_work),
            rewriting(select_kernels, [*KERNELS, *language_kernels()]),
            rewriting(merge_permutations),  # Packing adds transposes to a product's computed weights.
            rewriting(absorb_sign_flips),
            rewriting(hoist_invariants),
            reporting(legalize, _LEGALITY),
            rewriting(select_transpositions),
        ]

    def check_limits(self, module: Module, recorder: Recorder) -> None:
        self._lower(module, recorder)

    def _lower(self, module: Module, recorder: Recorder) -> Program:
        manifest, graphs = recorder.manifest, list(module.entries.values())
        with recorder.stage("loops"):
            # Matmuls and convolutions dominate a float model, and emulating floats on integer HVX doesn't speed them
            # up.
            unit = Hvx(takes_floats=bool(manifest.quantized_ops) or any(map(has_vector_floats, graphs)))
            passes = [partial(vectorize, unit=unit), *_PLACING_PASSES]
            program = run_loop_passes(lower_for_hexagon(module), passes, recorder)
            _refuse_beyond_32_bits(program, bool(manifest.quantized_ops))
        return program

    def emit(self, module: Module, recorder: Recorder) -> None:
        out, manifest = recorder.out, recorder.manifest
        program = self._lower(module, recorder)
        recorder.take_packets = partial(note_packets, recorder, program)
        writes = source.written_extents(program)
        manifest.kernels = [describe_step(x).model_copy(update={"writes": writes.get(x, [])}) for x in program.steps]
        note_entry_costs(manifest)
        language = manifest.language  # Each of its tokens counts as a call of decode.
        runs = {PREFILL: 0, DECODE: language.prefill_chunk + _TOKENS_BEYOND_A_CHUNK} if language else {}
        seconds = (runs.get(name, 1) * sum(map(_emulation_seconds, x.ops)) for name, x in module.entries.items())
        manifest.emulation_estimate_seconds = round(sum(seconds), 6)
        with recorder.stage("emit"):
            tables = PaddingTables.of(manifest)
            weights = write_weights(program, recorder, stamp_bytes=source.ALIGNMENT)
            texts = {
                C_SOURCE: source.model_source(program, tables),
                C_HEADER: source.model_header(program, manifest, weights),
            }
            write_prefixed(texts, self.options.prefix, recorder)
            flags = FOR_QUANTIZED_MODELS if manifest.quantized_ops else []
            build_for_hexagon(out, out, self.options.arch, flags, prefix=self.options.prefix)
            recorder.keep_files(HEXAGON_LIBRARY, HEXAGON_RUNNER)

    def complete(self, recorder: Recorder) -> None:
        out, arch, prefix = recorder.out, self.options.arch, self.options.prefix
        with recorder.timed_pass("build_skeleton"):
            files = app_files((out / C_SOURCE).read_bytes() + (out / C_HEADER).read_bytes(), recorder.manifest, arch)
            write_prefixed(files, prefix, recorder)
            recorder.keep_files(build_skeleton(out, arch, prefix))
        write_generation(recorder, "model_host", HEXAGON_HOST_HEADER, prefix)

    def write_sample(self, make_sample: Callable[[], Sample | None], recorder: Recorder) -> None:
        write_sample(make_sample(), recorder)

    def benchmark(self, folder: Path) -> Benchmark:
        if not (folder / HEXAGON_HOST_SOURCE).exists():
            message = f"The bundle has no {HEXAGON_HOST_SOURCE}, which a device needs. An earlier release made it."
            raise ConversionError(error(Code.UNREADABLE_FILE, message, "Convert the model again."))
        return Benchmark(
            prefixed_code(pasted(FIXED_CODE, BENCHMARK), self.options.prefix),
            folder / HEXAGON_HOST_SOURCE,
            [folder / HEXAGON_HOST_HEADER, folder / C_HEADER],
            [folder / prefixed_prose(HEXAGON_SKELETON, self.options.prefix), folder / WEIGHTS],
        )

    def engine(self, folder: Path, manifest: Manifest) -> Engine:
        estimate = manifest.emulation_estimate_seconds or 0
        if estimate >= self.options.emulation_seconds:
            return HostEngine(
                folder, self.options.arch, self.options.prefix, manifest.kernels, self.options.emulation_seconds
            )
        if manifest.language or manifest.takes_calls:
            return StatefulEmulator(folder, self.options.arch, estimate, self.options.prefix, len(manifest.kernels))
        return EmulatorEngine(folder, self.options.arch, estimate, self.options.prefix)


def _refuse_beyond_32_bits(program: Program, is_quantized: bool) -> None:
    edges = sum(x.type.nbytes for x in (*program.inputs.values(), *program.outputs.values()))
    if (needed := program.weight_bytes + program.workspace_bytes + program.scratch_bytes + edges) >= _ADDRESS_SPACE:
        message = f"The model needs {needed:,} bytes, but Hexagon's 32-bit indices reach only 2 GB."
        hint = f"{'Split the model' if is_quantized else 'Quantize it'}, or bind smaller dimensions."
        raise ConversionError(error(Code.NOT_LEGALIZABLE, message, hint))
