from collections.abc import Mapping
from functools import partial
from pathlib import Path

import converters.targets.tosa.rules  # noqa: F401  (registers the rewrites)
from converters.diagnostics import Diagnostic
from converters.engines import tosa
from converters.formats.artifacts import TOSA_FLATBUFFER, TOSA_TEXT
from converters.ir import Array, DType, Graph, Module
from converters.ir.rewrite import in_every_region
from converters.ir.types import signless
from converters.manifest import Manifest
from converters.passes import Pass, reporting, rewriting
from converters.passes.exact_quotients import keep_quotients_exact
from converters.passes.hoist_invariants import hoist_invariants
from converters.passes.legalize import legalize
from converters.passes.narrow_types import TO_32_BITS, narrow_types
from converters.passes.overflow_guards import guard_overflow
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
from converters.targets.tosa.unrepresentable import first_unrepresentable
from converters.targets.tosa.wide_sums import rescale_wide_sums


class TosaCompiler(Compiler[TosaOptions]):
    @property
    def quantized_io(self) -> bool:
        return self.options.quantized_io or self.options.profile == "int"

    @property
    def takes_floats(self) -> bool:
        return self.options.profile != "int"

    def routing(self) -> Routing:
        return Routing(self.options.canonicalize_qnn, integer_form=integer_form)

    def legalizing_passes(self) -> list[Pass]:
        passes = [
            rewriting(hoist_invariants),
            rewriting(unroll_loops),
            rewriting(recover_rescales),
            rewriting(rescale_wide_sums),
            reporting(guard_overflow, "TOSA", self.poison, has_wide_sums),
            reporting(narrow_types, TO_32_BITS, "TOSA", has_wide_sums),
            reporting(limit_nesting),
            rewriting(keep_quotients_exact),
            reporting(legalize, LEGALITY),
            reporting(check_tensors),
            reporting(list_extensions),
        ]
        return [reporting(refuse_floats), *passes] if self.options.profile == "int" else passes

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

    def storage_type(self, dtype: DType) -> DType:
        return signless(dtype)

    def engine(self, folder: Path, manifest: Manifest) -> tosa.TosaEngine:
        profiles = "pro_int" if self.options.profile == "int" else "pro_int,pro_fp"
        return tosa.TosaEngine(folder, profiles, manifest.extensions)

    def find_unrepresentable(self, imported: Graph, inputs: Mapping[str, Array]) -> Diagnostic | None:
        # The int64 values inside a rescale do not exist in the artifact.
        return first_unrepresentable(in_every_region(recover_rescales, imported), inputs)
