"""Opens a model and its samples as the options ask: cut, with its fixed inputs as constants, and pre-processed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from converters.diagnostics import Code, ConversionError, error
from converters.engines.reference import Arrays
from converters.importers.fixed_inputs import fixed_values, without_fixed
from converters.importers.formats import open_source
from converters.importers.language_source import as_language_model
from converters.importers.open_inputs import open_dimension_names, without_used_sizes
from converters.importers.preprocess.source import with_preprocessing
from converters.importers.samples.arrays import require_names, split_samples
from converters.importers.samples.given import GivenSamples, Interface, invalid
from converters.importers.samples.reading import Samples, read_samples
from converters.importers.signature import DeclaredInput, bind_inputs, with_bound_dimensions
from converters.importers.source import Cut, FileSource, Source
from converters.importers.state import State, constant_variables, find_state
from converters.ir import Array, TensorType
from converters.ir.module import MAIN
from converters.options import Options


@dataclass(frozen=True)
class OpenedModel:
    source: Source
    fixed: Mapping[str, Array]
    folder: Path
    state: State = field(default_factory=State)
    signatures: Sequence[str] = ()  # All that its file has.

    @property
    def inputs(self) -> list[DeclaredInput]:
        """The inputs that samples fill."""
        return [one for one in self.source.inputs if one.name not in self.state.inputs]

    def read_samples(self, inputs: Samples, options: Options, scratch: Path) -> GivenSamples:
        if inputs is None:
            return GivenSamples()
        source, options = self.source, without_used_sizes(self.source, options)
        declared = [with_bound_dimensions(one, options) for one in self.inputs]
        interface = Interface(declared, source.preprocess, self.folder, options.max_dims, options.llm)
        given = read_samples(inputs, interface, scratch)
        if kept := sorted(self.state.inputs & {*(given.stacked or ()), *next(iter(given.samples), ())}):
            message = f'The samples hold "{kept[0]}", which is state.'
            raise invalid(message, "Leave it out. The samples are the frames of one stream, from its start.")
        if self.fixed:
            given.stacked = given.stacked and without_fixed(given.stacked, self.fixed)
            given.samples = [without_fixed(x, self.fixed) if self.fixed.keys() & x else x for x in given.samples]
        return given


def open_file(
    path: Path, options: Options, keeps_dimensions_open: bool = False, numbers_inputs: bool = False
) -> FileSource:
    """Opens one file, or one signature of it, and cuts it."""

    def bind(inputs: Sequence[DeclaredInput]) -> Mapping[str, TensorType]:
        unbound = [name for name in open_dimension_names(inputs, options) if name not in options.dims]
        if unbound and (keeps_dimensions_open or options.max_dims):
            name, option = unbound[0], "dynamic" if keeps_dimensions_open else "max_dims"
            message = f'An MLIR module is cut at fixed sizes, so "{option}" can\'t keep {name} open.'
            hint = f"Cut the module with its own tools, or pass --dim {name}=N."
            raise ConversionError(error(Code.INVALID_OPTION, message, hint))
        shapes = {one.name: options.input_shapes[one.name] for one in inputs if one.name in options.input_shapes}
        return bind_inputs(inputs, options.model_copy(update={"input_shapes": shapes}), {})[0]

    cut = Cut(
        options.cut_inputs, options.cut_outputs, signature=options.signature, bind=bind, numbers_inputs=numbers_inputs
    )
    return open_source(path, cut)


def open_model(
    path: Path, options: Options, keeps_dimensions_open: bool = False, numbers_inputs: bool = False
) -> OpenedModel:
    source = open_file(path, options, keeps_dimensions_open, numbers_inputs)
    state = find_state({MAIN: source}, options)
    return prepared(source, path, options, state, constant_variables(source, [source]), keeps_dimensions_open)


def prepared(
    source: FileSource,
    path: Path,
    options: Options,
    state: State,
    constants: Mapping[str, Array],
    keeps_dimensions_open: bool = False,
) -> OpenedModel:
    """Fixes inputs and adds the pre-processing. `constants` are inputs that the file itself gives a value."""
    if both := sorted(state.inputs & {*options.fixed_inputs, *options.preprocess}):
        message = f'Input "{both[0]}" is state, so neither "fixed_inputs" nor "preprocess" can take it.'
        raise ConversionError(error(Code.INVALID_OPTION, message, "Leave it out there."))
    signatures = source.signature_keys
    source = as_language_model(source, path) if options.llm else source
    fixed = {**constants, **fixed_values(source, options)}
    source = source.with_fixed_inputs(fixed) if fixed else source
    whole = with_preprocessing(source, options, path.parent, keeps_dimensions_open) if options.preprocess else source
    return OpenedModel(whole, fixed, path.parent, state, signatures)


def samples_in(given: GivenSamples, source: Source, options: Options, state: State) -> Sequence[Arrays] | None:
    """Returns the single samples. For calibration or with labels, an open batch axis is taken to list them."""
    inputs = [one for one in source.inputs if one.name not in state.inputs]
    if given.samples:
        for sample in () if options.llm else given.samples:
            require_names(inputs, sample)
        return given.samples
    if not (arrays := given.stacked) and (arrays is None or options.quantize):
        return None
    open_batch = 1 if options.quantizes_activations or given.labels is not None else None
    options = without_used_sizes(source, options)
    return [arrays] if options.llm else split_samples(inputs, arrays, options, open_batch)
