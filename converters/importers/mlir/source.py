"""Defines the base of the sources that are MLIR modules, whose entry function takes its arguments by position."""

import tempfile
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Self

from converters.diagnostics import Code, ConversionError, Diagnostic, error
from converters.engines.isolation import EngineError
from converters.engines.reference import Arrays
from converters.formats.mlir.syntax import Function, Operation
from converters.importers.mlir.cuts import FunctionPart, function_part, operations_within, tensor_names, values_read_by
from converters.importers.mlir.walker import Walker
from converters.importers.open_inputs import open_dimension_names
from converters.importers.signature import DeclaredInput, bind_inputs
from converters.importers.source import Cut, CuttableSource, FileSource, SourceNode, require_tensors
from converters.ir import Array, Graph, TensorType, Value
from converters.ir.symbols import example_of
from converters.options import Options


@dataclass(frozen=True)
class ModuleImport:
    main: Function
    walker: Walker
    graph: Graph | None
    found: list[Diagnostic]


class ModuleSource(FileSource, CuttableSource):
    """An MLIR module. It can be cut once it has been imported, since only then are its shapes known.

    `nodes`, `values` and `part` need static shapes. After an import with open dimensions they describe the module at
    the example sizes.
    """

    suffix = ".mlir"

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._arguments: Sequence[DeclaredInput] = ()
        self._fixed: Mapping[str, Array] = {}
        self._types: Mapping[str, TensorType] = {}  # The argument types of the latest import, at the example sizes.
        self._static_import: ModuleImport | None = None
        # A part's folder, which lives as long as the part.
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def with_fixed_inputs(self, values: Mapping[str, Array]) -> Self:
        """Fixes inputs of this source, in place. Its runtime still takes them as arguments."""
        self._fixed = values
        self.inputs = [one for one in self._arguments if one.name not in values]
        return self

    def import_graph(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        known = {**types, **{name: TensorType(x.dtype, x.shape) for name, x in self._fixed.items()}}
        known = {one.name: known[one.name] for one in self._arguments}
        self._types = {name: TensorType(x.dtype, tuple(map(example_of, x.shape))) for name, x in known.items()}
        imported = self._import(known)
        self._static_import = imported if known == self._types else None
        for cached in ("_names", "nodes", "values"):
            vars(self).pop(cached, None)
        return imported.graph, imported.found

    @property
    def _static(self) -> ModuleImport:
        self._static_import = self._static_import or self._import(self._types)
        return self._static_import

    def _run_by_shape(
        self, run: Callable[[Sequence[Sequence[Array]]], Sequence[Sequence[Array]]], samples: Sequence[Arrays]
    ) -> list[dict[str, Array]]:
        """Calls `run` once for each stretch of samples with the same shapes, and names the results."""
        arguments = [[{**sample, **self._fixed}[one.name] for one in self._arguments] for sample in samples]
        groups = groupby(arguments, lambda arrays: [x.shape for x in arrays])
        return [dict(zip(self.outputs, results, strict=True)) for _, group in groups for results in run(list(group))]

    @abstractmethod
    def _import(self, types: Mapping[str, TensorType]) -> ModuleImport:
        """Imports the module. `types` has every argument in order, including the fixed ones."""

    @abstractmethod
    def _name_in_text(self, operation: Operation) -> str:
        """Returns the name of the operation's result in the text, such as %3."""

    @abstractmethod
    def _write_part(self, part: FunctionPart, path: Path) -> None:
        """Writes the part as text. Raises EngineError."""

    @cached_property
    def _names(self) -> dict[str, str]:
        return tensor_names(
            self._static.main.body, [one.name for one in self._arguments], self.outputs, self._name_in_text
        )

    @cached_property
    def nodes(self) -> Sequence[SourceNode]:
        found = []
        for operation in self._static.main.body.operations[:-1]:
            reads = [self._names[value] for value in values_read_by(operation) if value in self._names]
            gives = [self._names[value] for value in operation.results]
            holds = [inner.location for inner in operations_within(operation, self._static.walker.functions)]
            role = self._static.walker.importers.role_of(operation.name)
            found.append(SourceNode(operation.location or "?", operation.name, reads, gives, role, holds))
        return found

    @cached_property
    def values(self) -> Mapping[str, Value]:
        imported = self._static.walker.entry_values
        return {name: imported[value] for value, name in self._names.items() if value in imported}

    def part(self, cut: Cut) -> Self:
        body = self._static.main.body
        places = dict(zip(self.outputs, body.operations[-1].operands, strict=True))
        places |= {name: value for value, name in self._names.items()}
        require_tensors(cut, places, otherwise=f"The tensors start with: {', '.join([*places][:20])}.")
        outputs = {name: places[name] for name in cut.outputs or self.outputs}
        kept = function_part(body, self._names, [places[name] for name in cut.inputs], outputs)
        cut.require_all_read(kept.inputs)
        folder = tempfile.TemporaryDirectory()
        try:
            self._write_part(kept, path := Path(folder.name, f"part{self.suffix}"))
        except EngineError as failure:
            message = f"The module can't be cut there: {failure}"
            raise ConversionError(error(Code.INVALID_OPTION, message, "Cut between other tensors.")) from None
        part = type(self)(path)
        part._folder = folder
        part.import_graph(bind_inputs(part.inputs, Options(), {})[0])
        return part.with_fixed_inputs({name: x for name, x in self._fixed.items() if name in kept.inputs})

    def cut_as_asked(self, cut: Cut | None) -> Self:
        if not cut:
            return self
        assert cut.bind
        self.import_graph(cut.bind(self.inputs))
        part = self.part(cut)
        part.used_sizes = frozenset({*open_dimension_names(self.inputs, Options()), *(x.name for x in self.inputs)})
        return part

    def save(self, path: Path) -> bool:
        """Saves a part as text. Returns False for a whole module, or if it has fixed inputs, which the file lacks."""
        if self._folder is None or self._fixed:
            return False
        path.write_bytes(self._path.read_bytes())
        return True
