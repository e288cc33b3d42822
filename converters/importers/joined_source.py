"""A source that is made of several files, each of which feeds the next."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from converters.diagnostics import ConversionError, Diagnostic
from converters.engines.reference import Arrays, Call, Reference, Result, Session
from converters.importers.source import FileSource
from converters.ir import Array, Graph, TensorType, Value, parameter
from converters.ir.builder import PARAMETER, building

# Imports one file from those of the values that it takes, with a prefix for its nodes. Returns its outputs.
ImportPart = Callable[[FileSource, Mapping[str, Value], str], Mapping[str, Value]]
RunPart = Callable[[FileSource, Arrays], dict[str, Array]]


@dataclass(frozen=True)
class _JoinedSession:
    call: Call

    def __call__(self, inputs: Arrays, /) -> dict[str, Array]:
        return self.call(inputs)

    def host(self, caller: Callable[[Call], Result]) -> Result:
        """Runs the caller here, since the files have a session each."""
        return caller(self.call)


class JoinedSource(FileSource):
    def __init__(self, parts: Sequence[FileSource], note: str = "") -> None:
        """`note` completes the name of the reference."""
        self._parts = parts
        self.operators = sum((Counter(part.operators) for part in parts), Counter())
        self.has_bfloat16 = any(part.has_bfloat16 for part in parts)
        faults = [fault for part in parts for fault in part.references[0].faults]
        self.references = [Reference(parts[-1].references[0].name + note, self._run_all, faults, self._session)]

    @abstractmethod
    def joined(self, inputs: Mapping[str, Value], imported: ImportPart) -> Mapping[str, Value]:
        """Builds the outputs of the whole from its inputs."""

    @abstractmethod
    def caller(self, run: RunPart) -> Call:
        """Returns a function that runs the files as their exporter means them to be run."""

    def import_graph(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        return self.import_from({name: parameter(type) for name, type in types.items()})

    def import_from(self, inputs: Mapping[str, Value], prefix: str = "") -> tuple[Graph | None, list[Diagnostic]]:
        found = list[Diagnostic]()

        def imported(part: FileSource, values: Mapping[str, Value], own_prefix: str) -> Mapping[str, Value]:
            graph, notes = part.import_from({one.name: values[one.name] for one in part.inputs}, prefix + own_prefix)
            found.extend(note for note in notes if note not in found)
            if graph is None or not graph.outputs.keys() >= set(part.outputs):
                raise ConversionError(*found)
            return graph.outputs

        with building():
            outputs = self.joined(inputs, imported)
        parameters = {name: x for name, x in inputs.items() if x.prim is PARAMETER}
        return Graph(parameters, {name: outputs[name] for name in self.outputs}), found

    @contextmanager
    def _session(self) -> Iterator[Session]:
        sessions: dict[FileSource, Session] = {}

        def run(part: FileSource, arrays: Arrays) -> dict[str, Array]:
            if part not in sessions:
                opener = part.references[0].session
                assert opener
                sessions[part] = stack.enter_context(opener())
            return sessions[part]({one.name: arrays[one.name] for one in part.inputs})

        with ExitStack() as stack:
            yield _JoinedSession(self.caller(run))

    def _run_all(self, samples: Sequence[Arrays]) -> list[dict[str, Array]]:
        with self._session() as call:
            return list(map(call, samples))

    def release_pages(self) -> None:
        for part in self._parts:
            part.release_pages()
