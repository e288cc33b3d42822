from collections.abc import Callable
from functools import partial
from pathlib import Path

from converters.diagnostics import Code, ConversionError, error
from converters.engines.isolation import auxiliary_process, engine_process
from converters.engines.stablehlo import portable, xla
from converters.engines.stablehlo.engine import StablehloEngine
from converters.engines.stablehlo.stateful import StatefulEngine
from converters.formats.artifacts import STABLEHLO_PORTABLE, STABLEHLO_TEXT, WEIGHTS, WEIGHTS_INDEX
from converters.formats.mlir import writer as mlir
from converters.formats.streaming import Sink
from converters.ir import Graph, Module
from converters.ir.symbols import is_symbolic
from converters.manifest import Manifest
from converters.passes import Pass, reporting, rewriting
from converters.passes.exact_quotients import keep_quotients_exact
from converters.passes.hoist_invariants import hoist_invariants
from converters.passes.legalize import legalize
from converters.passes.quantized_lowering.routes import Routing
from converters.targets.compiler import Compiler
from converters.targets.recorder import Recorder
from converters.targets.stablehlo import StablehloOptions
from converters.targets.stablehlo.emitter import Emitter
from converters.targets.stablehlo.entries import WeightsFile, functions_of
from converters.targets.stablehlo.for_iree import FOR_IREE, IreeEmitter
from converters.targets.stablehlo.legality import LEGALITY, WITH_QUANTIZED_TYPES
from converters.targets.stablehlo.open_shapes import OpenShapeEmitter
from converters.targets.stablehlo.portable import Weights
from converters.targets.stablehlo.quantized_types import QuantizedEmitter, quantized_form


class StablehloCompiler(Compiler[StablehloOptions]):
    @property
    def keeps_dimensions_open(self) -> bool:
        return self.options.dynamic

    @property
    def keeps_blocks(self) -> bool:
        return True

    def warm_up(self) -> None:
        auxiliary_process.warm_up(portable.bindings_version)
        if self.options.verify:
            engine_process.warm_up(xla.start_xla)

    def routing(self) -> Routing:
        return Routing(False, kernel_for=quantized_form) if self.options.quantized_types else super().routing()

    def legalizing_passes(self) -> list[Pass]:
        legality = FOR_IREE if self.options.for_iree else LEGALITY
        return [
            rewriting(hoist_invariants),
            rewriting(keep_quotients_exact, in_quantize=not self.options.quantized_types),
            reporting(legalize, WITH_QUANTIZED_TYPES if self.options.quantized_types else legality),
        ]

    def emit(self, module: Module, recorder: Recorder) -> None:
        with recorder.stage("emit"):
            if problem := auxiliary_process(portable.why_unwritable, self.options.version):
                raise ConversionError(error(Code.INVALID_OPTION, f'Option "version": {problem}.'))
            files: dict[str, Callable[[Sink], None]] = {}
            if module.state or len(module.entries) > 1:
                weights = WeightsFile.of(module)
                written, files[WEIGHTS] = functions_of(module, weights), weights.write
                recorder.write_texts({WEIGHTS_INDEX: weights.index()})
            else:
                written = self._emitter(module.main).build(module.main)
            recorder.keep_module(written)
            recorder.write_files(
                {STABLEHLO_TEXT: written.write, STABLEHLO_PORTABLE: partial(self._write_portable, written), **files}
            )

    def _emitter(self, graph: Graph) -> Emitter:
        if any(is_symbolic(x.shape) for x in graph.inputs.values()):
            return IreeEmitter() if self.options.for_iree else OpenShapeEmitter()
        return QuantizedEmitter() if self.options.quantized_types else Emitter()

    def _write_portable(self, module: mlir.ModuleOp, file: Sink) -> None:
        weights = Weights(module)
        weights.write_into(
            auxiliary_process(portable.serialize, module.text(weights.stand_in), self.options.version), file
        )

    def engine(self, folder: Path, manifest: Manifest) -> StablehloEngine:
        options = self.options
        settings = folder, options.version, options.quantized_types, options.dynamic, bool(manifest.quantized_ops)
        return StatefulEngine(*settings, manifest=manifest) if manifest.takes_calls else StablehloEngine(*settings)
