"""Converts several files, or several signatures of one, into the entry points of one bundle."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError, error, warning
from converters.engines.bundle import Bundle
from converters.engines.reference import Arrays
from converters.formats.artifacts import QUANTIZED_MODEL
from converters.formats.exports import language_files
from converters.formats.npz import load_arrays
from converters.importers.dimensions import variables_of
from converters.importers.run_time import RunTime
from converters.importers.samples.arrays import split_samples
from converters.importers.samples.given import invalid
from converters.importers.samples.reading import Samples
from converters.importers.source import FileSource
from converters.importers.state import constant_variables, find_state
from converters.ir import DType, Graph, Module, Value
from converters.ir.module import SELECTOR
from converters.manifest.language import RESET
from converters.options import ALL_SIGNATURES, Options, suggestion
from converters.passes import PassGroup, rewriting
from converters.passes.blocks import project_tied_layers, tied_layers
from converters.passes.interface import describe_tensor
from converters.passes.state import require_fitting
from converters.pipeline.conversion import Conversion
from converters.pipeline.opening import OpenedModel, open_file, prepared
from converters.report import Report
from converters.targets.compiler import Compiler
from converters.targets.recorder import Recorder

if TYPE_CHECKING:
    from converters.verify.scenario import Check, Scenario

Setting = TypeVar("Setting")

_MOST_ENTRIES = 256  # One byte selects among them.
_FOR_ONE_ENTRY = "cut_inputs", "cut_outputs", "max_dims", "quantize", "quantized_io", "per_layer", "llm"
_ONE_AT_A_TIME = 'Convert one at a time, with the option "archive_member" or "signature".'


@dataclass(frozen=True)
class Entry:
    model: OpenedModel
    options: Options  # The sizes and the inputs in these are its own.


def _identifiers(names: Sequence[str]) -> Iterator[str]:
    """Turns names into ones that C and MLIR take, and that differ in more than case."""
    taken = {RESET}
    for name in names:
        own = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:48]
        own = own if own[:1].isalpha() else f"entry_{own}"
        while own.lower() in taken:
            own += "_"
        taken.add(own.lower())
        yield own


def _chosen(paths: Sequence[Path], options: Options) -> list[tuple[str, Path, str | None]]:
    """Returns the name, the file and the signature of each entry point."""
    wanted = options.signature
    if len(paths) > 1 or wanted is None or (wanted != ALL_SIGNATURES and "," not in wanted):
        return [(path.stem, path, wanted) for path in paths]
    keys = open_file(paths[0], Options()).signature_keys
    if wanted in keys or not keys:  # Opening the latter names what is wrong.
        return [(wanted, paths[0], wanted)]
    return [(key, paths[0], key) for key in dict.fromkeys(keys if wanted == ALL_SIGNATURES else wanted.split(","))]


def entry_names(paths: Sequence[Path], options: Options) -> list[str]:
    return list(_identifiers([name for name, *_ in _chosen(paths, options)]))


def has_several_entries(paths: Sequence[Path], options: Options) -> bool:
    return len(_chosen(paths, options)) > 1


def _own(settings: Mapping[str, Setting], entry: str, names: Mapping[str, Collection[str]]) -> dict[str, Setting]:
    """Returns an entry point's settings, keyed NAME or ENTRY/NAME. It also gets those that none has a use for."""
    known = {key for other, own in names.items() for name in own for key in (name, f"{other}/{name}")}
    shared = {key: x for key, x in settings.items() if key in names[entry] or key not in known}
    return shared | {name: settings[key] for name in names[entry] if (key := f"{entry}/{name}") in settings}


def _dimension_names(source: FileSource) -> set[str]:
    dims = (dim for one in source.inputs for dim in one.with_names().dims or () if isinstance(dim, str))
    return {name for dim in dims for name in (dim, *variables_of(dim))}


@contextmanager
def _within(entry: str) -> Iterator[None]:
    try:
        yield
    except ConversionError as failure:
        raise ConversionError(*(placed(found, entry) for found in failure.diagnostics)) from None


def placed(found: Diagnostic, entry: str) -> Diagnostic:
    return found.model_copy(update={"message": f'In "{entry}": {found.message}'})


