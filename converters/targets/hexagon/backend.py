import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from converters.diagnostics import Code, ConversionError, error
from converters.ir import Array, Graph, Value, ops
from converters.ir.types import F16, F32, F64, is_float
from converters.isolation import isolated
from converters.loops.fusion import work_of
from converters.loops.lowering import describe_step, lower_to_loops, why_not_lowerable
from converters.loops.memory import plan_memory, write_weights
from converters.loops.printer import print_program
from converters.loops.routines import call
from converters.passes import Pass
from converters.passes.legalize import Legality, legalize
from converters.passes.narrow_types import narrow_types
from converters.passes.quantization.routes import Routing
from converters.recorder import Recorder
from converters.report import Report
from converters.targets.backend import Backend, output_types
from converters.targets.hexagon import (
    ALIGNMENT,
    HEADER,
    HEXAGON,
    NOTE,
    RUNNER,
    SOURCE,
    WEIGHTS,
    HexagonOptions,
    engine,
    source,
    toolchain,
)
from converters.targets.hexagon.plain_kernels import with_byte_kernels, with_float_kernels
from converters.targets.hexagon.selection import absorb_sign_flips, kernel_for, warn_about_float_work

_LEGALITY = Legality("Hexagon", why_not_lowerable)
_ADDRESS_SPACE = 2**31
_OLDEST_ARCH = "v66"
# Roughly what qemu-hexagon does in a second, in multiply-adds or elements.
_EMULATED_FLOAT, _EMULATED_INTEGER, _EMULATED_HVX = 4e6, 40e6, 400e6


@_LEGALITY.rule(ops.softmax)
def _softmax_with_one_division(op: Value) -> Value:
    """A division takes a dozen packets."""
    (x,), axes = op.operands, op.attrs["axes"]
    weights = ops.exp(x - ops.max_(x, axes))
    return weights * ops.reciprocal(ops.sum_(weights, axes))


def backend_for(options: HexagonOptions) -> Backend[HexagonOptions]:
    if options.backend == "c":
        return HexagonBackend(options)
    from converters.targets.hexagon.qnn import QnnBackend

    return QnnBackend(options)


def _emulation_seconds(op: Value) -> float:
    if op.prim is call and not is_float(op.dtype):
        return work_of(op) / _EMULATED_HVX
    return work_of(op) / (_EMULATED_FLOAT if any(is_float(x.dtype) for x in op.operands) else _EMULATED_INTEGER)


class HexagonBackend(Backend[HexagonOptions]):
    def routing(self) -> Routing:
        # Scalar integers are still far quicker here than scalar floats.
        return Routing(self.options.canonicalize_qnn, kernel_for, fallback="integer")

    def passes(self) -> list[tuple[str, Pass]]:
        return [("legalize", self._legalize)]

    def _legalize(self, graph: Graph, report: Report) -> Graph:
        warn_about_float_work(graph, report)
        graph = graph if self.options.canonicalize_qnn else with_byte_kernels(graph)
        graph = narrow_types(absorb_sign_flips(graph), report.diagnostics, {F64: F32, F16: F32}, "Hexagon C")
        return legalize(with_float_kernels(graph), report.diagnostics, _LEGALITY)

    def emit(self, graph: Graph, recorder: Recorder) -> None:
        out, report = recorder.out, recorder.report
        with recorder.stage("loops"):
            program = lower_to_loops(graph)
            plan_memory(program, ALIGNMENT)
            recorder.keep_ir(print_program(program), Counter(step.kernel for step in program.steps))
            edges = sum(x.type.nbytes for x in (*program.inputs.values(), *program.outputs.values()))
            if (needed := program.weight_bytes + program.workspace_bytes + edges) >= _ADDRESS_SPACE:
                message = f"The model needs {needed:,} bytes, and Hexagon's 32-bit indices reach 2 GB."
                raise ConversionError(error(Code.NOT_LEGALIZABLE, message, "Quantize it, or bind smaller dimensions."))
        report.kernels = list(map(describe_step, program.steps))
        report.emulation_estimate_seconds = round(sum(map(_emulation_seconds, graph.ops)), 6)
        with recorder.stage("emit"):
            texts = {
                SOURCE: source.model_source(program),
                HEADER: source.model_header(program),
                NOTE: source.usage_note(self.options.arch),
            }
            for name, text in texts.items():
                (out / name).write_text(text, encoding="utf-8")
            recorder.keep_files(*texts)
            with ThreadPoolExecutor(1) as thread:
                built = thread.submit(toolchain.build_for_hexagon, out, out, self.options.arch)
                recorder.write_files({WEIGHTS: partial(write_weights, program)})
                built.result()
            recorder.keep_files(*(name for name in HEXAGON.artifacts if name not in (*texts, WEIGHTS)))

    def _is_emulated(self, report: Report) -> bool:
        return (report.emulation_estimate_seconds or 0) < self.options.emulation_seconds

    def engine(self, report: Report) -> str:
        if not self._is_emulated(report):
            estimate = report.emulation_estimate_seconds
            return f"the host build of model.c, plain C path (emulation would take about {estimate:.0f} s)"
        command, version = engine.emulator()
        return (
            f"qemu-hexagon {version}{' as v67' if '-cpu' in command else ''}, emulating the {self.options.arch} runner"
        )

    def run(self, out: Path, report: Report, inputs: Sequence[Array]) -> list[Array]:
        types = output_types(report)
        if not self._is_emulated(report):
            with toolchain.host_library(out) as library:
                return isolated(engine.run_on_host, library, out / HEADER, out / WEIGHTS, inputs, types)
        try:
            results, packets = engine.emulate(out / RUNNER, out / WEIGHTS, inputs, types)
        except engine.UnknownInstruction:
            with tempfile.TemporaryDirectory() as folder:
                toolchain.build_for_hexagon(out, Path(folder), _OLDEST_ARCH)
                results, packets = engine.emulate(Path(folder, RUNNER), out / WEIGHTS, inputs, types)
            report.verification.engine = (
                f"qemu-hexagon {engine.emulator()[1]}, emulating a {_OLDEST_ARCH} build of model.c "
                f"in place of the {self.options.arch} runner, which it can't run"
            )
        for kernel, count in zip(report.kernels, packets, strict=True):
            kernel.packets = count
        return results
