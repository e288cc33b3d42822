"""From an opened source to a verified bundle: read, compile, verify."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from converters.diagnostics import ConversionError
from converters.engines.bundle import Bundle
from converters.engines.reference import Arrays
from converters.importers.graph_source import GraphSource
from converters.importers.padded_source import PaddedSource
from converters.importers.source import Cut, LayeredSource, Source
from converters.ir import Graph, Module
from converters.ir.symbols import Symbols
from converters.options import QUANTIZER_CONTROLS
from converters.passes.padding.interface import OpenGraph
from converters.pipeline.reading import read
from converters.report import Report
from converters.targets import find_target
from converters.targets.compiler import Compiler
from converters.targets.recorder import Recorder
from converters.version import build_digest

if TYPE_CHECKING:
    from converters.verify.verification import Verdict

# These are about the whole model.
_NOT_FOR_PARTS = {
    "cut_inputs",
    "cut_outputs",
    "archive_member",
    "signature",
    "quantize",
    *QUANTIZER_CONTROLS,
    "per_layer",
    "prefix",
    "sample_data",
    "repro_data",
    "input_shapes",
    "fixed_inputs",
}


@dataclass
class Conversion:
    """What it got to stays here when it fails, for `explain`."""

    source: Source
    compiler: Compiler[Any]
    recorder: Recorder
    samples: Sequence[Arrays] | None  # The user's.
    inputs: Arrays | None = None  # The user's first sample, and once it is verified, the one that fared worst.
    wrong_tensor: str | None = None  # If the check by layers found one.
    imported: Graph | None = None
    opened: OpenGraph | None = None  # What `imported` was padded from.
    symbols: Symbols = field(default_factory=Symbols)

    @property
    def bundle(self) -> Bundle:
        return self.compiler.bundle(self.recorder.out, self.recorder.report)

    def read(self) -> None:
        reading = read(self.source, self.samples, self.compiler, self.symbols, self.recorder.report)
        self.source, self.imported, self.opened = reading.source, reading.graph, reading.opened
        self.samples, self.inputs = reading.samples, reading.samples[0] if reading.samples else None
        if self.imported is not None:
            self.recorder.keep_graph(self.imported)
            self.recorder.keep_snapshot(self.imported)
        if (padding := self.recorder.report.padding) and self.opened and self.compiler.runs_in_tiers:
            padding.tiers = [dict(x) for stage in self.opened.stages if len(stage.tiers) > 1 for x in stage.tiers]

    def compile(self) -> None:
        if self.imported is None:
            raise ConversionError
        file = None if self.recorder.report.errors else self.source.onnx_file
        try:
            self._lower(self.imported)
        except ConversionError:
            if file is None or not self.compiler.emit_as_written(file, self.imported, self.recorder):
                raise

    def _lower(self, graph: Graph) -> None:
        compiler, recorder, report = self.compiler, self.recorder, self.recorder.report

        if self.opened and report.padding and report.padding.tiers:
            with recorder.stage("tiers"):
                recorder.keep_graph(graph := self.opened.padded(True, compiler.poison))

        graph = (module := self.legalized(Module.of(graph))).main
        for infos, values in ((report.inputs, graph.inputs), (report.outputs, graph.outputs)):
            for info in infos:
                info.artifact_dtype = compiler.storage_type(values[info.name].dtype).name
        compiler.emit(module, recorder)
        report.constraints = list(map(str, self.symbols.constraints))

    def legalized(self, module: Module) -> Module:
        """Refused nodes are opaque ops by now. Going on lets one report name every node at fault."""
        for stage in self.compiler.stages(next(iter(module.entries.values()))):
            module = self.recorder.run_stage(stage, module)
        self.recorder.stop_on_errors()
        self.source.release_pages()  # What was folded won't be read again.
        return module

    @cached_property
    def layered_source(self) -> LayeredSource | None:
        if isinstance(self.source, LayeredSource):
            return self.source
        return None if self.imported is None else GraphSource(self.imported)

    @property
    def options_for_parts(self) -> dict[str, Any]:
        return {k: x for k, x in self.compiler.options.model_dump(mode="json").items() if k not in _NOT_FOR_PARTS}

    @contextmanager
    def of_part(self, part: Source, inputs: Arrays | None, **changes: Any) -> Iterator["Conversion"]:
        """Converts a part of the model as the whole, in a folder that goes with the block. It may have failed."""
        target = find_target(self.recorder.report.target)
        options = target.parse_options(self.options_for_parts | changes)
        samples = None if inputs is None else [{one.name: inputs[one.name] for one in part.inputs}]
        with tempfile.TemporaryDirectory() as folder:
            report = Report(target=target.name, options=options.model_dump(mode="json"))
            recorder = Recorder(report, Path(folder), None, keeps_graphs=options.verify)
            conversion = Conversion(part, target.compiler(options), recorder, samples)
            try:
                with recorder.stage("import"):
                    conversion.read()
                conversion.compile()
                conversion.verify(by_layers=False)
            except ConversionError as failure:
                report.fail(*failure.diagnostics)
            yield conversion

    @contextmanager
    def bundle_of(self, cut: Cut) -> Iterator[Bundle]:
        """Another artifact of the model, or of a part, unverified. Raises ConversionError."""
        assert self.imported and self.layered_source
        part = self.layered_source.part(cut) if cut else self.source
        shapes = {one.name: list(self.imported.inputs[one.name].shape) for one in part.inputs}
        with self.of_part(part, None, input_shapes=shapes, dims={}, verify=False) as attempt:
            if errors := attempt.recorder.report.errors:
                raise ConversionError(*errors)
            yield attempt.bundle

    def verify(self, by_layers: bool = True) -> None:
        if self.compiler.options.verify:
            with self.recorder.stage("verify"):
                verdict = self.check(self.bundle, by_layers)
                if verdict.packets:
                    self.recorder.take_packets(verdict.packets)
                if verdict.make_sample:
                    self.compiler.write_sample(verdict.make_sample, self.recorder)
            self.recorder.stop_on_errors()

    def check(self, bundle: Bundle, by_layers: bool = True, made_by: str | None = None) -> "Verdict":
        """`made_by` is the build of the converter, if the bundle is not this conversion's own."""
        from converters.verify.padded import verify_padded  # A job without verification needs none of this.
        from converters.verify.sizes import verify_at_sizes
        from converters.verify.verification import Check, Reconversion

        assert self.imported and self.layered_source
        again = None
        if by_layers and not self.symbols.examples and not isinstance(self.source, PaddedSource):
            is_foreign = made_by is not None
            again = Reconversion(self.layered_source, self.bundle_of, is_foreign, made_by in (None, build_digest()))
        calibrated = self.recorder.report.quantization is not None
        check = Check(
            bundle,
            self.compiler,
            self.source,
            self.imported,
            self.samples,
            again,
            samples_calibrated=calibrated,
            adds_samples=by_layers,
        )
        if self.opened:
            verdict = verify_padded(check, self.opened)
        else:
            verdict = verify_at_sizes(check, self.symbols) if self.symbols.examples else check.run()
        self.inputs, self.wrong_tensor = verdict.inputs, verdict.wrong_tensor
        self.recorder.report.verification = verdict.verification
        self.recorder.report.diagnostics += verdict.diagnostics
        return verdict