def _refuse_unrelated(sources: Sequence[FileSource], paths: Sequence[Path], are_listed: bool) -> None:
    """Refuses files that are versions of one model, or whose variables would become one state by their names."""
    for (first, a), (second, b) in combinations(zip(paths, sources, strict=True), 2):
        hint = f'Choose one with the option "archive_member", such as --option archive_member={first.name}.'
        if shared := sorted({x.input for x in a.variables} & {x.input for x in b.variables}):
            message = f'{first.name} and {second.name} each have a variable "{shared[0]}".'
            raise ConversionError(error(Code.AMBIGUOUS_ARCHIVE, message, hint))
        if not are_listed and (list(a.inputs), list(a.outputs)) == (list(b.inputs), list(b.outputs)):
            message = f"{first.name} and {second.name} have the same inputs and outputs."
            raise ConversionError(error(Code.AMBIGUOUS_ARCHIVE, message, f"{hint} A list of them makes one bundle."))


def require_support(names: Sequence[str], options: Options, is_language_model: bool = False) -> None:
    """Refuses a target or an option that takes one entry point only."""
    listed = f"{len(names)} entry points ({', '.join(names[:8])})"
    if why := options.why_stateless:
        raise ConversionError(error(Code.INVALID_OPTION, f"The model has {listed}, and {why}.", _ONE_AT_A_TIME))
    if option := next((name for name in _FOR_ONE_ENTRY if getattr(options, name)), None):
        message, hint = f'Option "{option}" takes one entry point, and the model has {listed}.', _ONE_AT_A_TIME
        if is_language_model and option in ("quantize", "max_dims"):
            hint = "For a language model, add --option llm=true, which takes quantize=w4 and needs no sizes."
        elif option == "quantize":
            hint += f" Each gives a {QUANTIZED_MODEL}, and a folder of those converts into one bundle."
        elif option == "max_dims":
            hint = f'Bind the sizes with "dims", where ENTRY/NAME sets one entry point\'s. {_ONE_AT_A_TIME}'
        raise ConversionError(error(Code.INVALID_OPTION, message, hint))
    if len(names) > _MOST_ENTRIES:
        message = f"The model has {listed}, and a bundle at most {_MOST_ENTRIES}."
        raise ConversionError(error(Code.INVALID_OPTION, message, _ONE_AT_A_TIME))


def _is_language_model(paths: Sequence[Path]) -> bool:
    return language_files([path.name for path in paths]) is not None


def open_entries(paths: Sequence[Path], options: Options) -> dict[str, Entry]:
    """Opens each entry point, with the options that apply to it. Raises ConversionError."""
    chosen = dict(zip(entry_names(paths, options), _chosen(paths, options), strict=True))
    sources = {}
    for name, (_, path, signature) in chosen.items():
        with _within(name):
            sources[name] = open_file(path, Options(signature=signature))
    if len(paths) > 1:
        _refuse_unrelated(list(sources.values()), paths, are_listed=bool(options.archive_member))
    require_support(list(chosen), options, _is_language_model(paths))
    state, entries = find_state(sources, options), {}
    inputs = {name: [one.name for one in source.inputs] for name, source in sources.items()}
    dims = {name: _dimension_names(source) for name, source in sources.items()}
    for name, source in sources.items():
        by_input = {
            key: _own(getattr(options, key), name, inputs) for key in ("input_shapes", "fixed_inputs", "preprocess")
        }
        own = options.model_copy(update={"dims": _own(options.dims, name, dims), **by_input})
        with _within(name):
            constants = constant_variables(source, list(sources.values()))
            entries[name] = Entry(prepared(source, chosen[name][1], own, state, constants), own)
    return entries


def _samples_by_entry(entries: Mapping[str, Entry], given: Samples) -> dict[str, Sequence[Arrays]]:
    """Gives each entry point the arrays that are named NAME or ENTRY/NAME, if they fill all its inputs."""
    if given is None:
        return {}
    if isinstance(given, Path) and given.is_dir():
        raise invalid("Several entry points take their samples as arrays.", "Send one .npz file.")
    arrays, samples, used = load_arrays(given) if isinstance(given, Path) else given, {}, set[str]()
    for name, entry in entries.items():
        inputs = entry.model.inputs
        keys = {x.name: key if (key := f"{name}/{x.name}") in arrays else x.name for x in inputs}
        if keys and set(keys.values()) <= arrays.keys():
            with _within(name):
                samples[name] = split_samples(inputs, {x: arrays[key] for x, key in keys.items()}, entry.options)
            used.update(keys.values())
    if idle := [key for key in arrays if key not in used]:
        known = [f"{name}/{x.name}" for name, entry in entries.items() for x in entry.model.inputs]
        message = f'The array "{idle[0]}" is no input of an entry point that has all its inputs among the samples.'
        raise invalid(message, suggestion(idle[0], known))
    return {**samples}


