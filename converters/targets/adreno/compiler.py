from collections.abc import Callable
from functools import partial
from pathlib import Path

from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError, error
from converters.engines.devices.benchmark import Benchmark
from converters.engines.engine import HalfPrecision
from converters.engines.isolation import engine_process
from converters.engines.mesa import Mesa
from converters.engines.opencl import OpenClEngine, keep_opencl_warm
from converters.engines.zig import compiles
from converters.formats.artifacts import (
    ADRENO_GUIDE,
    BENCHMARK,
    BUILD_FILE,
    C_HEADER,
    C_SOURCE,
    OPENCL_KERNELS,
    WEIGHTS,
)
from converters.formats.prefix import DEFAULT_PREFIX, prefixed_code
from converters.ir import Module, Origin, Value, constant, ops
from converters.ir.types import F32, F64
from converters.loops.lowering import why_not_lowerable
from converters.loops.passes.launches import launch_parallel_loops
from converters.loops.passes.memory import place_weights
from converters.loops.passes.step_addresses import step_addresses
from converters.loops.passes.vector_loops import split_vector_loops, unroll_vector_loops
from converters.loops.passes.widen_loads import widen_loads
from converters.loops.program import GENERIC, Program, Step
from converters.manifest import DeviceUse, Manifest
from converters.passes import Pass, module_pass, reporting, rewriting
from converters.passes.exact_quotients import keep_quotients_exact
from converters.passes.fuse_normalizations import fuse_normalizations
from converters.passes.fuse_norms import fuse_norms_into_projections
from converters.passes.hoist_invariants import hoist_invariants
from converters.passes.legalize import Legality, legalize
from converters.passes.merge_layers import merge_projections
from converters.passes.narrow_types import narrow_types
from converters.passes.padding.tiers import Tiering
from converters.passes.permutations import merge_permutations
from converters.passes.phases import Phases
from converters.passes.share_constants import share_constants
from converters.passes.sink_reshapes import sink_reshapes
from converters.targets.adreno import AdrenoOptions, host
from converters.targets.adreno.devices import DEVICES, Device
from converters.targets.adreno.figures import add_mesa_figures
from converters.targets.adreno.fuse_attention import fuse_attention
from converters.targets.adreno.kernel import KernelBuilder
from converters.targets.adreno.memory import MemoryTable, share_memory_objects
from converters.targets.adreno.merge_projections import merge_attention_inputs
from converters.targets.adreno.norms_in_place import normalize_in_place
from converters.targets.adreno.opencl import FIXED_CODE, KernelFile
from converters.targets.adreno.samplers import fuse_samplers
from converters.targets.adreno.schedules import schedule_for
from converters.targets.adreno.schedules.projection import rows_of
from converters.targets.adreno.storage import LANES, Storage, texel_type
from converters.targets.c_bundle import (
    build_file,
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
from converters.targets.cost import counted_launches
from converters.targets.recorder import Recorder

_MOST_PARTS = 32  # Each operand of a concat is an argument of its kernel.
_MOST_ITEMS = 2**31 - 1024
_WORTH_TEXELS = 1024  # The fewest elements for which a dense result is computed by texel.
_WEIGHT_ALIGNMENT = 16


def _why_illegal(op: Value) -> str | None:
    if op.prim is ops.concat and len(op.operands) > _MOST_PARTS:
        return "it has more inputs than a kernel can take"
    return None if schedule_for(op) else why_not_lowerable(op)


_LEGALITY = Legality("Adreno", _why_illegal)


@_LEGALITY.rule(ops.concat)
def _concat_in_groups(op: Value) -> Value:
    groups = [op.operands[start : start + _MOST_PARTS] for start in range(0, len(op.operands), _MOST_PARTS)]
    return op.with_operands(*(op.with_operands(*group) for group in groups))


@_LEGALITY.rule(ops.conv_transpose)
def _transposed_by_phases(op: Value) -> Value | None:
    (x, weights, bias), window = op.operands, op.attrs["window"]
    if max(window.strides) == 1:
        return None
    phases = Phases.of(op, window, op.attrs["groups"], constant(op.attrs["zeros"][1], weights.dtype))
    attributes = {**op.attrs, "window": phases.window}
    return phases.interleaved(ops.conv(x, phases.filters, phases.by_filter(bias), **attributes))


def _lanes_for(step: Step, length: int) -> int:
    """Gives a generic kernel one work item per texel, unless its result is dense and either small or ragged."""
    is_worth_it = step.result.type.size >= _WORTH_TEXELS and length % LANES == 0
    return LANES if step.kernel == GENERIC and (step.result.packing or is_worth_it) else 1


def _loop_passes(device: Device) -> list[partial[Program]]:
    return [
        partial(split_vector_loops, lanes_for=_lanes_for),
        partial(unroll_vector_loops, vector_type=texel_type),
        partial(widen_loads, lanes=LANES, vector_type=texel_type),
        partial(step_addresses, lanes=LANES),
        partial(launch_parallel_loops, wave_size=device.wave_size),
        partial(place_weights, alignment=_WEIGHT_ALIGNMENT),
        partial(share_memory_objects, largest=device.largest_allocation),
    ]


class AdrenoCompiler(Compiler[AdrenoOptions]):
    @property
    def holds_halves(self) -> bool:
        return self.options.precision == "fp16"

    @property
    def tiering(self) -> Tiering:
        return "branches"

    @property
    def keeps_blocks(self) -> bool:
        return True

    def warm_up(self) -> None:
        if self.options.verify:
            engine_process.warm_up(keep_opencl_warm)

    def simplifying_passes(self) -> list[Pass]:
        return [*super().simplifying_passes(), rewriting(merge_permutations)]

    def sampling_passes(self) -> list[Pass]:
        return [reporting(fuse_samplers, _LEGALITY), *super().sampling_passes()]

    def legalizing_passes(self) -> list[Pass]:
        return [
            rewriting(fuse_normalizations),
            rewriting(normalize_in_place),
            rewriting(merge_projections),
            rewriting(fuse_norms_into_projections, lambda op: rows_of(op) == 1),
            rewriting(hoist_invariants, fuses_reads=True),
            reporting(narrow_types, {F64: F32}, "Adreno"),
            rewriting(fuse_attention),
            rewriting(sink_reshapes),
            rewriting(merge_attention_inputs),
            rewriting(keep_quotients_exact, in_quantize=False),
            reporting(legalize, _LEGALITY),
            module_pass(share_constants),
        ]

    def check_limits(self, module: Module, recorder: Recorder) -> None:
        self._lower(module, recorder)

    def _lower(self, module: Module, recorder: Recorder) -> Program:
        device = DEVICES[self.options.device]
        with recorder.stage("loops"):
            storage = Storage(
                module,
                device,
                images=self.options.storage == "image",
                halves=self.holds_halves,
                half_arithmetic=self.options.arithmetic == "half",
            )
            program = run_loop_passes(KernelBuilder(storage, schedule_for).run(module), _loop_passes(device), recorder)
            _refuse_huge_launches(program)
            recorder.diagnostics += _oversized_tensors(program, device)
        return program

    def emit(self, module: Module, recorder: Recorder) -> None:
        device, manifest, program = DEVICES[self.options.device], recorder.manifest, self._lower(module, recorder)
        with recorder.stage("emit"):
            memory, kernels = MemoryTable.of(program), KernelFile.of(program)
            _describe(manifest, program, memory, kernels)
            recorder.report.cost = counted_launches(program)
            recorder.write_texts({OPENCL_KERNELS: kernels.text()})
            weights = write_weights(program, recorder)
            texts = {
                C_SOURCE: host.model_source(program, memory, kernels, device, manifest),
                C_HEADER: host.model_header(program, memory, kernels, manifest, weights),
                BUILD_FILE: build_file(C_SOURCE),
                BENCHMARK: pasted(FIXED_CODE, BENCHMARK),
                ADRENO_GUIDE: (FIXED_CODE / ADRENO_GUIDE).read_text(encoding="utf-8"),
            }
            write_prefixed(texts, self.options.prefix, recorder)
            _refuse_taken_prefix(recorder.out, self.options.prefix)

    def complete(self, recorder: Recorder) -> None:
        write_generation(recorder, DEFAULT_PREFIX, C_HEADER, self.options.prefix)
        if mesa := Mesa.find():
            with recorder.timed_pass("compile_with_mesa"):
                add_mesa_figures(recorder.context, recorder.out, mesa, DEVICES[self.options.device])

    def engine(self, folder: Path, manifest: Manifest) -> OpenClEngine:
        halves: HalfPrecision | None = "storage" if self.holds_halves else None
        if manifest.device_use and manifest.device_use.computes_halves:
            halves = "arithmetic"
        return OpenClEngine(folder, DEVICES[self.options.device].opencl_c, halves, self.options.prefix)

    def write_sample(self, make_sample: Callable[[], Sample | None], recorder: Recorder) -> None:
        write_sample(make_sample(), recorder)

    def benchmark(self, folder: Path) -> Benchmark:
        text = prefixed_code(pasted(FIXED_CODE, BENCHMARK), self.options.prefix)
        return Benchmark(text, folder / C_SOURCE, [folder / C_HEADER], [folder / OPENCL_KERNELS, folder / WEIGHTS])


def _refuse_taken_prefix(folder: Path, prefix: str) -> None:
    """Refuses a prefix that doesn't compile. It also names a type, so C's keywords and library names clash with it."""
    if prefix != DEFAULT_PREFIX and not compiles([folder / C_SOURCE, folder / BENCHMARK], [folder / C_HEADER]):
        message = f'Option "prefix": "{prefix}" clashes with a name in C, its library or the host code.'
        raise ConversionError(error(Code.INVALID_OPTION, message, f'Choose another, such as "{prefix}_net".'))


def _refuse_huge_launches(program: Program) -> None:
    for step in program.steps:
        if step.launch and step.launch.count > _MOST_ITEMS:
            message = f"{step.name} computes {step.result.type}, which is too large for one kernel launch."
            raise ConversionError(error(Code.NOT_LEGALIZABLE, message, "Bind smaller dimensions."))


def _oversized_tensors(program: Program, device: Device) -> list[Diagnostic]:
    """Warns once about each tensor above the allocation limit, at the first kernel that uses it."""
    first_steps = {buffer: step for step in reversed(program.steps) for buffer in step.buffers}
    found = []
    for buffer, step in reversed(first_steps.items()):
        if buffer.nbytes > device.largest_allocation:
            reason = f"{buffer.type} takes {buffer.nbytes / 2**30:.1f} GiB, and Adreno allocates 1 GiB at most"
            hint = "Bind smaller dimensions and run it tile by tile. With floats, precision=fp16 halves the size."
            origin = step.origins[0] if step.origins else Origin(step.name, "Copy")
            refusal = origin.blame(NodeError(reason, hint, Code.LARGE_ALLOCATION))
            found.append(refusal.model_copy(update={"severity": "warning"}))
    return found


def _describe(manifest: Manifest, program: Program, memory: MemoryTable, kernels: KernelFile) -> None:
    manifest.kernels = [
        describe_step(step).model_copy(update={"bytes_moved": step.bytes_moved, "function": kernels.names[step.name]})
        for step in program.steps
    ]
    manifest.device_use = DeviceUse(
        launches=len(program.steps),
        bytes_moved=sum(step.bytes_moved for step in program.steps),
        peak_memory_bytes=memory.nbytes,
        computes_halves=kernels.computes_halves,
        takes_dot_products=kernels.takes_dot_products,
    )
    note_entry_costs(manifest)
