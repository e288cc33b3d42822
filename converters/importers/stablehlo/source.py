"""A StableHLO file, opened: text, bytecode, a portable artifact, or what `jax.export` serializes."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from converters.diagnostics import Code, ConversionError, Diagnostic, error
from converters.engines.isolation import EngineError, isolated
from converters.engines.reference import Arrays, Reference
from converters.engines.stablehlo import source as jaxlib
from converters.engines.stablehlo.xla import xla_name
from converters.formats.mlir.attributes import AttributeParser
from converters.formats.mlir.parser import parse_module
from converters.formats.mlir.scanner import MlirSyntaxError
from converters.formats.recognition import is_jax_export
from converters.importers.dimensions import size_of
from converters.importers.mlir.interface import count_operators, declared_inputs, entry_of, interface_names
from converters.importers.mlir.source import ModuleSource
from converters.importers.stablehlo.walker import StablehloWalker
from converters.ir import Array, Graph, TensorType
from converters.report import QuantizationForm

_FORMS: dict[QuantizationForm, str] = {"qdq": "stablehlo.uniform_quantize", "weights": "stablehlo.uniform_dequantize"}


def _result_name(given: str | None) -> str | None:
    """JAX describes a result's place in what the function returns. Only the key of a dict is a name."""
    if given is None or re.fullmatch(r"(result)?(\[\d+\])*", given):
        return None
    return key[1] if (key := re.fullmatch(r"(?:result)?\['([^']+)'\]", given)) else given


class StablehloSource(ModuleSource):
    def __init__(self, path: Path) -> None:
        self.operators = {}
        self._file = jaxlib.ModuleFile(path.absolute(), is_jax_export(path))
        try:
            interface = isolated(jaxlib.read_interface, self._file)
        except EngineError as failure:
            raise ConversionError(_unreadable(str(failure))) from None
        names = interface_names(interface.input_names, len(interface.input_types), "input")
        arguments = declared_inputs(names, [AttributeParser(text.encode()).type() for text in interface.input_types])
        if interface.symbolic_shapes:
            arguments = [replace(x, dims=dims) for x, dims in zip(arguments, interface.symbolic_shapes, strict=True)]
        super().__init__(arguments)
        # A module that names its inputs was not written by JAX's exporter, and its results' names are meant.
        results = interface.output_names if any(interface.input_names) else map(_result_name, interface.output_names)
        self.outputs = interface_names(list(results), len(interface.output_names), "output")
        self.references = [
            Reference(xla_name(), lambda x: self._run(jaxlib.run_on_xla, x)),
            Reference("StableHLO's reference interpreter", lambda x: self._run(jaxlib.run_on_interpreter, x)),
        ]

    def quantization_forms(self) -> list[QuantizationForm]:
        return [form for form, name in _FORMS.items() if name in self.operators]

    def _run(self, runtime: jaxlib.Runtime, samples: Sequence[Arrays]) -> list[dict[str, Array]]:
        runs = isolated(runtime, self._file, list(map(self._argument_values, samples)))
        return [dict(zip(self.outputs, results, strict=True)) for results in runs]

    def import_graph(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        types = self._argument_types(types)
        bound = [pair for x in self._arguments for pair in zip(x.dims or (), types[x.name].static_shape, strict=False)]
        names = {dim: size for dim, size in bound if isinstance(dim, str) and dim.isidentifier()}
        for dim, size in bound:
            if isinstance(dim, str) and (wanted := size_of(dim, names)) not in (None, size):
                message = f"The dimension {dim} is given as {size}, but the other inputs make it {wanted}."
                raise ConversionError(error(Code.INVALID_OPTION, message, "Give shapes that agree with each other."))
        with tempfile.TemporaryDirectory() as folder:
            text = Path(folder, "generic.mlir")
            try:
                isolated(jaxlib.write_generic, self._file, [type.static_shape for type in types.values()], text)
                functions = parse_module(text.read_bytes())
            except (EngineError, MlirSyntaxError) as failure:
                message = f"The module does not hold for these input shapes: {failure}"
                raise ConversionError(
                    error(Code.INVALID_MODEL, message, "Check the dimensions that you bound.")
                ) from None
        self.operators = count_operators(functions)
        return StablehloWalker(functions).graph(entry_of(functions), types, self.outputs, self._fixed)


def _unreadable(said: str) -> Diagnostic:
    if found := re.search(r'error: "-":(\d+):(\d+): (.*?)(?: note: |$)', said):
        message = f"Line {found[1]}, column {found[2]}: {found[3][:400].rstrip('.')}."
        return error(Code.SYNTAX_ERROR, message, "Mend the text, or send a portable artifact.")
    hint = "It may be damaged, or newer than this converter: serialize it for an older version."
    return error(Code.INVALID_MODEL, f"The StableHLO module can't be read: {said[:600]}", hint)
