"""Opens a StableHLO file: text, bytecode, a portable artifact, or what `jax.export` serializes."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from converters.diagnostics import Code, ConversionError, Diagnostic, error
from converters.engines.isolation import EngineError, engine_process
from converters.engines.reference import Arrays, Reference
from converters.engines.stablehlo import source as jaxlib
from converters.engines.stablehlo.module import Place
from converters.engines.stablehlo.xla import xla_name
from converters.formats.mlir.attributes import AttributeParser
from converters.formats.mlir.parser import parse_module
from converters.formats.mlir.scanner import MlirSyntaxError
from converters.formats.mlir.syntax import Operation, Type
from converters.formats.recognition import is_jax_export
from converters.importers.dimensions import size_of
from converters.importers.mlir.cuts import FunctionPart
from converters.importers.mlir.interface import count_operators, declared_inputs, entry_of, interface_names
from converters.importers.mlir.source import ModuleImport, ModuleSource
from converters.importers.source import Cut, bfloat16_notice
from converters.importers.stablehlo.walker import StablehloWalker
from converters.ir import Array, StaticShape, TensorType
from converters.report import QuantizationForm

_FORMS: dict[QuantizationForm, str] = {"qdq": "stablehlo.uniform_quantize", "weights": "stablehlo.uniform_dequantize"}


def _result_name(given: str | None) -> str | None:
    """Returns a result's name from JAX's path to it in the returned value. Only the key of a dict is a name."""
    if given is None or re.fullmatch(r"(result)?(\[\d+\])*", given):
        return None
    return key[1] if (key := re.fullmatch(r"(?:result)?\['([^']+)'\]", given)) else given


def _widened(type_text: str) -> Type:
    return AttributeParser(type_text.replace("bf16>", "f32>").encode()).type()


class StablehloSource(ModuleSource):
    def __init__(self, path: Path, numbers_inputs: bool = False) -> None:
        super().__init__(path)
        self.operators = {}
        self._file = jaxlib.ModuleFile(path.absolute(), is_jax_export(path))
        try:
            interface = engine_process(jaxlib.read_interface, self._file)
        except EngineError as failure:
            raise ConversionError(_unreadable(str(failure))) from None
        has_own_names = any(interface.input_names) or numbers_inputs
        names = interface_names(
            interface.input_names if has_own_names else interface.argument_names, len(interface.input_types), "input"
        )
        arguments = declared_inputs(names, [_widened(text) for text in interface.input_types])
        if interface.symbolic_shapes:
            arguments = [replace(x, dims=dims) for x, dims in zip(arguments, interface.symbolic_shapes, strict=True)]
        self.inputs = self._arguments = arguments
        # JAX names inputs only in their locations. A module that has attributes for them names its results too.
        results = interface.output_names if any(interface.input_names) else map(_result_name, interface.output_names)
        self.outputs = interface_names(list(results), len(interface.output_names), "output")
        edges = zip((*names, *self.outputs), (*interface.input_types, *interface.output_types), strict=True)
        self.has_bfloat16, self.bfloat16_edges = interface.has_bfloat16, {x for x, type in edges if "bf16>" in type}
        widened = ", in float32 with the module's conversions to bfloat16" if self.has_bfloat16 else ""
        self.references = [
            Reference(xla_name() + widened, partial(self._run, jaxlib.run_on_xla)),
            Reference("StableHLO's reference interpreter", partial(self._run, jaxlib.run_on_interpreter)),
        ]

    def quantization_forms(self) -> list[QuantizationForm]:
        return [form for form, name in _FORMS.items() if name in self.operators]

    def _run(self, runtime: jaxlib.Runtime, samples: Sequence[Arrays]) -> list[dict[str, Array]]:
        return self._run_by_shape(lambda arguments: engine_process(runtime, self._file, arguments), samples)

    @property
    def _shapes(self) -> list[StaticShape]:
        return [type.static_shape for type in self._types.values()]

    def _import(self, types: Mapping[str, TensorType]) -> ModuleImport:
        pairs = zip(self._arguments, self._shapes, strict=True)
        bound = [pair for argument, shape in pairs for pair in zip(argument.dims or (), shape, strict=False)]
        names = {dim: size for dim, size in bound if isinstance(dim, str) and dim.isidentifier()}
        for dim, size in bound:
            if isinstance(dim, str) and (wanted := size_of(dim, names)) not in (None, size):
                message = f"The dimension {dim} is given as {size}, but the other inputs make it {wanted}."
                raise ConversionError(error(Code.INVALID_OPTION, message, "Give shapes that agree with each other."))
        with tempfile.TemporaryDirectory() as folder:
            text = Path(folder, "generic.mlir")
            try:
                engine_process(jaxlib.write_generic, self._file, self._shapes if types == self._types else None, text)
                functions = parse_module(text.read_bytes())
            except (EngineError, MlirSyntaxError) as failure:
                if types != self._types:
                    message = f"The module can't be read with open dimensions: {failure}"
                    hint = 'Bind them with the option "input_shapes".'
                    raise ConversionError(error(Code.UNBOUND_DIMENSION, message, hint)) from None
                message = f"The module is not valid for these input shapes: {failure}"
                raise ConversionError(
                    error(Code.INVALID_MODEL, message, "Check the dimensions that you bound.")
                ) from None
        self.operators = count_operators(functions)
        main, walker = entry_of(functions), StablehloWalker(functions)
        graph, found = walker.graph(main, types, self.outputs, self._fixed)
        return ModuleImport(main, walker, graph, [*found, bfloat16_notice()] if self.has_bfloat16 else found)

    @cached_property
    def _lines(self) -> list[bytes]:
        return self._path.read_bytes().split(b"\n")

    def _name_in_text(self, operation: Operation) -> str:
        """Finds the name by the op's line and column, since jaxlib renumbers the values but keeps their positions."""
        if place := re.fullmatch(r"line (\d+), column (\d+)", operation.location):
            line = b"".join(self._lines[int(place[1]) - 1 : int(place[1])])
            if names := re.findall(rb"(%[\w$.-]+)(?::\d+)?\s*=", line[: int(place[2])]):
                return str(names[-1].decode())
        return operation.name

    def _write_part(self, part: FunctionPart, path: Path) -> None:
        body = self._static.main.body
        numbers = {operation: number for number, operation in enumerate(body.operations)}
        places: dict[str, Place] = {value: (None, n) for n, value in enumerate(body.arguments)}
        places |= {value: (numbers[op], n) for op in body.operations for n, value in enumerate(op.results)}
        inputs, outputs = ({name: places[x] for name, x in side.items()} for side in (part.inputs, part.outputs))
        engine_process(
            jaxlib.write_part, self._file, self._shapes, inputs, {numbers[op] for op in part.operations}, outputs, path
        )


def _unreadable(said: str) -> Diagnostic:
    if found := re.search(r'error: "-":(\d+):(\d+): (.*?)(?: note: |$)', said):
        message = f"Line {found[1]}, column {found[2]}: {found[3][:400].rstrip('.')}."
        return error(Code.SYNTAX_ERROR, message, "Fix the text, or send a portable artifact.")
    hint = "It may be damaged, or newer than this converter: serialize it for an older version."
    return error(Code.INVALID_MODEL, f"The StableHLO module can't be read: {said[:600]}", hint)


def open_stablehlo(path: Path, cut: Cut | None = None) -> StablehloSource:
    return StablehloSource(path, cut is not None and cut.numbers_inputs).cut_as_asked(cut)
