"""Opens a model and its samples as the options ask: cut, and with its fixed inputs as constants."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from converters.engines.reference import Arrays
from converters.formats.artifacts import QUANTIZED_MODEL
from converters.formats.npz import load_arrays
from converters.importers.dimensions import variables_of
from converters.importers.fixed_inputs import fixed_values, without_fixed
from converters.importers.formats import open_source
from converters.importers.samples import split_samples
from converters.importers.signature import DeclaredInput, bind_inputs
from converters.importers.source import Cut, Source
from converters.ir import Array, TensorType
from converters.options import Options
from converters.pipeline.steps import Conversion
from converters.targets.compiler import Compiler
from converters.targets.recorder import Recorder

Samples = Path | Mapping[str, Array] | None


def open_model(path: Path, options: Options, samples: Samples) -> tuple[Source, Arrays | None]:
    def bind(inputs: Sequence[DeclaredInput]) -> Mapping[str, TensorType]:
        shapes = {one.name: options.input_shapes[one.name] for one in inputs if one.name in options.input_shapes}
        return bind_inputs(inputs, options.model_copy(update={"input_shapes": shapes}), {})[0]

    source = open_source(path, Cut(options.cut_inputs, options.cut_outputs, signature=options.signature, bind=bind))
    source = source.with_whole_caches() if options.llm else source
    arrays = load_arrays(samples) if isinstance(samples, Path) else samples
    if not options.fixed_inputs:
        return source, arrays
    fixed = fixed_values(source, options)
    return source.with_fixed_inputs(fixed), None if arrays is None else without_fixed(arrays, fixed)


def open_quantized(folder: Path, options: Options) -> tuple[Source, Options]:
    """The model that `quantize` wrote, and the options without the sizes that are fixed in it."""
    source = open_source(folder / QUANTIZED_MODEL)
    names = {
        name for one in source.inputs for dim in one.dims or () if isinstance(dim, str) for name in variables_of(dim)
    }
    return source, options.model_copy(update={"dims": {k: size for k, size in options.dims.items() if k in names}})


def samples_in(arrays: Arrays | None, source: Source, options: Options) -> Sequence[Arrays] | None:
    if arrays is None:
        return None
    return [arrays] if options.llm else split_samples(source.inputs, arrays, options)


def conversion_of(
    source: Source, folder: Path, compiler: Compiler[Any], recorder: Recorder, samples: Sequence[Arrays] | None
) -> Conversion:
    """`folder` is that of the uploaded model."""
    if not compiler.options.llm:
        return Conversion(source, compiler, recorder, samples)
    from converters.pipeline.language import LanguageConversion  # Most jobs need none of that.

    return LanguageConversion(source, compiler, recorder, samples, folder=folder)
