"""Runs one conversion: imports a module, applies the feature passes and the target's, emits, and verifies."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from converters.diagnostics import ConversionError
from converters.engines.bundle import Bundle
from converters.engines.reference import Arrays, Reference
from converters.importers.decoder import Decoder
from converters.importers.graph_source import GraphSource
from converters.importers.open_inputs import bound_dimensions
from converters.importers.run_time import RunTime
from converters.importers.source import Cut, LayeredSource, Source
from converters.importers.state import State
from converters.ir import Graph, Module, StaticShape
from converters.ir.module import MAIN
from converters.ir.symbols import Symbols, example_of, is_symbolic
from converters.manifest import Manifest
from converters.options import Scope
from converters.passes import Pass, PassContext, PassGroup, module_pass
from converters.passes.interface import describe_entries
from converters.passes.padding.interface import pad_sizes
from converters.passes.state import pairs_to_state, require_fitting
from converters.pipeline import language
from converters.pipeline.reading import check_bounds_are_used, describe_interface, import_model, with_state
from converters.pipeline.recording import failures_of
from converters.report import Report
from converters.targets import find_target
from converters.targets.compiler import Compiler
from converters.targets.cost import counted_multiply_adds
from converters.targets.recorder import Recorder

if TYPE_CHECKING:  # A job without verification loads none of this.
    from converters.formats.onnx.file import OnnxFile
    from converters.verify.checker import Verdict
    from converters.verify.scenario import Check, Scenario


@dataclass
class Conversion:
    """Holds the state of one conversion. After a failure, `explain` reads how far it got."""

    upload: Source
    compiler: Compiler[Any]
    recorder: Recorder
    samples: Sequence[Arrays] | None  # The user's.
    folder: Path  # The upload's folder, where a tokenizer lies.
    scratch: Path  # A folder that lasts as long as the conversion.
    is_part: bool = False  # It converts a part of a model, for a check or a diagnosis.
    decoder: Decoder | None = None
    state: State = field(default_factory=State)  # It stays inputs and outputs until the last feature pass.
    # What the artifact is compared with: the upload, or once that is quantized, the quantized model.
    source: Source = field(init=False)
    module: Module | None = field(default=None, init=False)  # What `source` computes.
    for_target: Module | None = field(default=None, init=False)  # What the target's own passes start from.
    verdict: "Verdict | None" = field(default=None, init=False)
    _unquantized: tuple[Reference, Decoder] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.source = self.upload
        self.upload.quick_forms = self.compiler.quick_forms

    def read(self, run_time: RunTime | None = None) -> None:
        recorder, options = self.recorder, self.compiler.options
        recorder.report.upgrades = list(self.upload.upgrades)
        if not options.llm:
            has_users_options = not (run_time or self.is_part)
            run_time = run_time or RunTime(Symbols(keeps_choices=True), options.max_dims)
            self.module, self.samples = import_model(
                self.upload, self.samples, self.compiler, run_time, recorder.context, self.state
            )
            recorder.diagnostics += self.state.notes
            if self.state and not recorder.report.errors:
                require_fitting(self.module, self.state.pairs)
                self.samples = self.samples and with_state(self.samples, self.upload, self.module, self.state)
            if has_users_options:
                check_bounds_are_used(self.upload, options, run_time, recorder.context)
        else:
            if self.upload.module and self.decoder:
                self.module = self.upload.module
            else:
                self.module, self.decoder = language.import_language_model(self.upload, options, recorder.context)
            recorder.manifest.language = language.describe_language(self.module, self.decoder, self.folder)
        recorder.keep_entries(self.module)
        recorder.keep_snapshot(self.module)

    def feature_passes(self) -> Iterator[PassGroup]:
        """Yields the passes that come before any target's own, each once the earlier ones have run."""
        compiler = self.compiler
        if compiler.options.quantize:
            yield PassGroup("quantize", [Pass("quantize", self._quantize)])
        if self.decoder:
            yield PassGroup("state", language.decoder_passes(self.decoder))
        elif self.module and self.module.is_open and not (self.has_open_inputs and compiler.keeps_dimensions_open):
            yield PassGroup("pad", [module_pass(pad_sizes, compiler.tiering, compiler.poison, compiler.quantized_io)])
        if self.state:
            yield PassGroup("state", [module_pass(pairs_to_state, self.state.pairs)])

    def _quantize(self, module: Module, context: PassContext) -> Module:
        from converters.quantizer.export import QuantizerJob  # Most jobs need none of this.
        from converters.quantizer.quantize import quantize
        from converters.quantizer.simulator import Simulator

        context.stop_on_errors()
        job = QuantizerJob(self.source, module, self.samples, self.compiler, self.recorder, Simulator(self.scratch))
        done, report = quantize(job, self.decoder, self.folder, self.state), self.recorder.report
        report.quantization, report.quantization_loss = done.summary, done.losses
        context.left_in_float |= {
            node: x.reason for x in done.summary.layers if x.precision == "float" and x.reason for node in x.nodes
        }
        context.stop_on_errors()
        self.source, self.module, self.samples = done.source, done.source.module, done.samples
        if self.decoder:
            self._unquantized = self.upload.references[0], self.decoder
            self.decoder = self.decoder.without_computed_inputs()
        else:
            describe_interface(self.module, self.source, context.manifest)
        return self.module

    def legalized(self) -> Module:
        """Runs all passes. They continue past refused nodes, so that one report names every node at fault."""
        assert self.module
        self.for_target = module = self.recorder.run_passes(self.feature_passes(), self.module)
        module = self.recorder.run_passes(self.compiler.stages(module.as_one_graph()), module)
        self.recorder.stop_on_errors()
        self.upload.release_pages()  # What was folded won't be read again.
        return module

    def compile(self) -> None:
        recorder, manifest, was_imported = self.recorder, self.recorder.manifest, not self.recorder.report.errors
        try:
            module = self.legalized()
            for infos, types in ((manifest.inputs, module.input_types), (manifest.outputs, module.output_types)):
                for info in infos:
                    info.artifact_dtype = self.compiler.storage_type(types[info.name].dtype).name
            describe_entries(module, manifest)
            self.compiler.emit(module, recorder)
            manifest.constraints += map(str, module.symbols.constraints)
        except ConversionError as failure:
            assert self.module
            file = self._file_as_written if was_imported else None
            if file is None or not self.compiler.emit_as_written(file, self.module.main, failure, recorder):
                raise
            describe_entries(self.module, manifest)
        if self.source.tflite_file and recorder.is_delivered:
            self.compiler.compare_with_tflite(self.source.tflite_file, recorder)
        recorder.write_manifest()
        if not self.is_part:
            if self.decoder:
                language.copy_tokenizer(self.folder, recorder)
            self.compiler.complete(recorder)
            assert self.for_target
            recorder.report.cost = recorder.report.cost or counted_multiply_adds(self.for_target)

    @property
    def _file_as_written(self) -> "OnnxFile | None":
        """The source's ONNX file, if no feature has changed what it takes and returns."""
        is_plain = self.module is not None and self.for_target is self.module and not self.module.seed
        return self.source.onnx_file if is_plain else None

    @property
    def bundle(self) -> Bundle:
        return self.compiler.bundle(self.recorder.out, self.recorder.manifest)

    def verify(self) -> None:
        if self.compiler.options.verify:
            with self.recorder.stage("verify"):
                verdict = self.judge(self.check(self.bundle))
                if not self.is_part:
                    verdict = self.judge_further_chips(self.recorder.out, self.recorder.manifest)
                    self._prefer_cheaper_source(verdict)
                if verdict.packets:
                    self.recorder.take_packets(verdict.packets)
                if verdict.make_sample and not self.is_part:
                    self.compiler.write_sample(verdict.make_sample, self.recorder)
            self.recorder.stop_on_errors()

    def judge_further_chips(
        self, folder: Path, manifest: Manifest, is_foreign: bool = False, is_reproducible: bool = True
    ) -> "Verdict":
        """Checks the binaries for a bundle's other chips, and returns the first verdict that is no pass, if any."""
        from converters.verify.checker import verify

        assert self.verdict
        first = self.compiler
        for chip, compiler in first.for_further_chips().items() if self.verdict.has_passed else ():
            self.compiler = compiler  # After a failure it stays, so that the diagnosis is for that chip too.
            verdict = verify(self.check(compiler.bundle(folder, manifest), is_foreign, is_reproducible), self.scenario)
            if not verdict.has_passed:
                for found in verdict.diagnostics:
                    found.message = f"For {chip}: {found.message}"
                return self._record(verdict)
            self.verdict.verification.further_chips.append(chip)
        self.compiler = first
        return self.verdict

    def _prefer_cheaper_source(self, ours: "Verdict") -> None:
        """Delivers what a vendor's compiler makes of the source itself, if that is cheaper and as accurate."""
        from converters.verify.checker import verify

        if not (ours.has_passed and self.module and (file := self._file_as_written)):
            return
        with self.compiler.cheaper_as_written(file, self.module.main, self.recorder) as candidate:
            theirs = candidate and verify(replace(self.check(candidate.bundle), again=None), self.scenario)
            if candidate and theirs and theirs.has_passed and theirs.is_as_accurate_as(ours):
                candidate.adopt()
                self.recorder.diagnostics[:] = [x for x in self.recorder.diagnostics if x not in ours.diagnostics]
                self._record(theirs)

    def check(self, bundle: Bundle, is_foreign: bool = False, is_reproducible: bool = True) -> "Check":
        """Describes a check of `bundle` against the source. `is_foreign` says that this conversion did not make it."""
        from converters.verify.scenario import Check, Reconversion

        assert self.module and self.layered_source
        again: Reconversion | None = None
        if not self.is_part:
            # Those artifacts have no state, so they can't give the very results of a bundle that has.
            again = Reconversion(self.layered_source, self.bundle_of, is_foreign, is_reproducible and not self.state)
        calibrated = self.recorder.report.quantization is not None
        return Check(
            bundle,
            self.compiler,
            self.source,
            self.module,
            self.samples,
            again,
            samples_calibrated=calibrated,
            adds_samples=not self.is_part,
        )

    def scenario(self, check: "Check") -> "Scenario":
        from converters.verify.prompt_scenario import prompt_scenario
        from converters.verify.sample_scenario import sample_scenario
        from converters.verify.stream_scenario import stream_scenario

        if self.state:
            return stream_scenario({MAIN: check}, self.state)
        if self.decoder:
            return prompt_scenario(check, self.decoder, self.folder, self._unquantized)
        return sample_scenario(check)

    def judge(self, check: "Check") -> "Verdict":
        from converters.verify.checker import verify

        return self._record(verify(check, self.scenario))

    def _record(self, verdict: "Verdict") -> "Verdict":
        self.verdict, self.recorder.report.verification = verdict, verdict.verification
        self.recorder.diagnostics += verdict.diagnostics
        return verdict

    # The rest converts parts of the model, for the check by layers and for `explain`.

    @cached_property
    def layered_source(self) -> LayeredSource | None:
        if isinstance(self.source, LayeredSource):
            return self.source
        return GraphSource(self.module) if self.module else None

    @property
    def has_open_inputs(self) -> bool:
        return self.module is not None and any(is_symbolic(x.shape) for x in self.module.main.inputs.values())

    @property
    def options_for_parts(self) -> dict[str, Any]:
        options = self.compiler.options
        own: dict[str, Any] = options.model_dump(mode="json", exclude=options.names_in(Scope.WHOLE_MODEL))
        if self.module and self.has_open_inputs and not self.decoder:
            own["dims"] = bound_dimensions(self.upload, {name: x.type for name, x in self.module.main.inputs.items()})
        return own

    def options_for_shapes(self, shapes: Mapping[str, StaticShape]) -> dict[str, Any]:
        """Binds the inputs of a part, unless the whole model keeps its dimensions open."""
        return {} if self.has_open_inputs else {"input_shapes": dict(shapes), "dims": {}}

    @contextmanager
    def of_part(
        self, part: Source, inputs: Arrays | None, edit: Callable[[Graph], Graph] | None = None, **changes: Any
    ) -> Iterator["Conversion"]:
        """Converts a part of the model with the same options, in a temporary folder. The result may have failed.

        `edit` changes the imported graph, and must keep its results.
        """
        target = find_target(self.recorder.report.target)
        options = target.parse_options(self.options_for_parts | changes)
        samples = None if inputs is None else [{x.name: inputs[x.name] for x in part.inputs if x.name in inputs}]
        with tempfile.TemporaryDirectory() as folder:
            report = Report(target=target.name, options=options.model_dump(mode="json"))
            recorder = Recorder(report, Path(folder), keeps_graphs=options.verify, is_delivered=False)
            decoder = self.decoder if options.llm else None
            attempt = Conversion(
                part, target.compiler(options), recorder, samples, self.folder, self.scratch, True, decoder
            )
            with failures_of(report):
                with recorder.stage("import"):
                    attempt.read()
                    attempt._watch_further_outputs(self.source.outputs)
                assert attempt.module
                attempt.module = attempt.module.map(edit) if edit else attempt.module
                attempt.compile()
                attempt.verify()
            yield attempt

    def _watch_further_outputs(self, usual: Sequence[str]) -> None:
        if self.decoder and self.module:
            further = {name: x for name, x in self.module.main.outputs.items() if name not in usual}
            axes = {name: x.shape.index(self.decoder.lengths.tokens) for name, x in further.items()}
            self.decoder = replace(self.decoder, watched=axes)

    @contextmanager
    def bundle_of(self, cut: Cut) -> Iterator[Bundle]:
        """Makes another artifact of the model, or of a part, unverified. Raises ConversionError."""
        assert self.module and self.layered_source
        part, inputs = self.layered_source.part(cut) if cut else self.source, self.module.main.inputs
        shapes = {one.name: tuple(map(example_of, inputs[one.name].shape)) for one in part.inputs}
        with self.of_part(part, None, verify=False, **self.options_for_shapes(shapes)) as attempt:
            if errors := attempt.recorder.report.errors:
                raise ConversionError(*errors)
            yield attempt.bundle
