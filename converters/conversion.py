"""From an opened source to a verified artifact."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from converters.diagnostics import ConversionError
from converters.execution import describe_interface, describe_source
from converters.importers.open_inputs import open_inputs
from converters.importers.signature import bind_inputs
from converters.importers.source import Mapped, Source
from converters.ir import Array, Graph
from converters.ir.symbols import Symbols
from converters.recorder import Recorder
from converters.samples import matched_to
from converters.targets.backend import Backend


@dataclass
class Conversion:
    """What it got to stays here when it fails, for `explain`."""

    source: Source
    backend: Backend[Any]
    recorder: Recorder
    inputs: Mapping[str, Array] | None  # The user's, and once it is verified, those that were used.
    imported: Graph | None = None
    symbols: Symbols = field(default_factory=Symbols)

    def read(self) -> None:
        source, report, options = self.source, self.recorder.report, self.backend.options
        shapes = {name: x.shape for name, x in (self.inputs or {}).items()}
        if self.backend.keeps_dimensions_open:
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
            describe_source(report, self.imported, source)

    def finish(self) -> None:
        if self.imported is None:
            raise ConversionError
        backend, recorder, report = self.backend, self.recorder, self.recorder.report

        # Refused nodes are opaque ops by now. Going on lets one report name every node at fault.
        graph = self.imported
        for name, transform in backend.stages(self.imported):
            graph = recorder.run_pass(name, transform, graph)
        recorder.stop_on_errors()
        if isinstance(self.source, Mapped):  # What was folded won't be read again.
            self.source.release_pages()

        describe_interface(report, graph, backend)
        recorder.source = self.source
        backend.emit(graph, recorder)
        report.constraints = list(map(str, self.symbols.constraints))

        if backend.options.verify:
            from converters.verify.sizes import verify_at_sizes
            from converters.verify.verification import verify

            with recorder.stage("verify"):
                check = partial(verify_at_sizes, symbols=self.symbols) if self.symbols.examples else verify
                self.inputs = check(report, recorder.out, backend, self.source, self.imported, self.inputs)
            recorder.stop_on_errors()
