import re
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

from converters.diagnostics import Code, ConversionError, error
from converters.ir import Array, Graph
from converters.ir.symbols import is_symbolic
from converters.isolation import EngineError, aside, isolated
from converters.mlir.writer import Module
from converters.passes import Pass
from converters.passes.exact_quotients import keep_quotients_exact
from converters.passes.legalize import legalize
from converters.passes.quantization.routes import Routing
from converters.recorder import Recorder
from converters.report import Report
from converters.streaming import Sink
from converters.targets.backend import Backend
from converters.targets.stablehlo import PORTABLE, TEXT, StablehloOptions, engine
from converters.targets.stablehlo.emitter import Emitter
from converters.targets.stablehlo.legality import LEGALITY, WITH_QUANTIZED_TYPES
from converters.targets.stablehlo.open_shapes import BROKEN_CONSTRAINT, OpenShapeEmitter
from converters.targets.stablehlo.portable import Weights
from converters.targets.stablehlo.quantized_types import QuantizedEmitter, quantized_form


class StablehloBackend(Backend[StablehloOptions]):
    @property
    def keeps_dimensions_open(self) -> bool:
        return self.options.dynamic

    def warm_up(self) -> None:
        aside.warm_up(engine.bindings_version)
        if self.options.verify:
            isolated.warm_up(engine.start_xla)

    def routing(self) -> Routing:
        return Routing(False, kernel_for=quantized_form) if self.options.quantized_types else super().routing()

    def passes(self) -> list[tuple[str, Pass]]:
        return [("legalize", self._legalize)]

    def _legalize(self, graph: Graph, report: Report) -> Graph:
        legality = WITH_QUANTIZED_TYPES if self.options.quantized_types else LEGALITY
        graph = keep_quotients_exact(graph, in_quantize=not self.options.quantized_types)
        return legalize(graph, report.diagnostics, legality)

    def emit(self, graph: Graph, recorder: Recorder) -> None:
        with recorder.stage("emit"):
            if problem := aside(engine.why_unwritable, self.options.version):
                raise ConversionError(error(Code.INVALID_OPTION, f'Option "version": {problem}.'))
            is_open = any(is_symbolic(x.shape) for x in graph.inputs.values())
            emitter = OpenShapeEmitter if is_open else QuantizedEmitter if self.options.quantized_types else Emitter
            module = emitter().build(graph)
            recorder.keep_module(module)
            recorder.write_files({TEXT: module.write, PORTABLE: partial(self._write_portable, module)})

    def _write_portable(self, module: Module, file: Sink) -> None:
        weights = Weights(module)
        weights.write_into(aside(engine.serialize, module.text(weights.stand_in), self.options.version), file)

    def validate(self, out: Path) -> None:
        aside(engine.check_same_program, out / TEXT, out / PORTABLE, self.options.version)

    def engine(self, report: Report) -> str:
        lowering = ", after stablehlo-legalize-quant-to-math" if self.options.quantized_types else ""
        return f"XLA on the CPU (jaxlib {version('jaxlib')}){lowering}"

    def run(self, out: Path, report: Report, inputs: Sequence[Array]) -> list[Array]:
        try:
            results = isolated(engine.run, out / PORTABLE, inputs, self.options.quantized_types, self.options.dynamic)
        except EngineError as failure:
            if broken := re.search(f"{BROKEN_CONSTRAINT} .*?\\.(?= |$)", str(failure)):
                hint = "The report's `constraints` lists what the artifact needs of its dimensions."
                raise ConversionError(error(Code.INVALID_INPUTS, broken[0], hint)) from None
            raise
        pairs = zip(results, report.outputs, strict=True)
        if any(
            x.dtype != info.artifact_dtype or not (info.symbolic_shape or list(x.shape) == info.shape)
            for x, info in pairs
        ):
            raise EngineError("the artifact's results do not have the types in its report")
        return results
