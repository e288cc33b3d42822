"""Opens a model and its samples as the options ask: cut, and with its fixed inputs as constants."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from converters.diagnostics import Code, ConversionError, error
from converters.engines.reference import Arrays
from converters.formats.npz import load_arrays
from converters.importers.fixed_inputs import fixed_values, without_fixed
from converters.importers.formats import open_source
from converters.importers.open_inputs import open_dimension_names
from converters.importers.samples import split_samples
from converters.importers.signature import DeclaredInput, bind_inputs
from converters.importers.source import Cut, Source
from converters.ir import Array, TensorType
from converters.options import Options

Samples = Path | Mapping[str, Array] | None


def open_model(
    path: Path, options: Options, samples: Samples, keeps_dimensions_open: bool = False
) -> tuple[Source, Arrays | None]:
    def bind(inputs: Sequence[DeclaredInput]) -> Mapping[str, TensorType]:
        unbound = [name for name in open_dimension_names(inputs, options) if name not in options.dims]
        if unbound and (keeps_dimensions_open or options.max_dims):
            name, option = unbound[0], "dynamic" if keeps_dimensions_open else "max_dims"
            message = f'An MLIR module is cut at fixed sizes, so "{option}" can\'t keep {name} open.'
            hint = f"Cut the module with its own tools, or pass --dim {name}=N."
            raise ConversionError(error(Code.INVALID_OPTION, message, hint))
        shapes = {one.name: options.input_shapes[one.name] for one in inputs if one.name in options.input_shapes}
        return bind_inputs(inputs, options.model_copy(update={"input_shapes": shapes}), {})[0]

    source = open_source(path, Cut(options.cut_inputs, options.cut_outputs, signature=options.signature, bind=bind))
    source = source.with_whole_caches() if options.llm else source
    arrays = load_arrays(samples) if isinstance(samples, Path) else samples
    if not options.fixed_inputs:
        return source, arrays
    fixed = fixed_values(source, options)
    return source.with_fixed_inputs(fixed), None if arrays is None else without_fixed(arrays, fixed)


def samples_in(arrays: Arrays | None, source: Source, options: Options) -> Sequence[Arrays] | None:
    """Splits a user's arrays into samples. For calibration, an open batch axis is taken to list them."""
    if not arrays and (arrays is None or options.quantize):
        return None
    is_calibrated = options.quantizes_activations
    return [arrays] if options.llm else split_samples(source.inputs, arrays, options, 1 if is_calibrated else None)
