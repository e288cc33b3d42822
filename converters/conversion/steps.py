"""From an opened source to a verified bundle: read, compile, verify."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from converters.diagnostics import ConversionError
from converters.engines.bundle import Bundle
from converters.engines.inputs import matched_to
from converters.importers.open_inputs import open_inputs
from converters.importers.signature import bind_inputs
from converters.importers.source import Source
from converters.ir import Array, Graph
from converters.ir.symbols import Symbols
from converters.targets.compiler import Compiler, Model
from converters.targets.recorder import Recorder
from converters.verify.interface import describe_interface


@dataclass
class Conversion:
    """What it got to stays here when it fails, for `explain`."""

    source: Source
    compiler: Compiler[Any]
    recorder: Recorder
    inputs: Mapping[str, Array] | None  # The user's, and once it is verified, those that were used.
    imported: Graph | None = None
    symbols: Symbols = field(default_factory=Symbols)

    @property
    def bundle(self) -> Bundle:
        return self.compiler.bundle(self.recorder.out, self.recorder.report)

    def read(self) -> None:
        source, report, options = self.source, self.recorder.report, self.compiler.options
        shapes = {name: x.shape for name, x in (self.inputs or {}).items()}
        if self.compiler.keeps_dimensions_open:
            types, notes = open_inputs(source, options, shapes, self.symbols)
        else:
            types, notes = bind_inputs(source.inputs, options, shapes)
        report.diagnostics += notes
        self.inputs = None if self.inputs is None else matched_to(types, self.inputs, source.bfloat16_edges)
        report.upgrades = list(source.upgrades)
        self.imported, refusals = source.import_graph(types)
        report.diagnostics += refusals
        if self.imported is not None:
            self.recorder.keep_graph(self.imported)
            self.recorder.keep_snapshot(self.imported)
            report.inputs, report.outputs = describe_interface(self.imported, source)

    def compile(self) -> None:
        if self.imported is None:
            raise ConversionError
        compiler, recorder, report = self.compiler, self.recorder, self.recorder.report

        # Refused nodes are opaque ops by now. Going on lets one report name every node at fault.
        graph = self.imported
        for stage in compiler.stages(self.imported):
            graph = recorder.run_stage(stage, graph)
        recorder.stop_on_errors()
        self.source.release_pages()  # What was folded won't be read again.

        for infos, values in ((report.inputs, graph.inputs), (report.outputs, graph.outputs)):
            for info in infos:
                info.artifact_dtype = compiler.storage_type(values[info.name].dtype).name
        compiler.emit(Model(graph, self.source.onnx_file), recorder)
        report.constraints = list(map(str, self.symbols.constraints))

    def verify(self) -> None:
        if not self.compiler.options.verify:
            return
        from converters.verify.sizes import verify_at_sizes  # A job without verification needs none of this.
        from converters.verify.verification import Check

        assert self.imported is not None
        recorder, report = self.recorder, self.recorder.report
        with recorder.stage("verify"):
            check = Check(self.bundle, self.compiler, self.source, self.imported, self.inputs)
            verdict = verify_at_sizes(check, self.symbols) if self.symbols.examples else check.run()
            self.inputs, report.verification = verdict.inputs, verdict.verification
            report.diagnostics += verdict.diagnostics
            for kernel, packets in zip(report.kernels, verdict.packets, strict=False):
                kernel.packets = packets
            if verdict.make_sample:
                self.compiler.write_sample(verdict.make_sample, recorder)
        recorder.stop_on_errors()
