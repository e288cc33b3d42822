import shutil
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from converters.diagnostics import Code, ConversionError, error
from converters.ir import Array, Graph, Value, ops
from converters.ir.types import F16, F32, F64
from converters.isolation import isolated
from converters.loops.lowering import describe_step, why_not_lowerable
from converters.loops.memory import write_weights
from converters.loops.nodes import Program
from converters.loops.printer import print_program
from converters.passes import Pass
from converters.passes.fuse_normalizations import fuse_normalizations
from converters.passes.legalize import Legality, legalize
from converters.passes.narrow_types import narrow_types
from converters.passes.sink_reshapes import sink_reshapes
from converters.recorder import Recorder
from converters.report import DeviceUse, Report, Tolerance
from converters.targets.adreno import (
    BENCHMARK,
    BUILD_FILE,
    HEADER,
    KERNELS,
    NOTE,
    SAMPLE,
    SOURCE,
    WEIGHTS,
    AdrenoOptions,
    engine,
    host,
)
from converters.targets.adreno.devices import DEVICES
from converters.targets.adreno.kernel import Kernel
from converters.targets.adreno.memory import MemoryPlan, plan_device_memory
from converters.targets.adreno.opencl import FIXED_CODE, KernelFile
from converters.targets.adreno.schedules import schedule_for
from converters.targets.adreno.storage import Storage
from converters.targets.backend import Backend, Sample, output_types
from converters.verify.comparison import default_tolerance

_MOST_PARTS = 32  # Each part of a concatenation is an argument of its kernel.
_MOST_ITEMS = 2**31 - 1024


def _why_illegal(op: Value) -> str | None:
    if op.prim is ops.concat and len(op.operands) > _MOST_PARTS:
        return "a kernel can't read so many tensors"
    return None if schedule_for(op) else why_not_lowerable(op)


_LEGALITY = Legality("Adreno", _why_illegal)


@_LEGALITY.rule(ops.concat)
def _concat_in_groups(op: Value) -> Value:
    groups = [op.operands[start : start + _MOST_PARTS] for start in range(0, len(op.operands), _MOST_PARTS)]
    return op.with_operands(*(op.with_operands(*group) for group in groups))


class AdrenoBackend(Backend[AdrenoOptions]):
    def warm_up(self) -> None:
        if self.options.verify:
            isolated.warm_up(engine.keep_opencl_warm)

    def passes(self) -> list[tuple[str, Pass]]:
        return [("legalize", self._legalize)]

    def _legalize(self, graph: Graph, report: Report) -> Graph:
        graph = narrow_types(sink_reshapes(fuse_normalizations(graph)), report.diagnostics, {F64: F32}, "Adreno")
        return legalize(graph, report.diagnostics, _LEGALITY)

    def emit(self, graph: Graph, recorder: Recorder) -> None:
        device, out = DEVICES[self.options.device], recorder.out
        with recorder.stage("loops"):
            storage = Storage(graph, device, self.options.storage == "image", self.options.precision == "fp16")
            program = Kernel(graph, storage, schedule_for).run()
            memory = plan_device_memory(program)
            recorder.keep_ir(print_program(program), Counter(step.kernel for step in program.steps))
            _refuse_huge_launches(program)
            _describe(recorder.report, program, memory)
        with recorder.stage("emit"):
            kernels = KernelFile.of(program)
            texts = {
                KERNELS: kernels.text(),
                SOURCE: host.model_source(program, memory, kernels, device),
                HEADER: host.model_header(program, memory),
            }
            for name, text in texts.items():
                (out / name).write_text(text, encoding="utf-8")
            for name in (BUILD_FILE, BENCHMARK, NOTE):
                shutil.copyfile(FIXED_CODE / name, out / name)
            recorder.keep_files(*texts)
            recorder.write_files({WEIGHTS: partial(write_weights, program)})
            recorder.keep_files(BUILD_FILE, BENCHMARK, NOTE)

    def engine(self, report: Report) -> str:
        return "model.c on an OpenCL device"

    def tolerance(self, usual: Tolerance) -> Tolerance:
        halves = default_tolerance([F16])
        if self.options.precision == "fp32" or not 0 < usual.relative < halves.relative:
            return usual
        return halves.model_copy(update={"reason": "the default for float16, in which precision=fp16 stores"})

    def validate(self, out: Path) -> None:
        if clang := engine.find_clang():
            engine.check_without_double(clang, out, DEVICES[self.options.device].opencl_c)

    def run(self, out: Path, report: Report, inputs: Sequence[Array]) -> list[Array]:
        results, device = engine.run(out, inputs, output_types(report))
        checked = "checked by clang without doubles" if engine.find_clang() else "not checked for doubles: no clang"
        where = "" if "adreno" in device.lower() else ", which is no Adreno"
        report.verification.engine = f'model.c on the OpenCL device "{device}"{where}; kernels {checked}'
        return results

    def keep_sample(self, out: Path, sample: Sample) -> list[str]:
        """benchmark.c describes the format."""
        inputs, outputs = sample()
        with (out / SAMPLE).open("wb") as file:
            file.writelines(array.tobytes() for array in inputs)
            for expected, allowed in outputs:
                file.write(expected.dtype.kind.encode() + bytes([expected.itemsize]))
                file.writelines([expected.tobytes(), allowed.astype(F32).tobytes()])
        return [SAMPLE]


def _refuse_huge_launches(program: Program) -> None:
    for step in program.steps:
        if step.launch and step.launch.count > _MOST_ITEMS:
            message = f"{step.name} makes {step.result.type}, more than one Adreno kernel can."
            raise ConversionError(error(Code.NOT_LEGALIZABLE, message, "Bind smaller dimensions."))


def _describe(report: Report, program: Program, memory: MemoryPlan) -> None:
    report.kernels = [
        describe_step(step).model_copy(update={"bytes_moved": step.bytes_moved}) for step in program.steps
    ]
    report.device_use = DeviceUse(
        launches=len(program.steps),
        bytes_moved=sum(step.bytes_moved for step in program.steps),
        peak_memory_bytes=memory.nbytes,
    )
