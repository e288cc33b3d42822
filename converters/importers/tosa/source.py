"""Opens a TOSA file: a flatbuffer, or MLIR as text or bytecode. A module from before 1.0 is upgraded first."""

import re
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from converters.diagnostics import Code, ConversionError, Diagnostic, error
from converters.engines import tosa
from converters.engines.isolation import EngineError
from converters.engines.reference import Reference
from converters.formats.mlir.parser import parse_module
from converters.formats.mlir.scanner import MlirSyntaxError
from converters.formats.mlir.syntax import Function, Operation
from converters.importers.mlir.cuts import FunctionPart
from converters.importers.mlir.interface import count_operators, declared_inputs, entry_of, interface_names
from converters.importers.mlir.source import ModuleImport, ModuleSource
from converters.importers.mlir.walker import Walker
from converters.importers.source import Cut
from converters.importers.tosa import old_flatbuffer
from converters.importers.tosa.ops import tosa_op
from converters.importers.tosa.reprint import result_types, write_generic
from converters.importers.tosa.upgrade import upgrade
from converters.ir import Array, TensorType
from converters.ir.types import signless
from converters.report import QuantizationForm


def _own_name(name: object) -> object:
    """Returns None for the numbered names that Arm's translator gives to unnamed tensors."""
    return None if isinstance(name, str) and re.fullmatch(r"Tosa(Input|Output)_\d+", name) else name


def _read(path: Path, data: bytes) -> dict[str, Function]:
    try:
        if data[4:8] == b"TOSA":
            return old_flatbuffer.read(data) if old_flatbuffer.is_old(data) else parse_module(tosa.as_text(path, True))
        return parse_module(tosa.as_text(path, False) if data.startswith(b"ML\xefR") else data)
    except MlirSyntaxError as failure:
        message = f"{str(failure)[0].upper()}{str(failure)[1:]}."
        raise ConversionError(error(Code.SYNTAX_ERROR, message, "Fix the text, or send a flatbuffer.")) from None
    except EngineError as failure:
        message = f"The TOSA module can't be read: {failure}"
        raise ConversionError(error(Code.INVALID_MODEL, message, "It may be damaged. Export it again.")) from None


class TosaSource(ModuleSource):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        data = path.read_bytes()
        functions = _read(self._path, data)
        self.operators = count_operators(functions)
        self._is_flatbuffer, self._main = data[4:8] == b"TOSA", entry_of(functions)
        self.upgrades = [change for function in functions.values() for change in upgrade(function)]
        self._functions, body = functions, self._main.body
        sides = [
            ("input", self._main.argument_attributes, len(body.arguments)),
            ("output", self._main.result_attributes, len(body.operations[-1].operands)),
        ]
        names, self.outputs = (
            interface_names([_own_name(x.get("tosa.tensor_name")) for x in given], count, stem)
            for stem, given, count in sides
        )
        self.inputs = self._arguments = declared_inputs(names, list(body.arguments.values()))
        self._is_old_flatbuffer = self._is_flatbuffer and old_flatbuffer.is_old(data)
        name = tosa.reference_model_name()
        if self.upgrades:
            name += ", on the module as upgraded to 1.0 here: no runtime for the old version was at hand"
        self.references = [Reference(name, partial(self._run_by_shape, self._run))]

    def _import(self, types: Mapping[str, TensorType]) -> ModuleImport:
        walker = Walker(self._functions, tosa_op)
        graph, found = walker.graph(self._main, types, self.outputs, self._fixed)
        if self.upgrades:
            counts = Counter(op for op, _ in dict.fromkeys((change.op, change.node) for change in self.upgrades))
            message = (
                f"The module is from before TOSA 1.0. Upgraded: {', '.join(f'{n} {op}' for op, n in counts.items())}."
            )
            hint = "The report's `upgrades` lists each change."
            found.insert(0, Diagnostic(severity="info", code=Code.UPGRADED.value, message=message, hint=hint))
        return ModuleImport(self._main, walker, graph, found)

    def _name_in_text(self, operation: Operation) -> str:
        return next(iter(operation.results), "").partition("#")[0]

    def _write_part(self, part: FunctionPart, path: Path) -> None:
        self._write(part, self._types, self._static.walker, path)

    def _write(self, part: FunctionPart, arguments: Mapping[str, TensorType], walker: Walker, path: Path) -> None:
        """Writes a part as text. `walker` has imported the module at these argument types."""
        body = self._main.body
        known = dict(zip(body.arguments, arguments.values(), strict=True))
        for operation in body.operations[:-1]:
            known.update(zip(operation.results, result_types(operation, walker.types) or (), strict=False))
        write_generic(part, known, walker.types, path)

    def quantization_forms(self) -> list[QuantizationForm]:
        return ["integer"] if "tosa.rescale" in self.operators else []

    def _run(self, samples: Sequence[Sequence[Array]]) -> Sequence[Sequence[Array]]:
        """Runs the upload itself if Arm's tools take it, and otherwise a copy in the generic form."""
        types = {one.name: TensorType(one.dtype, x.shape) for one, x in zip(self._arguments, samples[0], strict=True)}
        imported = self._static if types == self._types else self._import(types)
        arrays = [[np.array(x, order="C").view(signless(x.dtype)) for x in one] for one in samples]
        output_types = [x.type for x in imported.graph.outputs.values()] if imported.graph else []

        def run(flatbuffer: Path) -> Sequence[Sequence[Array]]:
            return tosa.run_reference_model(flatbuffer, arrays, output_types)

        # The reference model never returns from a module with open dimensions.
        is_static = all(x.dims is not None and None not in x.dims for x in self._arguments)
        if is_static and self._is_flatbuffer and not self._is_old_flatbuffer:
            return run(self._path)
        with tempfile.TemporaryDirectory() as folder:
            flatbuffer, text = Path(folder, "source.tosa"), Path(folder, "source.mlir")
            is_plain = self._main.name == "main" and all(x.dtype.kind != "u" for x in self._arguments)
            if is_static and is_plain and not self.upgrades:
                with suppress(EngineError):
                    tosa.serialize(self._path, flatbuffer, keep_names=False)
                    return run(flatbuffer)
            body = self._main.body
            outputs = {f"out{number}": value for number, value in enumerate(body.operations[-1].operands)}
            whole = FunctionPart({name: name for name in body.arguments}, body.operations[:-1], outputs)
            self._write(whole, types, imported.walker, text)
            tosa.serialize(text, flatbuffer, keep_names=False)
            return run(flatbuffer)


def open_tosa(path: Path, cut: Cut | None = None) -> TosaSource:
    return TosaSource(path).cut_as_asked(cut)