def _joined(graphs: Mapping[str, Graph]) -> Module:
    """Makes one module. Entry points share a tensor by its name, unless its types differ: then it is ENTRY/NAME."""
    source_names = {}

    def renamed(
        sides: Mapping[str, Mapping[str, Value]], reserved: Collection[str] = ()
    ) -> dict[str, dict[str, Value]]:
        dtypes: dict[str, set[DType]] = defaultdict(set)
        for name, x in (pair for side in sides.values() for pair in side.items()):
            dtypes[name].add(x.dtype)
        result: dict[str, dict[str, Value]] = {entry: {} for entry in sides}
        for entry, side in sides.items():
            for name, x in side.items():
                own = name
                while own in reserved or len(dtypes.get(own, ())) > (own == name):
                    own = f"{entry}/{own}"
                result[entry][own] = x
                source_names.update({own: name} if own != name else {})
        return result

    inputs = renamed({entry: graph.inputs for entry, graph in graphs.items()}, [SELECTOR])
    outputs = renamed({entry: graph.outputs for entry, graph in graphs.items()})
    return Module({entry: Graph(inputs[entry], outputs[entry]) for entry in graphs}, source_names=source_names)


@dataclass
class JointConversion(Conversion):
    """Imports each entry point as a model of its own, and then converts and verifies them as one module."""

    entries: Mapping[str, Conversion] = field(kw_only=True)

    @classmethod
    def of(
        cls, paths: Sequence[Path], compiler: Compiler[Any], recorder: Recorder, inputs: Samples, scratch: Path
    ) -> "JointConversion":
        opened = open_entries(paths, compiler.options)
        if _is_language_model(paths) and not compiler.options.state:
            message = "These files are named as a language model's, and their KV cache stays inputs and outputs."
            hint = "With --option llm=true the bundle keeps its cache, and needs no sizes."
            recorder.diagnostics.append(warning(Code.EXPLICIT_STATE, message, hint))
        samples, first, entries = _samples_by_entry(opened, inputs), next(iter(opened.values())).model, {}
        for name, entry in opened.items():
            own = Recorder(Report(target=recorder.report.target), scratch, is_delivered=False)
            source, entry_compiler = entry.model.source, replace(compiler, options=entry.options)
            entries[name] = Conversion(source, entry_compiler, own, samples.get(name), first.folder, scratch, True)
            entries[name].state = first.state
            recorder.manifest.preprocess |= source.preprocess
        return cls(first.source, compiler, recorder, None, first.folder, scratch, state=first.state, entries=entries)

    def _import(self, name: str, entry: Conversion) -> Graph | None:
        found = entry.recorder.diagnostics
        try:
            entry.read()
        except ConversionError as failure:
            found += failure.diagnostics
        if module := entry.module:
            refusal = NodeError("with several entry points, nothing may be random or of a varying size", _ONE_AT_A_TIME)
            found += [
                origin.blame(refusal) for origin in (*module.measures.values(), *(x.origin for x in module.draws))
            ]
        self.recorder.diagnostics += [placed(one, name) for one in found]
        self.recorder.report.upgrades += entry.recorder.report.upgrades
        return None if module is None or module.is_open or module.seed else module.main

    def read(self, run_time: RunTime | None = None) -> None:
        imported = {name: self._import(name, entry) for name, entry in self.entries.items()}
        graphs = {name: graph for name, graph in imported.items() if graph}
        if len(graphs) < len(imported):
            raise ConversionError
        if not self.recorder.report.errors:
            require_fitting(Module(graphs), self.state.pairs)
        self.module = module = _joined(graphs)
        self.recorder.manifest.inputs = [describe_tensor(*pair) for pair in module.input_types.items()]
        self.recorder.manifest.outputs = [describe_tensor(*pair) for pair in module.output_types.items()]
        self.recorder.keep_entries(module)

    def feature_passes(self) -> Iterator[PassGroup]:
        assert self.module
        if tied := tied_layers(self.module.as_one_graph()):
            yield PassGroup("tie", [rewriting(project_tied_layers, tied)])
        yield from super().feature_passes()

    @property
    def layered_source(self) -> None:
        return None

    @property
    def _file_as_written(self) -> None:
        return None

    def check(self, bundle: Bundle, is_foreign: bool = False, is_reproducible: bool = True) -> "Check":
        first = next(iter(self.entries.values())).check(bundle)
        return replace(first, samples=next((x.samples for x in self.entries.values() if x.samples), None))

    def scenario(self, check: "Check") -> "Scenario":
        from converters.verify.stream_scenario import stream_scenario

        checks = {name: replace(entry.check(check.bundle), adds_samples=True) for name, entry in self.entries.items()}
        return stream_scenario(checks, self.state)
