from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import converters.targets.tosa.rules  # noqa: F401  (registers the rewrites)
from converters.diagnostics import ConversionError, Diagnostic
from converters.engines import tosa
from converters.engines.isolation import EngineError
from converters.formats.artifacts import TOSA_FLATBUFFER, TOSA_TEXT
from converters.ir import Array, DType, Graph, Module, ops
from converters.ir.rewrite import in_every_region
from converters.ir.types import signless
from converters.manifest import Manifest
from converters.passes import Pass, PassContext, PassGroup, reporting, rewriting
from converters.passes.exact_quotients import keep_quotients_exact
from converters.passes.hoist_invariants import hoist_invariants
from converters.passes.legalize import legalize
from converters.passes.narrow_types import TO_32_BITS, narrow_types
from converters.passes.overflow_guards import guard_overflow
from converters.passes.permutations import merge_permutations
from converters.passes.quantized_lowering.routes import Routing
from converters.passes.recover_rescales import recover_rescales
from converters.passes.unroll_loops import unroll_loops
from converters.targets.compiler import Compiler
from converters.targets.recorder import Recorder
from converters.targets.tosa import TosaOptions
from converters.targets.tosa.emitter import build_module
from converters.targets.tosa.flatbuffer import write_flatbuffer
from converters.targets.tosa.integer_profile import integer_form, refuse_floats
from converters.targets.tosa.legality import LEGALITY, check_tensors, list_extensions
from converters.targets.tosa.native import has_wide_sums
from converters.targets.tosa.nesting import limit_nesting
from converters.targets.tosa.npu.arithmetic import fold_rescales
from converters.targets.tosa.npu.booleans import without_booleans
from converters.targets.tosa.npu.chips import USUAL_ACCELERATOR, Chip
from converters.targets.tosa.npu.convolutions import rewrite_convolutions
from converters.targets.tosa.npu.estimates import cycles_of, unplaced_nodes
from converters.targets.tosa.npu.forms import npu_form
from converters.targets.tosa.npu.quick_forms import choose_forms
from converters.targets.tosa.npu.reductions import lay_out_reductions
from converters.targets.tosa.npu.transposes import split_transposes
from converters.targets.tosa.unrepresentable import first_unrepresentable
from converters.targets.tosa.wide_sums import rescale_wide_sums

if TYPE_CHECKING:
    from converters.formats.tflite.file import TfliteFile


class TosaCompiler(Compiler[TosaOptions]):
    @property
    def quantized_io(self) -> bool:
        return self.options.quantized_io or self.options.profile == "int"

    @property
    def takes_floats(self) -> bool:
        return self.options.profile != "int"

    @property
    def quick_forms(self) -> ops.QuickForms:
        return "allowed" if self.options.accelerator else "ignored" if self.takes_floats else "compared"

    @property
    def _chip(self) -> Chip:
        return Chip(self.options.accelerator or USUAL_ACCELERATOR)

    def routing(self) -> Routing:
        form = integer_form if self.takes_floats else partial(npu_form, chip=self._chip, general=integer_form)
        return Routing(self.options.canonicalize_qnn, integer_form=form)

    def stages(self, imported: Graph) -> list[PassGroup]:
        first, *others = super().stages(imported)
        if any(op.prim is ops.with_quick_form for op in imported.all_ops):
            choice = reporting(choose_forms, self._lowered, self._chip, bool(self.options.accelerator))
            first = PassGroup(first.name, [choice, *first.passes])
        return [first, *others]

    def _lowered(self, graph: Graph) -> Graph | None:
        module, context = Module.of(graph), PassContext()
        for one in (one for group in self.stages(graph) for one in group.passes):
            module = one.run(module, context)
        return None if context.errors else module.main

    def legalizing_passes(self) -> list[Pass]:
        def on_an_npu(*passes: Pass) -> Sequence[Pass]:
            return () if self.takes_floats else passes

        return [
            *on_an_npu(reporting(refuse_floats)),
            rewriting(hoist_invariants),
            rewriting(unroll_loops),
            rewriting(recover_rescales),
            rewriting(merge_permutations),
            *on_an_npu(rewriting(rewrite_convolutions, self._chip)),
            rewriting(rescale_wide_sums),
            reporting(guard_overflow, "TOSA", self.poison, has_wide_sums),
            reporting(narrow_types, TO_32_BITS, "TOSA", has_wide_sums),
            reporting(limit_nesting),
            rewriting(keep_quotients_exact),
            *on_an_npu(*[rewriting(without_booleans)] * self._chip.is_u55, rewriting(lay_out_reductions)),
            reporting(legalize, LEGALITY if self.takes_floats else self._chip.legality),
            *on_an_npu(rewriting(merge_permutations), rewriting(split_transposes), rewriting(fold_rescales)),
            reporting(check_tensors),
            reporting(list_extensions, warns=not self.options.accelerator),  # Every Ethos-U has those that Vela takes.
        ]

    def emit(self, module: Module, recorder: Recorder) -> None:
        with recorder.stage("emit"):
            written = build_module(module.main)
            recorder.keep_module(written)
            if any(op.regions for op in written.ops):
                recorder.write_files({TOSA_TEXT: written.write})
                tosa.serialize(recorder.out / TOSA_TEXT, recorder.out / TOSA_FLATBUFFER)
                recorder.keep_files(TOSA_FLATBUFFER)
            else:
                recorder.write_files({TOSA_FLATBUFFER: partial(write_flatbuffer, written), TOSA_TEXT: written.write})

        if not self.takes_floats and recorder.is_delivered:
            from converters.targets.tosa.npu import vela_output  # Other jobs don't load TFLite's schema.

            with recorder.stage("vela"):
                if self.options.accelerator:
                    vela_output.compile_module(module.main, written, self.options.accelerator, recorder)
                else:
                    vela_output.estimate_cost(written, USUAL_ACCELERATOR, recorder)

    def compare_with_tflite(self, file: "TfliteFile", recorder: Recorder) -> None:
        if self.options.accelerator:
            from converters.targets.tosa.npu import vela_output

            with recorder.stage("vela-source"):
                vela_output.keep_the_cheaper(file, self.options.accelerator, recorder)

    def check_limits(self, module: Module, recorder: Recorder) -> None:
        if self.options.accelerator:
            try:
                cycles_of(module.main, self._chip.name)
            except EngineError as failure:
                raise ConversionError(*unplaced_nodes(module.main, self._chip.name, failure)) from None

    def storage_type(self, dtype: DType) -> DType:
        return signless(dtype)

    def engine(self, folder: Path, manifest: Manifest) -> tosa.TosaEngine:
        profiles = "pro_int" if self.options.profile == "int" else "pro_int,pro_fp"
        return tosa.TosaEngine(folder, profiles, manifest.extensions)

    def find_unrepresentable(self, imported: Graph, inputs: Mapping[str, Array]) -> Diagnostic | None:
        # The int64 values inside a rescale do not exist in the artifact.
        return first_unrepresentable(in_every_region(recover_rescales, imported), inputs)
