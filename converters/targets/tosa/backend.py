from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

import converters.targets.tosa.rules  # noqa: F401  (registers the rewrites)
from converters.diagnostics import Diagnostic
from converters.ir import Array, DType, Graph
from converters.isolation import isolated
from converters.passes import Pass
from converters.passes.exact_quotients import keep_quotients_exact
from converters.passes.legalize import legalize
from converters.passes.narrow_types import TO_32_BITS, narrow_types
from converters.passes.quantization.routes import Routing
from converters.passes.recover_rescales import recover_rescales
from converters.passes.unroll_loops import unroll_loops
from converters.recorder import Recorder
from converters.report import Report
from converters.targets.backend import Backend, output_types
from converters.targets.tosa import FLATBUFFER, TEXT, TosaOptions, engine
from converters.targets.tosa.emitter import build_module, storage_type
from converters.targets.tosa.flatbuffer import write_flatbuffer
from converters.targets.tosa.integer_profile import integer_form, refuse_floats
from converters.targets.tosa.legality import LEGALITY, check_tensors, needed_extensions
from converters.targets.tosa.unrepresentable import first_unrepresentable


class TosaBackend(Backend[TosaOptions]):
    _extensions: Sequence[str] = ()

    @property
    def quantized_io(self) -> bool:
        return self.options.quantized_io or self.options.profile == "int"

    def routing(self) -> Routing:
        return Routing(self.options.canonicalize_qnn, integer_form=integer_form)

    def passes(self) -> list[tuple[str, Pass]]:
        return [("legalize", self._legalize)]

    def _legalize(self, graph: Graph, report: Report) -> Graph:
        found = report.diagnostics
        if self.options.profile == "int":
            refuse_floats(graph, report)
        graph = self._before_narrowing = recover_rescales(unroll_loops(graph))
        graph = keep_quotients_exact(narrow_types(graph, found, TO_32_BITS, "TOSA"))
        graph = legalize(graph, found, LEGALITY)
        check_tensors(graph, found)
        self._extensions = needed_extensions(graph, found)
        return graph

    def emit(self, graph: Graph, recorder: Recorder) -> None:
        with recorder.stage("emit"):
            module = build_module(graph)
            recorder.keep_module(module)
            if any(op.regions for op in module.ops):
                recorder.write_files({TEXT: module.write})
                engine.serialize(recorder.out / TEXT, recorder.out / FLATBUFFER)
                recorder.keep_files(FLATBUFFER)
            else:
                recorder.write_files({FLATBUFFER: partial(write_flatbuffer, module), TEXT: module.write})

    def unrepresentable_on(self, inputs: Mapping[str, Array]) -> Diagnostic | None:
        return None if self.quantized_io else first_unrepresentable(self._before_narrowing, inputs)

    def storage_type(self, dtype: DType) -> DType:
        return storage_type(dtype)

    def engine(self, report: Report) -> str:
        return f"TOSA reference model (tosa-tools {version('tosa-tools')})"

    def validate(self, out: Path) -> None:
        profiles = "pro_int" if self.options.profile == "int" else "pro_int,pro_fp"
        engine.validate(out / TEXT, out / FLATBUFFER, profiles, self._extensions)

    def run(self, out: Path, report: Report, inputs: Sequence[Array]) -> list[Array]:
        return isolated(engine.run, out / FLATBUFFER, inputs, output_types(report))
